"""The test of second order: does the Hessian have a clearly negative eigenvalue?

The outer loop calls `examine` where a solve would otherwise end. An iterate goes in, and a
`Curvature` comes out, with a direction for the solver to leave by if the point is a saddle.

The test is CG on H + εI with a random right-hand side (Royer, O'Neill and Wright, 2020), which is
Lanczos's method in another form. Until it meets a direction of curvature below −ε, no part of the
residual along an eigenvector below −ε can shrink. So a small residual shows that there is none.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from ..helpers.control import while_loop
from ..helpers.hashing import normal_like
from ..helpers.precision import PRECISION, cost_noise, relative_noise
from ..helpers.trees import Tree, add_scaled, largest_entry, map_leaves, scale, select
from ..manifolds import Manifold
from ..manifolds.matrices import or_one
from ..problem import Iterate, Problem
from ..problem.functions import Operator

_RESIDUAL = 1e-8  # times √dim, it is about the chance of missing a negative eigenvalue
_ROUGH_RESIDUAL = 1e-2  # in the search for a better direction than one that is known
_ALWAYS_CLEAR = 1e-3  # of the Hessian's size, however loose the tolerance on the gradient is


class Curvature(NamedTuple):
    """What the last examination has found. Checkpoints store it by these names."""

    is_current: Tensor  # whether the point is still the one that was examined
    value: Tensor  # along `direction`: 0 if none is clearly negative, and NaN if the Hessian is
    direction: Tree  # of unit length and not uphill, or else 0
    cost: Tensor
    is_leaving: Tensor  # whether the last step was tried from a saddle

    @classmethod
    def unknown(cls, at: Iterate) -> "Curvature":
        zero, no_direction = map_leaves(torch.zeros_like, (at.cost, at.gradient))
        return cls(zero.bool(), zero, no_direction, zero + torch.inf, zero.bool())

    def after_step(self, step_size: Tensor) -> "Curvature":
        is_current = self.is_current & (step_size == 0)
        return self._replace(is_current=is_current, is_leaving=self.is_saddle)

    @property
    def is_saddle(self) -> Tensor:
        """Whether the point has negative curvature. A maximum counts as a saddle."""
        return self.is_current & (self.value < 0)

    @property
    def is_minimum(self) -> Tensor:
        return self.is_current & (self.value == 0)

    def is_left_behind(self, at: Iterate, unit: Tensor) -> Tensor:
        """Whether the cost has since fallen by more than roundoff."""
        return at.cost < self.cost - cost_noise(at.cost, unit)


class _Search(NamedTuple):
    direction: Tree
    value: Tensor  # the curvature along it
    is_found: Tensor
    products: Tensor


def examine(problem: Problem, at: Iterate, last: Curvature) -> tuple[Curvature, Tensor]:
    """The curvature at an iterate, and the number of Hessian products that finding it took."""
    M, x, hessian = problem.manifold, at.point, problem.hessian(at)
    none = torch.zeros_like(at.cost, dtype=torch.int64)
    start = random_direction(M, x, none + 1)  # the hash of 0 is 0

    # In units of the Hessian's size no square overflows or vanishes, whatever the cost's scale.
    image = hessian(start)
    largest = or_one(largest_entry(image))
    size = largest * or_one(M.norm(x, scale(1 / largest, image)))
    threshold = _threshold(problem, at, size)
    # If leaving has gained nothing, the usual bound of the theory ends the attempts.
    lenient = torch.maximum(threshold, threshold.sqrt())
    threshold = torch.where(last.is_left_behind(at, problem.unit), threshold, lenient)

    def twice_as_negative(best: _Search) -> _Search:
        """Look for twice the negative curvature, since CG's first find may be barely negative."""
        is_first = best.value == 0
        bound = torch.where(is_first, -threshold, 2 * best.value)
        tolerance = torch.where(is_first, _RESIDUAL, _ROUGH_RESIDUAL)
        new = _below(problem, x, lambda v: scale(1 / size, hessian(v)), best, bound, tolerance)
        is_news = new.is_found | new.value.isnan()
        kept = select(is_news, (new.direction, new.value), (best.direction, best.value))
        return _Search(*kept, new.is_found, new.products)

    first = _Search(start, torch.zeros_like(size), M.norm(x, start) > 0, none + 1)
    best = while_loop(lambda search: search.is_found, twice_as_negative, first)
    sign = torch.where(M.inner_product(x, at.gradient, best.direction) > 0, -1.0, 1.0)
    direction = select(best.value < 0, scale(sign, best.direction), M.zero_vector(x))
    found = Curvature(none == 0, best.value * size, direction, at.cost, last.is_leaving)
    return map_leaves(torch.clone, found), best.products


