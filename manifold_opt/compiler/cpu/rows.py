"""Reading and writing one step of a stacked array, at an index that is known only at run time."""

import torch

from ..ir.program import PRIMITIVE_DTYPES
from ..loops.arrays import Array
from ..loops.steps import Kernel
from ..windows import Shape, Window
from . import c
from .layout import vector_axis
from .schedule import VectorSchedule


def stacked_axis(shape: Shape) -> int:
    """The contiguous axis of a stack of arrays that are each laid out as usual."""
    return 1 + vector_axis(shape[1:]) if Window(shape[1:], ()).size > 1 else 0


def take_row(schedule: VectorSchedule, stack: Array, index: Array) -> Array:
    axis = stacked_axis(stack.shape)
    if axis and stack.strides[axis] > 1 and stack.dtype in PRIMITIVE_DTYPES:
        stack = schedule.contiguous_along(stack, axis)
    row = schedule.allocate(stack.shape[1:], stack.dtype)
    lines = _copy(stack, row, "r + {row}, s + {stack}")
    schedule.add(Kernel(lines, [stack, row, index], [stack, index], [row], row.window.size))
    return row


def put_row(schedule: VectorSchedule, stack: Array, index: Array, row: Array) -> None:
    lines = _copy(stack, row, "s + {stack}, r + {row}")
    schedule.add(Kernel(lines, [stack, row, index], [stack, row, index], [stack], row.window.size))


def _copy(stack: Array, row: Array, target_and_source: str) -> list[str]:
    """In bytes, so that it serves every dtype."""
    axes = [axis for axis, length in enumerate(row.shape) if length > 1]
    run = 1
    # Axes that continue one another on both sides make one longer run.
    while along := [a for a in axes if row.strides[a] == stack.strides[1 + a] == run]:
        axes.remove(along[0])
        run *= row.shape[along[0]]
    size, indices = row.dtype.itemsize, [f"i{axis}" for axis in axes]
    addresses = target_and_source.format(
        row=c.address("0", indices, [size * row.strides[axis] for axis in axes]),
        stack=c.address("0", indices, [size * stack.strides[1 + axis] for axis in axes]),
    )
    lines = [f"__builtin_memcpy({addresses}, {run * size});"]
    for axis in reversed(axes):
        lines = c.loop(f"i{axis}", row.shape[axis], lines)
    step = f"*({c.TYPES[torch.int64]} *)p[2] * {size * stack.strides[0]}"
    return [f"char *s = (char *)p[0] + {step}, *r = p[1];", *lines]
