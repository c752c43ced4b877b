"""The flat spaces: `Euclidean`, `ComplexEuclidean`, `Symmetric` and `SkewSymmetric`."""

import math

import torch
from torch import Tensor

from .coordinates import (
    of_real_entries,
    real_entries,
    skew_coordinates,
    skew_matrix,
    symmetric_coordinates,
    symmetric_matrix,
)
from .embedded import EmbeddedManifold
from .matrices import real_product, skew_part, symmetric_part
from .tensors import copies, positive_sizes


class _LinearSpace(EmbeddedManifold):
    _rank = 0
    _basis_rests_on = EmbeddedManifold._basis_rests_on | {"project_point"}

    def projection(self, point: Tensor, vector: Tensor) -> Tensor:
        return self.project_point(vector)

    def weingarten(self, point: Tensor, tangent_vector: Tensor, normal_vector: Tensor) -> Tensor:
        return torch.zeros_like(tangent_vector)

    def transport(self, point_a: Tensor, point_b: Tensor, tangent_vector_a: Tensor) -> Tensor:
        return tangent_vector_a

    def exp(self, point: Tensor, tangent_vector: Tensor) -> Tensor:
        return self.project_point(point + tangent_vector)

    def log(self, point_a: Tensor, point_b: Tensor) -> Tensor:
        return point_b - point_a

    def squared_dist(self, point_a: Tensor, point_b: Tensor) -> Tensor:
        return self._total(real_product(point_b - point_a, point_b - point_a))


class Euclidean(_LinearSpace):
    """All real tensors of one shape: `Euclidean(3)` holds vectors, `Euclidean(3, 2)` matrices."""

    def __init__(self, *shape: int) -> None:
        shape = positive_sizes(self, *shape)
        dim = math.prod(shape) * (2 if self.has_complex_points else 1)
        super().__init__(shape, dim, ", ".join(map(str, shape)))

    def project_point(self, point: Tensor) -> Tensor:
        return self._promoted(point)

    def _violation(self, point: Tensor) -> Tensor:
        return point - point  # NaN for an entry that is not finite

    def _in_closed_basis(self, point: Tensor, vector: Tensor) -> Tensor:
        return real_entries(vector, 0)

    def _from_closed_basis(self, point: Tensor, coordinates: Tensor) -> Tensor:
        return of_real_entries(coordinates, (), self.has_complex_points)


class ComplexEuclidean(Euclidean):
    """All complex tensors of one shape."""

    has_complex_points = True


class Symmetric(_LinearSpace):
    """Symmetric n×n matrices; for k > 1, stacks of k of them."""

    def __init__(self, n: int, k: int = 1) -> None:
        n, k = positive_sizes(self, n, k)
        super().__init__(*copies(k, (n, n), n * (n + 1) // 2, str(n)))

    def project_point(self, point: Tensor) -> Tensor:
        return symmetric_part(point)

    @property
    def _stack_shape(self) -> tuple[int, ...]:
        return self.shape[:-2]

    def _in_closed_basis(self, point: Tensor, vector: Tensor) -> Tensor:
        return symmetric_coordinates(vector)

    def _from_closed_basis(self, point: Tensor, coordinates: Tensor) -> Tensor:
        return symmetric_matrix(coordinates, self.shape[-1])


class SkewSymmetric(_LinearSpace):
    """Skew-symmetric n×n matrices; for k > 1, stacks of k of them."""

    def __init__(self, n: int, k: int = 1) -> None:
        n, k = positive_sizes(self, n, k)
        super().__init__(*copies(k, (n, n), n * (n - 1) // 2, str(n)))

    def project_point(self, point: Tensor) -> Tensor:
        return skew_part(point)

    @property
    def _stack_shape(self) -> tuple[int, ...]:
        return self.shape[:-2]

    def _in_closed_basis(self, point: Tensor, vector: Tensor) -> Tensor:
        return skew_coordinates(vector)

    def _from_closed_basis(self, point: Tensor, coordinates: Tensor) -> Tensor:
        return skew_matrix(coordinates, self.shape[-1])