def _threshold(problem: Problem, at: Iterate, size: Tensor) -> Tensor:
    """Curvature is clearly negative below minus this, in units of `size`."""
    dtype = size.dtype
    error = relative_noise(dtype)
    if not problem.hessian_source.is_exact:
        error = PRECISION[dtype].difference_probe
    roundoff = relative_noise(dtype) * cancelled_curvature(problem.manifold, at)
    # Beside a curve of minimisers, as a symmetry makes, the curvature is as small as the gradient.
    by_gradient = (4 * at.gradient_norm / size).clamp(max=_ALWAYS_CLEAR)
    return 16 * error + roundoff / size + by_gradient


class _Recurrence(NamedTuple):
    r: Tree  # the residual
    r_z: Tensor
    d: Tree  # the direction that was last tried
    value: Tensor  # the curvature along it
    done: Tensor
    products: Tensor


def _below(
    problem: Problem, x: Tree, hessian: Operator, start: _Search, bound: Tensor, tolerance: Tensor
) -> _Search:
    """Looks for a direction of curvature below `bound`, by CG on H − bound·I."""
    M = problem.manifold
    limit = start.products + 10 * M.dim + 100

    def step(s: _Recurrence) -> _Recurrence:
        z = problem.precondition(x, s.r)
        r_z = M.inner_product(x, s.r, z)
        if z is not s.r:  # a preconditioner that is meant for minima may be indefinite at a saddle
            is_usable = (r_z > 0) & r_z.isfinite()
            z, r_z = select(is_usable, (z, r_z), (s.r, M.inner_product(x, s.r, s.r)))
        d = M.to_tangent_space(x, add_scaled(z, r_z / s.r_z, s.d))
        h_d, d_d = hessian(d), M.inner_product(x, d, d)
        value = M.inner_product(x, d, h_d) / d_d
        alpha = r_z / (d_d * (value - bound))
        r = M.to_tangent_space(x, add_scaled(s.r, -alpha, add_scaled(h_d, -bound, d)))
        done = ~(value > bound) | (M.norm(x, r) <= tolerance) | (s.products >= limit)
        return _Recurrence(r, r_z, d, value, done, s.products + 1)

    zero = torch.zeros_like(bound)
    first = _Recurrence(
        start.direction, zero + 1, M.zero_vector(x), zero, zero.bool(), start.products
    )
    end = while_loop(lambda s: ~s.done, step, first)
    value = torch.where(end.value.isfinite(), end.value, torch.nan)
    return _Search(_normalised(M, x, end.d), value, value <= bound, end.products)


def random_direction(M: Manifold, x: Tree, counter: Tensor) -> Tree:
    """A unit tangent vector that has a fair share of every eigenvector."""
    counter, noise = normal_like(counter, M.zero_vector(x))
    vector = M.to_tangent_space(x, noise)
    if not M.has_euclidean_metric:
        # Noise leans to the directions that the metric makes long, and a gradient to the short.
        # Their weights differ, so that they cannot cancel.
        gradient = M.euclidean_to_riemannian_gradient(x, normal_like(counter, x)[1])
        vector = add_scaled(_normalised(M, x, vector), 0.5, _normalised(M, x, gradient))
    # Again, since a nearly normal draw leaves much roundoff.
    vector = _normalised(M, x, M.to_tangent_space(x, vector))
    return vector if M.dim else M.zero_vector(x)


def cancelled_curvature(M: Manifold, at: Iterate) -> Tensor:
    """The size of the Hessian's term for the manifold's bending, whose roundoff stays in it."""
    if not M.has_euclidean_metric:
        return torch.zeros_like(at.cost)
    normal = map_leaves(torch.sub, at.euclidean_gradient, at.gradient)
    return largest_entry(normal) / largest_entry(at.point).clamp(min=1)


def _normalised(M: Manifold, x: Tree, vector: Tree) -> Tree:
    return scale(1 / or_one(M.norm(x, vector)), vector)
