"""What a solver may ask of a problem."""

from typing import NamedTuple

import torch
from torch import Tensor

from ..helpers.precision import PRECISION
from ..helpers.trees import Tree, add_scaled, largest_entry, leaves, scale
from ..manifolds import Manifold
from .functions import Hessian, Operator, Oracle


class Iterate(NamedTuple):
    """A point, and all that is known there to first order."""

    point: Tree
    cost: Tensor
    gradient: Tree
    gradient_norm: Tensor
    euclidean_gradient: Tree

    @property
    def is_finite(self) -> Tensor:
        return self.cost.isfinite() & self.gradient_norm.isfinite()


class Evaluations(NamedTuple):
    """How often a solve evaluated the cost, the gradient and the Hessian's product.

    A product by differences counts only as a product, though it evaluates the gradient.
    """

    cost: Tensor
    gradient: Tensor
    hessian: Tensor

    @classmethod
    def of_start(cls, start: Iterate) -> "Evaluations":
        one = start.cost.new_ones((), dtype=torch.int64)
        return cls(one, one, torch.zeros_like(one))

    def plus(self, iterates: Tensor | int, hessian_products: Tensor | int = 0) -> "Evaluations":
        return Evaluations(
            self.cost + iterates, self.gradient + iterates, self.hessian + hessian_products
        )


class Problem:
    def __init__(
        self, manifold: Manifold, oracle: Oracle, hessian: Hessian, preconditioned: bool
    ) -> None:
        self.manifold = manifold
        self._oracle, self._hessian, self._preconditioned = oracle, hessian, preconditioned

    def evaluate(self, point: Tree) -> Iterate:
        M = self.manifold
        cost, euclidean = self._oracle.evaluate(point)
        # Near a solution the projection cancels most digits, and what is left is not tangent.
        gradient = M.to_tangent_space(point, M.euclidean_to_riemannian_gradient(point, euclidean))
        return Iterate(point, cost, gradient, M.norm(point, gradient), euclidean)

    def hessian(self, at: Iterate) -> Operator:
        """The Riemannian Hessian, as a function of a tangent vector."""
        if self._hessian is Hessian.DIFFERENCES:
            return self._differenced_hessian(at)
        M, x, product = self.manifold, at.point, self._oracle.hessian_at(at.point)
        if self._hessian is Hessian.RIEMANNIAN:
            return product
        return lambda v: M.euclidean_to_riemannian_hessian(
            x, at.euclidean_gradient, product(M.embedding(x, v)), v
        )

    def precondition(self, point: Tree, vector: Tree) -> Tree:
        if not self._preconditioned:
            return vector
        return self.manifold.to_tangent_space(point, self._oracle.precondition(point, vector))

    def _differenced_hessian(self, at: Iterate) -> Operator:
        M, x = self.manifold, at.point
        dtype = leaves(x)[0].dtype
        # Far from the origin a probe of fixed length would vanish in roundoff.
        probe = largest_entry(x) * torch.finfo(dtype).eps ** 0.5
        probe = probe.clamp(min=PRECISION[dtype].difference_probe)

        def product(v: Tree) -> Tree:
            length = M.norm(x, v)
            step = probe / torch.where(length > 0, length, 1.0)
            nearby = self.evaluate(M.retraction(x, scale(step, v)))
            change = add_scaled(M.transport(nearby.point, x, nearby.gradient), -1, at.gradient)
            return scale(length / probe, change)

        return product
