"""Riemannian gradient descent with backtracking (Boumal's textbook, chapter 4)."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from ..driver.entry import solver
from ..driver.method import Setting
from ..driver.options import fraction, positive
from ..helpers.trees import Tree, scale
from ..manifolds import Manifold
from ..problem import Evaluations, Iterate, Problem
from .line_search import backtrack


class State(NamedTuple):
    iterate: Iterate
    t: Tensor  # the multiple of the gradient to try first
    step_size: Tensor
    evaluations: Evaluations


class GradientDescent(NamedTuple):
    initial_step_size: Setting
    max_step_size: Setting
    contraction: Setting
    sufficient_decrease: Setting

    def init(self, problem: Problem, start: Tree) -> State:
        first = problem.evaluate(start)
        t, no_step = self.initial_step_size / first.gradient_norm, torch.zeros_like(first.cost)
        return State(first, t, no_step, Evaluations.of_start(first))

    def step(self, problem: Problem, state: State) -> State:
        current = state.iterate
        t = torch.minimum(state.t, self.max_step_size / current.gradient_norm)
        downhill = scale(-1, current.gradient)
        search = backtrack(
            problem, current, downhill, t, self.contraction, self.sufficient_decrease
        )
        return State(
            iterate=search.iterate,
            # Backtracking only shrinks the step, so the next search starts from a longer one.
            t=torch.where(search.found, 2 * search.t, search.t),
            step_size=torch.where(search.found, search.t * current.gradient_norm, 0.0),
            evaluations=state.evaluations.plus(search.trials),
        )


@solver(uses_hessian=False)
def gradient_descent(
    M: Manifold,
    *,
    initial_step_size: float = 1.0,
    contraction: float = 0.5,
    sufficient_decrease: float = 0.1,
) -> GradientDescent:
    """Minimise `cost(x, *args)` over the manifold `M` by gradient descent with backtracking.

    `grad(x, *args)` is the Euclidean gradient; without it, autodiff gives one. Without `x0` the
    start is random. Besides the options of every solver, it takes:

    initial_step_size: the length of the first step that is tried.
    contraction: the factor by which a step that fails is shortened.
    sufficient_decrease: a step must gain this share of the decrease that its slope promises.
    """
    return GradientDescent(
        initial_step_size=positive("initial_step_size", initial_step_size),
        # On a bounded manifold a retraction saturates, and longer steps all land alike.
        max_step_size=M.typical_dist if M._bounded else math.inf,
        contraction=fraction("contraction", contraction),
        sufficient_decrease=fraction("sufficient_decrease", sufficient_decrease),
    )
