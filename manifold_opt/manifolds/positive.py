"""`Positive`: matrices with positive entries, and the metric of their logarithms."""

import torch
from torch import Tensor

from .internal import Slope
from .tensors import TensorManifold, copies, nan_unless, positive_sizes


class Positive(TensorManifold):
    """m×n matrices with positive entries. Distance is the Euclidean one between their logarithms.

    For k > 1, stacks of k of them. Transport leaves a vector as it is, or with
    `use_parallel_transport` scales it with the point.
    """

    _has_units = False
    _rank = 0

    def __init__(self, m: int, n: int, *, k: int = 1, use_parallel_transport: bool = False) -> None:
        m, n, k = positive_sizes(self, m, n, k)
        self._is_parallel = bool(use_parallel_transport)
        arguments = f"{m}, {n}" + ", use_parallel_transport=True" * self._is_parallel
        super().__init__(*copies(k, (m, n), m * n, arguments))

    def _terms(self, point: Tensor, u: Tensor, v: Tensor) -> Tensor:
        return (u / point) * (v / point)

    def projection(self, point: Tensor, vector: Tensor) -> Tensor:
        return vector

    def euclidean_to_riemannian_gradient(self, point: Tensor, euclidean_gradient: Tensor) -> Tensor:
        return euclidean_gradient * point * point

    def euclidean_to_riemannian_hessian(
        self,
        point: Tensor,
        euclidean_gradient: Tensor,
        euclidean_hessian: Tensor,
        tangent_vector: Tensor,
    ) -> Tensor:
        return (euclidean_hessian * point + euclidean_gradient * tangent_vector) * point

    def retraction(self, point: Tensor, tangent_vector: Tensor) -> Tensor:
        return point + tangent_vector * (1 + tangent_vector / point / 2)

    def transport(self, point_a: Tensor, point_b: Tensor, tangent_vector_a: Tensor) -> Tensor:
        return tangent_vector_a * (point_b / point_a) if self._is_parallel else tangent_vector_a

    def exp(self, point: Tensor, tangent_vector: Tensor) -> Tensor:
        return point * (tangent_vector / point).exp()

    def log(self, point_a: Tensor, point_b: Tensor) -> Tensor:
        return point_a * _log_ratio(point_a, point_b)

    def squared_dist(self, point_a: Tensor, point_b: Tensor) -> Tensor:
        return self._total(_log_ratio(point_a, point_b) ** 2)

    def project_point(self, point: Tensor) -> Tensor:
        return made_positive(point)

    def _falls_inward(self, point: Tensor, gradient: Tensor, slope: Slope) -> Tensor | None:
        return (gradient < -slope.at(point.amax())).any()

    def _from_noise(self, noise: Tensor) -> Tensor:
        return noise.exp()

    def _violation(self, point: Tensor) -> Tensor:
        return point - point + nan_unless(point > 0)

    def _in_closed_basis(self, point: Tensor, vector: Tensor) -> Tensor:
        return (vector / point)[..., None]

    def _from_closed_basis(self, point: Tensor, coordinates: Tensor) -> Tensor:
        return point * coordinates[..., 0]


def made_positive(point: Tensor) -> Tensor:
    """Replace each entry that is not positive by √eps, from which a solver can still grow it."""
    return torch.where(point <= 0, torch.finfo(point.dtype).eps ** 0.5, point)


def _log_ratio(a: Tensor, b: Tensor) -> Tensor:
    is_near = (b - a).abs() < a / 2
    return torch.where(is_near, (torch.where(is_near, b - a, 0.0) / a).log1p(), b.log() - a.log())
