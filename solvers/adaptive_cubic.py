"""Adaptive regularisation with cubics (Agarwal, Boumal, Bullins and Cartis, 2021)."""

from typing import NamedTuple

import torch
from torch import Tensor

from ..driver.entry import SECOND_ORDER, solver
from ..helpers.control import accept_if
from ..helpers.precision import cost_noise
from ..helpers.trees import Tree
from ..manifolds import Manifold
from ..method.settings import Setting, count, fraction, not_negative, positive
from ..problem import Evaluations, Iterate, Needs, Problem
from .cubic_model import minimise_cubic_model

_ACCEPTABLE, _VERY_GOOD = 0.1, 0.9


class State(NamedTuple):
    iterate: Iterate
    sigma: Tensor  # the weight of the cubic term
    step_size: Tensor
    evaluations: Evaluations


class AdaptiveCubic(NamedTuple):
    initial_step_size: Setting
    kappa: Setting
    theta: Setting
    max_inner_iterations: Setting

    @property
    def needs(self) -> Needs:
        return Needs.GRADIENT | Needs.HESSIAN

    def init(self, problem: Problem, start: Tree) -> State:
        first = problem.evaluate(start)
        sigma = first.gradient_norm / self.initial_step_size**2
        return State(first, sigma, torch.zeros_like(sigma), Evaluations.of_start(first))

    def step(self, problem: Problem, state: State) -> State:
        M, current, sigma = problem.manifold, state.iterate, state.sigma

        tolerance = torch.minimum((current.gradient_norm / problem.unit) ** self.theta, self.kappa)
        model = minimise_cubic_model(problem, current, sigma, tolerance, self.max_inner_iterations)
        candidate = problem.evaluate(M.retraction(current.point, model.step))

        # Near a minimiser both decreases drown in roundoff. The shift then takes ρ to 1.
        shift = cost_noise(current.cost, problem.unit)
        rho = (current.cost - candidate.cost + shift) / (model.decrease + shift)
        accept = (rho > _ACCEPTABLE) & (model.decrease > 0) & candidate.is_finite

        # After a run of good steps σ may be too small to matter, so a failure makes it matter.
        length = M.norm(current.point, model.step)
        larger = torch.fmax(4 * sigma, model.decrease / length / length**2)
        smaller = (sigma / 10).clamp(min=torch.finfo(sigma.dtype).tiny)
        return State(
            iterate=accept_if(accept, candidate, current),
            sigma=torch.where(accept, torch.where(rho > _VERY_GOOD, smaller, sigma), larger),
            step_size=torch.where(accept, length, 0.0),
            evaluations=state.evaluations.plus(1, model.hessian_products),
        )


@solver(*SECOND_ORDER)
def adaptive_cubic(
    M: Manifold,
    *,
    initial_step_size: float | None = None,
    kappa: float = 0.1,
    theta: float = 1.0,
    max_inner_iterations: int | None = None,
) -> AdaptiveCubic:
    """Minimise `cost(x, *args)` over the manifold `M` by Newton's method with a cubic penalty.

    It takes derivatives as `trust_regions` does, and besides the options of every solver:

    initial_step_size: the length of the first step if there were no curvature, which sets the
        first penalty. By default an eighth of `M.typical_dist`.
    kappa, theta: the model is minimised until its gradient is ‖grad‖·min(‖grad‖^theta, kappa),
        or is below that of the cubic term.
    max_inner_iterations: the most Hessian products in one step, by default `M.dim`.
    """
    if initial_step_size is None:
        initial_step_size = max(M.typical_dist, 1) / 8
    if max_inner_iterations is None:
        max_inner_iterations = max(M.dim, 1)
    return AdaptiveCubic(
        initial_step_size=positive("initial_step_size", initial_step_size),
        kappa=fraction("kappa", kappa),
        theta=not_negative("theta", theta),
        max_inner_iterations=count("max_inner_iterations", max_inner_iterations),
    )
