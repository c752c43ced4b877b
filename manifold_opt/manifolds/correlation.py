"""`Correlation`: positive definite matrices with a unit diagonal.

A correlation matrix C stands for all the covariances DCD with a positive diagonal D. The metric is
the quotient of their affine-invariant one (David and Gu, 2019; Thanwerdas and Pennec, 2021). So
each formula lifts a tangent vector to the covariances, works there, and normalises the result.
"""

import torch
from torch import Tensor

from .coordinates import Complement, symmetric_coordinates
from .internal import Slope
from .matrices import cholesky, diagonal_of, identity_like, symmetric_part, whitening
from .positive_definite import PositiveDefinite, SymmetricPositiveDefinite


class Correlation(PositiveDefinite):
    """Correlation matrices of size n×n and full rank; for k > 1, stacks of k of them.

    Tangent vectors are symmetric, with a zero diagonal. For a lower rank, use `Elliptope`.
    """

    _has_units = False

    def __init__(self, n: int, *, k: int = 1) -> None:
        super().__init__(n, k=k)
        self._covariances = SymmetricPositiveDefinite(n, k=k)

    def _dim_of_one(self, n: int) -> int:
        return n * (n - 1) // 2

    def _terms(self, point: Tensor, u: Tensor, v: Tensor) -> Tensor:
        return self._covariances._terms(point, _lifted(point, u), _lifted(point, v))

    def projection(self, point: Tensor, vector: Tensor) -> Tensor:
        # The derivative of `normalized`. Unlike dropping the diagonal, it keeps off the boundary.
        change = symmetric_part(vector - diagonal_of(vector)[..., None] * point)
        return change * (1 - identity_like(point))

    def project_point(self, point: Tensor) -> Tensor:
        return normalized(super().project_point(point))

    def euclidean_to_riemannian_gradient(self, point: Tensor, euclidean_gradient: Tensor) -> Tensor:
        return self.projection(point, point @ by_covariance(point, euclidean_gradient) @ point)

    def euclidean_to_riemannian_hessian(
        self,
        point: Tensor,
        euclidean_gradient: Tensor,
        euclidean_hessian: Tensor,
        tangent_vector: Tensor,
    ) -> Tensor:
        gradient, lift = by_covariance(point, euclidean_gradient), _lifted(point, tangent_vector)
        # How `gradient` changes along the lift, which also changes the variances.
        change = (
            by_covariance(point, euclidean_hessian)
            - _row_products(symmetric_part(euclidean_gradient), tangent_vector).diag_embed()
            - symmetric_part(diagonal_of(lift)[..., None] * gradient)
        )
        hessian = self._covariances.euclidean_to_riemannian_hessian(point, gradient, change, lift)
        return self.projection(point, hessian)

    def retraction(self, point: Tensor, tangent_vector: Tensor) -> Tensor:
        return normalized(self._covariances.retraction(point, _lifted(point, tangent_vector)))

    def transport(self, point_a: Tensor, point_b: Tensor, tangent_vector_a: Tensor) -> Tensor:
        # It keeps the length of the lift, which shrinks with the eigenvalues near the boundary.
        change = cholesky(point_b) @ whitening(point_a)
        return self.projection(point_b, change @ _lifted(point_a, tangent_vector_a) @ change.mT)

    def exp(self, point: Tensor, tangent_vector: Tensor) -> Tensor:
        return normalized(self._covariances.exp(point, _lifted(point, tangent_vector)))

    def _falls_inward(self, point: Tensor, gradient: Tensor, slope: Slope) -> Tensor | None:
        return super()._falls_inward(point, by_covariance(point, gradient), slope)

    def _from_noise(self, noise: Tensor) -> Tensor:
        return normalized(super()._from_noise(noise))

    def _violation(self, point: Tensor) -> Tensor:
        return super()._violation(point) + ((point - 1) * identity_like(point)).abs()

    def _in_closed_basis(self, point: Tensor, vector: Tensor) -> Tensor:
        whole = self._covariances._in_closed_basis(point, vector)
        return _horizontal_space(point).of_vector(whole)

    def _from_closed_basis(self, point: Tensor, coordinates: Tensor) -> Tensor:
        whole = _horizontal_space(point).vector(coordinates)
        return self.projection(point, self._covariances._from_closed_basis(point, whole))


def normalized(covariance: Tensor) -> Tensor:
    """Its correlation matrix, whose diagonal is exactly 1."""
    scales = diagonal_of(covariance).rsqrt()
    correlation = covariance * (scales[..., None] * scales[..., None, :])
    return torch.where(identity_like(covariance) == 1, 1.0, correlation)


def by_covariance(point: Tensor, gradient: Tensor) -> Tensor:
    """The Euclidean gradient of cost(normalized(·)), from that of the cost."""
    gradient = symmetric_part(gradient)
    return gradient - _row_products(gradient, point).diag_embed()


def _row_products(a: Tensor, b: Tensor) -> Tensor:
    return (a * b).sum(-1)


def _lifted(point: Tensor, vector: Tensor) -> Tensor:
    """The shortest change of the covariance that changes the correlations by `vector`."""
    W = whitening(point)
    inverse = W.mT @ W
    root = whitening(identity_like(point) + point * inverse)
    rescaling = root.mT @ (root @ _row_products(inverse, vector)[..., None])
    return vector - (rescaling + rescaling.mT) * point


def _horizontal_space(point: Tensor) -> Complement:
    """What is orthogonal to the rescaling of each variable, in the covariances' coordinates."""
    rescalings = whitening(point).mT[..., None] * cholesky(point)[..., None, :]
    return Complement(symmetric_coordinates(symmetric_part(rescalings)).mT)
