"""Riemannian gradient descent (Boumal's textbook, chapter 4).

Barzilai and Borwein's step is as in Iannazzo and Porcelli (2018), with the nonmonotone test of
Zhang and Hager (2004).
"""

from typing import NamedTuple

import torch
from torch import Tensor

from ..driver.entry import FIRST_ORDER, solver
from ..helpers.precision import relative_noise
from ..helpers.trees import Tree, add_scaled, scale
from ..manifolds import Manifold
from ..method.settings import Setting, one_of, positive
from ..problem import Evaluations, Iterate, Needs, Problem
from .line_search import LineSearch, make_line_search

_MEMORY = 0.85  # of the average of past costs, as Zhang and Hager chose


class State(NamedTuple):
    iterate: Iterate
    t: Tensor  # the multiple of the gradient to try first
    slack: Tensor  # by how much an average of past costs exceeds the cost
    step_size: Tensor
    evaluations: Evaluations


class GradientDescent(NamedTuple):
    initial_step_size: Setting
    step_rule: str
    line_search: LineSearch

    @property
    def needs(self) -> Needs:
        return Needs.GRADIENT

    def init(self, problem: Problem, start: Tree) -> State:
        first = problem.evaluate(start)
        t, zero = self.initial_step_size / first.gradient_norm, torch.zeros_like(first.cost)
        return State(first, t, zero, zero, Evaluations.of_start(first))

    def step(self, problem: Problem, state: State) -> State:
        current, slack = state.iterate, state.slack
        downhill = scale(-1, current.gradient)
        search = self.line_search.search(problem, current, downhill, state.t, slack)
        t = 2 * search.t
        if self.step_rule == "barzilai_borwein":
            factor = _barzilai_borwein(problem.manifold, current, search.iterate)
            t = torch.where(factor > 0, factor * search.t, t)
            slack = _MEMORY * (slack + current.cost - search.iterate.cost).clamp(min=0)
            # Once the gradient is mere roundoff, a step uphill would only spoil the answer.
            noise = relative_noise(slack.dtype) * current.steepness
            slack = torch.where(search.iterate.gradient_norm > noise, slack, 0.0)
        return State(
            iterate=search.iterate,
            t=torch.where(search.found, t, search.t),
            slack=slack,
            step_size=torch.where(search.found, search.t * current.gradient_norm, 0.0),
            evaluations=state.evaluations.plus(search.trials),
        )


def _barzilai_borwein(M: Manifold, old: Iterate, new: Iterate) -> Tensor:
    """⟨s, y⟩ / ⟨y, y⟩, as a multiple of the t of the step s = -t·gradient."""
    x, g = new.point, M.transport(old.point, new.point, old.gradient)
    y = add_scaled(new.gradient, -1, g)
    return -M.inner_product(x, g, y) / M.inner_product(x, y, y)


@solver(*FIRST_ORDER)
def gradient_descent(
    M: Manifold,
    *,
    initial_step_size: float = 1.0,
    contraction: float = 0.5,
    sufficient_decrease: float = 0.1,
    curvature: float = 0.9,
    line_search: str = "armijo",
    step_rule: str = "doubling",
) -> GradientDescent:
    """Minimise `cost(x, *args)` over the manifold `M` by gradient descent with a line search.

    `grad(x, *args)` is the Euclidean gradient; without it, autodiff gives one. Without `x0` the
    start is random. Besides the options of every solver, it takes:

    initial_step_size: the length of the first step that is tried.
    step_rule: how each later search begins. "doubling" tries twice the last step.
        "barzilai_borwein" estimates the curvature and lets the cost rise at times; it is often
        many times faster.
    line_search: "armijo", or "wolfe" for the strong Wolfe conditions.
    sufficient_decrease: a step must achieve this fraction of the decrease that the slope predicts.
    contraction: the factor by which "armijo" shortens a step that fails.
    curvature: "wolfe" ends where the slope has fallen to this fraction of that at the start.
    """
    return GradientDescent(
        initial_step_size=positive("initial_step_size", initial_step_size),
        step_rule=one_of("step_rule", step_rule, ("doubling", "barzilai_borwein")),
        line_search=make_line_search(M, line_search, sufficient_decrease, contraction, curvature),
    )
