"""The open manifolds as what they also are: convex sets in a flat space, with a boundary.

Their own metrics hide the slope beside the boundary, and their retractions bend there, so a linear
model of residuals holds for ever shorter steps. Levenberg-Marquardt therefore passes its manifold
to `flattened`, and steps along straight lines. `boundary_at` gives it the curvature that keeps such
a step inside (Coleman and Li, 1996). Every other manifold is left as it is.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..helpers.control import branch
from ..helpers.trees import Tree, leaves, map_leaves
from .correlation import Correlation, by_covariance, normalized
from .embedded import EmbeddedManifold
from .jacobi import semidefinite_eigh
from .manifold import Manifold
from .matrices import (
    also_complex,
    as_complex,
    as_real,
    cholesky,
    diagonal_of,
    identity_like,
    largest_magnitude,
    largest_row_sum,
    or_one,
    symmetric_part,
)
from .positive import Positive
from .positive_definite import HermitianPositiveDefinite, SymmetricPositiveDefinite
from .power import Power
from .probabilities import DoublyStochastic, Simplex
from .product import Product
from .real_view import RealView, joined, split
from .restricted import Restricted
from .spd_metrics import BuresWasserstein, LogEuclidean

Weight = Callable[[Tensor, Tensor], Tensor]
"""Of the boundary's curvature and the solver's scale, entry by entry."""

_KEPT = 0.01  # the share of its distance from the boundary that a point keeps in one step


class Boundary:
    """The curvature that a boundary adds to a model: the outward slope, over the distance.

    A step that the slope drives outward then ends just short of the boundary. This base class is
    that of a manifold with no boundary.
    """

    def weighted(self, weight: Weight, scales: Tree, vector: Tree) -> Tree:
        """`vector` times `weight`, in the coordinates in which the curvature is diagonal."""
        return map_leaves(lambda v, d: v * weight(torch.zeros_like(d), d), vector, scales)

    def reduced(self, gradient: Tree) -> Tree:
        """`gradient` less its normal part, as the entries far from the boundary suggest that."""
        return gradient


class _OfEntries(Boundary):
    def __init__(self, room: Tensor, gradient: Tensor, reduced: Callable[[Tensor], Tensor]) -> None:
        self._reduced = reduced
        self._curvature = _curvature(reduced(gradient).clamp(min=0), room)

    def weighted(self, weight: Weight, scales: Tensor, vector: Tensor) -> Tensor:
        return vector * weight(self._curvature, scales)

    def reduced(self, gradient: Tensor) -> Tensor:
        return self._reduced(gradient)


class _OfEigenvalues(Boundary):
    def __init__(self, point: Tensor, gradient: Tensor, is_start: Tensor) -> None:
        x, g = _real(point), _real(symmetric_part(gradient))
        # A start may have many eigenvalues that are all but 0. Among them the gradient says which
        # directions lead inward. Later the steps themselves have turned the eigenvectors that way.
        size = is_start * largest_magnitude(x) * torch.finfo(x.dtype).eps ** 0.5
        tilt = size * (g / or_one(largest_magnitude(g)))
        self._basis = basis = _eigenvectors(x, tilt)
        slopes, least = _along(basis, g).clamp(min=0), _least_eigenvalues(basis, x)
        room = torch.maximum(_along(basis, x) - 2 * least, least / 16)
        # Off the diagonal this is the bend of the boundary itself.
        self._curvature = _curvature(_pair_sums(slopes), _pair_sums(room))

    def weighted(self, weight: Weight, scales: Tensor, vector: Tensor) -> Tensor:
        basis, scale = self._basis, scales.real.mean((-2, -1), keepdim=True)
        entries = basis.mT @ _real(vector) @ basis * weight(self._curvature, scale)
        result = basis @ entries @ basis.mT
        return as_complex(result) if vector.is_complex() else result


class _OfCorrelations(_OfEigenvalues):
    def __init__(self, point: Tensor, gradient: Tensor, is_start: Tensor) -> None:
        self._point = point
        super().__init__(point, self.reduced(gradient), is_start)

    def reduced(self, gradient: Tensor) -> Tensor:
        return by_covariance(self._point, gradient)


class _OfFactors(Boundary):
    def __init__(self, factors: Tree) -> None:
        self._factors = factors

    def weighted(self, weight: Weight, scales: Tree, vector: Tree) -> Tree:
        return map_leaves(lambda b, *of: b.weighted(weight, *of), self._factors, scales, vector)

    def reduced(self, gradient: Tree) -> Tree:
        return map_leaves(lambda b, g: b.reduced(g), self._factors, gradient)


class _OfParts(Boundary):
    def __init__(self, whole: Boundary) -> None:
        self._whole = whole

    def weighted(self, weight: Weight, scales: Tree, vector: Tree) -> Tree:
        scales = map_leaves(torch.abs, joined(scales))  # both parts of an entry share one
        return split(self._whole.weighted(weight, scales, joined(vector)))

    def reduced(self, gradient: Tree) -> Tree:
        return split(self._whole.reduced(joined(gradient)))


class _Flat(EmbeddedManifold):
    """The points of `curved`, with the Euclidean metric. A step is cut short of the boundary."""

    def __init__(self, curved: Any) -> None:
        super().__init__(curved.shape, curved.dim)
        self._curved, self._rank = curved, curved._rank
        self.has_complex_points = curved.has_complex_points

    def projection(self, point: Tensor, vector: Tensor) -> Tensor:
        return self._curved.projection(point, vector)

    def project_point(self, point: Tensor) -> Tensor:
        return self._curved.project_point(point)

    def retraction(self, point: Tensor, tangent_vector: Tensor) -> Tensor:
        nearest = torch.maximum(_KEPT * point, point.clamp(max=self._floor(point)))
        return torch.maximum(point + tangent_vector, nearest)

    def boundary_at(self, point: Tensor, gradient: Tensor, is_start: Tensor) -> Boundary:
        return _OfEntries(point, gradient, lambda g: g)

    def _floor(self, point: Tensor) -> float:
        return _least_entry(point)


class _FlatProbabilities(_Flat):
    def projection(self, point: Tensor, vector: Tensor) -> Tensor:
        for axis in range(-self._curved._rank, 0):
            vector = vector - vector.mean(axis, keepdim=True)
        return vector

    def retraction(self, point: Tensor, tangent_vector: Tensor) -> Tensor:
        return self._curved._normalized(super().retraction(point, tangent_vector))

    def boundary_at(self, point: Tensor, gradient: Tensor, is_start: Tensor) -> Boundary:
        riemannian = self._curved.euclidean_to_riemannian_gradient
        # A step that keeps the sums is no more exact than this in any entry.
        room = (point - self._floor(point)).clamp(min=torch.finfo(point.dtype).eps)
        return _OfEntries(room, gradient, lambda g: riemannian(point, g) / point)


class _FlatStochastic(_FlatProbabilities):
    def _floor(self, point: Tensor) -> float:
        # Below this the matrix may fall apart into blocks, between which the sums say nothing.
        return 8 * torch.finfo(point.dtype).eps


class _FlatDefinite(_Flat):
    def retraction(self, point: Tensor, tangent_vector: Tensor) -> Tensor:
        moved = symmetric_part(point + tangent_vector)
        unit = identity_like(point)
        margin = unit * _least_eigenvalues(unit, point.real)[..., None]

        def cut_short() -> Tensor:
            lifted = symmetric_part(_lifted(moved, point))
            # Eigenvectors of a cluster near 0 are inexact, and so may be the lift.
            is_clear = cholesky(lifted - margin / 2).real.isfinite()
            return torch.where(is_clear, lifted, lifted + margin)

        is_inside = cholesky(moved - _KEPT * point - margin).real.isfinite().all()
        moved = branch(is_inside, lambda: moved, cut_short)
        return moved + 0 * cholesky(moved)  # NaN, if roundoff has put it outside

    def boundary_at(self, point: Tensor, gradient: Tensor, is_start: Tensor) -> Boundary:
        return _OfEigenvalues(point, gradient, is_start)


class _FlatCorrelation(_FlatDefinite):
    def projection(self, point: Tensor, vector: Tensor) -> Tensor:
        return symmetric_part(vector) * (1 - identity_like(point))

    def retraction(self, point: Tensor, tangent_vector: Tensor) -> Tensor:
        return normalized(super().retraction(point, tangent_vector))

    def boundary_at(self, point: Tensor, gradient: Tensor, is_start: Tensor) -> Boundary:
        return _OfCorrelations(point, gradient, is_start)


# By exact type, since a subclass may well be a smaller set.
_FLAT: dict[type, type[_Flat]] = {
    Positive: _Flat,
    Simplex: _FlatProbabilities,
    DoublyStochastic: _FlatStochastic,
    SymmetricPositiveDefinite: _FlatDefinite,
    HermitianPositiveDefinite: _FlatDefinite,
    LogEuclidean: _FlatDefinite,
    BuresWasserstein: _FlatDefinite,
    Correlation: _FlatCorrelation,
}


def flattened(M: Manifold) -> Manifold:
    """`M` with each open factor made flat, or `M` itself if it has none."""
    if type(M) is Product:
        factors = map_leaves(flattened, M.manifolds)
        is_same = all(a is b for a, b in zip(leaves(factors), leaves(M.manifolds), strict=True))
        return M if is_same else Product(factors)
    if type(M) is Power:
        return M if (base := flattened(M.manifold)) is M.manifold else Power(base, M.n)
    if type(M) is Restricted:
        return (
            M if (whole := flattened(M.whole)) is M.whole else Restricted(whole, M.is_fixed, M.box)
        )
    if type(M) is RealView:
        return M if (whole := flattened(M.complex)) is M.complex else RealView(whole)
    return _FLAT[type(M)](M) if type(M) in _FLAT else M


def boundary_at(flat: Manifold, point: Tree, gradient: Tree, is_start: Tensor) -> Boundary:
    """The boundary of a manifold that `flattened` has given, for a Euclidean `gradient`."""
    if type(flat) is Product:
        of_factor = functools.partial(boundary_at, is_start=is_start)
        return _OfFactors(map_leaves(of_factor, flat.manifolds, point, gradient))
    if type(flat) is Power:
        return boundary_at(flat.manifold, point, gradient, is_start)
    if type(flat) is Restricted:
        return boundary_at(flat.whole, point, gradient, is_start)
    if type(flat) is RealView:
        return _OfParts(boundary_at(flat.complex, joined(point), joined(gradient), is_start))
    return flat.boundary_at(point, gradient, is_start) if isinstance(flat, _Flat) else Boundary()


def _curvature(slope: Tensor, distance: Tensor) -> Tensor:
    limits = torch.finfo(slope.dtype)
    return (slope / distance.clamp(min=limits.tiny)).clamp(max=limits.max / 4)


@also_complex
def _lifted(moved: Tensor, point: Tensor) -> Tensor:
    """`moved`, with each eigenvalue raised to a share of what `point` has in its direction."""
    basis = _eigenvectors(point, moved - point)
    nearest = torch.maximum(
        _KEPT * _along(basis, point), _least_eigenvalues(basis, moved.abs() + point)
    )
    lift = (nearest - _along(basis, moved)).clamp(min=0)
    return moved + basis * lift[..., None, :] @ basis.mT


def _eigenvectors(point: Tensor, change: Tensor) -> Tensor:
    """The eigenvectors of `point + change`. A large shift would blur the eigenvalues near 0."""
    shift = largest_row_sum(change)
    return semidefinite_eigh(point + change + shift * identity_like(point))[1]


def _least_eigenvalues(basis: Tensor, matrix: Tensor) -> Tensor:
    """How small the eigenvalues along `basis` may be, for a Cholesky factor still to exist."""
    sizes = (basis.square() * diagonal_of(matrix)[..., None]).sum(-2)
    return 2 * matrix.shape[-1] * torch.finfo(matrix.dtype).eps * sizes + _least_entry(matrix)


def _least_entry(like: Tensor) -> float:
    """The least entry that a point may have, since the metrics divide by its square."""
    return torch.finfo(like.dtype).tiny ** 0.5


def _along(basis: Tensor, matrix: Tensor) -> Tensor:
    return (basis * (matrix @ basis)).sum(-2)


def _pair_sums(values: Tensor) -> Tensor:
    return values[..., None] + values[..., None, :]


def _real(matrix: Tensor) -> Tensor:
    return as_real(matrix) if matrix.is_complex() else matrix
