"""The matrix groups: `SpecialOrthogonalGroup`, `UnitaryGroup` and `SpecialEuclideanGroup`."""

import math

import torch
from torch import Tensor

from .euclidean import Euclidean
from .matrices import alike, identity_like, matrix_exp, skew_part, symmetric_part
from .orthonormal import polar_factor, q_factor
from .product import Product
from .rotation_angles import rotation_log, squared_log_norm
from .stiefel import is_polar
from .tensors import TensorManifold, copies, positive_sizes, unless


class _Group(TensorManifold):
    """A tangent vector V at X is skew, and stands for the velocity XV."""

    has_finite_diameter = True
    _rank = 2

    def __init__(self, n: int, *, k: int = 1, retraction: str = "qr") -> None:
        n, k = positive_sizes(self, n, k)
        self._polar = is_polar(retraction)
        dim = n * n if self.has_complex_points else n * (n - 1) // 2
        super().__init__(*copies(k, (n, n), dim, f"{n}" + ", retraction='polar'" * self._polar))

    @property
    def typical_dist(self) -> float:
        return math.pi * math.sqrt(math.prod(self.shape[:-1]))

    def projection(self, point: Tensor, vector: Tensor) -> Tensor:
        return skew_part(point.mH @ vector)

    def to_tangent_space(self, point: Tensor, vector: Tensor) -> Tensor:
        return skew_part(vector)

    def embedding(self, point: Tensor, tangent_vector: Tensor) -> Tensor:
        return point @ tangent_vector

    def euclidean_to_riemannian_gradient(self, point: Tensor, euclidean_gradient: Tensor) -> Tensor:
        return self.projection(point, euclidean_gradient)

    def euclidean_to_riemannian_hessian(
        self,
        point: Tensor,
        euclidean_gradient: Tensor,
        euclidean_hessian: Tensor,
        tangent_vector: Tensor,
    ) -> Tensor:
        multipliers = symmetric_part(point.mH @ euclidean_gradient)
        return skew_part(point.mH @ euclidean_hessian - tangent_vector @ multipliers)

    def retraction(self, point: Tensor, tangent_vector: Tensor) -> Tensor:
        moved = point + point @ skew_part(tangent_vector)
        return (polar_factor if self._polar else q_factor)(moved)

    def transport(self, point_a: Tensor, point_b: Tensor, tangent_vector_a: Tensor) -> Tensor:
        return tangent_vector_a

    def exp(self, point: Tensor, tangent_vector: Tensor) -> Tensor:
        moved = point @ matrix_exp(skew_part(tangent_vector))
        return moved - moved @ (moved.mH @ moved - identity_like(moved)) / 2  # against drift

    def log(self, point_a: Tensor, point_b: Tensor) -> Tensor:
        return rotation_log(self._change(point_a, point_b))

    def squared_dist(self, point_a: Tensor, point_b: Tensor) -> Tensor:
        return self._total(squared_log_norm(self._change(point_a, point_b))[..., None, None])

    def _change(self, point_a: Tensor, point_b: Tensor) -> Tensor:
        """aᴴb - I, computed so that it keeps its digits when a and b are near."""
        a, b = alike(self._promoted(point_a), point_b)
        return a.mH @ (b - a)

    def _violation(self, point: Tensor) -> Tensor:
        return point.mH @ point - identity_like(point)


class SpecialOrthogonalGroup(_Group):
    """Rotations of Rⁿ; for k > 1, stacks of k of them.

    A tangent vector V at X is skew-symmetric, and stands for the velocity XV. `retraction` is "qr",
    or "polar", which costs a little more and is of second order.
    """

    def project_point(self, point: Tensor) -> Tensor:
        u, _, vt = torch.linalg.svd(point)
        last = u[..., -1:] * torch.linalg.det(u @ vt).sign()[..., None, None]
        return torch.cat([u[..., :-1], last], -1) @ vt

    def _violation(self, point: Tensor) -> Tensor:
        return super()._violation(point) + unless(_determinant(point) > 0)[..., None, None]


def _determinant(matrix: Tensor) -> Tensor:
    """The determinant, written out for 2×2 and 3×3, where stacks often hold thousands."""

    def minor(top: int, i: int, j: int) -> Tensor:
        a, b = matrix[..., top, :], matrix[..., top + 1, :]
        return a[..., i] * b[..., j] - a[..., j] * b[..., i]

    if matrix.shape[-1] == 2:
        return minor(0, 0, 1)
    if matrix.shape[-1] == 3:
        x, y, z = matrix[..., 0, :].unbind(-1)
        return x * minor(1, 1, 2) + y * minor(1, 2, 0) + z * minor(1, 0, 1)
    return torch.linalg.det(matrix)


class UnitaryGroup(_Group):
    """Unitary n×n matrices. It is as `SpecialOrthogonalGroup`, with skew-Hermitian tangents."""

    has_complex_points = True

    def project_point(self, point: Tensor) -> Tensor:
        u, _, vt = torch.linalg.svd(self._promoted(point))
        return u @ vt


class SpecialEuclideanGroup(Product):
    """Rigid motions of Rⁿ, as pairs (rotation, translation); for k > 1, each is a stack of k.

    It has the metric of that product, which is invariant under motions from the left.
    """

    def __init__(self, n: int, *, k: int = 1, retraction: str = "qr") -> None:
        n, k = positive_sizes(self, n, k)
        self._rotations = SpecialOrthogonalGroup(n, k=k, retraction=retraction)
        super().__init__((self._rotations, Euclidean(*self._rotations.shape[:-1])))

    def __repr__(self) -> str:
        return f"SpecialEuclideanGroup({self._rotations._arguments})"
