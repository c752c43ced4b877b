"""A method with its stopping tests and its log: the iteration that gets compiled.

`OuterLoop` takes `Inputs`, steps a `Progress` until that has an `Outcome`, and gives `Outputs`.
Staging records it, or on the eager back end the driver runs it as it is.
"""

import dataclasses
import enum
import functools
import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..helpers.control import branch, recording
from ..helpers.matmul_precision import in_full_precision
from ..helpers.precision import PRECISION, huge
from ..helpers.trees import Tree, largest_entry, leaves, map_leaves
from ..problem import Evaluations, Iterate, Needs, Problem
from . import Method, State, require_declared_fields, require_same_types
from .convergence import (
    Scale,
    Step,
    first_scale,
    has_default_test,
    is_at_roundoff,
    next_noisy_scale,
    next_scale,
    underflows,
)
from .curvature import examine
from .settings import Fixed, unpack
from .stop import Criterion, limits_of
from .training import OnModel, on_rows

PATIENCE = 50
"""Steps in a row without progress that make a stall. They shrink a radius by up to 10³⁰."""

ON_MINIBATCHES, ON_RANDOM_COST, WITH_PENALTY = -1.0, -2.0, -3.0
"""Tolerances that are never met, since there a small gradient of the cost shows no solution."""

_GRADIENT_PROGRESS = 0.99
_OF_CONSTRAINTS = "multipliers", "violation", "is_feasible"


class Outcome(enum.IntEnum):
    """Why a solve ended. The first that holds wins, so the last allowed step may still converge."""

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


class Limits(NamedTuple):
    """When a solve ends. Its numbers are settings, as a method's are."""

    max_iterations: Any
    min_gradient_norm: Any
    uses_own_test: Any  # 1 if a method's own test of convergence counts, and else 0
    stop: Criterion | None
    seed: Any
    patience: int = Fixed(PATIENCE)


class Inputs(NamedTuple):
    start: Tree
    settings: Tensor
    resumed: Any = ()  # the `Progress` to go on from
    given: Tree = ()  # as `Problem.given`
    restriction: Tree = ()  # a `Restriction`, for fixed= and bounds=


class Outputs(NamedTuple):
    point: Tree
    cost: Tensor
    gradient_norm: Tensor
    iterations: Tensor
    evaluations: Evaluations
    outcome: Tensor
    constraints: dict[str, Tree]  # empty, or the multipliers, the violation and is_feasible
    scale: tuple[Tensor, ...] = ()  # the default tolerance and the curvature, if they are known
    model: Tree = ()  # as in the state of a stochastic method
    curvature: Tree = ()  # without its direction, if the method leaves saddles


class BestSoFar(NamedTuple):
    """The lowest values so far, and the steps since either fell."""

    cost: Tensor
    gradient_norm: Tensor
    age: Tensor

    @classmethod
    def of_start(cls, start: Iterate) -> "BestSoFar":
        return cls(start.cost, start.gradient_norm, torch.zeros_like(start.cost, dtype=torch.int64))

    def after(self, now: Iterate) -> "BestSoFar":
        # Once the cost is flat to roundoff, only the gradient can show progress.
        flatter = now.gradient_norm < _GRADIENT_PROGRESS * self.gradient_norm
        lower = now.cost < self.cost - PRECISION[now.cost.dtype].least_progress * self.cost.abs()
        return BestSoFar(
            torch.where(lower, now.cost, self.cost),
            torch.where(flatter, now.gradient_norm, self.gradient_norm),
            torch.where(flatter | lower, 0, self.age + 1),
        )


