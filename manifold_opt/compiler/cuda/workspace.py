"""The memory that the graphs of one solve at a time work on, and their calls of torch."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..ir.evaluate import as_parameter
from ..ir.program import Value
from ..loops.arrays import Array, Buffer
from ..loops.steps import Callback
from .graph_plan import GraphPlan


class GraphWorkspace:
    def __init__(self, plan: GraphPlan) -> None:
        self.plan, self.device = plan, plan.program.device
        self._memory = torch.zeros(plan.workspace_bytes, dtype=torch.uint8, device=self.device)
        self._outside = {
            buffer: torch.zeros(buffer.size, dtype=buffer.dtype, device=self.device)
            for buffer in plan.outside
        }
        self._views: dict[Array, Tensor] = {}
        self._objects: dict[Value, Any] = {}

    def __getitem__(self, source: Array | Value) -> Any:
        if isinstance(source, Value):
            return self._objects[source]
        if source not in self._views:
            flat, (shape, strides, offset) = self.flat(source.buffer), source.window
            self._views[source] = flat.as_strided(
                shape, strides, int(flat.storage_offset()) + offset
            )
        return self._views[source]

    def flat(self, buffer: Buffer) -> Tensor:
        if buffer in self._outside:
            return self._outside[buffer]
        first = self.plan.offsets.get(buffer, 0) // buffer.dtype.itemsize
        return self._memory.view(buffer.dtype)[first : first + buffer.size]

    def address(self, array: Array) -> int:
        buffer, size = array.buffer, array.dtype.itemsize
        if buffer in self._outside:
            return self._outside[buffer].data_ptr() + array.window.offset * size
        return self._memory.data_ptr() + self.plan.offsets[buffer] + array.window.offset * size

    def load(self, inputs: Sequence[Tensor]) -> None:
        program = self.plan.program
        parameters, tensors = program.body.parameters, [*inputs, *program.constants]
        for buffer, memory in self._outside.items():
            assert buffer.parameter is not None
            given = as_parameter(tensors[buffer.parameter], parameters[buffer.parameter])
            memory.copy_(given.view(-1))
        for value, tensor in zip(parameters, tensors, strict=True):
            if value.layout is not torch.strided:
                self._objects[value] = tensor.detach().to(self.device)

    def call(self, callback: Callback) -> None:
        callback.run(self.__getitem__, self._objects)

    def release(self) -> None:
        self._objects.clear()
