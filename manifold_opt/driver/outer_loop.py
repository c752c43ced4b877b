"""A method with its stopping tests and its log: the iteration that gets compiled."""

import enum
import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..compiler.translate import numbers_device
from ..helpers.precision import PRECISION
from ..helpers.trees import Tree
from ..problem import Evaluations, Problem
from .method import Method, State

PATIENCE = 50
"""Steps in a row without progress that make a stall. They shrink a radius by up to 10³⁰."""

_GRADIENT_PROGRESS = 0.99


class Outcome(enum.IntEnum):
    RUNNING = 0
    OFF_MANIFOLD = enum.auto()
    NONFINITE_START = enum.auto()
    CONVERGED = enum.auto()
    UNBOUNDED = enum.auto()
    STALLED = enum.auto()
    MAX_ITERATIONS = enum.auto()


class Limits(NamedTuple):
    max_iterations: Any
    min_gradient_norm: Any


class Inputs(NamedTuple):
    start: Tree
    settings: Tensor


class Outputs(NamedTuple):
    point: Tree
    cost: Tensor
    gradient_norm: Tensor
    iterations: Tensor
    evaluations: Evaluations
    outcome: Tensor


class Records(NamedTuple):
    """The lowest values so far, and the steps since either fell."""

    cost: Tensor
    gradient_norm: Tensor
    age: Tensor


class Progress(NamedTuple):
    state: State
    iterations: Tensor
    records: Records
    outcome: Tensor
    log_row: Tensor


def pack_settings(limits: Limits, method: Method, device: torch.device) -> Tensor:
    numbers = [*limits, *method._asdict().values()]
    return torch.tensor(numbers, dtype=torch.float64, device=numbers_device(device))


class OuterLoop:
    def __init__(self, problem: Problem, method: Method, like: Tensor) -> None:
        self._problem, self._method = problem, method
        self._dtype, self._device = like.dtype, like.device

    def init(self, inputs: Inputs) -> Progress:
        limits, method = self._unpack(inputs.settings)
        state = method.init(self._problem, inputs.start)
        zero = torch.zeros_like(state.evaluations.cost)
        records = Records(state.iterate.cost, state.iterate.gradient_norm, zero)
        tests = {
            Outcome.OFF_MANIFOLD: ~self._problem.manifold.contains(inputs.start),
            Outcome.NONFINITE_START: ~state.iterate.is_finite,
        }
        return _judged(limits, state, zero, records, tests)

    def step(self, inputs: Inputs, progress: Progress) -> Progress:
        limits, method = self._unpack(inputs.settings)
        state = method.step(self._problem, progress.state)
        now, best = state.iterate, progress.records
        # Once the cost is flat to roundoff, only the gradient can show progress.
        flatter = now.gradient_norm < _GRADIENT_PROGRESS * best.gradient_norm
        lower = now.cost < best.cost - PRECISION[self._dtype].least_progress * best.cost.abs()
        records = Records(
            torch.where(lower, now.cost, best.cost),
            torch.where(flatter, now.gradient_norm, best.gradient_norm),
            torch.where(flatter | lower, 0, best.age + 1),
        )
        # Solvers square lengths, and norms square gradients: stop before either overflows.
        huge = math.sqrt(torch.finfo(self._dtype).max) / 1024
        plunging = (now.cost < -huge) & (now.cost < best.cost - 0.5 * best.cost.abs())
        tests = {Outcome.UNBOUNDED: (state.step_size > huge) | plunging}
        return _judged(limits, state, progress.iterations + 1, records, tests)

    def running(self, progress: Progress) -> Tensor:
        return progress.outcome == Outcome.RUNNING.value

    def log_row(self, progress: Progress) -> Tensor:
        return progress.log_row

    def outputs(self, progress: Progress) -> Outputs:
        now, evaluations = progress.state.iterate, progress.state.evaluations
        return Outputs(
            now.point,
            now.cost,
            now.gradient_norm,
            progress.iterations,
            evaluations,
            progress.outcome,
        )

    def _unpack(self, settings: Tensor) -> tuple[Limits, Method]:
        examples = {**Limits(0, 0.0)._asdict(), **self._method._asdict()}
        tensors = {
            name: setting.to(self._device, torch.int64 if type(example) is int else self._dtype)
            for (name, example), setting in zip(examples.items(), settings, strict=True)
        }
        limits = Limits(*map(tensors.pop, Limits._fields))
        return limits, type(self._method)(**tensors)


def _judged(
    limits: Limits, state: State, iterations: Tensor, records: Records, tests: dict[Outcome, Tensor]
) -> Progress:
    now = state.iterate
    tests = tests | {
        Outcome.CONVERGED: now.gradient_norm <= limits.min_gradient_norm,
        Outcome.STALLED: records.age >= PATIENCE,
        Outcome.MAX_ITERATIONS: iterations >= limits.max_iterations,
    }
    # The first outcome that holds wins, so the last allowed step may still converge.
    outcome = torch.zeros_like(iterations)
    for candidate in sorted(tests, reverse=True):
        outcome = torch.where(tests[candidate], candidate.value, outcome)
    row = torch.stack([now.cost, now.gradient_norm, state.step_size])
    return Progress(state, iterations, records, outcome, row)
