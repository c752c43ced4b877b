"""Backtracking along a retraction."""

from typing import NamedTuple

import torch
from torch import Tensor

from ..helpers.control import while_loop
from ..helpers.precision import cost_noise
from ..helpers.trees import Tree, scale, select
from ..problem import Iterate, Problem

_MAX_TRIALS = 30


class Search(NamedTuple):
    iterate: Iterate  # the start, unless a step was found
    t: Tensor  # the multiple of the direction that was taken, or else the next to try
    found: Tensor
    trials: Tensor


def backtrack(
    problem: Problem,
    start: Iterate,
    direction: Tree,
    t: Tensor,
    contraction: Tensor,
    sufficient_decrease: Tensor,
) -> Search:
    """Shrink `t` until the step t·direction meets Armijo's condition."""
    M, x = problem.manifold, start.point
    slope = M.inner_product(x, start.gradient, direction)
    squared_length = M.inner_product(x, direction, direction)

    def attempt(search: Search) -> Search:
        trial = problem.evaluate(M.retraction(x, scale(search.t, direction)))
        change = trial.cost - start.cost
        # Where roundoff hides the change, the trapezoidal rule gives it from the two slopes
        # (Hager and Zhang's approximate Wolfe condition).
        carried = M.transport(x, trial.point, direction)
        estimate = search.t * (slope + M.inner_product(trial.point, trial.gradient, carried)) / 2
        # That rule misleads over long steps, so a cost of tiny scale must not all count as
        # roundoff. Its scale is the curvature for which this step would be Newton's.
        unit = (-slope / (search.t * squared_length)).clamp(max=1)
        hidden = change.abs() <= unit * cost_noise(start.cost / unit)
        change = torch.where(hidden, estimate, change)

        found = (change <= sufficient_decrease * search.t * slope) & trial.is_finite
        t = torch.where(found, search.t, contraction * search.t)
        return Search(select(found, trial, start), t, found, search.trials + 1)

    no_trials = torch.zeros_like(t, dtype=torch.int64)
    return while_loop(
        lambda search: ~search.found & (search.trials < _MAX_TRIALS),
        attempt,
        Search(start, t, no_trials.bool(), no_trials),
    )
