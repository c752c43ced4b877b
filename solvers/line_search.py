"""Line searches along a retraction (Nocedal and Wright, chapter 3)."""

import math
from typing import NamedTuple, TypeAlias

import torch
from torch import Tensor

from ..helpers.control import while_loop
from ..helpers.precision import cost_noise, huge
from ..helpers.trees import Tree, scale, select
from ..manifolds import Manifold
from ..method.settings import Setting, fraction, one_of
from ..problem import Iterate, Problem

_MAX_TRIALS = 30


class Search(NamedTuple):
    iterate: Iterate  # the start, unless a step was found
    t: Tensor  # the multiple of the direction that was taken, or else the next to try
    found: Tensor
    trials: Tensor


class _Sample(NamedTuple):
    t: Tensor
    change: Tensor  # of the cost; NaN if the cost or its gradient is not finite
    slope: Tensor


class _Line:
    """The cost along t ↦ R(x, t·direction)."""

    def __init__(self, problem: Problem, start: Iterate, direction: Tree, longest: Tensor) -> None:
        self._problem, self._start, self._direction = problem, start, direction
        M, x = problem.manifold, start.point
        self.slope = M.inner_product(x, start.gradient, direction)
        self._length = M.norm(x, direction)
        self.max_t = longest.clamp(max=2 * huge(longest.dtype)) / self._length

    def at(self, t: Tensor) -> tuple[Iterate, _Sample]:
        M, start = self._problem.manifold, self._start
        trial = self._problem.evaluate(M.retraction(start.point, scale(t, self._direction)))
        carried = M.transport(start.point, trial.point, self._direction)
        slope = M.inner_product(trial.point, self._problem.unprojected_gradient(trial), carried)
        change = trial.cost - start.cost
        # Where roundoff hides the change, the trapezoidal rule gives it from the two slopes
        # (Hager and Zhang's approximate Wolfe condition).
        estimate = t * (self.slope + slope) / 2
        # That rule misleads over long steps, so a cost of tiny scale must not all count as
        # roundoff. Its scale is the curvature for which this step would be Newton's.
        unit = (-self.slope / self._length / (t * self._length)).clamp(max=1)
        change = torch.where(change.abs() <= cost_noise(start.cost, unit), estimate, change)
        return trial, _Sample(t, torch.where(trial.is_finite, change, torch.nan), slope)


class Armijo(NamedTuple):
    """Shrinks the step until it gains enough."""

    sufficient_decrease: Setting
    contraction: Setting
    max_step_size: Setting

    @property
    def optimism(self) -> int:
        """The factor on the best guess at a step. This search only shrinks what it is given."""
        return 2

    def search(
        self, problem: Problem, start: Iterate, direction: Tree, t: Tensor, slack: Tensor | int = 0
    ) -> Search:
        """`slack` is the rise of the cost that a nonmonotone method allows."""
        line = _Line(problem, start, direction, self.max_step_size)

        def attempt(search: Search) -> Search:
            trial, sample = line.at(search.t)
            found = sample.change <= self.sufficient_decrease * search.t * line.slope + slack
            t = torch.where(found, search.t, self.contraction * search.t)
            return Search(select(found, trial, start), t, found, search.trials + 1)

        no_trials = torch.zeros_like(t, dtype=torch.int64)
        return while_loop(
            lambda search: ~search.found & (search.trials < _MAX_TRIALS),
            attempt,
            Search(start, torch.minimum(t, line.max_t), no_trials.bool(), no_trials),
        )


class _Bracket(NamedTuple):
    best: Iterate
    low: _Sample  # at `best`, the lowest point that has gained enough
    high: _Sample  # the bracket's other end, at infinity until there is one
    t: Tensor
    done: Tensor
    trials: Tensor


class StrongWolfe(NamedTuple):
    """Brackets a step that gains enough, and at whose end the slope has flattened."""

    sufficient_decrease: Setting
    curvature: Setting
    max_step_size: Setting

    @property
    def optimism(self) -> int:
        return 1

    def search(
        self, problem: Problem, start: Iterate, direction: Tree, t: Tensor, slack: Tensor | int = 0
    ) -> Search:
        """It is monotone, and so has no use for `slack`."""
        line = _Line(problem, start, direction, self.max_step_size)

        def attempt(b: _Bracket) -> _Bracket:
            trial, new = line.at(b.t)
            gains = new.change <= self.sufficient_decrease * b.t * line.slope
            is_flat = new.slope.abs() <= -self.curvature * line.slope
            is_better = gains & ((new.change < b.low.change) | is_flat)
            has_turned = (new.slope >= 0) == (b.high.t > b.low.t)
            high = select(is_better, select(has_turned, b.low, b.high), new)
            low = select(is_better, new, b.low)

            is_open = high.t == math.inf
            farther = _farther(b.low, new).clamp(max=line.max_t)
            t = torch.where(is_open, farther, _between(low, high))
            done = is_better & (is_flat | (is_open & (b.t >= line.max_t)))
            return _Bracket(select(is_better, trial, b.best), low, high, t, done, b.trials + 1)

        zero, no_trials = torch.zeros_like(t), torch.zeros_like(t, dtype=torch.int64)
        origin = _Sample(zero, zero, line.slope)
        unbounded, t = origin._replace(t=zero + math.inf), torch.minimum(t, line.max_t)
        end = while_loop(
            lambda b: ~b.done & (b.trials < _MAX_TRIALS),
            attempt,
            _Bracket(start, origin, unbounded, t, no_trials.bool(), no_trials),
        )
        found = end.low.t > 0
        return Search(end.best, torch.where(found, end.low.t, end.t), found, end.trials)


def _farther(a: _Sample, b: _Sample) -> Tensor:
    """Where the slope would vanish if it went on as from a to b."""
    root = b.t + (b.t - a.t) * (b.slope / (a.slope - b.slope))
    return torch.where(b.slope > a.slope, root, math.inf).clamp(1.1 * b.t, 10 * b.t)


def _between(low: _Sample, high: _Sample) -> Tensor:
    """The minimiser of the cubic through both, kept away from the ends."""
    width = high.t - low.t
    # In units of the first-order change, so that no square overflows.
    unit = -low.slope * width
    rise, end_slope = (high.change - low.change) / unit, high.slope * width / unit
    square, cube = 3 * rise + 2 - end_slope, end_slope - 1 - 2 * rise
    share = 1 / (square + (square**2 + 3 * cube).sqrt())
    return low.t + width * torch.where(share > 0, share, 0.25).clamp(0.1, 0.9)


LineSearch: TypeAlias = Armijo | StrongWolfe


def make_line_search(
    M: Manifold, name: str, sufficient_decrease: float, contraction: float, curvature: float
) -> LineSearch:
    sufficient_decrease = fraction("sufficient_decrease", sufficient_decrease)
    contraction, curvature = fraction("contraction", contraction), fraction("curvature", curvature)
    # On a bounded manifold a retraction saturates, and longer steps all land alike.
    longest = float(M.typical_dist) if M.has_finite_diameter else math.inf
    if one_of("line_search", name, ("armijo", "wolfe")) == "armijo":
        return Armijo(sufficient_decrease, contraction, longest)
    if curvature <= sufficient_decrease:
        raise ValueError(
            f"curvature must be above sufficient_decrease, {sufficient_decrease}, or no step may "
            f"meet both conditions. It is {curvature}."
        )
    return StrongWolfe(sufficient_decrease, curvature, longest)
