"""The linear system behind the derivatives of a solution, as a method that never moves.

The solution and the gradient that autograd brings go in, and the last state holds the answer.
driver/derivatives.py runs it, compiled and batched as any other method is.
"""

import dataclasses
import functools
from typing import NamedTuple

import torch
from torch import Tensor

from ..helpers.control import while_loop
from ..helpers.trees import Tree, add_scaled, map_leaves, scale
from ..problem import Evaluations, Iterate, Needs, Problem
from ..problem.functions import Operator
from ..problem.linear_solvers import SparseCholesky
from .conjugate_gradients import Quadratic, model_step, recurrence
from .settings import Setting

_PRODUCTS_PER_STEP = 32
_WITH_A_FACTOR = 500  # products, of which a regular Hessian needs a few dozen
_LEAST_CURVATURE = 0.1  # of a robust loss, in the preconditioner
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
    # For a cost of residuals: "sparse" preconditions by a factorisation of JᵀJ.
    linear_solver: str | None = None

    @property
    def needs(self) -> Needs:
        needs = Needs.GRADIENT | Needs.HESSIAN
        needs |= Needs.RESIDUALS if self.linear_solver else needs
        return needs | Needs.SPARSITY if self.linear_solver == "sparse" else needs

    @property
    def requires_sparsity(self) -> bool:
        return False

    def without_sparsity(self, size: object = None) -> "Adjoint":
        return self._replace(linear_solver="iterative")

    def by_blocks(self, size: object = None) -> "Adjoint":
        return self.without_sparsity()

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
        quadratic = Quadratic(M, minus_b, problem.hessian(at), self._preconditioner(problem, at))
        limit = self.max_products
        limit = limit.clamp(max=_WITH_A_FACTOR) if self.linear_solver == "sparse" else limit
        first, step = recurrence(quadratic, None, self.tolerance, limit)
        search = first if search is None else search
        until = search.products + _PRODUCTS_PER_STEP if self.pauses else limit
        search = while_loop(lambda s: ~s.done & (s.products < until), step, search)

        u = model_step(quadratic, search, self.tolerance)
        is_regular = is_zero | (u.is_solved & _is_isolated(problem, at, u.step, b))
        velocity = map_leaves(torch.clone, M.point_velocity(x, scale(wanted.gradient_norm, u.step)))
        spent = Evaluations.of_start(at).plus(1, u.hessian_products)
        residual, no_step = M.norm(x, search.r), torch.zeros_like(at.cost)
        return State(at, search, velocity, is_regular, residual, no_step, spent)

    def _preconditioner(self, problem: Problem, at: Iterate) -> Operator:
        if self.linear_solver != "sparse":
            return functools.partial(problem.precondition, at.point)
        least = (torch.full_like(at.cost, _LEAST_CURVATURE),) * problem.is_robust
        gram = SparseCholesky(dataclasses.replace(problem, least_curvature=least), at.point)
        # A smaller shift would blow up the roundoff along a free gauge.
        factor = gram.factorised(shift=torch.finfo(at.cost.dtype).eps ** 0.7)
        return gram.basis.on_vectors(factor.solve)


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
    if M.has_finite_diameter:
        return is_steady & (newton <= _LARGEST_CHANGE * M.typical_dist)
    return is_steady
