"""From a user's problem to something that can run, by the fastest path that is right."""

import contextlib
import dataclasses
from collections.abc import Sequence
from typing import Any

import torch

from ...compiler import (
    Eager,
    Objection,
    Replay,
    back_end,
    counters,
    forgive_failures,
    optimize,
    record_iteration,
    runs_natively,
    translate,
)
from ...helpers.collection import without_collection
from ...helpers.matmul_precision import users_mode
from ...helpers.recent import Key
from ...helpers.slow_path import step_down
from ...helpers.trees import leaves, map_leaves
from ...manifolds.foreign import wrapped_part
from ...problem import Iterate, Needs, Problem
from ...problem.bound import BoundOracle, bound_to
from ...problem.differences import MAX_DIFFERENCED_ENTRIES
from ...problem.functions import EVALUATE, HESSIAN, PULL, PUSH, VALUES, Hessian, Oracle
from ...problem.recorded import RecordedOracle
from ...problem.shared import SharedOracle
from ..batches.spreading import spread
from ..calls.call import Call, first_minibatch, live_oracle
from ..calls.starting_point import require_on_manifold
from ..outer_loop import OuterLoop
from ..safety.before_solve import Examination, Findings, may_evade_autograd
from ..safety.comparisons import Nets, missing_hessian
from ..safety.concessions import NUMPY, OUTSIDE_AUTOGRAD, UNFAITHFUL, Concessions, at, slow_paths
from ..settings import pack
from ..task import Task
from . import programs
from .captures import Captures
from .programs import Compiled
from .ready import Ready

_DERIVED = Hessian.OF_COST, Hessian.OF_GRADIENT


def build(
    task: Task, call: Call, concessions: Concessions | None = None, said: Sequence[str] = ()
) -> Ready:
    """`said` are the warnings that this solve has given already."""
    require_on_manifold(task.manifold, call.inputs.start)
    # A graph is a great many live objects, which the collector would walk again and again.
    with torch.inference_mode(False), without_collection():
        return spread(call, _Builder(task, call, concessions or Concessions(), said).build())