class Progress(NamedTuple):
    """The whole state of a solve. Checkpoints store it by these names."""

    state: State
    iterations: Tensor
    records: BestSoFar
    cost_change: Tensor  # in the last step
    outcome: Tensor
    log_row: Tensor
    origin: Tensor  # the log's first row
    scale: Scale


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
        state: Any = method.init(problem, inputs.start)
        require_declared_fields(state, self._needs)
        first, is_finite = state.iterate, state.iterate.is_finite
        if Needs.CONSTRAINTS in self._needs:
            is_finite = is_finite & state.violation.isfinite()
        records, no_change = BestSoFar.of_start(first), torch.zeros_like(first.cost)
        zero, row = torch.zeros_like(records.age), _log_row(state)
        scale = Scale.unknown(first.cost)
        if self._has_scale(inputs):
            is_default = limits.uses_own_test == 1
            is_resolved = ~underflows(problem.tolerance) & ~is_default
            may_probe = ~is_resolved | (first.gradient_norm > limits.min_gradient_norm)
            scale, probes = first_scale(*_as_stepped(problem, state), self._needs, may_probe)
            state = state._replace(evaluations=state.evaluations.plus(probes))
            if Needs.NOISE not in self._needs:
                is_finite = is_finite & (is_resolved | (scale.unit > 0))
        elif Needs.RESIDUALS in self._needs:
            is_sloping = (first.cost > 0) & (largest_entry(first.gradient) > 0)
            is_finite = is_finite & ~(is_sloping & underflows(first.gradient_norm))
        elif Needs.NONSMOOTH in self._needs:
            is_lost = (largest_entry(first.gradient) > 0) & underflows(first.gradient_norm)
            is_finite = is_finite & ~is_lost
        progress = Progress(state, zero, records, no_change, zero, row, row.clone(), scale)
        if Needs.CURVATURE in self._needs:
            progress = _examined(problem, progress, limits, self._needs)
            state = progress.state
            is_lost = state.curvature.is_saddle & underflows(-state.curvature.value)
            is_finite = is_finite & ~(is_lost & underflows(first.gradient_norm))
        tests = {
            Outcome.OFF_MANIFOLD: ~problem.manifold.contains(inputs.start),
            Outcome.NONFINITE_START: ~is_finite,  # or it underflows, which underflow.py mends
        }
        return _judged(progress, limits, self._needs, tests)

    @in_full_precision
    def step(self, inputs: Inputs, progress: Progress) -> Progress:
        problem, limits, method = self._unpack(inputs)
        if has_default_test(self._needs):
            aim = _tolerance(limits, progress, self._needs).clamp(min=0)
            aim = torch.where(limits.uses_own_test == 1, aim, problem.tolerance)
            problem = dataclasses.replace(problem, tolerance=aim, unit=progress.scale.unit)
        state = method.step(problem, progress.state)
        if recording.get():  # where it costs nothing per step
            require_same_types(progress.state, state)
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
        if self._has_scale(inputs):
            progress = progress._replace(scale=self._next_scale(problem, progress))
        if Needs.CURVATURE in self._needs:
            progress = _examined(problem, progress, limits, self._needs)
        return _judged(progress, limits, self._needs, tests)

    def _has_scale(self, inputs: Inputs) -> bool:
        """Whether the default test applies. It does not to a method that solves a linear system."""
        is_linear = leaves(inputs.given) and self._problem.training is None
        return has_default_test(self._needs) and not is_linear

    def _next_scale(self, problem: Problem, progress: Progress) -> Scale:
        state, needs, first_cost = progress.state, self._needs, progress.origin[0]
        problem, now = _as_stepped(problem, state)
        latest = Step(now, progress.iterations, state.step_size, progress.cost_change, first_cost)
        if Needs.NOISE in needs:
            return next_noisy_scale(problem, progress.scale, latest, needs)
        scale = next_scale(problem, progress.scale, latest, needs)
        is_done = (progress.records.age >= PATIENCE) & is_at_roundoff(problem, scale, now)
        return scale._replace(tolerance=torch.where(is_done, now.gradient_norm, scale.tolerance))

    def running(self, progress: Progress) -> Tensor:
        return progress.outcome == Outcome.RUNNING.value

    def log_row(self, progress: Progress) -> Tensor:
        return progress.log_row

    def outputs(self, progress: Progress) -> Outputs:
        return outputs_of(progress, self._needs)

    def _unpack(self, inputs: Inputs) -> tuple[Problem, Limits, Method]:
        limits, method = self._limits_and_method(inputs)
        wanted = list(limits_of(limits.stop, "gradient_norm"))
        tightest = functools.reduce(torch.minimum, wanted or [limits.min_gradient_norm])
        known = {"tolerance": tightest, "seed": limits.seed, "given": inputs.given}
        if inputs.restriction:
            known["manifold"] = inputs.restriction.of(self._problem.manifold)
        if training := self._problem.training:
            method = OnModel(method, training)
        return dataclasses.replace(self._problem, **known), limits, method

    def _limits_and_method(self, inputs: Inputs) -> tuple[Limits, Method]:
        limits, method = unpack(self._structure, inputs.settings, self._like)
        return limits, method


def _as_stepped(problem: Problem, state: State) -> tuple[Problem, Iterate]:
    return on_rows(problem, state) if problem.training else (problem, state.iterate)


def _examined(problem: Problem, progress: Progress, limits: Limits, needs: Needs) -> Progress:
    """`progress` with the Hessian's least curvature, if the solve would converge or stall here."""
    state: Any = progress.state
    now, last, unit = state.iterate, state.curvature, progress.scale.unit
    tolerances = _tolerance(limits, progress, needs), *limits_of(limits.stop, "gradient_norm")
    is_small = now.gradient_norm <= functools.reduce(torch.maximum, tolerances).clamp(min=0)
    is_due = (is_small | (progress.records.age >= PATIENCE)) & now.is_finite & ~last.is_current
    curvature, products = branch(
        is_due,
        lambda: examine(dataclasses.replace(problem, unit=unit), now, last),
        lambda: (map_leaves(torch.clone, last), torch.zeros_like(progress.iterations)),
        is_costly=True,
    )
    is_new_saddle = is_due & curvature.is_saddle & last.is_left_behind(now, unit)
    age = torch.where(is_new_saddle, 0, progress.records.age)
    # At a saddle the gradient tells nothing of the cost's scale, but the curvature does.
    unit = torch.where(is_new_saddle, torch.minimum(unit, -curvature.value), unit)
    return progress._replace(
        state=state._replace(curvature=curvature, evaluations=state.evaluations.plus(0, products)),
        records=progress.records._replace(age=age),
        scale=progress.scale._replace(unit=unit),
    )


