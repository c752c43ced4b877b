"""A method with its stopping tests and its log: the iteration that gets compiled."""

import dataclasses
import enum
import functools
import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..helpers.matmul_precision import in_full_precision
from ..helpers.precision import huge
from ..helpers.trees import Tree
from ..problem import Evaluations, Needs, Problem
from .limits import Limits
from .method import Method, State
from .settings import unpack
from .stalls import PATIENCE, Records
from .stop import Criterion, limits_of


class Outcome(enum.IntEnum):
    """The first that holds wins, so the last allowed step may still converge."""

    RUNNING = 0
    OFF_MANIFOLD = enum.auto()
    NONFINITE_START = enum.auto()
    CONVERGED = enum.auto()
    SOLVED = enum.auto()  # by the method's own test
    UNBOUNDED = enum.auto()
    STOPPED = enum.auto()
    STALLED = enum.auto()
    MAX_ITERATIONS = enum.auto()
    MAX_TIME = enum.auto()
    CALLED_OFF = enum.auto()
    INTERRUPTED = enum.auto()


class Inputs(NamedTuple):
    start: Tree
    settings: Tensor
    resumed: Any = ()  # the `Progress` to go on from
    given: Tree = ()  # as `Problem.given`


class Outputs(NamedTuple):
    point: Tree
    cost: Tensor
    gradient_norm: Tensor
    iterations: Tensor
    evaluations: Evaluations
    outcome: Tensor
    report: dict[str, Tree]


class Progress(NamedTuple):
    state: State
    iterations: Tensor
    records: Records
    cost_change: Tensor  # in the last step
    outcome: Tensor
    log_row: Tensor
    origin: Tensor  # the log's first row


class OuterLoop:
    def __init__(self, problem: Problem, limits: Limits, method: Method, like: Tensor) -> None:
        """`limits` and `method` give only a structure. Their numbers arrive as `settings`."""
        self._problem, self._structure, self._like = problem, (limits, method), like
        self._needs = method.needs

    @in_full_precision
    def init(self, inputs: Inputs) -> Progress:
        problem, limits, method = self._unpack(inputs)
        if inputs.resumed:
            return _judged(inputs.resumed, limits, self._needs, {})
        state = method.init(problem, inputs.start)
        first = state.iterate
        tests = {
            Outcome.OFF_MANIFOLD: ~problem.manifold.contains(inputs.start),
            Outcome.NONFINITE_START: ~getattr(state, "is_finite", first.is_finite),
        }
        records, no_change = Records.of_start(first), torch.zeros_like(first.cost)
        zero, row = torch.zeros_like(records.age), _log_row(state)
        progress = Progress(state, zero, records, no_change, zero, row, row.clone())
        return _judged(progress, limits, self._needs, tests)

    @in_full_precision
    def step(self, inputs: Inputs, progress: Progress) -> Progress:
        problem, limits, method = self._unpack(inputs)
        state = method.step(problem, progress.state)
        now, best, limit = state.iterate, progress.records, huge(self._like.dtype)
        plunging = (now.cost < -limit) & (now.cost < best.cost - 0.5 * best.cost.abs())
        tests = {Outcome.UNBOUNDED: (state.step_size > limit) | plunging}
        progress = progress._replace(
            state=state,
            iterations=progress.iterations + 1,
            records=best.after(now),
            cost_change=now.cost - progress.state.iterate.cost,
            log_row=_log_row(state),
        )
        return _judged(progress, limits, self._needs, tests)

    def running(self, progress: Progress) -> Tensor:
        return progress.outcome == Outcome.RUNNING.value

    def log_row(self, progress: Progress) -> Tensor:
        return progress.log_row

    def outputs(self, progress: Progress) -> Outputs:
        return outputs_of(progress)

    def _unpack(self, inputs: Inputs) -> tuple[Problem, Limits, Method]:
        limits, method = unpack(self._structure, inputs.settings, self._like)
        wanted = list(limits_of(limits.stop, "gradient_norm"))
        tightest = functools.reduce(torch.minimum, wanted or [limits.min_gradient_norm])
        known = {"tolerance": tightest, "seed": limits.seed, "given": inputs.given}
        return dataclasses.replace(self._problem, **known), limits, method


