"""A program as a library, and one solve by it."""

import weakref
from collections.abc import Callable, Sequence

import numpy
import torch
from numpy.typing import NDArray
from torch import Tensor

from ...helpers.trees import Tree, leaves
from .. import cache
from ..ir.program import Program
from ..ir.sharing import share_products
from ..runtime.interface import Summary
from .plan import NativePlan
from .source import OUT_OF_FUEL, PAUSED, c_source, tables
from .states import PackedState, StateLayout, to_tensors
from .target import this_cpu
from .threads import thread_count
from .toolchain import Library
from .workspace import ROWS_LOGGED, RUNNING, THREADS, NativeWorkspace

_LARGE_STATE = 2**27  # bytes


class Native:
    name = "native"

    def __init__(self, program: Program) -> None:
        self.program = program
        share_products(program)
        self.plan = NativePlan(program, this_cpu()._replace(fixes_rounding=program.has_ranks))
        self.layout = StateLayout.of(self.plan, program)
        self._source = c_source(self.plan)
        self._tables = tables(self.plan)
        self.library = Library(self._source, self.plan.target)
        self.was_compiled, trouble = self.library.was_compiled, self.library.cache_trouble
        self.diagnostics = [cache.unusable(trouble)] if trouble else []
        self.held_bytes = self.plan.workspace_bytes
        self.idle: list[NativeWorkspace] = []

    def start(self, inputs: Sequence[Tensor]) -> "NativeRun":
        return NativeRun(self, inputs)

    def borrow(self) -> NativeWorkspace:
        try:
            return self.idle.pop()
        except IndexError:
            return NativeWorkspace(self.program, self.plan, self._tables)

    def give_back(self, workspace: NativeWorkspace) -> None:
        workspace.hold(())
        self.idle.append(workspace)

    def summary(self) -> Summary:
        plan = self.plan
        return Summary(plan.torch_calls, len(plan.kernels), plan.workspace_bytes, self._source)


class NativeRun:
    def __init__(self, native: Native, inputs: Sequence[Tensor]) -> None:
        workspace = native.borrow()
        workspace.begin([*inputs, *native.program.constants])
        self._native, self._workspace, self._machine = native, workspace, workspace.machine
        self.arrays: Tree = workspace.outputs  # NumPy's views, which hold until it is closed
        self._lent: list[weakref.ref[PackedState]] = []

    def restart(self, inputs_for: Callable[[Tree], Sequence[Tensor]]) -> None:
        self._take_back()
        native, memory = self._native, self._workspace.state
        state = native.layout.read(memory, native.layout.positions, native.plan.is_table)
        self._workspace.begin([*inputs_for(state), *native.program.constants])

    def advance(self, steps: int) -> Tensor:
        self.take(steps)
        return self._drain()

    def take(self, steps: int) -> None:
        """As `advance`, but it leaves the rows undelivered."""
        if self._lent:
            self._take_back()
        advance, machine = self._native.library.advance, self._machine
        if self._native.plan.has_parts:
            machine[THREADS] = thread_count()
        code = advance(machine, steps)
        while code != PAUSED:
            if code != OUT_OF_FUEL:
                self._workspace.call(code)
            code = advance(machine, -1)

    def log(self) -> NDArray[numpy.generic]:
        """A copy of the undelivered rows."""
        return self._workspace.log[: self._machine[ROWS_LOGGED]].copy()

    def undelivered_rows(self) -> list[Tensor]:
        return [self._drain()] if self._machine[ROWS_LOGGED] else []

    def _drain(self) -> Tensor:
        rows, self._machine[ROWS_LOGGED] = self.log(), 0
        return torch.from_numpy(rows)

    def running(self) -> bool:
        return bool(self._machine[RUNNING])

    def outputs(self) -> Tree:
        return to_tensors(self.arrays)

    def views(self) -> list[Tensor]:
        """The outputs that lie in the workspace. They hold only until the run is closed."""
        first = len(self._native.program.overwritten)
        return list(map(torch.from_numpy, leaves(self.arrays)[first:]))

    def snapshot(self) -> PackedState:
        """A state that is most of a large workspace, as the pairs of L-BFGS are, is not copied."""
        native, memory = self._native, self._workspace.state
        if memory.size < _LARGE_STATE or 2 * memory.size < native.held_bytes:
            return PackedState(native.layout, memory.copy())
        self._lent.append(weakref.ref(lent := PackedState(native.layout, memory)))
        return lent

    def _take_back(self) -> None:
        while self._lent:
            if lent := self._lent[-1]():
                lent.memory = lent.memory.copy()
            self._lent.pop()

    def load(self, state: Tree, running: Tensor) -> None:
        self._take_back()
        self._native.layout.write(self._workspace.state, state, running)
        self._machine[RUNNING] = bool(running)
        self._workspace.forget_last_step()

    def close(self) -> None:
        if self._lent and any(lent() for lent in self._lent):
            self._workspace.hold(())  # its memory now belongs to the snapshot
        else:
            self._native.give_back(self._workspace)
