"""Layers, in which dependence.py holds what each entry of a tensor depends on."""

from collections.abc import Hashable, Iterable
from typing import Any, TypeAlias

import numpy
from numpy.typing import NDArray

from ..windows import Shape, Window, compose

Layer: TypeAlias = NDArray[numpy.int64]
"""For each entry of a tensor, to whose shape it broadcasts: a block or a union, or 0 for none."""
Layers: TypeAlias = dict[Hashable, Layer]
"""An entry depends on what each layer gives it. Equal layers have equal keys."""
NOTHING: Layer = numpy.zeros((), numpy.int64)


def as_layers(arrays: Iterable[Any]) -> Layers:
    """Each is cut to length 1 along the axes on which it is constant, so later ops are cheap."""
    found: Layers = {}
    for array in map(numpy.asarray, arrays):
        for axis in reversed(range(array.ndim)):
            first = array[(*[slice(None)] * axis, slice(1))]
            if array.shape[axis] > 1 and (not array.strides[axis] or (array == first).all()):
                array = first
        if array.any():
            shape = array.shape[next((a for a, n in enumerate(array.shape) if n > 1), array.ndim) :]
            array = numpy.ascontiguousarray(array, numpy.int64).reshape(shape)
            found[key_of(array)] = array
    return found


def key_of(layer: Layer) -> Hashable:
    return layer.shape, layer.tobytes()


def spread(layer: Any, shape: Shape) -> Layer:
    return numpy.broadcast_to(layer, shape)


def with_rank(layer: Layer, rank: int) -> Layer:
    return layer.reshape((1,) * (rank - layer.ndim) + layer.shape)


def strided(flat: Layer, window: Window) -> Layer:
    strides = [stride * flat.itemsize for stride in window.strides]
    return numpy.lib.stride_tricks.as_strided(flat[window.offset :], window.shape, strides)


def seen_through(layer: Layer, shape: Shape, window: Window) -> Layer:
    """Through a window on the memory of that shape."""
    full = spread(layer, shape)
    own = Window(shape, tuple(stride // layer.itemsize for stride in full.strides)).canonical()
    placed = compose(window, own)
    return strided(layer.reshape(-1), placed) if placed else strided(full.flatten(), window)


def by_matrix(layers: Layers, batch: Shape, old: int, rank: int) -> Layers:
    """Layers that are constant along `old` axes after those of the batch, for another rank."""
    shape = *batch, *[1] * (rank - len(batch))
    return as_layers(spread(x, (*batch, *[1] * old)).reshape(shape) for x in layers.values())


def distinct(layers: Iterable[Layer], shape: Shape) -> Layer:
    """What each entry depends on, once and in order along a last axis, after any zeros."""
    arrays = numpy.broadcast_arrays(with_rank(NOTHING, len(shape)), *layers)
    blocks = numpy.sort(numpy.stack(arrays[1:] or arrays, -1), -1)
    if (repeats := blocks[..., 1:] == blocks[..., :-1]).any():
        blocks[..., 1:][repeats] = 0
        blocks.sort(-1)
    count = max(int(blocks.reshape(-1, blocks.shape[-1]).any(0).sum()), 1)
    return spread(blocks[..., -count:], (*shape, count))
