"""The state of a main loop as the bytes that it takes at the start of a workspace."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy
import torch
from numpy.typing import NDArray
from torch import Tensor

from ...helpers.trees import Tree, leaves, map_leaves, unflatten
from ..ir.program import Program
from ..loops.arrays import Array
from .plan import NativePlan

Bytes = NDArray[numpy.uint8]
"""One state, or a row for each of a batch. NumPy copies small arrays far faster than torch."""


class _Field(NamedTuple):
    dtype: numpy.dtype[numpy.generic]
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int

    def within(self, memory: Bytes) -> NDArray[numpy.generic]:
        shape, strides = memory.shape[:-1] + self.shape, memory.strides[:-1] + self.strides
        return numpy.ndarray(shape, self.dtype, memory, self.offset, strides)


def field_of(plan: NativePlan, array: Array) -> _Field:
    (shape, strides, first), size = array.window, array.dtype.itemsize
    dtype = torch.empty(0, dtype=array.dtype, device="cpu").numpy().dtype
    offset = plan.offsets[array.buffer] + first * size
    return _Field(dtype, shape, tuple(stride * size for stride in strides), offset)


class StateLayout(NamedTuple):
    flag: _Field
    fields: list[_Field]
    positions: Tree  # into `fields`, in the shape of the state
    outputs: Tree  # and in that of the outputs

    @classmethod
    def of(cls, plan: NativePlan, program: Program) -> "StateLayout":
        fields = [field_of(plan, array) for array in plan.state]
        return cls(field_of(plan, plan.flag), fields, program.state, program.outputs)

    def read(self, memory: Bytes, positions: Tree, is_shared: Sequence[bool] = ()) -> Tree:
        """Copies, but for the fields that `is_shared` marks."""
        views = ((at, self.fields[at].within(memory)) for at in leaves(positions))
        arrays = [view if is_shared and is_shared[at] else view.copy() for at, view in views]
        return unflatten(positions, map(torch.from_numpy, arrays))

    def write(self, memory: Bytes, state: Tree, running: Tensor) -> None:
        for field, tensor in zip((self.flag, *self.fields), leaves((running, state)), strict=True):
            field.within(memory)[...] = tensor.numpy()


@dataclass(eq=False)
class PackedState:
    """A snapshot. A large one lies in the workspace itself, until the run would change that."""

    layout: StateLayout
    memory: Bytes

    @property
    def state(self) -> Tree:
        return self.layout.read(self.memory, self.layout.positions)

    @property
    def outputs(self) -> Tree:
        return self.layout.read(self.memory, self.layout.outputs)

    def array(self, position: int) -> NDArray[numpy.generic]:
        """A view of one leaf of the state."""
        return self.layout.fields[position].within(self.memory)


def to_tensors(arrays: Tree) -> Tree:
    """Copies of a tree of NumPy arrays."""
    if type(arrays) is numpy.ndarray:
        return torch.from_numpy(arrays.copy())
    return map_leaves(to_tensors, arrays)
