"""How arrays are laid out for vectors."""

import functools
import math

import torch

from ..ir.program import PRIMITIVE_DTYPES, Block, Program
from ..loops.arrays import Array, Buffer, round_up, row_major_array
from ..loops.target import Target
from ..windows import Shape, Window, compose, memory_order, whole

_LONG_ENOUGH = 32  # from here on, padding a row to whole vectors wastes little
_THIN = 16  # entries in a row, up to which a copy of all is cheap even if few are read
WORTH_A_COPY = range(2**8, 2**20)  # entries


@functools.lru_cache(maxsize=4096)
def vector_axis(shape: Shape) -> int:
    """The axis that is contiguous in memory, and that loops run along in vectors.

    It is the last, unless that is short. So a 100×7 matrix is kept as seven padded columns, and
    its kernels fill their vectors whatever the width.
    """
    axes = [axis for axis, length in enumerate(shape) if length > 1] or [len(shape) - 1]
    if len(axes) == 1 or shape[axes[-1]] >= _LONG_ENOUGH:
        return axes[-1]
    return max(reversed(axes), key=shape.__getitem__)


def new_array(target: Target, shape: Shape, dtype: torch.dtype, axis: int | None = None) -> Array:
    """An array that is contiguous along `axis`, and padded there to whole vectors."""
    if dtype not in PRIMITIVE_DTYPES:
        return row_major_array(shape, dtype)
    size, window = _padded_layout(shape, axis, target.lanes(dtype))
    return Array(Buffer(size, dtype), window)


@functools.lru_cache(maxsize=4096)
def _padded_layout(shape: Shape, axis: int | None, lanes: int) -> tuple[int, Window]:
    if whole(shape).size <= 1:
        return whole(shape).size, whole(shape)
    axis = vector_axis(shape) if axis is None else axis % len(shape)
    strides = [1] * len(shape)
    size = round_up(shape[axis], lanes)
    for other in reversed(range(len(shape))):
        if other != axis:
            strides[other], size = size, size * shape[other]
    return size, Window(shape, tuple(strides)).canonical()


@functools.lru_cache(maxsize=4096)
def loop_axes(shape: Shape, result_shape: Shape, result_strides: Shape, lanes: int) -> Shape:
    """Those that are longer than 1. The last runs in vectors, if it can as the result lies."""
    axes = [axis for axis, length in enumerate(shape) if length > 1]
    along = result_strides.index(1) if result_shape == shape and 1 in result_strides else None
    if along is None or shape[along] < lanes:
        along = vector_axis(shape) if axes else None
    return tuple(sorted(axes, key=lambda axis: axis == along))


def image_shapes(body: Block) -> set[Shape]:
    """Of what convolutions read and write, if a channel has enough pixels to fill vectors.

    Such arrays lie row-major, as torch wants them. Otherwise each call would transpose them.
    """
    calls = (node for node in body.walk() if node.name == "convolution")
    shapes = {value.shape for node in calls for value in (node.inputs[0], node.outputs[0])}
    return {shape for shape in shapes if math.prod(shape[2:]) >= _LONG_ENOUGH}


def thin_parameters(program: Program) -> dict[int | None, Shape]:
    """By position, those with many short rows, which a solve's loops read from a copy in columns.

    The start then sees the layouts that the steps see, and so the two share their kernels.
    """
    return {
        position: value.shape
        for position, value in enumerate(program.body.parameters)
        if not program.is_function
        and value.layout is torch.strided
        and value.dtype in (torch.float32, torch.float64)
        and value.size in WORTH_A_COPY
        and _LONG_ENOUGH <= value.shape[0] < value.size <= _THIN * value.shape[0]
    }


def with_pixels_joined(array: Array) -> Array | None:
    """With one axis in the place of all after the second. None if strides cannot say that."""
    window = compose(whole((*array.shape[:2], math.prod(array.shape[2:]))), array.window)
    return array.seen_as(window) if window else None


def row_order(target: Target, array: Array) -> Shape | None:
    """The axes, if each `array[..., n]` is one run of memory to read in vectors, in its order."""
    buffer, (shape, strides, _) = array
    if strides[-1] <= 1 or not buffer.dtype.is_floating_point:
        return None
    return _row_order(shape, strides, target.lanes(buffer.dtype), buffer.parameter is None)


@functools.lru_cache(maxsize=4096)
def _row_order(shape: Shape, strides: Shape, lanes: int, in_workspace: bool) -> Shape | None:
    axes = [axis for axis, n in enumerate(shape[:-1]) if n > 1]
    run = Window(shape, strides).permute(axes)
    if shape[-1] < lanes or run.size < 3 or (run.size % lanes and not in_workspace):
        return None
    order = memory_order(run)
    return None if order is None else (*(axes[a] for a in order), len(shape) - 1)
