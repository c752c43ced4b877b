"""`Problem`: all that a solver may ask of the cost, in Riemannian form.

Staging and the checks build one from a manifold and an oracle. The oracle gives Euclidean values
and derivatives, and this converts them. Solvers evaluate only through it, and so know no back end.
"""

from collections.abc import Callable, Container
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..helpers.control import branch
from ..helpers.precision import PRECISION
from ..helpers.trees import Tree, add_scaled, dot, leaves, map_leaves, scale
from ..manifolds import Manifold
from ..manifolds.box import Box
from ..manifolds.flat import Boundary, boundary_at, flattened
from ..manifolds.internal import Slope, falls_inward, rigid_step
from ..manifolds.restricted import Restricted, unrestricted
from .differences import best_step, central_difference
from .functions import (
    CURVATURE,
    EVALUATE,
    PRECONDITION,
    PULL,
    PUSH,
    SCHEDULE,
    SPLIT_PUSH,
    VALUES,
    Hessian,
    Operator,
    Oracle,
    Riemannian,
)
from .minibatches import Minibatches
from .training import Training


class Iterate(NamedTuple):
    """A point, and all that is known there to first order."""

    point: Tree
    cost: Tensor
    gradient: Tree
    gradient_norm: Tensor
    euclidean_gradient: Tree

    @classmethod
    def without_gradient(cls, point: Tree, cost: Tensor) -> "Iterate":
        return cls(point, cost, (), torch.full_like(cost, torch.nan), ())

    @property
    def steepness(self) -> Tensor:
        """The Euclidean gradient's length, which does not vanish at a solution on a manifold."""
        return dot(self.euclidean_gradient, self.euclidean_gradient).sqrt()

    @property
    def is_finite(self) -> Tensor:
        if not leaves(self.gradient):
            return self.cost.isfinite()
        return self.cost.isfinite() & self.gradient_norm.isfinite()


class Evaluations(NamedTuple):
    """How often a solve evaluated the cost, the gradient and the Hessian's product.

    A product by differences counts only as a product, though it evaluates the gradient.
    """

    cost: Tensor
    """Evaluations of the cost, with or without its gradient."""
    gradient: Tensor
    """Evaluations of the gradient."""
    hessian: Tensor
    """Products with the Hessian."""

    @classmethod
    def of_start(cls, start: Iterate) -> "Evaluations":
        """The counts once the start has been evaluated."""
        one = start.cost.new_ones((), dtype=torch.int64)
        return cls(one, one * bool(leaves(start.gradient)), torch.zeros_like(one))

    def plus(self, iterates: Tensor | int, hessian_products: Tensor | int = 0) -> "Evaluations":
        """After more evaluations of both cost and gradient, and more products."""
        return Evaluations(
            self.cost + iterates, self.gradient + iterates, self.hessian + hessian_products
        )

    def plus_costs(self, count: Tensor | int) -> "Evaluations":
        """After more evaluations of the cost alone."""
        return self._replace(cost=self.cost + count)


