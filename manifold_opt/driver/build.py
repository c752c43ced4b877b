"""From a user's problem to something that can run, by the fastest path that is right."""

import contextlib
import dataclasses
from collections.abc import Sequence
from types import CodeType
from typing import Any, NamedTuple

import torch

from ..compiler.backends.eager import Eager
from ..compiler.backends.replay import Replay
from ..compiler.cache import counters
from ..compiler.choose import back_end, takes_routines
from ..compiler.iteration import record_iteration
from ..compiler.passes import optimize
from ..compiler.recorder import Objection
from ..compiler.scan import ABRIDGED_LENGTH, abridged_scans
from ..compiler.translate import translate
from ..helpers.collection import without_collection
from ..helpers.frames import Line
from ..helpers.recent import Key
from ..helpers.slow_path import step_down, warn_user
from ..helpers.trees import largest_entry, leaves
from ..problem import Iterate, Problem
from ..problem.bound import BoundOracle, bound_to
from ..problem.differences import MAX_DIFFERENCED_ENTRIES, DifferencedOracle
from ..problem.functions import Hessian, LiveOracle, Oracle
from ..problem.recorded import EVALUATE, HESSIAN, PRECONDITION, RecordedOracle
from . import programs
from .arguments import Arguments, Captures
from .concessions import NUMPY, OUTSIDE_AUTOGRAD, UNFAITHFUL, Concessions, at, slow_paths
from .nets import Nets, missing_hessian
from .outer_loop import Inputs, OuterLoop
from .programs import Compiled
from .ready import Ready
from .task import Task
from .verdict import WRONG_GRADIENT, require_on_manifold

_DERIVED = Hessian.OF_COST, Hessian.OF_GRADIENT


class Findings(NamedTuple):
    """What the safety nets made of a recording. Other numbers or data may give others."""

    concessions: Concessions
    magnitude: float  # of the cost away from the start
    doubts_gradient: bool = False


def live_oracle(task: Task, arguments: Arguments, concessions: Concessions) -> LiveOracle:
    kind = DifferencedOracle if concessions.differenced_gradient else LiveOracle
    return kind(task.manifold, task.functions, arguments.values)


def build(
    task: Task,
    inputs: Inputs,
    arguments: Arguments,
    concessions: Concessions | None = None,
    said: Sequence[str] = (),
) -> Ready:
    """`said` are the warnings that this solve has given already."""
    require_on_manifold(task.manifold, inputs.start)
    # A graph is a great many live objects, which the collector would walk again and again.
    with torch.inference_mode(False), without_collection():
        return _Builder(task, inputs, arguments, concessions or Concessions(), said).build()