def outputs_of(progress: Progress, needs: Needs) -> Outputs:
    state: Any = progress.state
    now, constraints = state.iterate, {}
    if Needs.CONSTRAINTS in needs:
        constraints = {name: state._asdict()[name] for name in _OF_CONSTRAINTS}
    return Outputs(
        now.point,
        now.cost,
        now.gradient_norm,
        progress.iterations,
        state.evaluations,
        progress.outcome,
        constraints,
        (progress.scale.tolerance, progress.scale.curvature) if has_default_test(needs) else (),
        state.model if Needs.NOISE in needs else (),
        state.curvature._replace(direction=()) if Needs.CURVATURE in needs else (),
    )


def _log_row(state: State) -> Tensor:
    return torch.stack([state.iterate.cost, state.iterate.gradient_norm, state.step_size])


def judged_anew(progress: Progress, limits: Limits, needs: Needs) -> Progress:
    """`progress`, or that of a batch, with its outcome under new limits. A failure stays one."""
    failures = Outcome.OFF_MANIFOLD, Outcome.NONFINITE_START, Outcome.UNBOUNDED
    tests = {failure: progress.outcome == failure.value for failure in failures}
    return _judged(progress, limits, needs, tests)


def without_own_tests(progress: Progress, needs: Needs) -> Progress:
    """Forget a method's own tests of convergence, which used old settings. A step repeats them."""
    state: Any = progress.state
    if Needs.OWN_TEST in needs:
        state = state._replace(is_solved=torch.zeros_like(state.is_solved))
    if Needs.CONSTRAINTS in needs:
        state = state._replace(may_converge=torch.zeros_like(state.may_converge))
    return progress._replace(state=state)


def _tolerance(limits: Limits, progress: Progress, needs: Needs) -> Any:
    """The tolerance on the gradient: the default, unless the user gave a rule or it is noisy."""
    if not has_default_test(needs):
        return limits.min_gradient_norm
    given, default = limits.min_gradient_norm, progress.scale.tolerance
    is_default = (limits.uses_own_test == 1) & (given >= 0)
    if isinstance(is_default, bool):  # on the host, for a solve that is resumed
        return default if is_default else given
    return torch.where(is_default, default, given)


def _judged(
    progress: Progress, limits: Limits, needs: Needs, tests: dict[Outcome, Tensor]
) -> Progress:
    rule = Criterion("gradient_norm", _tolerance(limits, progress, needs))
    rule |= Criterion("iterations", limits.max_iterations)
    outcome = judge(rule if limits.stop is None else rule | limits.stop, progress, needs)
    state: Any = progress.state
    is_stuck = progress.records.age >= limits.patience
    if Needs.OWN_TEST in needs:
        tests = tests | {Outcome.SOLVED: state.is_solved & (limits.uses_own_test == 1)}
    if Needs.GRADIENT in needs and Needs.NOISE not in needs:
        tests = tests | {Outcome.STALLED: is_stuck}
    elif Needs.OWN_TEST in needs:  # a search may well go long without a gain
        tests = tests | {Outcome.STALLED: is_stuck & state.is_solved}
    for candidate, holds in tests.items():
        outcome = _either(outcome, torch.where(holds, candidate.value, 0))
    return progress._replace(outcome=outcome)


def judge(
    criterion: Criterion, progress: Progress, needs: Needs, seconds: float = -math.inf
) -> Tensor:
    """The outcome that `criterion` gives, which is `RUNNING` unless it is met."""
    if criterion.parts:
        a, b = (judge(part, progress, needs, seconds) for part in criterion.parts)
        return _either(a, b) if criterion.kind == "|" else torch.minimum(a, b)
    holds, outcome = _test(criterion, progress, needs, seconds)
    return torch.where(holds, outcome.value, 0)


def _test(
    criterion: Criterion, progress: Progress, needs: Needs, seconds: float
) -> tuple[Tensor, Outcome]:
    state: Any = progress.state
    kind, limit, now = criterion.kind, criterion.limit, state.iterate
    if kind == "gradient_norm":
        is_small = now.gradient_norm <= limit
        if Needs.CONSTRAINTS in needs:
            is_small = is_small & state.may_converge
        if Needs.CURVATURE in needs:
            is_small = is_small & state.curvature.is_minimum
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
    is_accepted = state.is_accepted if Needs.NOISE in needs else state.step_size > 0
    return is_accepted & (measure <= limit), Outcome.STOPPED  # a rejection tells nothing


def _either(a: Tensor, b: Tensor) -> Tensor:
    return torch.where((a == 0) | (b == 0), a + b, torch.minimum(a, b))
