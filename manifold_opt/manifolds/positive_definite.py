"""Positive definite matrices, real and complex, with the affine-invariant metric tr(X⁻¹UX⁻¹V).

The base class `PositiveDefinite` also serves the metrics of spd_metrics.py.
"""

import torch
from torch import Tensor

from ..helpers.derivatives import frozen
from .coordinates import coordinates_across, symmetric_coordinates, symmetric_matrix, vector_across
from .internal import Slope
from .matrices import (
    cholesky,
    diagonal_of,
    identity_like,
    in_one_dtype,
    largest_magnitude,
    largest_row_sum,
    matrix_exp,
    or_one,
    real_product,
    symmetric_part,
    whitening,
)
from .spectral import LOG, SQUARED_LOG, Spectrum
from .tensors import TensorManifold, copies, nan_unless, positive_sizes


class PositiveDefinite(TensorManifold):
    """The set of positive definite matrices. Each subclass gives it a metric."""

    _rank = 2

    def __init__(self, n: int, *, k: int = 1) -> None:
        n, k = positive_sizes(self, n, k)
        super().__init__(*copies(k, (n, n), self._dim_of_one(n), str(n)))

    def _dim_of_one(self, n: int) -> int:
        return n * n if self.has_complex_points else n * (n + 1) // 2

    def projection(self, point: Tensor, vector: Tensor) -> Tensor:
        return symmetric_part(vector)

    def project_point(self, point: Tensor) -> Tensor:
        eigenvalues, basis = torch.linalg.eigh(symmetric_part(self._promoted(point)))
        # The set is open, so what is not positive is lifted clear of roundoff.
        largest, eps = (
            or_one(eigenvalues.abs().amax(-1, keepdim=True)),
            torch.finfo(point.dtype).eps,
        )
        is_clear = eigenvalues > point.shape[-1] * eps * largest
        lifted = torch.where(is_clear, eigenvalues, eps**0.5 * largest)
        return symmetric_part(basis * lifted[..., None, :] @ basis.mH)

    def _falls_inward(self, point: Tensor, gradient: Tensor, slope: Slope) -> Tensor | None:
        size = diagonal_of(point).real.amax(-1)[..., None, None]
        shifted = symmetric_part(gradient) + slope.at(size) * identity_like(point)
        return ~cholesky(shifted).real.isfinite().all()

    def _from_noise(self, noise: Tensor) -> Tensor:
        return symmetric_part(matrix_exp(symmetric_part(noise) / (2 * noise.shape[-1] ** 0.5)))

    def _violation(self, point: Tensor) -> Tensor:
        size = largest_magnitude(point)
        return (point - point.mH).abs() / size + nan_unless(cholesky(point).real.isfinite())


class SymmetricPositiveDefinite(PositiveDefinite):
    """Symmetric positive definite n×n matrices; for k > 1, stacks of k of them.

    The metric is the affine-invariant one. `LogEuclidean` and `BuresWasserstein` have others.
    """

    _has_units = False

    def _terms(self, point: Tensor, u: Tensor, v: Tensor) -> Tensor:
        return real_product(_whitened(point, u), _whitened(point, v))

    def euclidean_to_riemannian_gradient(self, point: Tensor, euclidean_gradient: Tensor) -> Tensor:
        return self.projection(point, point @ euclidean_gradient @ point)

    def euclidean_to_riemannian_hessian(
        self,
        point: Tensor,
        euclidean_gradient: Tensor,
        euclidean_hessian: Tensor,
        tangent_vector: Tensor,
    ) -> Tensor:
        turning = tangent_vector @ symmetric_part(euclidean_gradient)
        return self.projection(point, (point @ euclidean_hessian + turning) @ point)

    def retraction(self, point: Tensor, tangent_vector: Tensor) -> Tensor:
        half = whitening(point) @ symmetric_part(tangent_vector)
        return self._restored(point + tangent_vector + half.mH @ half / 2)

    def transport(self, point_a: Tensor, point_b: Tensor, tangent_vector_a: Tensor) -> Tensor:
        return self.projection(point_b, tangent_vector_a)

    def exp(self, point: Tensor, tangent_vector: Tensor) -> Tensor:
        half = cholesky(point) @ matrix_exp(symmetric_part(_whitened(point, tangent_vector)) / 2)
        return self._restored(half @ half.mH)

    def log(self, point_a: Tensor, point_b: Tensor) -> Tensor:
        point_a, point_b = in_one_dtype(point_a, point_b)
        (spectrum, logs), low = _quotient(point_a, point_b), cholesky(point_a)
        return symmetric_part(low @ spectrum.apply(LOG, logs) @ low.mH)

    def squared_dist(self, point_a: Tensor, point_b: Tensor) -> Tensor:
        spectrum, logs = _quotient(*in_one_dtype(point_a, point_b))
        return self._total(spectrum.trace(SQUARED_LOG, logs**2)[..., None, None])

    def _restored(self, point: Tensor) -> Tensor:
        """Put a point that roundoff has moved back on the manifold."""
        return symmetric_part(point)

    def _in_closed_basis(self, point: Tensor, vector: Tensor) -> Tensor:
        return symmetric_coordinates(_whitened(point, vector))

    def _from_closed_basis(self, point: Tensor, coordinates: Tensor) -> Tensor:
        whitened = symmetric_matrix(coordinates, self.shape[-1], self.has_complex_points)
        low = cholesky(point)
        return symmetric_part(low @ whitened @ low.mH)


