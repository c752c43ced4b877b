"""The memory of one solve at a time, and the calls of torch that its C asks for."""

import ctypes
from array import array
from collections.abc import Sequence
from typing import Any

import numpy
import torch
from torch import Tensor

from ...helpers.collection import return_freed_memory
from ...helpers.trees import map_leaves
from ..ir.evaluate import as_parameter
from ..ir.program import Program, Value
from ..loops.allocation import ALIGNMENT
from ..loops.arrays import Array
from .plan import NativePlan
from .states import field_of
from .threads import OPENMP

# Positions in `struct machine`.
NEXT, ROWS_LOGGED, RUNNING, _TABLES, THREADS, _BASES = 0, 2, 3, 5, 9, 16

LARGE_WORKSPACE = 16 * 2**20


class NativeWorkspace:
    def __init__(self, program: Program, plan: NativePlan, tables: Sequence["array[int]"]) -> None:
        self._program, self._plan = program, plan
        if plan.workspace_bytes > LARGE_WORKSPACE:
            return_freed_memory()
        # NumPy, unlike torch, asks for huge pages, and touches none before it is used.
        memory = numpy.zeros(plan.workspace_bytes + ALIGNMENT, numpy.uint8)
        memory = memory[-memory.ctypes.data % ALIGNMENT :][: plan.workspace_bytes]
        with torch.inference_mode(False):
            self._memory = torch.from_numpy(memory)
            self._views = {
                array: self._view(array)
                for callback in plan.callbacks
                for array in callback.reads + callback.writes
                if array.buffer.parameter is None
            }
        self.state, self.log = memory[: plan.state_bytes], field_of(plan, plan.log).within(memory)
        self.outputs = map_leaves(
            lambda position: field_of(plan, plan.state[position]).within(memory), program.outputs
        )
        (instructions, _), (operands, count) = (table.buffer_info() for table in tables)
        self._addresses = (ctypes.c_void_p * (count // 2))()
        self.machine = (ctypes.c_int64 * (_BASES + 1 + plan.parameter_count))()
        addresses = ctypes.addressof(self._addresses)
        self.machine[_TABLES:THREADS] = [instructions, operands, count // 2, addresses]
        self.machine[THREADS + 1 : THREADS + 1 + len(OPENMP)] = [*OPENMP]
        self.machine[_BASES] = self._memory.data_ptr()
        are_dense = all(value.layout is torch.strided for value in program.body.parameters)
        self._address = Tensor.data_ptr if are_dense else address
        self._parameters: Sequence[Tensor] = ()
        self._objects: dict[Array | Value, Any] = {}

    def _view(self, array: Array) -> Tensor:
        first = self._plan.offsets[array.buffer] // array.dtype.itemsize
        shape, strides, offset = array.window
        return self._memory.view(array.dtype).as_strided(shape, strides, first + offset)

    def begin(self, parameters: Sequence[Tensor]) -> None:
        self.machine[NEXT] = self.machine[ROWS_LOGGED] = 0
        self.machine[_BASES + 1 : _BASES + 1 + len(parameters)] = [*map(self._address, parameters)]
        self.hold(parameters)

    def forget_last_step(self) -> None:
        if flag := self._plan.is_remembered:
            self._memory[self._plan.offsets[flag.buffer]] = 0

    def hold(self, parameters: Sequence[Tensor]) -> None:
        """Those that calls of torch will read."""
        self._parameters = parameters
        self._objects.clear()

    def call(self, number: int) -> None:
        self._plan.callbacks[number].run(self._input, self._objects)

    def _input(self, source: Array | Value) -> Any:
        if isinstance(source, Array) and source.buffer.parameter is None:
            return self._views[source]
        if source not in self._objects:
            declared = self._program.body.parameters
            position = (
                declared.index(source) if isinstance(source, Value) else source.buffer.parameter
            )
            assert position is not None
            tensor = as_parameter(self._parameters[position], declared[position])
            if isinstance(source, Array):
                shape, strides, offset = source.window
                tensor = tensor.as_strided(shape, strides, tensor.storage_offset() + offset)
            self._objects[source] = tensor
        return self._objects[source]


def address(tensor: Tensor) -> int:
    return tensor.data_ptr() if tensor.layout is torch.strided else 0
