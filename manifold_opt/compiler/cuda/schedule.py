"""Lays arrays and statements out for a GPU's threads."""

import math
from collections.abc import Callable, Sequence

import torch

from ..loops.arrays import Array, Buffer, Literal, Pointer, Position
from ..loops.schedule import Schedule
from ..loops.steps import Operand, Statement
from ..windows import Shape, Window, whole
from .phases import VISIBLE

_LONG, _THIN = 32, 256


class ThreadSchedule(Schedule):
    def allocate(self, shape: Shape, dtype: torch.dtype, axis: int | None = None) -> Array:
        order = _axis_order(shape)
        array = self.allocate_row_major(tuple(shape[a] for a in order), dtype)
        return array.seen_as(array.window.permute([order.index(a) for a in range(len(shape))]))

    def allocate_stack(self, shape: Shape, dtype: torch.dtype) -> Array:
        row = self.allocate(shape[1:], dtype)
        row.buffer.size *= shape[0]
        return row.seen_as(Window(shape, (row.window.size, *row.strides)))

    def allocate_in_memory(self, shape: Shape, dtype: torch.dtype) -> Array:
        """For a template, which cannot fill the registers that hold an array of one entry."""
        array = self.allocate(shape, dtype)
        array.buffer.size = max(array.buffer.size, 2)
        return array

    def compute(
        self, op: str, operands: Sequence[Operand], result: Array, shape: Shape | None = None
    ) -> None:
        if (step := statement(op, operands, result, shape)) is not None:
            self.add(step)

    def once(
        self, key: object, sources: Sequence[Array], make: Callable[[], list[Array]]
    ) -> list[Array]:
        """What `make` derives from `sources`, made outside every loop that changes none of them."""
        homes = {self.home.get(array.buffer, self.top) for array in sources}
        depth = max(scope.loop_depth for scope in homes)
        home, *others = (scope for scope in homes if scope.loop_depth == depth)
        home = self.scope if others else home
        if key not in home.derived:
            with self.inside(home):
                home.derived[key] = make()
        return home.derived[key]


def statement(
    op: str, operands: Sequence[Operand], result: Array, shape: Shape | None = None
) -> Statement | None:
    """Its loop has the axes in the order of memory. None if it has no entries."""
    loop = result.shape if shape is None else shape
    if 0 in loop:
        return None
    axes = tuple(axis for axis in _axis_order(loop) if loop[axis] > 1)

    def operand_in_loop(operand: Operand) -> Operand:
        if isinstance(operand, Pointer):
            return operand._replace(array=operand.array.in_loop(loop, axes))
        if isinstance(operand, Position):
            return Position(operand.window.expand(loop).permute(axes))
        return operand if isinstance(operand, Literal) else operand.in_loop(loop, axes)

    return Statement(op, list(map(operand_in_loop, operands)), result.in_loop(loop, axes))


def visible(shape: Shape, dtype: torch.dtype) -> Array:
    return Array(Buffer(math.prod(shape), dtype, VISIBLE), whole(shape))


def _axis_order(shape: Shape) -> list[int]:
    """From slowest to fastest. That is row-major, but a long and thin array has its length first.

    So a 40×800 matrix lies as its transpose does, and loops over the two can fuse.
    """
    axes = list(range(len(shape)))
    longest = max(axes, key=shape.__getitem__, default=0)
    if longest and shape[longest] >= _LONG and math.prod(shape) <= _THIN * shape[longest]:
        axes.insert(0, axes.pop(longest))
    return axes