def _whitened(point: Tensor, matrix: Tensor) -> Tensor:
    W = whitening(point)
    return W @ matrix @ W.mH


def _quotient(a: Tensor, b: Tensor) -> tuple[Spectrum, Tensor]:
    """The spectrum of a⁻¹b, and its logarithms. For near points it comes from b - a."""
    W = whitening(a)
    change = W @ (b - a) @ W.mH
    is_near = largest_row_sum(frozen(change)) < 0.5
    spectrum = Spectrum(torch.where(is_near, change, W @ b @ W.mH))
    found, is_near = spectrum.eigenvalues, is_near[..., 0]
    # `eigh` errs by eps times the largest eigenvalue, which turns the smallest negative once both
    # points are ill-conditioned. As sums of squares they stay positive, and keep more digits.
    rows = spectrum.basis.mH @ frozen(W) @ cholesky(symmetric_part(frozen(b)))
    squares = real_product(rows, rows).sum(-1)
    spectrum.eigenvalues = torch.where(is_near, found + 1, squares)
    return spectrum, torch.where(is_near, found.log1p(), squares.log())


class HermitianPositiveDefinite(SymmetricPositiveDefinite):
    """Hermitian positive definite n×n matrices, with the affine-invariant metric."""

    has_complex_points = True


class SpecialHermitianPositiveDefinite(HermitianPositiveDefinite):
    """Hermitian positive definite matrices of determinant 1, with the affine-invariant metric."""

    def _falls_inward(self, point: Tensor, gradient: Tensor, slope: Slope) -> Tensor | None:
        return None  # no entry can grow alone, since the determinant is fixed

    def _dim_of_one(self, n: int) -> int:
        return n * n - 1

    def projection(self, point: Tensor, vector: Tensor) -> Tensor:
        share = diagonal_of(_whitened(point, vector)).real.mean(-1)[..., None, None]
        return symmetric_part(vector) - share * point

    def project_point(self, point: Tensor) -> Tensor:
        return self._restored(super().project_point(point))

    def _from_noise(self, noise: Tensor) -> Tensor:
        return self._restored(super()._from_noise(noise))

    def _restored(self, point: Tensor) -> Tensor:
        point = symmetric_part(point)
        return point * (-_mean_log_eigenvalue(point)).exp()

    def _violation(self, point: Tensor) -> Tensor:
        return super()._violation(point) + _mean_log_eigenvalue(point).abs()

    def _in_closed_basis(self, point: Tensor, vector: Tensor) -> Tensor:
        whole, n = super()._in_closed_basis(point, vector), self.shape[-1]
        traceless = coordinates_across(whole.new_ones(n), whole[..., :n])
        return torch.cat([traceless, whole[..., n:]], -1)

    def _from_closed_basis(self, point: Tensor, coordinates: Tensor) -> Tensor:
        n = self.shape[-1]
        diagonal = vector_across(coordinates.new_ones(n), coordinates[..., : n - 1])
        whole = torch.cat([diagonal, coordinates[..., n - 1 :]], -1)
        return super()._from_closed_basis(point, whole)


def _mean_log_eigenvalue(point: Tensor) -> Tensor:
    return 2 * diagonal_of(cholesky(point)).real.log().mean(-1)[..., None, None]
