"""From a user's problem to something that can run, by the fastest path that is right."""

from collections import OrderedDict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from threading import Lock

import torch

from ..compiler.backends.eager import Eager
from ..compiler.backends.interface import Executable
from ..compiler.backends.replay import Replay
from ..compiler.cache import counters
from ..compiler.iteration import record_iteration
from ..compiler.native import Native, ToolchainError
from ..compiler.passes import optimize
from ..compiler.program import Program
from ..compiler.recorder import Objection
from ..compiler.translate import translate
from ..helpers.frames import Line
from ..helpers.slow_path import step_down
from ..helpers.trees import leaves
from ..manifolds import Manifold
from ..problem import Problem
from ..problem.functions import Functions, Hessian, LiveOracle, Oracle
from ..problem.recorded import RecordedOracle
from .arguments import Arguments, Captures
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
    captures: Captures | None = None  # None if the user's Python runs on each step
    lines: Sequence[Line | None] = ()
    notes: list[str] = field(default_factory=list)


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
        self._task, self._inputs, self._arguments, self._said = task, inputs, arguments, said
        self._like = leaves(inputs.start)[0]
        self._live = LiveOracle(task.manifold, task.functions, arguments.values)
        self._hessian = task.functions.hessian if task.uses_hessian else Hessian.UNUSED
        self._preconditioned = task.functions.preconditioner is not None
        self._notes: list[str] = []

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
        executable = self._compiled(oracle)
        if isinstance(executable, Objection):
            return self._eager_because(executable, f"A method of {self._task.manifold}")
        captures = Captures(recorder, len(tensors))
        return Build(executable, self._hessian, captures, recorder.lines, self._notes)

    def _compiled(self, oracle: RecordedOracle) -> Executable | Objection:
        task, numbers = self._task, oracle.recorder.numbers
        geometry = task.manifold._cache_key()
        key = geometry, type(task.method), task.options.backend, self._hessian, oracle.structure
        with _lock:
            known = _programs.pop(key, None)
            if known and all(
                float(numbers[i]).hex() == n for i, n in known[0].baked_numbers.items()
            ):
                _programs[key] = known
                counters["memory_hits"] += 1
                return known[1]
        recorded = record_iteration(self._outer_loop(oracle), self._inputs)
        if objection := recorded.recorder.objection:
            return objection
        program = optimize(translate(recorded, oracle.recorder))
        try:
            executable = self._back_end(program)
        except ToolchainError as error:
            self._step_down(str(error), "the solve runs on the replay back end")
            return Replay(program)
        if geometry is not None:
            with _lock:
                _programs[key] = program, executable
                if len(_programs) > _MAX_PROGRAMS:
                    _programs.popitem(last=False)
        return executable

    def _back_end(self, program: Program) -> Executable:
        wanted = self._task.options.backend
        values = (*program.body.parameters, *(v for n in program.body.walk() for v in n.outputs))
        elsewhere = next((value.device for value in values if value.device.type != "cpu"), None)
        if wanted == "native" and elsewhere:
            raise ValueError(
                "The native back end runs on the CPU, but the problem has a tensor on "
                f"{elsewhere}. Leave backend at 'auto'."
            )
        return Replay(program) if wanted == "replay" or elsewhere else Native(program)

    def _outer_loop(self, oracle: Oracle) -> OuterLoop:
        problem = Problem(self._task.manifold, oracle, self._hessian, self._preconditioned)
        return OuterLoop(problem, self._task.method, self._like)

    def _eager(self) -> Build:
        executable = Eager(self._outer_loop(self._live), self._inputs)
        return Build(executable, self._hessian, notes=self._notes)

    def _eager_because(self, objection: Objection, culprit: str) -> Build:
        where = f" at {objection.line}" if objection.line else ""
        self._step_down(
            f"{culprit} {objection.deed}{where}, so the solve cannot be compiled. "
            f"{objection.remedy}",
            "it runs eagerly, with Python on each step",
        )
        return self._eager()

    def _step_down(self, cause: str, consequence: str) -> None:
        if cause not in self._said:
            step_down(cause, consequence, strict=self._task.options.strict)
        self._notes.append(cause)
