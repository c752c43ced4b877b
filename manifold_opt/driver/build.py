"""From a user's problem to something that can run, by the fastest path that is right."""

from collections import OrderedDict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from threading import Lock

import torch

from ..compiler.backends.eager import Eager
from ..compiler.backends.interface import Executable
from ..compiler.backends.replay import Replay
from ..compiler.cache import counters
from ..compiler.choose import back_end
from ..compiler.iteration import record_iteration
from ..compiler.passes import optimize
from ..compiler.program import Program
from ..compiler.recorder import Objection
from ..compiler.translate import translate
from ..helpers.frames import Line
from ..helpers.slow_path import Notes
from ..helpers.trees import leaves
from ..manifolds import Manifold
from ..problem import Problem
from ..problem.functions import Functions, Hessian, LiveOracle, Oracle
from ..problem.recorded import RecordedOracle
from .arguments import Arguments, Captures
from .blockers import blockers_of
from .method import Method
from .options import Options
from .outer_loop import Inputs, OuterLoop

_MAX_PROGRAMS = 64


@dataclass(frozen=True)
class Task:
    """All of a solve that a call of its compiled form does not change."""

    manifold: Manifold
    functions: Functions
    method: Method
    uses_hessian: bool
    options: Options


@dataclass
class Build:
    executable: Executable
    hessian: Hessian
    notes: Notes
    program: Program | None = None  # these three are absent if the user's Python runs on each step
    captures: Captures | None = None
    lines: Sequence[Line | None] = ()
    objection: Objection | None = None
    _reported: int = 0

    def report_step_downs(self, strict: bool) -> None:
        for cause, consequence, hindrances in self.executable.step_downs[self._reported :]:
            details = [f" {blocker}" for blocker in blockers_of(hindrances, self.lines)]
            self.notes.step_down(cause + "".join(details), consequence, strict=strict)
            self._reported += 1


_programs: OrderedDict[Hashable, tuple[Program, Executable]] = OrderedDict()
_lock = Lock()


def build(task: Task, inputs: Inputs, arguments: Arguments, said: Sequence[str] = ()) -> Build:
    """`said` are the warnings that this solve has given already."""
    with torch.inference_mode(False):
        return _Builder(task, inputs, arguments, said).build()


class _Builder:
    def __init__(
        self, task: Task, inputs: Inputs, arguments: Arguments, said: Sequence[str]
    ) -> None:
        self._task, self._inputs, self._arguments = task, inputs, arguments
        self._like = leaves(inputs.start)[0]
        self._live = LiveOracle(task.manifold, task.functions, arguments.values)
        self._hessian = task.functions.hessian if task.uses_hessian else Hessian.UNUSED
        self._preconditioned = task.functions.preconditioner is not None
        self._notes = Notes(said)

    def build(self) -> Build:
        if self._task.options.backend == "eager":
            return self._eager()
        tensors = self._arguments.tensors
        oracle = RecordedOracle(
            self._live, self._inputs.start, tensors, self._hessian, self._preconditioned
        )
        recorder = oracle.recorder
        if oracle.hessian_error:
            self._hessian = Hessian.DIFFERENCES
            self._step_down(
                f"Autodiff cannot give the Hessian ({oracle.hessian_error}). Pass hess=, or "
                "hess='differences'.",
                "the solver takes differences of the gradient",
            )
        if objection := recorder.objection or recorder.random_draw:
            return self._eager_because(objection, "Your function")
        captures = Captures(recorder, len(tensors), self._like.device)
        compiled = self._compiled(oracle, captures)
        if isinstance(compiled, Objection):
            return self._eager_because(compiled, f"A method of {self._task.manifold}")
        program, executable = compiled
        ready = Build(executable, self._hessian, self._notes, program, captures, recorder.lines)
        ready.report_step_downs(self._task.options.strict)
        return ready

    def _compiled(
        self, oracle: RecordedOracle, captures: Captures
    ) -> tuple[Program, Executable] | Objection:
        task, options, numbers = self._task, self._task.options, oracle.recorder.numbers
        geometry = task.manifold._cache_key()
        choices = type(task.method), options.backend, options.fuse, self._hessian
        key = geometry, choices, oracle.structure
        with _lock:
            known = _programs.pop(key, None)
            if known and all(
                float(numbers[i]).hex() == n for i, n in known[0].baked_numbers.items()
            ):
                _programs[key] = known
                counters["memory_hits"] += 1
                return known
        recorded = record_iteration(self._outer_loop(oracle), self._inputs)
        if objection := recorded.recorder.objection:
            return objection
        program = optimize(translate(recorded, oracle.recorder))
        examples = [*leaves(self._inputs), *captures.inputs(self._arguments)]
        executable = back_end(options.backend, program, examples, fuse=options.fuse)
        # What stopped a C compiler may be mended before the next call.
        if geometry is not None and not (isinstance(executable, Replay) and executable.step_downs):
            with _lock:
                _programs[key] = program, executable
                if len(_programs) > _MAX_PROGRAMS:
                    _programs.popitem(last=False)
        return program, executable

    def _outer_loop(self, oracle: Oracle) -> OuterLoop:
        problem = Problem(self._task.manifold, oracle, self._hessian, self._preconditioned)
        return OuterLoop(problem, self._task.method, self._like)

    def _eager(self, objection: Objection | None = None) -> Build:
        executable = Eager(self._outer_loop(self._live), self._inputs)
        return Build(executable, self._hessian, self._notes, objection=objection)

    def _eager_because(self, objection: Objection, culprit: str) -> Build:
        where = f" at {objection.line}" if objection.line else ""
        self._step_down(
            f"{culprit} {objection.deed}{where}, so the solve cannot be compiled. "
            f"{objection.remedy}",
            "it runs eagerly, with Python on each step",
        )
        return self._eager(objection)

    def _step_down(self, cause: str, consequence: str) -> None:
        self._notes.step_down(cause, consequence, strict=self._task.options.strict)
