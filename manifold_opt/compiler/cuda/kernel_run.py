"""The `cuda_kernel` back end: it launches the kernel of a plan, and reads what that has saved."""

import ctypes
from collections.abc import Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor

from ..ir.program import Value
from ..loops.arrays import Array
from ..runtime.interface import Summary
from .driver import Argument, Module, current_stream, kernel_parameters
from .kernel_plan import CODE_BITS, THREADS_PER_PROCESSOR, KernelPlan, StatusField
from .lowering import most_steps
from .runs import DeviceRun, LaunchBudget, raise_failure

_MAX_WORKSPACE_BYTES = 2**30


class OneKernel:
    name = KernelPlan.name
    held_bytes = 0  # a solve's memory goes back to torch when it ends

    def __init__(self, plan: KernelPlan) -> None:
        self.plan, device = plan, plan.program.device
        self.module = Module(plan.source, plan.target, device)
        self.was_compiled, self.diagnostics = self.module.was_compiled, self.module.diagnostics
        self.kernel = self.module.function("solve")
        self.size = plan.instances.size if plan.instances else 1
        self.threads = plan.target.threads * plan.teams_per_block
        processors = torch.cuda.get_device_properties(device).multi_processor_count
        self.blocks = min(
            -(-self.size // plan.teams_per_block),
            processors * THREADS_PER_PROCESSOR // self.threads,
            max(
                1,
                _MAX_WORKSPACE_BYTES // max(1, plan.memory.workspace_bytes * plan.teams_per_block),
            ),
        )
        entries = self.size * plan.state[plan.program.log_row].window.size * plan.logs
        self.max_steps = most_steps(entries)
        self.launch_budget = LaunchBudget(self.max_steps)

    def start(self, inputs: Sequence[Tensor]) -> "_KernelRun":
        with torch.cuda.device(self.plan.program.device), torch.inference_mode(False):
            return _KernelRun(self, inputs)

    def summary(self) -> Summary:
        summary, teams = self.plan.summary(), self.blocks * self.plan.teams_per_block
        others = (teams - 1) * self.plan.memory.workspace_bytes
        return summary._replace(workspace_bytes=summary.workspace_bytes + others)


class _KernelRun(DeviceRun):
    def __init__(self, owner: OneKernel, inputs: Sequence[Tensor]) -> None:
        plan, device = owner.plan, owner.plan.program.device
        super().__init__(plan.program, owner.launch_budget, plan.checks)
        self._owner, self._plan = owner, plan
        self._saved = {
            dtype: torch.zeros((owner.size, size), dtype=dtype, device=device)
            for dtype, size in plan.memory.saved_sizes.items()
        }
        row = plan.state[plan.program.log_row]
        log_shape = owner.size * plan.logs, owner.max_steps + 1, *row.shape
        self._log = torch.empty(log_shape, dtype=row.dtype, device=device)
        self._counts = torch.empty(len(StatusField), dtype=torch.int64, device=device)
        size = owner.blocks * plan.teams_per_block * plan.memory.workspace_bytes
        workspace = torch.empty(size, dtype=torch.uint8, device=device)
        parameters = plan.prologue(inputs)
        self._objects: dict[Value, Any] = dict(
            zip(plan.program.body.parameters, parameters, strict=True)
        )
        for call in plan.bindings:
            call.run(
                lambda x: self._field(x) if isinstance(x, Array) else self._objects[x],
                self._objects,
            )
        self._tensors = [self._counts, workspace, self._log, *self._saved.values()]
        self._tensors += [parameters[position] for position in plan.memory.parameters]

    def _field(self, array: Array) -> Tensor:
        """With a leading axis of instances."""
        first = self._plan.memory.saved_offsets[array.buffer]
        rows = self._saved[array.dtype][:, first : first + array.buffer.size]
        return rows.view(len(rows), *array.shape)

    def _leaf(self, position: int | None) -> Tensor:
        rows = self._field(self._plan.running if position is None else self._plan.state[position])
        return rows if self._plan.instances else rows[0]

    def _clear_status(self) -> None:
        self._counts.zero_()
        if self._plan.instances and self._plan.logs:
            self._field(self._plan.taken).fill_(-1)  # which an instance that has ended leaves

    def _launch(self, budget: int) -> None:
        owner, cuda = self._owner, self._owner.module.cuda
        numbers = budget, owner.size, self._log.stride(0)
        arguments: list[Argument] = [(number, ctypes.c_longlong) for number in numbers]
        arguments += [(tensor.data_ptr(), ctypes.c_void_p) for tensor in self._tensors]
        shape, stream = (
            (owner.blocks, 1, 1, owner.threads, 1, 1),
            current_stream(cuda, self._log.device),
        )
        cuda.cuLaunchKernel(owner.kernel, *shape, 0, stream, kernel_parameters(arguments), 0)

    def _status(self) -> tuple[int, bool, int]:
        counts = self._counts.tolist()
        return counts[StatusField.ROWS], bool(counts[StatusField.RUNNING]), counts[StatusField.HALT]

    def _rows(self, first: int, end: int) -> Tensor:
        rows = self._log[:, first:end].transpose(0, 1)
        if self._plan.instances is None:
            return rows[:, 0].clone()
        if not self._plan.logs:
            return rows
        # An instance that has ended repeats its last row.
        is_logged = torch.arange(first, first + len(rows), device=rows.device)[:, None]
        is_logged = is_logged <= self._field(self._plan.taken)
        return rows.where(is_logged[..., None], self._leaf(self._program.log_row)).contiguous()

    def _raise(self, halt: int) -> NoReturn:
        instance, code = divmod(halt, 2**CODE_BITS)
        raise_failure(code, self._plan.checks, lambda array: self._field(array)[instance])

    def close(self) -> None:
        pass
