"""Where values lie in memory."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from ..cpu.target import host
from ..ir.program import PRIMITIVE_DTYPES
from ..windows import Shape, Window, memory_order, whole

_LONG_ENOUGH = 32  # from here on, padding a row to whole vectors wastes little


@dataclass(eq=False, slots=True)
class Buffer:
    """Memory in the workspace, or else a parameter of the program.

    A kernel may read a whole vector past any entry in the workspace, but never in a parameter.
    """

    size: int
    dtype: torch.dtype
    parameter: int | None = None


class Array(NamedTuple):
    buffer: Buffer
    window: Window

    @property
    def dtype(self) -> torch.dtype:
        return self.buffer.dtype

    @property
    def shape(self) -> Shape:
        return self.window.shape

    @property
    def strides(self) -> Shape:
        return self.window.strides

    def seen_as(self, window: Window) -> "Array":
        return Array(self.buffer, window.canonical())

    def transposed(self) -> "Array":
        rank = len(self.shape)
        return self.seen_as(self.window.permute([*range(rank - 2), rank - 1, rank - 2]))


class Literal(NamedTuple):
    value: Any
    dtype: torch.dtype


def vector_axis(shape: Shape) -> int:
    """The axis that is contiguous in memory, and that loops run along in vectors.

    It is the last, unless that is short. So a 100×7 matrix is kept as seven padded columns, and
    its kernels fill their vectors whatever the width.
    """
    axes = [axis for axis, length in enumerate(shape) if length > 1] or [len(shape) - 1]
    if len(axes) == 1 or shape[axes[-1]] >= _LONG_ENOUGH:
        return axes[-1]
    return max(reversed(axes), key=shape.__getitem__)


def new_array(shape: Shape, dtype: torch.dtype, axis: int | None = None) -> Array:
    """An array that is contiguous along `axis`, and padded there to whole vectors."""
    if whole(shape).size <= 1 or dtype not in PRIMITIVE_DTYPES:
        return row_major_array(shape, dtype)
    axis = vector_axis(shape) if axis is None else axis % len(shape)
    strides = [1] * len(shape)
    size = round_up(shape[axis], host().lanes(dtype))
    for other in reversed(range(len(shape))):
        if other != axis:
            strides[other], size = size, size * shape[other]
    return Array(Buffer(size, dtype), Window(shape, tuple(strides)).canonical())


def row_major_array(shape: Shape, dtype: torch.dtype) -> Array:
    return Array(Buffer(whole(shape).size, dtype), whole(shape))


def row_order(array: Array) -> list[int] | None:
    """The axes, if each `array[..., n]` is one run of memory to read in vectors, in its order."""
    lanes, (*shape, length), leading = host().lanes(array.dtype), array.shape, array.strides[:-1]
    axes = [axis for axis, n in enumerate(shape) if n > 1]
    run = Window(tuple(shape), leading).permute(axes)
    if not array.dtype.is_floating_point or length < lanes or array.strides[-1] <= 1:
        return None
    if run.size < 3 or (run.size % lanes and array.buffer.parameter is not None):
        return None
    order = memory_order(run)
    return None if order is None else [*(axes[a] for a in order), len(shape)]


def round_up(count: int, multiple: int) -> int:
    return -(-count // multiple) * multiple
