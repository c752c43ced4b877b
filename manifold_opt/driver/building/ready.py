"""A solve that can run."""

import contextlib
from collections.abc import Hashable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field

from ...compiler import Executable, Instances, Objection, Run
from ...helpers.frames import Line
from ...helpers.matmul_precision import Mode, users_mode
from ...helpers.slow_path import step_down
from ...helpers.trees import leaves
from ...problem.functions import Hessian
from ..blockers import blockers_of
from ..calls.arguments import Arguments
from ..outer_loop import Inputs
from ..safety.concessions import Concessions
from .captures import Captures
from .programs import Compiled


@dataclass(kw_only=True)
class Ready:
    executable: Executable
    compiled: Compiled | None  # None on the eager back end
    captures: Captures | None  # None if nothing of the user's was recorded
    hessian: Hessian
    concessions: Concessions = field(default_factory=Concessions)
    objections: dict[str, Objection] = field(default_factory=dict)
    runs_python: bool = False
    is_cost_recorded: bool = True
    may_evade_autograd: bool = False
    doubts_gradient: bool = False
    magnitude: float = 0
    lines: Sequence[Line | None] = ()
    undoing_writes: AbstractContextManager[object] = field(default_factory=contextlib.nullcontext)
    notes: list[str] = field(default_factory=list)
    said: Sequence[str] = ()
    # With a DataLoader: the programs that take one step, by the layout of the batch.
    steps: dict[Hashable, tuple[Arguments, "Ready"]] = field(default_factory=dict)
    batched: Executable | None = None
    instances: Instances | None = None  # of `batched`
    mode: Mode = field(default_factory=users_mode)  # which a captured graph keeps
    _reported: int = 0

    @property
    def whole(self) -> Executable:
        """What runs the whole call."""
        return self.batched or self.executable

    def suits(self, arguments: Arguments, recorded_for: Arguments) -> bool:
        if self.captures is None:
            return True
        # Reading the mode would add a twentieth to a small solve.
        if self.compiled and self.compiled.has_float32 and self.mode != users_mode():
            return False
        is_alike = arguments.differs_only_in_tensors_from(recorded_for)
        return is_alike and self.captures.still_hold(arguments)

    def start(self, inputs: Inputs, arguments: Arguments) -> Run:
        data = self.captures.inputs(arguments) if self.captures else []
        return self.whole.start([*leaves(inputs), *data])

    def report_step_downs(self, strict: bool) -> None:
        """Those of the back end, which may add one on any start."""
        if len(self.whole.step_downs) == self._reported:
            return
        paths = [
            (" ".join([cause, *map(str, blockers_of(hindrances, self.lines))]), consequence)
            for cause, consequence, hindrances in self.whole.step_downs[self._reported :]
        ]
        step_down(paths, self.said, strict=strict)
        self.notes += [cause for cause, _ in paths]
        self._reported += len(paths)
