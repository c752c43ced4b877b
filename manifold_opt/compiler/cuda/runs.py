"""What a solve on a GPU does between launches, be they of one kernel or of a graph."""

import abc
import time
from collections.abc import Callable, Sequence
from typing import NoReturn

import torch
from torch import Tensor

from ...helpers.trees import Tree, leaves, map_leaves
from ..ir.evaluate import evaluator
from ..ir.program import Program
from ..loops.arrays import Array
from ..runtime.interface import Copied
from . import teams
from .lowering import Check
from .phases import OVERRUN

SECONDS_PER_LAUNCH = 0.25  # the host cannot see Ctrl-C until a launch ends
_MAX_OPENING_STEPS = 64


class LaunchBudget:
    """How many steps one launch may take. Later steps may be slower, so it at most doubles."""

    def __init__(self, most: int) -> None:
        self.steps, self._most = 1, most

    def begin(self) -> None:
        """Other data may make the steps of a new solve far slower than those of the last."""
        self.steps = min(self.steps, _MAX_OPENING_STEPS)

    def note(self, taken: int, seconds: float) -> None:
        if taken:
            affordable = SECONDS_PER_LAUNCH * taken / max(seconds, 1e-9)
            self.steps = int(max(1, min(affordable, max(self.steps, 2 * taken), self._most)))


class DeviceRun(abc.ABC):
    def __init__(
        self, program: Program, launch_budget: LaunchBudget, checks: Sequence[Check]
    ) -> None:
        # A function that cannot fail has nothing to report, so the host need not wait for it.
        self._is_asynchronous = program.is_function and not checks
        self._program, self._launch_budget = program, launch_budget
        launch_budget.begin()
        self._first_row = 0  # of the log that is still to be delivered
        self._running, self._is_advancing = True, False

    @abc.abstractmethod
    def _clear_status(self) -> None: ...

    @abc.abstractmethod
    def _launch(self, budget: int) -> None: ...

    @abc.abstractmethod
    def _status(self) -> tuple[int, bool, int]:
        """The rows in the log, whether it is running, and the code of a failure. This syncs."""

    @abc.abstractmethod
    def _rows(self, first: int, end: int) -> Tensor:
        """Row 0 is that of the state before the launch."""

    @abc.abstractmethod
    def _raise(self, halt: int) -> NoReturn: ...

    @abc.abstractmethod
    def _leaf(self, position: int | None) -> Tensor:
        """The memory of a leaf of the state, or of the flag to go on."""

    def advance(self, steps: int) -> Tensor:
        began = time.perf_counter()
        with torch.cuda.device(self._program.device):
            self._clear_status()  # Ctrl-C before the launch must not find the last one's
            self._is_advancing = True
            self._launch(min(steps, self._launch_budget.steps))
            if self._is_asynchronous:
                self._running = self._is_advancing = False
                return self._rows(0, 0)
            count, self._running, halt = self._status()
        if halt:
            self._raise(halt)
        self._launch_budget.note(max(count - 1, 0), time.perf_counter() - began)
        rows = self._rows(self._first_row, count)
        self._is_advancing, self._first_row = False, 1
        return rows

    def undelivered_rows(self) -> list[Tensor]:
        count = self._status()[0] if self._is_advancing else 0
        return [self._rows(self._first_row, count)] if count else []

    def running(self) -> bool:
        return self._running

    def outputs(self) -> Tree:
        return map_leaves(self._copy, self._program.outputs)

    def snapshot(self) -> Copied:
        return Copied(map_leaves(self._copy, self._program.state))

    def load(self, state: Tree, running: Tensor) -> None:
        self._leaf(None).copy_(running)
        for position, tensor in enumerate(leaves(state)):
            self._leaf(position).copy_(tensor)
        self._running = bool(running.any())

    def _copy(self, position: int) -> Tensor:
        return self._leaf(position).clone(memory_format=torch.contiguous_format)


def raise_failure(
    code: int, checks: Sequence[Check], tensor: Callable[[Array], Tensor]
) -> NoReturn:
    if code != OVERRUN:
        node, kept = checks[code - OVERRUN - 1]
        evaluator(node)(True, *map(tensor, kept))
    raise RuntimeError(
        f"A loop on the device was stopped after {teams.MAX_TRIPS:,} trips, since the host cannot "
        "interrupt it. Lower the solver's limit on inner steps."
    )
