"""Reading and writing at integer indices. One that is out of range is left to torch to refuse."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from ..evaluate import call_arguments, evaluator
from ..program import Node
from ..windows import Shape, Window, broadcast_shapes
from . import c
from .arrays import Array
from .schedule import Schedule
from .steps import Callback, If, Kernel

GATHERS = "index", "index_select", "gather"
SCATTERS = (
    *("index_put", "index_put_", "_index_put_impl_"),
    *("index_add", "index_add_", "scatter_add", "scatter_add_"),
)


class _Indexing(NamedTuple):
    """How the entries of a small tensor, of `shape`, pair with those of the indexed one."""

    shape: Shape
    indices: dict[int, Array]  # by axis of the indexed tensor, each broadcast to `shape`
    plain: dict[int, int]  # for each other axis of the indexed tensor, the small one's
    wraps: bool = False  # whether a negative index counts from the end


def lower_gather(schedule: Schedule, node: Node, *inputs: Array) -> list[Array] | None:
    (source, *rest), _ = call_arguments(node.attribute, inputs)
    indexing = _indexing(node.name, source, rest)
    if indexing is None or indexing.shape != node.outputs[0].shape:
        return None
    last = len(source.shape) - 1
    is_reused = schedule.is_invariant(source) or math.prod(indexing.shape) > 2 * source.window.size
    if last in indexing.plain and source.shape[last] > 2 and source.strides[last] > 1 and is_reused:
        source = schedule.contiguous_along(source, last)  # one cache line for a row
    out = schedule.allocate(indexing.shape, source.dtype)
    _emit(schedule, node, inputs, indexing, source, out, "{small} = {large};", out)
    return [out]


def lower_scatter(schedule: Schedule, node: Node, *inputs: Array) -> list[Array] | None:
    (base, *rest), options = call_arguments(node.attribute, inputs)
    indexing = _indexing(node.name, base, rest)
    is_put = "put" in node.name
    values = rest[1 if is_put else 2]
    adds = not is_put or rest[2:3] == [True]
    if indexing is None or options or values.dtype != base.dtype or base.dtype == torch.bool:
        return None
    if is_put and len(values.shape) <= len(indexing.shape):
        window = values.window.expand(indexing.shape)
    elif not is_put and len(values.shape) == len(indexing.shape):
        window = values.window._replace(shape=indexing.shape)  # scatter_add may leave some unused
    else:
        return None
    out = schedule.allocate(base.shape, base.dtype)
    schedule.copy(base, out)
    statement = f"{{large}} {'+' * adds}= {{small}};"
    _emit(schedule, node, inputs, indexing, out, values.seen_as(window), statement, out)
    return [out]


def _indexing(name: str, large: Array, args: Sequence[Any]) -> _Indexing | None:
    if not large.shape or not large.window.size:
        return None
    axes = range(len(large.shape))
    if isinstance(args[0], list):
        found = _advanced(large, {a: index for a, index in enumerate(args[0]) if index is not None})
    else:
        axis, index = args[0] % len(axes), args[1]
        if name.startswith("index"):
            found = _advanced(large, {axis: index})._replace(wraps=False)
        else:
            found = _Indexing(index.shape, {axis: index}, {a: a for a in axes if a != axis})
        if len(found.shape) != len(axes):
            return None
    are_integers = all(i.dtype in (torch.int64, torch.int32) for i in found.indices.values())
    return found if are_integers and 0 not in found.shape else None


def _advanced(large: Array, indices: dict[int, Array]) -> _Indexing:
    """NumPy's rule: indices side by side take their axes' place, and others go in front."""
    common = broadcast_shapes(*(index.shape for index in indices.values()))
    others = [axis for axis in range(len(large.shape)) if axis not in indices]
    at = min(indices) if max(indices) - min(indices) < len(indices) else 0
    lengths = [large.shape[axis] for axis in others]
    shape = (*lengths[:at], *common, *lengths[at:])

    def spread(index: Array) -> Array:
        _, strides, offset = index.window.expand(common)
        return index.seen_as(Window(shape, (*[0] * at, *strides, *[0] * len(others[at:])), offset))

    plain = {axis: i + len(common) * (i >= at) for i, axis in enumerate(others)}
    return _Indexing(shape, {axis: spread(i) for axis, i in indices.items()}, plain, wraps=True)


def _emit(
    schedule: Schedule,
    node: Node,
    inputs: Sequence[Array],
    indexing: _Indexing,
    large: Array,
    small: Array,
    statement: str,
    written: Array,
) -> None:
    shape, indices, plain, wraps = indexing
    failed = schedule.allocate((), torch.bool)
    counters = [f"i{axis}" for axis in range(len(shape))]
    names = [f"j{a}" if a in indices else counters[plain[a]] for a in range(len(large.shape))]
    lines = [
        statement.format(
            large=f"*({c.address('large', names, large.strides)})",
            small=f"*({c.address('small', counters, small.strides)})",
        )
    ]
    outer = [a for a in range(len(shape)) if any(index.strides[a] for index in indices.values())]
    for axis in sorted(set(range(len(shape))) - set(outer), key=small.strides.__getitem__):
        lines = c.loop(counters[axis], shape[axis], lines)
    for axis, index in indices.items():
        j, length = f"j{axis}", large.shape[axis]
        lines = [
            f"i64 {j} = *({c.address(f'index{axis}', counters, index.strides)});",
            *[f"if ({j} < 0) {j} += {length};"] * wraps,
            f"if ({j} < 0 || {j} >= {length}) {{ *failed = 1; return; }}",
            *lines,
        ]
    for axis in reversed(outer):
        lines = c.loop(counters[axis], shape[axis], lines)
    arrays = {"large": large, "small": small, "failed": failed}
    arrays |= {f"index{axis}": index for axis, index in indices.items()}
    reads = [large, *[small] * (small is not written), *indices.values()]
    lines = [*c.pointers(**arrays), "*failed = 0;", *lines]
    schedule.add(Kernel(lines, [*arrays.values()], reads, [written, failed], 2 * math.prod(shape)))

    def refuse(*tensors: torch.Tensor) -> list[torch.Tensor]:
        evaluator(node)(*tensors)
        raise IndexError(f"An index of {node.name} is out of range for shape {large.shape}.")

    schedule.add(If(failed, [Callback(None, refuse, [*inputs], [])], []))
