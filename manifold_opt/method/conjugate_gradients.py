"""Preconditioned conjugate gradients on a tangent space.

A `Quadratic` goes in, and a step towards its stationary point comes out. With a radius this is the
truncated CG of Steihaug and Toint, for the subproblems of trust regions and Levenberg-Marquardt.
Without one it solves Hη = −g, for the derivatives of a solution.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from ..helpers.control import while_loop
from ..helpers.trees import Tree, add_scaled, scale
from ..manifolds import Manifold
from ..problem import Iterate
from ..problem.functions import Operator


class Quadratic(NamedTuple):
    """⟨g, η⟩ + ½⟨η, Hη⟩ on a tangent space, with g the gradient there."""

    manifold: Manifold
    at: Iterate
    hessian: Operator
    precondition: Operator


class ModelStep(NamedTuple):
    step: Tree
    decrease: Tensor  # as the model predicts it
    on_boundary: Tensor
    is_solved: Tensor  # whether H was positive along every direction, and the residual is small
    hessian_products: Tensor


class _State(NamedTuple):
    eta: Tree  # the step so far
    model: Tensor  # ⟨g, η⟩ + ½⟨η, Hη⟩, which is ½⟨η, g + r⟩
    r: Tree  # the residual, g + Hη
    r_z: Tensor  # ⟨r, z⟩, where z is the preconditioned residual
    d: Tree  # the search direction
    # Inner products in the preconditioner's norm, which only these recurrences can give.
    eta_eta: Tensor
    eta_d: Tensor
    d_d: Tensor
    on_boundary: Tensor
    is_convex: Tensor
    done: Tensor
    products: Tensor


def conjugate_gradients(
    quadratic: Quadratic, radius: Tensor | None, tolerance: Tensor, max_products: Tensor
) -> ModelStep:
    """Nearly minimise `quadratic` where ‖η‖ ≤ radius, to a residual of `tolerance`·‖g‖."""
    start, step = recurrence(quadratic, radius, tolerance, max_products)
    return model_step(quadratic, while_loop(lambda s: ~s.done, step, start), tolerance)


def model_step(quadratic: Quadratic, end: _State, tolerance: Tensor) -> ModelStep:
    M, at = quadratic.manifold, quadratic.at
    is_solved = end.is_convex & (M.norm(at.point, end.r) <= tolerance)
    decrease = -end.model * at.gradient_norm
    return ModelStep(end.eta, decrease, end.on_boundary, is_solved, end.products)


def recurrence(
    quadratic: Quadratic, radius: Tensor | None, tolerance: Tensor, max_products: Tensor
) -> tuple[_State, Callable[[_State], _State]]:
    """The first state, and what takes a state to the next."""
    M, at, hessian, precondition = quadratic
    x = at.point

    def inner(u: Tree, v: Tree) -> Tensor:
        return M.inner_product(x, u, v)

    # The model is divided by ‖g‖, which leaves its minimiser alone. Otherwise ⟨d, Hd⟩ would go
    # with the cube of the cost's scale, and could overflow or vanish.
    unit = 1 / at.gradient_norm
    g = scale(unit, at.gradient)

    def step(s: _State) -> _State:
        h_d = scale(unit, hessian(s.d))
        curvature = inner(s.d, h_d)
        alpha = s.r_z / curvature
        eta_eta = s.eta_eta + alpha * (2 * s.eta_d + alpha * s.d_d)

        on_boundary, length = s.on_boundary, alpha
        if radius is not None:
            on_boundary = (curvature <= 0) | (eta_eta >= radius**2)
            length = torch.where(on_boundary, _to_boundary(s, radius), alpha)
        # Not α, which is infinite at zero curvature: the preconditioner would be handed NaN.
        r = add_scaled(s.r, length, h_d)
        model = inner(add_scaled(s.eta, length, s.d), add_scaled(g, 1, r)) / 2
        # In exact arithmetic the model always falls. Roundoff or a differenced Hessian can make
        # it rise, and then the last step is the better one.
        fell = model < s.model
        if radius is None:  # a linear solve needs twice the digits that the model can show
            r, fell = M.to_tangent_space(x, r), alpha.isfinite()
        length, model = torch.where(fell, length, 0.0), torch.where(fell, model, s.model)
        eta = add_scaled(s.eta, length, s.d)

        z = precondition(r)
        r_z = inner(r, z)
        beta = r_z / s.r_z
        # Roundoff leads d out of the tangent space, where H is not even symmetric.
        d = M.to_tangent_space(x, add_scaled(scale(-1, z), beta, s.d))
        eta_d, d_d = beta * (s.eta_d + alpha * s.d_d), r_z + beta**2 * s.d_d

        products = s.products + 1
        done = on_boundary | ~fell | ~(r_z > 0) | (M.norm(x, r) <= tolerance)
        done = done | (products >= max_products)
        flags = on_boundary & fell, s.is_convex & (curvature > 0), done
        return _State(eta, model, r, r_z, d, eta_eta, eta_d, d_d, *flags, products)

    z = precondition(g)
    r_z, origin = inner(g, z), M.zero_vector(x)
    zero = torch.zeros_like(r_z)
    done = r_z == 0 if radius is None else zero.bool()  # a solver never steps from g = 0
    start = _State(
        origin, zero, g, r_z, scale(-1, z), zero, zero, r_z, on_boundary=zero.bool(),
        is_convex=~zero.bool(), done=done, products=torch.zeros_like(max_products),
    )  # fmt: skip
    return start, step


def _to_boundary(s: _State, radius: Tensor) -> Tensor:
    """The τ ≥ 0 with ‖η + τd‖ = radius."""
    d_norm = s.d_d.sqrt()
    along = s.eta_d / d_norm
    return ((along**2 + (radius**2 - s.eta_eta)).sqrt() - along) / d_norm