def outputs_of(progress: Progress) -> Outputs:
    state, now = progress.state, progress.state.iterate
    return Outputs(
        now.point,
        now.cost,
        now.gradient_norm,
        progress.iterations,
        state.evaluations,
        progress.outcome,
        getattr(state, "report", {}),
    )


def _log_row(state: State) -> Tensor:
    return torch.stack([state.iterate.cost, state.iterate.gradient_norm, state.step_size])


def judged_anew(progress: Progress, limits: Limits, needs: Needs) -> Progress:
    """Under new limits, which mend no failure. It may be the progress of a batch."""
    failures = Outcome.OFF_MANIFOLD, Outcome.NONFINITE_START, Outcome.UNBOUNDED
    tests = {failure: progress.outcome == failure.value for failure in failures}
    return _judged(progress, limits, needs, tests)


def _judged(
    progress: Progress, limits: Limits, needs: Needs, tests: dict[Outcome, Tensor]
) -> Progress:
    rule = Criterion("gradient_norm", limits.min_gradient_norm)
    rule |= Criterion("iterations", limits.max_iterations)
    outcome = judge(rule if limits.stop is None else rule | limits.stop, progress, -math.inf)
    is_solved: Any = getattr(progress.state, "is_solved", None)
    is_stuck = progress.records.age >= PATIENCE
    if is_solved is not None:
        tests = tests | {Outcome.SOLVED: is_solved & (limits.uses_own_test == 1)}
    if Needs.GRADIENT not in needs:  # a search may well go long without a gain
        tests = tests | {Outcome.STALLED: is_stuck & is_solved}
    elif Needs.NOISE not in needs:
        tests = tests | {Outcome.STALLED: is_stuck}
    for candidate, holds in tests.items():
        outcome = _either(outcome, torch.where(holds, candidate.value, 0))
    return progress._replace(outcome=outcome)


def judge(criterion: Criterion, progress: Progress, seconds: float) -> Tensor:
    """The outcome that `criterion` gives, which is `RUNNING` unless it is met."""
    if criterion.parts:
        a, b = (judge(part, progress, seconds) for part in criterion.parts)
        return _either(a, b) if criterion.kind == "|" else torch.minimum(a, b)
    holds, outcome = _test(criterion.kind, criterion.limit, progress, seconds)
    return torch.where(holds, outcome.value, 0)


def _test(kind: str, limit: Any, progress: Progress, seconds: float) -> tuple[Tensor, Outcome]:
    state, now = progress.state, progress.state.iterate
    if kind == "gradient_norm":
        is_small = now.gradient_norm <= limit
        if hasattr(state, "may_converge"):
            is_small = is_small & state.may_converge
        return is_small, Outcome.CONVERGED
    if kind == "iterations":
        return progress.iterations >= limit, Outcome.MAX_ITERATIONS
    if kind == "evaluations":
        return state.evaluations.cost + state.evaluations.hessian >= limit, Outcome.MAX_ITERATIONS
    if kind == "time":
        return torch.full_like(now.cost, seconds) >= limit, Outcome.MAX_TIME
    measure = state.step_size if kind == "step_size" else progress.cost_change.abs()
    if kind == "relative_cost_change":
        limit = limit * now.cost.abs()
    is_accepted = getattr(state, "is_accepted", state.step_size > 0)  # a rejection tells nothing
    return is_accepted & (measure <= limit), Outcome.STOPPED


def _either(a: Tensor, b: Tensor) -> Tensor:
    return torch.where((a == 0) | (b == 0), a + b, torch.minimum(a, b))
