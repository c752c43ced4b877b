"""The linear system behind the derivatives of a solution, as a method that never moves.

The solution and the gradient that autograd brings go in, and the last state holds the answer.
driver/derivatives.py runs it, compiled and batched as any other method is.
"""

import functools
from typing import NamedTuple

import torch
from torch import Tensor

from ..helpers.control import while_loop
from ..helpers.trees import Tree, add_scaled, map_leaves, scale
from ..problem import Evaluations, Iterate, Needs, Problem
from .conjugate_gradients import Quadratic, model_step, recurrence
from .settings import Setting

_PRODUCTS_PER_STEP = 32
_LARGEST_CHANGE = 0.1  # of a curvature that is to be trusted


class State(NamedTuple):
    iterate: Iterate
    search: Tree  # the state of conjugate gradients
    velocity: Tree  # of the point's tensors along u
    is_regular: Tensor
    residual: Tensor  # relative to ‖b‖
    step_size: Tensor
    evaluations: Evaluations


class Adjoint(NamedTuple):
    """Solves Hess f(x)[u] = b, where b is the Riemannian form of the gradient `problem.given`."""

    tolerance: Setting  # of the residual, relative to ‖b‖
    max_products: Setting
    pauses: bool  # after every few products. If not, the first state holds the answer

    @property
    def needs(self) -> Needs:
        return Needs.GRADIENT | Needs.HESSIAN

    def init(self, problem: Problem, start: Tree) -> State:
        return self._advanced(problem, problem.evaluate(start), None)

    def step(self, problem: Problem, state: State) -> State:
        return self._advanced(problem, state.iterate, state.search) if self.pauses else state

    def _advanced(self, problem: Problem, at: Iterate, search: Tree) -> State:
        M, x = problem.manifold, at.point
        wanted = problem.iterate(x, at.cost, problem.given)
        # A gradient that is normal to the manifold leaves only roundoff.
        is_zero = wanted.gradient_norm <= 16 * torch.finfo(at.cost.dtype).eps * wanted.steepness
        b = scale(torch.where(is_zero, 0.0, 1 / wanted.gradient_norm), wanted.gradient)
        minus_b = at._replace(gradient=scale(-1, b), gradient_norm=torch.ones_like(at.cost))
        precondition = functools.partial(problem.precondition, x)
        quadratic = Quadratic(M, minus_b, problem.hessian(at), precondition)
        first, step = recurrence(quadratic, None, self.tolerance, self.max_products)
        search = first if search is None else search
        until = search.products + _PRODUCTS_PER_STEP if self.pauses else self.max_products
        search = while_loop(lambda s: ~s.done & (s.products < until), step, search)

        u = model_step(quadratic, search, self.tolerance)
        is_regular = is_zero | (u.is_solved & _is_isolated(problem, at, u.step, b))
        velocity = map_leaves(torch.clone, M.point_velocity(x, scale(wanted.gradient_norm, u.step)))
        spent = Evaluations.of_start(at).plus(1, u.hessian_products)
        residual, no_step = M.norm(x, search.r), torch.zeros_like(at.cost)
        return State(at, search, velocity, is_regular, residual, no_step, spent)


def _is_isolated(problem: Problem, at: Iterate, u: Tree, b: Tree) -> Tensor:
    """Whether the curvature along u holds as far as the true minimiser may lie from x.

    The Hessian at x is never exactly singular, since x is not exactly the minimiser. But it then
    changes as much as it is, within the length of a Newton step (Kantorovich's condition).
    """
    M, x = problem.manifold, at.point
    length = M.norm(x, u)
    direction, curvature = scale(1 / length, u), M.inner_product(x, u, b) / length**2
    newton = at.gradient_norm / curvature
    resolved = torch.finfo(length.dtype).eps ** (1 / 3) * M.point_magnitude(x).clamp(min=1)
    distance = torch.maximum(newton, resolved)
    there = problem.evaluate(M.retraction(x, scale(distance, direction)))
    change = add_scaled(M.transport(there.point, x, there.gradient), -1, at.gradient)
    found = M.inner_product(x, change, direction) / distance
    is_steady = (found - curvature).abs() <= _LARGEST_CHANGE * curvature
    return (
        is_steady & (newton <= _LARGEST_CHANGE * M.typical_dist)
        if M.has_finite_diameter
        else is_steady
    )
