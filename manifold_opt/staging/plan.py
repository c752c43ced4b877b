"""What staging gives: an immutable `Plan`, which the driver can run on any instance that it suits.

stage.py makes one from a recording, and cache.py from an earlier one.
"""

import contextlib
import functools
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field

import torch

from ..compiler import Captures, Compiled, Executable, Instances, Run
from ..helpers.diagnostics import Diagnostic
from ..helpers.frames import Line
from ..helpers.matmul_precision import Mode, modes_set_aside, users_mode
from ..helpers.trees import leaves
from ..problem.functions import Arguments, Hessian, Oracle
from .branches import Reporting
from .task import Faults, Instance


@dataclass(frozen=True, eq=False, kw_only=True)
class Plan:
    executable: Executable
    compiled: Compiled | None  # None on the eager back end, and then so are `captures`
    captures: Captures | None
    recorded_for: Arguments
    hessian: Hessian
    magnitude: float  # of the cost away from the start, or 0
    faults: Faults = field(default_factory=dict)
    found: tuple[Diagnostic, ...] = ()  # by staging, where `diagnostics` adds the back end's
    in_python: tuple[Diagnostic, ...] = ()  # those of `found` that keep a function in Python
    is_cost_recorded: bool = True
    linear_solver: str | None = None
    is_provisional: bool = False  # as in `Task`
    unforeseen: Diagnostic | None = None  # for a minibatch that takes a branch with no tape
    may_evade_autograd: bool = False
    is_random: bool = False  # whether the cost may give other values at the same point
    generators: tuple[torch.Generator, ...] = ()  # that the recording draws from
    lines: Sequence[Line | None] = ()  # of the recording's sites
    undoing_writes: AbstractContextManager[object] = field(default_factory=contextlib.nullcontext)
    instances: Instances | None = None  # if `executable` runs a whole batch
    mode: Mode = field(default_factory=users_mode)  # which tapes and captured graphs keep

    @property
    def diagnostics(self) -> tuple[Diagnostic, ...]:
        """A back end may fall back at any start, and then has more."""
        return *self.found, *[each.located(self.lines) for each in self.executable.diagnostics]

    @property
    def runs_python(self) -> bool:
        return bool(self.in_python or self.unforeseen) or self.compiled is None

    def reporting(self, live: Oracle, note: Callable[[list[Diagnostic]], None]) -> Oracle:
        """The oracle to bind for a run. It notes the slow path that only the run can find."""
        if (why := self.unforeseen) is None:
            return live
        return Reporting(live, functools.partial(note, [why]))

    @property
    def wrong_gradient(self) -> Diagnostic | None:
        for each in reversed(self.found):
            if each.code == "wrong_gradient":
                return each
        return None

    def suits(self, arguments: Arguments, *, but_for_branches: bool = False) -> bool:
        """Whether a recording on these would give the same program."""
        if self.compiled and not arguments.differs_only_in_tensors_from(self.recorded_for):
            return False
        return self.suits_tensors(arguments.tensors, but_for_branches=but_for_branches)

    def suits_tensors(self, tensors: list[torch.Tensor], *, but_for_branches: bool = False) -> bool:
        """As `suits`, for the tensors of arguments that are alike in all else."""
        if self.compiled is None or self.captures is None:
            return True
        mode = self.mode
        if mode.dtype != torch.get_default_dtype() or mode.thread != modes_set_aside():
            return False
        # Reading the precision of products would add a twentieth to a small solve.
        if self.compiled.has_float32 and mode != users_mode():
            return False
        if self.compiled.program.constants and not self.compiled.has_same_constants:
            return False
        if not self.captures.still_hold(tensors):
            return False
        is_exempt = but_for_branches or not self.captures.conditions
        return is_exempt or self.captures.meet_conditions(tensors)

    def release_memory(self) -> None:
        """Between runs, so that a large model's activations are never held twice."""
        if self.compiled:
            self.compiled.release_large_workspaces()

    def start(self, instance: Instance) -> Run:
        return self.executable.start(self.inputs(instance))

    def inputs(self, instance: Instance) -> list[torch.Tensor]:
        return [*leaves(instance.inputs), *self.data(instance.arguments.tensors)]

    def data(self, tensors: list[torch.Tensor]) -> list[torch.Tensor]:
        """The inputs that the user's functions read, given the tensors among their arguments."""
        return self.captures.inputs(tensors) if self.captures else []