class _Builder:
    def __init__(
        self,
        task: Task,
        inputs: Inputs,
        arguments: Arguments,
        concessions: Concessions,
        said: Sequence[str],
    ) -> None:
        self._task, self._inputs, self._arguments = task, inputs, arguments
        self._concessions, self._said = concessions, list(said)
        self._live = live_oracle(task, arguments, Concessions())
        self._nets = Nets(task, self._live)
        self._oracle = RecordedOracle(inputs.start, arguments.tensors)
        self._recorder = self._oracle.recorder
        self._is_eager = task.options.backend == "eager"
        self._probe: Iterate | None = None

    def build(self) -> Ready:
        self._record()
        with self._recorder.undoing_writes:
            found = self._examine()
        ready = self._ready(found)
        if self._probe and ready.is_cost_recorded and not self._is_faithful(ready, self._probe):
            self._concede(in_python=True)
            ready = self._ready(found._replace(concessions=self._concessions))
        return ready

    def _concede(self, **changes: Any) -> None:
        self._concessions = dataclasses.replace(self._concessions, **changes)

    def _record(self) -> None:
        task, oracle, live = self._task, self._oracle, self._live
        if task.takes_numpy:
            oracle.leave_to_python(NUMPY._replace(line=code_line(task)), *self._names())
            return
        try:
            if not self._is_eager:
                oracle.record(live, task.hessian, task.preconditioned)
            elif task.options.check:
                with self._recorder.watching_for_cuts():
                    live.evaluate(self._inputs.start)
        except RuntimeError as error:
            # As .numpy() does, the cost may have refused a tensor that requires grad.
            if not (live.uses_autodiff and "requires grad" in str(error) and self._runs_plainly()):
                raise
            self._concede(differenced_gradient=True)
        if oracle.hessian_error:
            self._concede(differenced_hessian=missing_hessian(oracle.hessian_error))

    def _runs_plainly(self) -> bool:
        with contextlib.suppress(RuntimeError):
            self._live.cost(self._inputs.start)
            return True
        return False

    def _examine(self) -> Findings:
        """Refuse a random cost, and concede each derivative that differences refute."""
        task, live, nets, start = self._task, self._live, self._nets, self._inputs.start
        if self._recorder.random_draw:
            draws = [leaves(live.evaluate(start)) for _ in range(3)]
            if not all(all(map(torch.equal, draws[0], other)) for other in draws[1:]):
                raise random_cost(self._recorder.random_draw.line)
            self._concede(in_python=True)
        if self._concessions.differenced_gradient or not task.options.check:
            return Findings(self._concessions, 0)
        # Far from its start a long recurrence is often chaotic, and then costly to compare.
        has_long_scan = self._recorder.longest_scan > 2 * ABRIDGED_LENGTH
        if (probe := nets.away_from(start, nearby=has_long_scan)) is None:
            return Findings(self._concessions, 0)
        self._probe = probe
        if has_long_scan and self._is_sound_when_abridged(probe):
            return Findings(self._concessions, probe.cost.abs().item())
        if nets.is_random(probe):
            raise random_cost(code_line(task))
        if nets.is_constant(probe, start):
            warn_user(
                f"The cost{at(code_line(task))} seems not to depend on x, so every point solves "
                "it. Compute it from its first argument, or in mo.fit from the parameters.",
                RuntimeWarning,
            )
        elif self._can_trust_differences(not live.uses_autodiff) and nets.gradient_is_wrong(probe):
            if live.uses_autodiff and not live.has_custom_backward(start):
                self._concede(differenced_gradient=True)
            else:
                warn_user(WRONG_GRADIENT.format(live.gradient_source), RuntimeWarning)
                return Findings(self._concessions, probe.cost.abs().item(), doubts_gradient=True)
        elif not self._concessions.differenced_hessian:
            compare = self._can_trust_differences(task.hessian is not Hessian.OF_COST)
            self._concede(differenced_hessian=nets.hessian_fault(probe, compare=compare))
        return Findings(self._concessions, probe.cost.abs().item())

    def _is_sound_when_abridged(self, probe: Iterate) -> bool:
        """A fault in a scan's step shows in a few steps. Any doubt is settled at full length."""
        nets = self._nets
        is_derived = self._live.uses_autodiff and self._task.functions.hessian is Hessian.OF_COST
        if not (is_derived and largest_entry(probe.euclidean_gradient) > 0):
            return False
        compare = self._can_trust_differences(is_hand_written=False)
        with abridged_scans(), contextlib.suppress(Exception):
            short = nets.evaluate(probe.point)
            return bool(short.is_finite) and not (
                nets.is_random(short)
                or (compare and nets.gradient_is_wrong(short))
                or nets.hessian_fault(short, compare=compare)
            )
        return False

    def _can_trust_differences(self, is_hand_written: bool) -> bool:
        """In float32 they take a network's kinks for curvature, and count only given a doubt."""
        is_precise = leaves(self._inputs.start)[0].dtype == torch.float64
        return is_precise or is_hand_written or self._may_evade_autograd()

    def _may_evade_autograd(self) -> bool:
        return EVALUATE in self._oracle.objections or self._recorder.cut is not None

    def _names(self) -> list[str]:
        has_hessian = self._task.hessian not in (Hessian.UNUSED, Hessian.DIFFERENCES)
        return [EVALUATE, *[HESSIAN] * has_hessian, *[PRECONDITION] * self._task.preconditioned]

    def _apply(self, concessions: Concessions) -> Hessian:
        """Take from the oracle what has been conceded."""
        task, oracle, hessian = self._task, self._oracle, self._task.hessian
        if concessions.in_python:
            reason = self._recorder.random_draw or UNFAITHFUL._replace(line=code_line(task))
            oracle.leave_to_python(reason, *self._names())
        if concessions.differenced_gradient:
            earlier = self._recorder.first_objection
            line = (earlier.line if earlier else self._recorder.cut) or code_line(task)
            objection = Objection(*OUTSIDE_AUTOGRAD, line)
            entries = sum(leaf.numel() for leaf in leaves(self._inputs.start))
            if entries > MAX_DIFFERENCED_ENTRIES:
                raise ValueError(
                    f"The cost {objection.deed}{at(line)}, so autograd's gradient is wrong, and "
                    f"{entries:,} entries are too many for differences (the limit is "
                    f"{MAX_DIFFERENCED_ENTRIES:,}). {objection.remedy}"
                )
            untaped = [name for name in self._names() if name not in oracle.tapes]
            oracle.leave_to_python(objection, EVALUATE, *untaped)
        differenced = concessions.differenced_gradient and hessian in _DERIVED
        if differenced or concessions.differenced_hessian:
            oracle.drop_hessian()
            hessian = Hessian.DIFFERENCES
        oracle.forget_unless_taped()
        return hessian

    def _ready(self, found: Findings) -> Ready:
        task, oracle, concessions = self._task, self._oracle, found.concessions
        hessian = self._apply(concessions)
        asked_for_python = self._is_eager and not concessions.differenced_gradient
        objections = {} if asked_for_python else dict(oracle.objections)
        paths = slow_paths(concessions, objections, self._recorder.cut or code_line(task))
        if (line := self._recorder.unrolled_scan) and oracle.tapes:
            cause = (
                f"The scan at {line} meets an autograd.Function, no_grad, a derivative, or a "
                "write to what it has indexed by a tensor."
            )
            paths.append((f"{cause} Use plain torch ops.", "that loop is unrolled"))
        self._say(paths)
        captures = Captures.of(
            oracle.recorder, self._arguments, leaves(self._inputs.start)[0].device
        )
        compiled = None
        if not self._is_eager:
            key = Key(task.choices, oracle.structure, hessian)
            outcome = self._compiled(key, hessian, captures, concessions)
            if isinstance(outcome, Objection):
                cause = f"A method of {task.manifold} {outcome.deed}{at(outcome.line)}."
                paths.append((f"{cause} {outcome.remedy}", "the whole solve runs eagerly"))
                self._say(paths)
                objections = {"manifold": outcome}
            else:
                compiled = outcome
        eager_loop = self._outer_loop(BoundOracle(), hessian)
        ready = Ready(
            executable=compiled.executable if compiled else Eager(eager_loop, self._inputs),
            compiled=compiled,
            captures=captures if compiled else None,
            hessian=hessian,
            concessions=concessions,
            objections=objections,
            runs_python=bool(objections) or not compiled,
            is_cost_recorded=bool(compiled) and EVALUATE in oracle.tapes,
            may_evade_autograd=self._live.uses_autodiff and self._may_evade_autograd(),
            doubts_gradient=found.doubts_gradient,
            magnitude=found.magnitude,
            lines=oracle.recorder.lines,
            undoing_writes=self._recorder.undoing_writes,
            notes=[cause for cause, _ in paths if cause],
            said=self._said,
        )
        ready.report_step_downs(task.options.strict)
        return ready

    def _say(self, paths: list[tuple[str, str]]) -> None:
        step_down(paths, self._said, strict=self._task.options.strict)
        self._said += [cause for cause, _ in paths]

    def _compiled(
        self, key: Key, hessian: Hessian, captures: Captures, concessions: Concessions
    ) -> Compiled | Objection:
        task, oracle = self._task, self._oracle
        if (known := programs.compiled.get(key)) and known.suits(oracle.recorder.numbers):
            counters["memory_hits"] += 1
            return known
        recorded = record_iteration(self._outer_loop(oracle, hessian), self._inputs)
        if objection := recorded.recorder.objection:
            return objection
        outline = takes_routines(task.options.backend, leaves(self._inputs.start)[0].device)
        program = optimize(translate(recorded, oracle.recorder, outline=outline))
        examples = [*leaves(self._inputs), *captures.inputs(self._arguments)]
        with bound_to(live_oracle(task, self._arguments, concessions), self._inputs.start):
            executable = back_end(task.options.backend, program, examples, fuse=task.options.fuse)
        if executable.was_compiled:
            programs.note_compilation(task, oracle, examples[0].dtype)
        compiled = Compiled(key, program, executable)
        # What stopped a C compiler may be mended before the next call.
        if task.choices and not (isinstance(executable, Replay) and executable.step_downs):
            programs.compiled.put(key, compiled)
        return compiled

    def _outer_loop(self, oracle: Oracle, hessian: Hessian) -> OuterLoop:
        problem = Problem(self._task.manifold, oracle, hessian, self._task.preconditioned)
        return OuterLoop(problem, self._task.method, leaves(self._inputs.start)[0])

    def _is_faithful(self, ready: Ready, probe: Iterate) -> bool:
        """Whether the program gives the cost and the gradient's norm that eager torch does."""
        assert ready.captures is not None
        no_steps = self._inputs.settings.clone()
        no_steps[0] = 0
        point = [leaf.contiguous() for leaf in leaves(probe.point)]
        with bound_to(self._live, probe.point):
            run = ready.executable.start(
                [*point, no_steps, *ready.captures.inputs(self._arguments)]
            )
            try:
                cost, gradient_norm, *_ = run.advance(0)[0]
            finally:
                run.close()
        steepness = self._task.manifold.norm(probe.point, probe.euclidean_gradient).item()
        with self._recorder.undoing_writes:
            return self._nets.agrees(probe, steepness, cost, gradient_norm)


def code_line(task: Task) -> Line | None:
    code = task.cost_code
    return Line(code.co_filename, code.co_firstlineno) if isinstance(code, CodeType) else None


def random_cost(line: Line | None) -> ValueError:
    return ValueError(
        f"The cost{at(line)} is random: it gives different values at one point, and this solver "
        "needs them to be equal. Draw the numbers once, outside it, and turn off dropout with "
        "model.eval()."
    )
