"""Runs a plan's library, and the calls of torch that it asks for."""

import ctypes
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ...helpers.trees import Tree, leaves, unflatten
from ..backends.interface import StepDown, Summary
from ..evaluate import as_parameter
from ..program import Program, Value
from .arrays import Array
from .plan import Plan
from .source import OUT_OF_FUEL, PAUSED, c_source, tables
from .steps import Callback
from .toolchain import Library

# Positions in `struct machine`.
_NEXT, _ROWS_LOGGED, _RUNNING, _TABLES, _BASES = 0, 2, 3, 4, 8


class Native:
    name = "native"

    def __init__(self, program: Program) -> None:
        self.program = program
        self.plan = Plan(program)
        self._source = c_source(self.plan)
        self.tables = tables(self.plan)
        self._library = Library(self._source)
        self.advance, self.was_compiled = self._library.advance, self._library.was_compiled
        trouble = self._library.cache_trouble
        self.step_downs = [StepDown(trouble, "the solve is compiled anew")] if trouble else []
        self.held_bytes = self.plan.workspace_bytes
        self.idle: list[_Workspace] = []

    def start(self, inputs: Sequence[Tensor]) -> "_Workspace":
        try:
            workspace = self.idle.pop()
        except IndexError:
            workspace = _Workspace(self)
        workspace.bind(self, [*inputs, *self.program.constants])
        return workspace

    def summary(self) -> Summary:
        plan = self.plan
        return Summary(plan.torch_calls, len(plan.kernels), plan.workspace_bytes, self._source)


class _Workspace:
    """The memory of one solve at a time."""

    def __init__(self, native: Native) -> None:
        self._program, self._plan, plan = native.program, native.plan, native.plan
        # Only while it runs: a cycle would keep the memory until the next collection.
        self._native: Native | None = None
        with torch.inference_mode(False):
            self._memory = torch.zeros(plan.workspace_bytes, dtype=torch.uint8, device="cpu")
            self._views = {
                array: self._view(array)
                for callback in plan.callbacks
                for array in callback.reads + callback.writes
                if array.buffer.parameter is None
            }
        # NumPy copies a small array in a fraction of torch's time.
        self._log = self._view(plan.log).numpy()
        self._state = [self._view(array).numpy() for array in plan.state]
        self._outputs = [self._state[position] for position in leaves(native.program.outputs)]
        (program, _), (operands, count) = (table.buffer_info() for table in native.tables)
        self._addresses = (ctypes.c_void_p * (count // 2))()
        self._machine = (ctypes.c_int64 * (_BASES + 1 + plan.parameter_count))()
        self._machine[_TABLES:_BASES] = [
            program,
            operands,
            count // 2,
            ctypes.addressof(self._addresses),
        ]
        self._machine[_BASES] = self._memory.data_ptr()
        self._parameters: Sequence[Tensor] = ()
        self._objects: dict[Array | Value, Any] = {}

    def _view(self, array: Array) -> Tensor:
        first = self._plan.offsets[array.buffer] // array.dtype.itemsize
        shape, strides, offset = array.window
        return self._memory.view(array.dtype).as_strided(shape, strides, first + offset)

    def bind(self, native: Native, parameters: Sequence[Tensor]) -> None:
        self._native, self._parameters = native, parameters
        self._machine[_NEXT] = self._machine[_ROWS_LOGGED] = 0
        self._machine[_BASES + 1 : _BASES + 1 + len(parameters)] = [
            tensor.data_ptr() if tensor.layout is torch.strided else 0 for tensor in parameters
        ]

    def advance(self, steps: int) -> Tensor:
        assert self._native is not None
        advance, machine = self._native.advance, self._machine
        code = advance(machine, steps)
        while code != PAUSED:
            if code != OUT_OF_FUEL:
                self._call(self._plan.callbacks[code])
            code = advance(machine, -1)
        return self._drain()

    def undelivered_rows(self) -> list[Tensor]:
        return [self._drain()] if self._machine[_ROWS_LOGGED] else []

    def _drain(self) -> Tensor:
        rows, self._machine[_ROWS_LOGGED] = self._machine[_ROWS_LOGGED], 0
        return torch.from_numpy(self._log[:rows].copy())

    def _call(self, callback: Callback) -> None:
        results = callback.function(*map(self._input, callback.inputs))
        for output, result in zip(callback.outputs, results, strict=True):
            if isinstance(output, Array):
                self._views[output].copy_(result)
            else:
                self._objects[output] = result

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

    def running(self) -> bool:
        return bool(self._machine[_RUNNING])

    def outputs(self) -> Tree:
        copies = [torch.from_numpy(output.copy()) for output in self._outputs]
        return unflatten(self._program.outputs, copies)

    def state(self) -> Tree:
        return unflatten(self._program.state, [torch.from_numpy(a.copy()) for a in self._state])

    def close(self) -> None:
        native, self._native, self._parameters = self._native, None, ()
        self._objects.clear()
        assert native is not None
        native.idle.append(self)
