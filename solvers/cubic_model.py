"""The subproblem of cubic regularisation, by nonlinear CG with an exact line search."""

from typing import NamedTuple

import torch
from torch import Tensor

from ..helpers.control import while_loop
from ..helpers.trees import Tree, add_scaled, scale, select
from ..problem import Iterate, Problem

_MAX_NEWTON_STEPS = 40


class ModelStep(NamedTuple):
    step: Tree
    decrease: Tensor  # as the model without its cubic term predicts it
    hessian_products: Tensor


class _State(NamedTuple):
    eta: Tree  # the step so far
    h_eta: Tree  # its product with the Hessian
    r: Tree  # the model's gradient
    d: Tree  # the search direction
    done: Tensor
    products: Tensor


def minimise_cubic_model(
    problem: Problem, at: Iterate, sigma: Tensor, tolerance: Tensor, max_products: Tensor
) -> ModelStep:
    """Nearly minimise ⟨g, η⟩ + ½⟨η, Hη⟩ + ⅓σ‖η‖³, to a gradient of `tolerance`·‖g‖."""
    M, x, hessian = problem.manifold, at.point, problem.hessian(at)

    def inner(u: Tree, v: Tree) -> Tensor:
        return M.inner_product(x, u, v)

    # The model is divided by ‖g‖, so that its terms do not go with the cost's scale.
    unit = 1 / at.gradient_norm
    g, sigma = scale(unit, at.gradient), unit * sigma

    def step(s: _State) -> _State:
        u = scale(1 / M.norm(x, s.d), s.d)
        h_u = scale(unit, hessian(u))
        t = _line_minimum(inner(s.r, u), inner(u, h_u), sigma, inner(s.eta, u), M.norm(x, s.eta))
        moves = t > 0  # and so is no NaN
        moved = add_scaled(s.eta, t, u), add_scaled(s.h_eta, t, h_u)
        eta, h_eta = select(moves, moved, (s.eta, s.h_eta))

        length = M.norm(x, eta)
        r = add_scaled(add_scaled(g, 1, h_eta), sigma * length, eta)
        beta = (inner(r, add_scaled(r, -1, s.r)) / inner(s.r, s.r)).clamp(min=0)
        d = M.to_tangent_space(x, add_scaled(scale(-1, r), beta, s.d))
        products = s.products + 1
        # The model is itself off by about the slope of its cubic term.
        is_solved = M.norm(x, r) <= torch.maximum(tolerance, sigma * length**2)
        done = ~moves | is_solved | (products >= max_products)
        return _State(eta, h_eta, r, d, done, products)

    origin, none = M.zero_vector(x), torch.zeros_like(max_products)
    end = while_loop(
        lambda s: ~s.done, step, _State(origin, origin, g, scale(-1, g), none.bool(), none)
    )
    decrease = -inner(end.eta, add_scaled(g, 0.5, end.h_eta)) * at.gradient_norm
    return ModelStep(end.eta, decrease, end.products)


def _line_minimum(
    slope: Tensor, curvature: Tensor, sigma: Tensor, along: Tensor, length: Tensor
) -> Tensor:
    """A t > 0 where the model's slope along a unit vector u vanishes, by safeguarded Newton steps.

    `along` is ⟨η, u⟩ and `length` is ‖η‖.
    """
    eps = torch.finfo(slope.dtype).eps

    def improve(state: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        t, low, high, _, steps = state
        growth = t * (2 * along + t)  # of ‖η + tu‖², apart, so that a small t keeps its digits
        reach = (length**2 + growth).clamp(min=0).sqrt()
        value = (
            slope + t * (curvature + sigma * reach) + sigma * along * (growth / (reach + length))
        )
        derivative = curvature + sigma * reach * (1 + ((along + t) / reach) ** 2)
        low, high = torch.where(value < 0, t, low), torch.where(value < 0, high, t)
        newton = t - value / derivative
        better = torch.where((low <= newton) & (newton <= high), newton, (low + high) / 2)
        return better, low, high, (better - t).abs() > eps**0.5 * t, steps + 1

    # With w = along + t ≥ 0 the slope is at least σw² + curvature·w - deficit.
    deficit = curvature * along + sigma * length * along - slope
    root = (curvature**2 + 4 * sigma * deficit).clamp(min=0).sqrt()
    w = torch.where(
        curvature > 0, 2 * deficit / (root + curvature), (root - curvature) / (2 * sigma)
    )
    high = w.clamp(min=0) - along + 8 * eps * length
    guess = -slope / (curvature + sigma * length)
    t = torch.where((guess > 0) & (guess < high), guess, high)
    start: tuple[Tensor, ...] = (
        t,
        torch.zeros_like(t),
        high,
        slope < 0,
        torch.zeros_like(t, dtype=torch.int64),
    )
    t = while_loop(lambda s: s[3] & (s[4] < _MAX_NEWTON_STEPS), improve, start)[0]
    return torch.where(slope < 0, t, 0.0)
