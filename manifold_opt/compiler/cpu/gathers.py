"""Reading and writing at integer indices."""

import math
from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from ..ir.builder import constant_of
from ..ir.evaluate import call_arguments
from ..ir.indexing import SCATTERS, is_accumulation
from ..ir.program import Block, Node, Value
from ..loops.arrays import Array, Literal, vector_axis
from ..loops.schedule import Schedule
from ..loops.steps import Kernel
from ..windows import Shape, Window, broadcast_shapes
from . import c
from .indices import MAX_LENGTH, checked
from .tables import MAX_WIDTH, Table
from .target import host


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
    out = schedule.allocate(indexing.shape, source.dtype)
    if (axis := _table_axis(indexing, source)) is not None:
        Table.copy_of(schedule, source, axis).gather(*_rows(schedule, indexing, source, out))
        return [out]
    last = len(source.shape) - 1
    is_reused = schedule.is_invariant(source) or math.prod(indexing.shape) > 2 * source.window.size
    if last in indexing.plain and source.shape[last] > 2 and source.strides[last] > 1 and is_reused:
        source = schedule.contiguous_along(source, last)  # one cache line for a row
    _emit(schedule, indexing, source, out, "{small} = {large};", out)
    return [out]


def lower_scatter(schedule: Schedule, node: Node, *inputs: Array) -> list[Array] | None:
    (base, *rest), options = call_arguments(node.attribute, inputs)
    indexing = _indexing(node.name, base, rest)
    is_put = "put" in node.name
    values = rest[1 if is_put else 2]
    adds, is_expendable = is_accumulation(node), node.inputs[0] in schedule.expendable
    if indexing is None or options or values.dtype != base.dtype or base.dtype == torch.bool:
        return None
    if is_put and len(values.shape) <= len(indexing.shape):
        window = values.window.expand(indexing.shape)
    elif not is_put and len(values.shape) == len(indexing.shape):
        window = values.window._replace(shape=indexing.shape)  # scatter_add may leave some unused
    else:
        return None
    values, filling = values.seen_as(window), constant_of(node.inputs[0])
    start = base if filling is None else Literal(filling, base.dtype)
    if adds and (axis := _table_axis(indexing, base)) is not None:
        table = Table(schedule, base, axis, reuse=is_expendable)
        table.fill(start)
        table.add(*_rows(schedule, indexing, base, values))
        return [table.entries]
    out = base if is_expendable else schedule.allocate(base.shape, base.dtype)
    if not is_expendable:
        schedule.copy(start, out)
    _emit(schedule, indexing, out, values, f"{{large}} {'+' * adds}= {{small}};", out)
    return [out]


def scattered_again(body: Block) -> set[Value]:
    """The results of scatters whose only use is as the base of the next."""
    chained = set()
    for block in body.blocks():
        made = {node.outputs[0]: node for node in block.nodes if node.name in SCATTERS}
        chained |= made.keys() & {node.inputs[0] for node in made.values()}
    uses = body.uses() if chained else Counter()
    return {value for value in chained if uses[value] == 1}


def _table_axis(indexing: _Indexing, large: Array) -> int | None:
    """The axis of `large` along which many short rows are picked by one vector of indices."""
    (axis, index), *others = indexing.indices.items()
    along, width = vector_axis(indexing.shape), large.window.size // large.shape[axis]
    count = indexing.shape[along]
    suits = not others and large.dtype.is_floating_point and width <= MAX_WIDTH
    suits &= [a for a, stride in enumerate(index.strides) if stride] == [along]
    suits &= along not in indexing.plain.values() and math.prod(indexing.shape) == count * width
    # The table is a copy of all rows, which a minibatch would not repay.
    suits &= count >= max(host().lanes(large.dtype), large.shape[axis] / 4)
    return axis if suits else None


def _rows(
    schedule: Schedule, indexing: _Indexing, large: Array, small: Array
) -> tuple[Array, Array]:
    """`small` and its indices, with the axis along which those vary last."""
    ((axis, index),), along = indexing.indices.items(), vector_axis(indexing.shape)
    order = [a for _, a in sorted(indexing.plain.items()) if small.shape[a] > 1]
    index = checked(
        schedule, index.seen_as(index.window.permute([along])), large.shape[axis], indexing.wraps
    )
    return small.seen_as(small.window.permute([*order, along])), index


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
    fits = 0 not in found.shape and max(large.shape) <= MAX_LENGTH
    return found if are_integers and fits else None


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
    indexing: _Indexing,
    large: Array,
    small: Array,
    statement: str,
    written: Array,
) -> None:
    shape, indices, plain, wraps = indexing
    indices = {a: checked(schedule, i, large.shape[a], wraps) for a, i in indices.items()}
    counters = [f"i{axis}" for axis in range(len(shape))]
    names = [f"j{a}" if a in indices else counters[plain[a]] for a in range(len(large.shape))]
    lines = [
        statement.format(
            large=f"*({c.address('large', names, large.strides)})",
            small=f"*({c.address('small', counters, small.strides)})",
        )
    ]
    outer = [a for a in range(len(shape)) if any(index.strides[a] for index in indices.values())]
    inner = sorted(set(range(len(shape))) - set(outer), key=small.strides.__getitem__)
    for axis in inner:
        lines = c.loop(counters[axis], shape[axis], lines)
        if any(large.strides[a] == small.strides[axis] == 1 for a in plain if plain[a] == axis):
            lines.insert(0, "#pragma omp simd")
    for axis, index in indices.items():
        lines.insert(0, f"i64 j{axis} = *({c.address(f'index{axis}', counters, index.strides)});")
    for axis in reversed(outer):
        lines = c.loop(counters[axis], shape[axis], lines)
    arrays = {"large": large, "small": small} | {f"index{a}": i for a, i in indices.items()}
    reads = [large, *[small] * (small is not written), *indices.values()]
    lines = [*c.pointers(**arrays), *lines]
    schedule.add(Kernel(lines, [*arrays.values()], reads, [written], 2 * math.prod(shape)))
