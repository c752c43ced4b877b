"""The outer loop for a cost so small that the square of its gradient underflows.

The plain loop ends such a solve at its start, and the driver then stages this one. It multiplies
the cost by a power of two for each step, and divides what the step gives, which rounds nothing.
"""

import dataclasses
from typing import Any

import torch
from torch import Tensor

from ..helpers.trees import Tree, scale
from ..problem import Needs, Problem
from ..problem.functions import EVALUATE, PRECONDITION, PULL, PUSH, VALUES, Operator, Oracle
from . import Method
from .convergence import underflows
from .outer_loop import Inputs, Limits, Outcome, OuterLoop, Progress
from .stop import Criterion

_GAIN = {torch.float64: 2.0**600, torch.float32: 2.0**80}  # even powers, for the residuals' sake


class Underflow(Exception):
    """Asks the driver for an `AmplifiedLoop`."""


def has_underflowed(has_failed: Tensor | bool, cost: Tensor, gradient_norm: Tensor) -> Tensor:
    """For each instance, whether it failed at its start only because its gradient underflows."""
    return has_failed & cost.isfinite() & underflows(gradient_norm)


def is_lost(first: Progress) -> Tensor:
    now = first.state.iterate
    return has_underflowed(
        first.outcome == Outcome.NONFINITE_START.value, now.cost, now.gradient_norm
    )


class AmplifiedLoop(OuterLoop):
    """An instance whose cost is of a usual size takes the steps of the plain loop."""

    def init(self, inputs: Inputs) -> Progress:
        plain = super().init(inputs)
        gain = self._gain(is_lost(plain))
        return _times(self._with(gain).init(inputs), 1 / gain)

    def step(self, inputs: Inputs, progress: Progress) -> Progress:
        # No plain loop has so small a unit, so the state needs no further field.
        gain = self._gain(progress.scale.unit <= 1 / _GAIN[self._like.dtype])
        return _times(self._with(gain).step(inputs, _times(progress, gain)), 1 / gain)

    def _gain(self, is_needed: Tensor) -> Tensor:
        return torch.where(is_needed, self._like.new_full((), _GAIN[self._like.dtype]), 1.0)

    def _with(self, gain: Tensor) -> OuterLoop:
        oracle = _AmplifiedOracle(self._problem.oracle, gain, Needs.RESIDUALS in self._needs)
        problem = dataclasses.replace(self._problem, oracle=oracle)
        loop = _LoopWithGain(problem, *self._structure, self._like)
        loop.gain = gain
        return loop


class _LoopWithGain(OuterLoop):
    gain: Tensor

    def _limits_and_method(self, inputs: Inputs) -> tuple[Limits, Method]:
        limits, method = super()._limits_and_method(inputs)
        # The default stands for no tolerance of the user's, and is in no units.
        gain = torch.where(limits.uses_own_test == 1, 1.0, self.gain)
        stop = None if limits.stop is None else self._amplified(limits.stop)
        return limits._replace(min_gradient_norm=gain * limits.min_gradient_norm, stop=stop), method

    def _unpack(self, inputs: Inputs) -> tuple[Problem, Limits, Method]:
        if Needs.NONSMOOTH in self._needs:  # the penalty's weights are in the units of the cost
            inputs = inputs._replace(given=scale(self.gain, inputs.given))
        return super()._unpack(inputs)

    def _amplified(self, rule: Criterion) -> Criterion:
        if rule.kind in ("gradient_norm", "cost_change"):
            return rule._replace(limit=self.gain * rule.limit)
        return rule._replace(parts=tuple(map(self._amplified, rule.parts)))


class _AmplifiedOracle:
    def __init__(self, own: Oracle, gain: Tensor, has_residuals: bool) -> None:
        self._own, self._gain = own, gain
        self._factors = dict.fromkeys((VALUES, PUSH, PULL), gain.sqrt()) if has_residuals else {}

    def call(self, name: str, *arguments: Tree) -> Tree:
        result = self._own.call(name, *arguments)
        if name == EVALUATE:  # which may give more than the cost and its gradient
            return *scale(self._gain, result[:2]), *result[2:]
        if name == PRECONDITION:
            return scale(1 / self._gain, result)
        return scale(self._factors[name], result) if name in self._factors else result

    def hessian_at(self, point: Tree) -> Operator:
        product = self._own.hessian_at(point)
        return lambda vector: scale(self._gain, product(vector))


def _times(progress: Progress, factor: Tensor) -> Progress:
    """Scale those fields that are read outside a step. The method's others stay amplified."""

    def scaled(record: Any, *names: str) -> Any:
        values = record._asdict()
        return record._replace(**{n: scale(factor, values[n]) for n in names if n in values})

    now = scaled(progress.state.iterate, "cost", "gradient", "gradient_norm", "euclidean_gradient")
    for_row = torch.stack([factor, factor, torch.ones_like(factor)])
    sizes = "unit", "peak", "steepest", "curvature", "latest_curvature", "anchor", "tolerance"
    return scaled(progress, "cost_change")._replace(
        state=scaled(progress.state, "multipliers")._replace(iterate=now),
        records=scaled(progress.records, "cost", "gradient_norm"),
        log_row=for_row * progress.log_row,
        origin=for_row * progress.origin,
        scale=scaled(progress.scale, *sizes),
    )