@dataclass(frozen=True)
class Problem:
    manifold: Manifold
    oracle: Oracle
    hessian_source: Hessian
    offers: Container[str] = ()  # the functions that the oracle has besides the cost
    minibatches: Minibatches | None = None
    tolerance: Any = None  # the gradient norm at which the solve will end
    unit: Any = 1  # about how much the cost changes over a unit of distance, but at most 1
    seed: Any = None
    given: Tree = ()  # tensors for the method itself, such as a right-hand side
    training: Training | None = None
    is_robust: bool = False
    # With a robust loss, one scalar: see `Reweighted`.
    least_curvature: tuple[Tensor, ...] = ()
    sampler: Callable[[Tree, Tree], tuple[Iterate, Tree]] | None = None  # in place of `sample`

    @property
    def box(self) -> Box | None:
        """The bounds, if there are any. An iterate's gradient is then the projected one."""
        return self.manifold.box if type(self.manifold) is Restricted else None

    @property
    def free_dim(self) -> Tensor | int:
        """The dimension, without the parts that are fixed."""
        return self.manifold.free_dim if type(self.manifold) is Restricted else self.manifold.dim

    def active(self, at: Iterate) -> Tree:
        """With bounds: masks of the entries that are fixed, or pressed against a bound."""
        M: Any = self.manifold
        return M.box.with_blocked(M.is_fixed, at.point, scale(-1, at.gradient))

    def holding(self, is_fixed: Tree) -> "Problem":
        """The same problem, with these parts fixed."""
        return replace(self, manifold=Restricted(unrestricted(self.manifold), is_fixed, self.box))

    def without_bounds(self) -> "Problem":
        M: Any = self.manifold
        return replace(self, manifold=Restricted(M.whole, M.is_fixed)) if self.box else self

    def unprojected_gradient(self, at: Iterate) -> Tree:
        """The gradient, with the slopes of those entries that are on a bound."""
        if (box := self.box) is None:
            return at.gradient
        return box.map(lambda _, __, ___, slope: slope, at.gradient, at.euclidean_gradient)

    def cost(self, point: Tree) -> Tensor:
        return self.oracle.call(EVALUATE, point)[0]

    def evaluate(self, point: Tree) -> Iterate:
        return self.iterate(point, *self.oracle.call(EVALUATE, point))

    def evaluate_start(self, start: Tree) -> Iterate:
        """Evaluate the start. If the cost is singular there on a bound, move a little inward."""
        first, M, box = self.evaluate(start), self.manifold, self.box
        if box is None:
            return first

        def further_in() -> Iterate:
            inside = box.away_from_bounds(start, torch.finfo(first.cost.dtype).eps ** 0.25)
            return self.evaluate(M.retraction(start, M.inverse_retraction(start, inside)))

        return branch(first.is_finite, lambda: map_leaves(torch.clone, first), further_in)

    def iterate(self, point: Tree, cost: Tensor, euclidean: Tree) -> Iterate:
        """The iterate at `point`, from its cost and its Euclidean gradient."""
        M = self.manifold
        if not leaves(euclidean):
            return Iterate.without_gradient(point, cost)
        if type(euclidean) is Riemannian:
            gradient = euclidean.gradient
            euclidean = M.to_tangent_space(point, gradient) if type(M) is Restricted else gradient
        else:
            euclidean = M.free_entries(euclidean) if type(M) is Restricted else euclidean
            gradient = M.euclidean_to_riemannian_gradient(point, euclidean)
        # Near a solution the projection cancels most digits, and what is left is not tangent.
        gradient = M.to_tangent_space(point, gradient)
        if box := self.box:
            gradient = box.projected_gradient(point, gradient)
            # In an active entry the slope may be infinite, as that of a root is at 0.
            euclidean = box.map(lambda _, __, e, g: e.where(e.isfinite(), g), euclidean, gradient)
        return Iterate(point, cost, gradient, M.norm(point, gradient), euclidean)

    def sample(self, point: Tree, last_batch: Tree = None) -> tuple[Iterate, Tree]:
        """Evaluate on the next minibatch, or on all the data. Also gives that minibatch."""
        if self.sampler:
            return self.sampler(point, last_batch)
        if not (batch := self.next_batch(last_batch)):
            return self.evaluate(point), ()
        return self.iterate(point, *self.oracle.call(EVALUATE, point, batch.indices)), batch

    def next_batch(self, last: Tree) -> Tree:
        if (batches := self.minibatches) is None:
            return ()
        return batches.first(self.seed) if last is None else batches.after(last)

    @property
    def sparse_factors(self) -> list[int]:
        """The positions of the product's factors that are sparse embeddings."""
        return [table.factor for table in self.training.tables] if self.training else []

    def schedule(self, step: Tensor) -> Tensor | float:
        return self.oracle.call(SCHEDULE, step) if SCHEDULE in self.offers else 1

    def hessian(self, at: Iterate) -> Operator:
        """The Riemannian Hessian, as a function of a tangent vector."""
        if self.hessian_source is Hessian.DIFFERENCES:
            return self._differenced_hessian(at)
        M, x, product = self.manifold, at.point, self.oracle.hessian_at(at.point)
        if self.hessian_source is Hessian.RIEMANNIAN:
            return product
        return lambda v: M.euclidean_to_riemannian_hessian(
            x, at.euclidean_gradient, product(M.point_velocity(x, v)), v
        )

    def precondition(self, point: Tree, vector: Tree) -> Tree:
        if PRECONDITION not in self.offers:
            return vector
        return self.manifold.to_tangent_space(point, self.oracle.call(PRECONDITION, point, vector))

    @property
    def flat(self) -> Manifold:
        """The manifold with its open factors made flat, or the manifold itself if it has none."""
        return flattened(self.manifold)

    def flat_step(self, point: Tree, tangent_vector: Tree) -> Tree:
        """A retraction on `flat`, along which residuals of poses stay as linear as they can."""
        return rigid_step(self.flat, point, tangent_vector)

    def flat_gradient(self, at: Iterate) -> Tree:
        if (flat := self.flat) is self.manifold:
            return at.gradient
        gradient = flat.euclidean_to_riemannian_gradient(at.point, at.euclidean_gradient)
        return flat.to_tangent_space(at.point, gradient)

    def boundary(self, at: Iterate, is_start: Tensor) -> Boundary:
        """The curvature that keeps a step on `flat` inside."""
        return boundary_at(self.flat, at.point, at.euclidean_gradient, is_start)

    def falls_inward(
        self, point: Tree, euclidean: Tree, steepest: Tensor, noise: Tensor | float = 0
    ) -> Tensor | None:
        """Whether the metric hides a slope away from the boundary, or None if there is none.

        `steepest` is the longest Euclidean gradient so far, and `noise` what roundoff may leave.
        """
        share = PRECISION[steepest.dtype].min_gradient_norm ** 0.5
        least = (share * self.unit * torch.ones_like(steepest)).clamp(min=noise)
        slope = Slope(least, torch.maximum(least, share * steepest))
        return falls_inward(self.manifold, point, euclidean, slope)

    def values(self, point: Tree) -> list[Tensor]:
        """The vector c(x), in parts: the residuals, or the equalities and the inequalities."""
        return self.oracle.call(VALUES, point)

    def pull(self, point: Tree, weights: Tensor) -> Tree:
        """The Euclidean gradient of ⟨weights, c⟩."""
        return self.oracle.call(PULL, point, weights, *self.least_curvature)

    def push(self, point: Tree, tangent: Tree) -> Tensor:
        """The derivative of c along a tangent vector."""
        v = self.manifold.point_velocity(point, tangent)
        if self.hessian_source is not Hessian.DIFFERENCES:
            return self.oracle.call(PUSH, point, v, *self.least_curvature)
        # The probe is relative to those entries that it moves.
        length = dot(v, v).sqrt()
        length = torch.where(length > 0, length, 1.0)
        size = dot(map_leaves(torch.abs, point), map_leaves(torch.abs, v)) / length
        step = best_step(size.clamp(min=1e-3)) / length
        box = self.box
        centre = box.with_room(point, scale(step, v)) if box else point

        def values(t: Tensor) -> Tensor:
            moved = add_scaled(centre, t, v)
            return torch.cat(self.values(box.clipped(moved) if box else moved))

        return central_difference(values, step)

    def split_push(self, point: Tree, tangents: list[Tree]) -> Tensor:
        """As `push`, with a vector for each row of the colours that sparsity.py has given."""
        if len(tangents) == 1:
            return self.push(point, tangents[0])
        first, *others = (self.manifold.point_velocity(point, v) for v in tangents)
        return self.oracle.call(SPLIT_PUSH, point, first, *self.least_curvature, others)

    def curvature(self, point: Tree, weights: Tensor, tangent: Tree) -> Tree:
        """The Euclidean Hessian of ⟨weights, c⟩ along a tangent vector."""
        return self.oracle.call(
            CURVATURE, point, weights, self.manifold.point_velocity(point, tangent)
        )

    def _differenced_hessian(self, at: Iterate) -> Operator:
        M, x = self.manifold, at.point
        dtype = leaves(x)[0].dtype
        # Far from the origin a probe of fixed length would vanish in roundoff.
        probe = M.point_magnitude(x) * torch.finfo(dtype).eps ** 0.5
        probe = probe.clamp(min=PRECISION[dtype].difference_probe)

        def product(v: Tree) -> Tree:
            length = M.norm(x, v)
            step = probe / torch.where(length > 0, length, 1.0)
            nearby = self.evaluate(M.retraction(x, scale(step, v)))
            change = add_scaled(M.transport(nearby.point, x, nearby.gradient), -1, at.gradient)
            return scale(length / probe, change)

        return product