class _Builder:
    def __init__(
        self, task: Task, call: Call, concessions: Concessions, said: Sequence[str]
    ) -> None:
        self._task, self._call, self._start = task, call, call.inputs.start
        self._concessions, self._said = concessions, list(said)
        self._names = task.function_names
        self._live = self._examined = live_oracle(task, call, Concessions())
        self._batch = first_minibatch(task, call)
        if self._batch is not None:
            self._examined = self._live.on_batch(self._batch)
        self._oracle = RecordedOracle(self._start, call.arguments.tensors, self._live)
        self._recorder = self._oracle.recorder
        self._wrapped = wrapped_part(task.manifold)
        self._is_eager = task.options.backend == "eager" or self._wrapped is not None

    def build(self) -> Ready:
        self._record()
        examination = Examination(self._task, self._start, self._examined, self._oracle)
        with self._recorder.undoing_writes:
            found = examination.findings(self._concessions)
        ready = self._ready(found)
        if found.probe and ready.is_cost_recorded and not self._is_faithful(ready, found.probe):
            in_python = dataclasses.replace(found.concessions, in_python=True)
            ready = self._ready(found._replace(concessions=in_python))
        return ready

    def _concede(self, **changes: Any) -> None:
        self._concessions = dataclasses.replace(self._concessions, **changes)

    def _record(self) -> None:
        task, oracle, live = self._task, self._oracle, self._live
        needs_curvature = task.hessian is not Hessian.RIEMANNIAN or task.functions.has_constraints
        if HESSIAN in self._names and needs_curvature and not task.manifold._has_hessian:
            fault = f"needs euclidean_to_riemannian_hessian, which {task.manifold} lacks"
            self._concede(differenced_hessian=fault)
        if task.takes_numpy:
            oracle.leave_to_python(NUMPY._replace(line=task.cost_line), *self._names)
            return
        try:
            if not self._is_eager:
                oracle.record(live, self._names, task.hessian, self._batch)
            elif task.options.check:
                with self._recorder.watching_for_cuts():
                    self._examined.evaluate(self._start)
        except RuntimeError as error:
            # As .numpy() does, the cost may have refused a tensor that requires grad.
            is_derived = live.uses_autodiff or task.functions.has_constraints
            if not (is_derived and "requires grad" in str(error) and self._runs_plainly()):
                raise
            self._concede(differenced_gradient=True)
        if oracle.hessian_error:
            self._concede(differenced_hessian=missing_hessian(oracle.hessian_error))

    def _runs_plainly(self) -> bool:
        with contextlib.suppress(RuntimeError):
            self._examined.cost(self._start)
            self._examined.values(self._start)
            return True
        return False

    def _apply(self, concessions: Concessions) -> Hessian:
        """Take from the oracle what has been conceded."""
        task, oracle, hessian = self._task, self._oracle, self._task.hessian
        if concessions.in_python:
            reason = self._recorder.random_draw or UNFAITHFUL._replace(line=task.cost_line)
            oracle.leave_to_python(reason, *self._names)
        if concessions.differenced_gradient:
            earlier = self._recorder.first_objection
            line = (earlier.line if earlier else self._recorder.cut) or task.cost_line
            objection = Objection(*OUTSIDE_AUTOGRAD, line)
            entries = sum(leaf.numel() for leaf in leaves(self._start))
            if entries > MAX_DIFFERENCED_ENTRIES:
                raise ValueError(
                    f"The cost {objection.deed}{at(line)}, so autograd's gradient is wrong, and "
                    f"{entries:,} entries are too many for differences (the limit is "
                    f"{MAX_DIFFERENCED_ENTRIES:,}). {objection.remedy}"
                )
            untaped = [name for name in self._names if name not in oracle.tapes]
            derived = [name for name in self._names if name in (EVALUATE, PULL, PUSH)]
            oracle.leave_to_python(objection, *derived, *untaped)
            oracle.expect_euclidean_gradient()
        is_derived = hessian in _DERIVED or (hessian.is_exact and task.functions.has_constraints)
        if (concessions.differenced_gradient and is_derived) or concessions.differenced_hessian:
            oracle.drop_hessian()
            hessian = Hessian.DIFFERENCES
        if VALUES in self._names and not self._is_eager:
            with self._recorder.undoing_writes:
                oracle.learn_shapes(self._live)
        oracle.forget_unless_taped()
        return hessian

    def _ready(self, found: Findings) -> Ready:
        task, oracle, concessions = self._task, self._oracle, found.concessions
        hessian = self._apply(concessions)
        asked_for_python = self._is_eager and not concessions.differenced_gradient
        objections = {} if asked_for_python else dict(oracle.objections)
        inputs = "x or on the minibatch" if task.minibatches else "x"
        paths = slow_paths(concessions, objections, self._recorder.cut or task.cost_line, inputs)
        if (line := self._recorder.unrolled_scan) and oracle.tapes:
            cause = (
                f"The scan at {line} meets an autograd.Function, no_grad, a derivative, or a "
                "write to what it has indexed by a tensor."
            )
            paths.append((f"{cause} Use plain torch ops.", "that loop is unrolled"))
        if self._wrapped and task.options.backend != "eager":
            cause = (
                f"{self._wrapped} is not one of pymanopt's own manifolds, so its NumPy methods "
                "cannot be compiled. Write it in torch, as a subclass of mo.EmbeddedManifold or "
                "mo.Manifold, or pass backend='eager'."
            )
            paths.insert(0, (cause, "the whole solve runs eagerly"))
        self._say(paths)
        captures = Captures.of(oracle.recorder, self._call.arguments, self._call.like.device)
        compiled = None
        if not self._is_eager:
            is_resumed = bool(self._call.inputs.resumed)
            key = Key(task.choices, oracle.structure, hessian, is_resumed, users_mode())
            outcome = self._compiled(key, hessian, captures, concessions)
            if isinstance(outcome, Objection):
                cause = f"A method of {task.manifold} {outcome.deed}{at(outcome.line)}."
                paths.append((f"{cause} {outcome.remedy}", "the whole solve runs eagerly"))
                self._say(paths)
                objections = {"manifold": outcome}
            else:
                compiled = outcome
        eager_loop = self._outer_loop(BoundOracle(), hessian)
        structure = map_leaves(lambda _: None, self._call.inputs)
        ready = Ready(
            executable=compiled.executable if compiled else Eager(eager_loop, structure),
            compiled=compiled,
            captures=captures if compiled else None,
            hessian=hessian,
            concessions=concessions,
            objections=objections,
            runs_python=bool(objections) or not compiled,
            is_cost_recorded=bool(compiled) and EVALUATE in oracle.tapes,
            may_evade_autograd=self._live.uses_autodiff and may_evade_autograd(oracle),
            doubts_gradient=found.doubts_gradient,
            magnitude=found.probe.cost.abs().item() if found.probe else 0,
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
        recorded = record_iteration(self._outer_loop(oracle, hessian), self._call.inputs)
        if objection := recorded.recorder.objection:
            return objection
        name, device = task.options.backend, self._call.like.device
        program = translate(recorded, oracle.recorder)
        if task.options.is_batch:
            forgive_failures(program.body)
            if not runs_natively(name, device):
                name = "replay"  # only the program of the whole batch is worth compiling
        program = optimize(program)
        examples = [*leaves(self._call.inputs), *captures.inputs(self._call.arguments)]
        with bound_to(live_oracle(task, self._call, concessions), self._start):
            executable = back_end(name, program, examples, fuse=task.options.fuse)
        if executable.was_compiled:
            programs.note_compilation(task, oracle, examples[0].dtype)
        compiled = Compiled(key, program, executable)
        # What stopped a C compiler may be mended before the next call.
        if task.choices and not (isinstance(executable, Replay) and executable.step_downs):
            programs.compiled.put(key, compiled)
        return compiled

    def _outer_loop(self, oracle: Oracle, hessian: Hessian) -> OuterLoop:
        task, call = self._task, self._call
        oracle = SharedOracle(oracle, task.share) if task.share else oracle
        problem = Problem(task.manifold, oracle, hessian, self._names, task.minibatches)
        return OuterLoop(problem, call.limits, task.method, call.like)

    def _is_faithful(self, ready: Ready, probe: Iterate) -> bool:
        """Whether the program gives the cost and the gradient's norm that eager torch does."""
        task, call = self._task, self._call
        no_steps = pack((call.limits._replace(max_iterations=0), task.method), call.like)
        start = map_leaves(torch.Tensor.contiguous, probe.point)
        inputs = call.inputs._replace(start=start, settings=no_steps)
        with bound_to(live_oracle(task, call, ready.concessions), probe.point):
            run = ready.start(inputs, call.arguments)
            try:
                cost, gradient_norm, *_ = run.advance(0)[0]
            finally:
                run.close()
        nets, magnitude = Nets(task.manifold, self._examined, task.hessian), 0.0
        if Needs.GRADIENT in task.needs:
            magnitude = probe.steepness.item()
        with self._recorder.undoing_writes:
            return nets.agrees(probe, magnitude, cost, gradient_norm)
