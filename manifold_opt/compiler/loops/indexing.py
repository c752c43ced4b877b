"""How a gather or a scatter pairs entries, whichever of torch's ops has asked for it."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from ..ir.evaluate import call_arguments
from ..ir.program import Node
from ..windows import Shape, Window, broadcast_shapes
from .arrays import Array

MAX_LENGTH = 2**31 - 1


class Indexing(NamedTuple):
    """How the entries of a small tensor, of `shape`, pair with those of the indexed one."""

    shape: Shape
    indices: dict[int, Array]  # by axis of the indexed tensor, each broadcast to `shape`
    plain: dict[int, int]  # for each other axis of the indexed tensor, the small one's
    wraps: bool = False  # whether a negative index counts from the end


def as_gather(node: Node, inputs: Sequence[Array]) -> tuple[Array, Indexing] | None:
    """The source and its indexing, or None for a form that only torch can do."""
    (source, *rest), _ = call_arguments(node.attribute, inputs)
    indexing = _indexing(node, source, rest)
    return (source, indexing) if indexing and indexing.shape == node.outputs[0].shape else None


def as_scatter(node: Node, inputs: Sequence[Array]) -> tuple[Array, Indexing, Array] | None:
    """The base, its indexing, and the values in the indexing's shape. None as for a gather."""
    (base, *rest), options = call_arguments(node.attribute, inputs)
    indexing = _indexing(node, base, rest)
    is_put = "put" in node.name
    values = rest[1 if is_put else 2]
    if indexing is None or options or values.dtype != base.dtype or base.dtype == torch.bool:
        return None
    if is_put and len(values.shape) <= len(indexing.shape):
        window = values.window.expand(indexing.shape)
    elif not is_put and len(values.shape) == len(indexing.shape):
        window = values.window._replace(shape=indexing.shape)  # scatter_add may leave some unused
    else:
        return None
    return base, indexing, values.seen_as(window)


def _indexing(node: Node, large: Array, args: Sequence[Any]) -> Indexing | None:
    if node.attribute.is_batched or not large.shape or not large.window.size:
        return None
    axes = range(len(large.shape))
    if isinstance(args[0], list):
        found = _advanced(large, {a: index for a, index in enumerate(args[0]) if index is not None})
    else:
        axis, index = args[0] % len(axes), args[1]
        if node.name.startswith("index"):
            found = _advanced(large, {axis: index})._replace(wraps=False)
        else:
            found = Indexing(index.shape, {axis: index}, {a: a for a in axes if a != axis})
        if len(found.shape) != len(axes):
            return None
    are_integers = all(i.dtype in (torch.int64, torch.int32) for i in found.indices.values())
    fits = 0 not in found.shape and max(large.shape) <= MAX_LENGTH
    return found if are_integers and fits else None


def _advanced(large: Array, indices: dict[int, Array]) -> Indexing:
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
    return Indexing(shape, {axis: spread(i) for axis, i in indices.items()}, plain, wraps=True)
