"""The linear system behind the derivatives of a solution, as a method that ends at its start."""

from typing import NamedTuple

import torch
from torch import Tensor

from ...helpers.control import while_loop
from ...helpers.trees import Tree, add_scaled, map_leaves, scale, select
from ...problem import Evaluations, Iterate, Needs, Problem
from ..settings import Setting

_LARGEST_CHANGE = 0.1  # of a curvature that is to be trusted


class State(NamedTuple):
    iterate: Iterate
    velocity: Tree  # of the point's tensors along u
    is_regular: Tensor
    step_size: Tensor
    evaluations: Evaluations

    @property
    def report(self) -> dict[str, Tree]:
        return {"velocity": self.velocity, "is_regular": self.is_regular}


class _CG(NamedTuple):
    u: Tree
    r: Tree  # b − Hu
    r_z: Tensor
    d: Tree
    is_positive: Tensor  # every curvature so far
    is_solved: Tensor
    done: Tensor
    products: Tensor


class Adjoint(NamedTuple):
    """Solves Hess f(x)[u] = b, where b is the Riemannian form of the gradient `problem.given`."""

    tolerance: Setting  # of the residual, relative to ‖b‖
    max_products: Setting

    @property
    def needs(self) -> Needs:
        return Needs.GRADIENT | Needs.HESSIAN

    def init(self, problem: Problem, start: Tree) -> State:
        M, at = problem.manifold, problem.evaluate(start)
        wanted = problem.iterate(start, at.cost, problem.given)
        # A gradient that is normal to the manifold leaves only roundoff.
        is_zero = wanted.gradient_norm <= 16 * torch.finfo(at.cost.dtype).eps * wanted.steepness
        b = scale(torch.where(is_zero, 0.0, 1 / wanted.gradient_norm), wanted.gradient)
        end = self._conjugate_gradients(problem, at, b, is_zero)
        is_regular = is_zero | (
            end.is_solved & end.is_positive & _is_isolated(problem, at, end.u, b)
        )
        velocity = M._velocity(start, scale(wanted.gradient_norm, end.u))
        velocity = map_leaves(torch.clone, velocity)
        spent = Evaluations.of_start(at).plus(1, end.products)
        return State(at, velocity, is_regular, torch.zeros_like(at.cost), spent)

    def step(self, problem: Problem, state: State) -> State:
        return state

    def _conjugate_gradients(self, problem: Problem, at: Iterate, b: Tree, is_zero: Tensor) -> _CG:
        M, x, hessian = problem.manifold, at.point, problem.hessian(at)

        def step(s: _CG) -> _CG:
            h_d = hessian(s.d)
            curvature = M.inner_product(x, s.d, h_d)
            alpha = s.r_z / curvature
            u = select(alpha.isfinite(), add_scaled(s.u, alpha, s.d), s.u)
            r = M.to_tangent_space(x, add_scaled(s.r, -alpha, h_d))
            z = problem.precondition(x, r)
            r_z = M.inner_product(x, r, z)
            d = M.to_tangent_space(x, add_scaled(z, r_z / s.r_z, s.d))
            is_solved, products = M.norm(x, r) <= self.tolerance, s.products + 1
            done = is_solved | ~r_z.isfinite() | (products >= self.max_products)
            return _CG(u, r, r_z, d, s.is_positive & (curvature > 0), is_solved, done, products)

        z, none = problem.precondition(x, b), torch.zeros_like(self.max_products)
        start = _CG(
            M.zero_vector(x), b, M.inner_product(x, b, z), z, ~is_zero, is_zero, is_zero, none
        )
        return while_loop(lambda s: ~s.done, step, start)


def _is_isolated(problem: Problem, at: Iterate, u: Tree, b: Tree) -> Tensor:
    """Whether the curvature along u holds as far as the true minimiser may lie from x.

    The Hessian at x is never exactly singular, since x is not exactly the minimiser. But it then
    changes as much as it is, within the length of a Newton step (Kantorovich's condition).
    """
    M, x = problem.manifold, at.point
    length = M.norm(x, u)
    direction, curvature = scale(1 / length, u), M.inner_product(x, u, b) / length**2
    newton = at.gradient_norm / curvature
    resolved = torch.finfo(length.dtype).eps ** (1 / 3) * M._magnitude(x).clamp(min=1)
    distance = torch.maximum(newton, resolved)
    there = problem.evaluate(M.retraction(x, scale(distance, direction)))
    change = add_scaled(M.transport(there.point, x, there.gradient), -1, at.gradient)
    found = M.inner_product(x, change, direction) / distance
    is_steady = (found - curvature).abs() <= _LARGEST_CHANGE * curvature
    return is_steady & (newton <= _LARGEST_CHANGE * M.typical_dist) if M._bounded else is_steady
