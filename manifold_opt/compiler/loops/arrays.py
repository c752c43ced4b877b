"""Where values lie in memory."""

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


def row_major_array(shape: Shape, dtype: torch.dtype) -> Array:
    return Array(Buffer(whole(shape).size, dtype), whole(shape))


def round_up(count: int, multiple: int) -> int:
    return -(-count // multiple) * multiple
