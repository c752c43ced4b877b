"""Where values lie in memory."""

import functools
import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from ..windows import Shape, Window, whole


@dataclass(eq=False, slots=True)
class Buffer:
    """Memory in the workspace, or else a parameter of the program.

    A CPU's kernel may read a whole vector past an entry in the workspace, but not in a parameter.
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

    def in_loop(self, shape: Shape, axes: Shape) -> "Array":
        """Broadcast to `shape`, and with only these of its axes, in their order."""
        own, strides, offset = self.window
        window = _in_loop(own, strides, shape, axes)
        return self if window is None else Array(self.buffer, window.moved(offset))

    def with_axis(self, axis: int) -> "Array":
        """With a new axis of length 1."""
        shape, strides, offset = self.window
        longer = (*shape[:axis], 1, *shape[axis:]), (*strides[:axis], 0, *strides[axis:])
        return self.seen_as(Window(*longer, offset))

    def transposed(self) -> "Array":
        rank = len(self.shape)
        return self.seen_as(self.window.permute([*range(rank - 2), rank - 1, rank - 2]))


class Literal(NamedTuple):
    value: Any
    dtype: torch.dtype


class Pointer(NamedTuple):
    """An operand that is the address of an entry. Its op may read any part of the buffer."""

    array: Array
    reads: int = 1  # about how many entries the op reads through it


class Position(NamedTuple):
    """An operand that is an integer: where `window` puts the entry that the loops are at."""

    window: Window


@functools.lru_cache(maxsize=4096)
def _in_loop(own: Shape, strides: Shape, shape: Shape, axes: Shape) -> Window | None:
    """None if that changes nothing."""
    window = Window(own, strides).expand(shape).permute(axes)
    return None if window == (own, strides, 0) else window


def row_major_array(shape: Shape, dtype: torch.dtype) -> Array:
    return Array(Buffer(math.prod(shape), dtype), whole(shape))


def round_up(count: int, multiple: int) -> int:
    return -(-count // multiple) * multiple
