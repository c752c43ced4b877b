"""The matrix groups: `SpecialOrthogonalGroup`, `UnitaryGroup` and `SpecialEuclideanGroup`."""

import math
from collections.abc import Sequence
from typing import TypeAlias

import torch
from torch import Tensor

from . import motions
from .coordinates import skew_coordinates, skew_matrix
from .euclidean import Euclidean
from .internal import keeps_retraction_of
from .matrices import identity_like, in_one_dtype, matrix_exp, skew_part, symmetric_part
from .motions import require_last_axes
from .orthonormal import polar_factor, q_factor
from .product import Product
from .rotation_angles import rotation_log, squared_log_norm
from .stiefel import is_polar
from .tensors import TensorManifold, copies, nan_unless, positive_sizes

Motion: TypeAlias = tuple[Tensor, Tensor]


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
        a, b = in_one_dtype(self._promoted(point_a), point_b)
        return a.mH @ (b - a)

    def _violation(self, point: Tensor) -> Tensor:
        return point.mH @ point - identity_like(point)

    def _in_closed_basis(self, point: Tensor, vector: Tensor) -> Tensor:
        return skew_coordinates(vector)

    def _from_closed_basis(self, point: Tensor, coordinates: Tensor) -> Tensor:
        return skew_matrix(coordinates, self.shape[-1], self.has_complex_points)


class SpecialOrthogonalGroup(_Group):
    """Rotations of Rⁿ; for k > 1, stacks of k of them.

    A tangent vector V at X is skew-symmetric, and stands for the velocity XV. `retraction` is "qr",
    or "polar", which costs a little more and is of second order.
    """

    def project_point(self, point: Tensor) -> Tensor:
        u, _, vt = torch.linalg.svd(point)
        last = u[..., -1:] * torch.linalg.det(u @ vt).sign()[..., None, None]
        return torch.cat([u[..., :-1], last], -1) @ vt

    def compose(self, a: Tensor, b: Tensor) -> Tensor:
        """The rotation that does `b`, and then `a`."""
        return self.to_matrix(a) @ self.to_matrix(b)

    def inverse(self, a: Tensor) -> Tensor:
        """The rotation that undoes `a`."""
        return self.to_matrix(a).mT

    def act(self, a: Tensor, points: Tensor) -> Tensor:
        """Rotate `points`, whose last axis holds the coordinates."""
        require_last_axes(self, "The points", points, self.shape[-1])
        return (self.to_matrix(a) * points[..., None, :]).sum(-1)

    def to_matrix(self, a: Tensor) -> Tensor:
        """A rotation is its own matrix."""
        require_last_axes(self, "A rotation", a, *self.shape[-2:])
        return a

    def from_matrix(self, matrix: Tensor) -> Tensor:
        """A rotation is its own matrix."""
        return self.to_matrix(matrix)

    def group_exp(self, coordinates: Tensor) -> Tensor:
        """The rotation about a vector, by its length. In the plane, the vector is just an angle."""
        require_last_axes(self, "The coordinates", coordinates, count := self._angles())
        if count == 1:
            return motions.matrix_of_angle(coordinates)
        return motions.matrix_of_quaternion(motions.quaternion_of_vector(coordinates))

    def group_log(self, a: Tensor) -> Tensor:
        """The inverse of `group_exp`, of length up to π."""
        if self._angles() == 1:
            return motions.angle_of_matrix(self.to_matrix(a))
        return motions.vector_of_quaternion(motions.multiple_of_quaternion(self.to_matrix(a)))

    def _angles(self) -> int:
        if (n := self.shape[-1]) not in (2, 3):
            raise NotImplementedError(
                f"group_exp and group_log need two or three dimensions, and not {n}. For skew "
                "matrices, use exp and log at the identity."
            )
        return n * (n - 1) // 2

    def _violation(self, point: Tensor) -> Tensor:
        return super()._violation(point) + nan_unless(_determinant(point) > 0)[..., None, None]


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

    It has the metric of that product, which is invariant under motions from the left. So `exp`
    turns and moves in a straight line, where `group_exp` follows a screw.
    """

    def __init__(self, n: int, *, k: int = 1, retraction: str = "qr") -> None:
        n, k = positive_sizes(self, n, k)
        self._rotations = SpecialOrthogonalGroup(n, k=k, retraction=retraction)
        super().__init__((self._rotations, Euclidean(*self._rotations.shape[:-1])))

    def __repr__(self) -> str:
        return f"SpecialEuclideanGroup({self._rotations._arguments})"

    def _rigid_step(self, point: Motion, tangent_vector: Motion) -> Motion:
        """Cayley's map of the group. Straight lines would stretch a chain of poses that turns."""
        if self._rotations.shape[-1] > 3 or not keeps_retraction_of(Product, self):
            return self.retraction(point, tangent_vector)
        (R, t), (skew, v) = point, tangent_vector
        shrinkage = 1 + skew.square().sum((-2, -1), keepdim=True) / 8
        turned = R + R @ ((skew + skew @ skew / 2) / shrinkage)
        turned = turned - turned @ (turned.mT @ turned - identity_like(R)) / 2  # against drift
        act = self._rotations.act
        return turned, t + (v + act(turned, act(R.mT, v))) / 2

    def compose(self, a: Motion, b: Motion) -> Motion:
        """The motion that does `b`, and then `a`."""
        rotation, translation = self._parts(b)
        return self._rotations.compose(self._parts(a)[0], rotation), self.act(a, translation)

    def inverse(self, a: Motion) -> Motion:
        """The motion that undoes `a`."""
        rotation, translation = self._parts(a)
        return rotation.mT, -self._rotations.act(rotation.mT, translation)

    def act(self, a: Motion, points: Tensor) -> Tensor:
        """Rotate `points`, whose last axis holds the coordinates, and then move them."""
        rotation, translation = self._parts(a)
        return self._rotations.act(rotation, points) + translation

    def to_matrix(self, a: Motion) -> Tensor:
        """The homogeneous matrix, which has one more row and column than the rotation."""
        rotation, translation = self._parts(a)
        rotation, columns = torch.broadcast_tensors(rotation, translation[..., None])
        top = torch.cat([rotation, columns[..., :1]], -1)
        zeros = torch.zeros_like(rotation[..., :1, :])
        return torch.cat([top, torch.cat([zeros, zeros[..., :1] + 1], -1)], -2)

    def from_matrix(self, matrix: Tensor) -> Motion:
        """The inverse of `to_matrix`."""
        n = self._rotations.shape[-1]
        require_last_axes(self, "A matrix", matrix, n + 1, n + 1)
        return matrix[..., :n, :n], matrix[..., :n, n]

    def group_exp(self, coordinates: Tensor) -> Motion:
        """The screw motion. `coordinates` are a rotation vector, and then the velocity."""
        count, n = self._rotations._angles(), self._rotations.shape[-1]
        require_last_axes(self, "The coordinates", coordinates, count + n)
        vector, twist = coordinates.split([count, n], -1)
        moved = motions.translation_in_plane if n == 2 else motions.translation_in_space
        return self._rotations.group_exp(vector), moved(vector, twist)

    def group_log(self, a: Motion) -> Tensor:
        """The inverse of `group_exp`, with an angle of up to π."""
        rotation, translation = self._parts(a)
        vector = self._rotations.group_log(rotation)
        twist_of = motions.twist_in_plane if vector.shape[-1] == 1 else motions.twist_in_space
        twist = twist_of(vector, translation)
        return torch.cat([vector.expand(*twist.shape[:-1], -1), twist], -1)

    def _parts(self, a: Motion) -> Motion:
        if not (isinstance(a, Sequence) and len(a) == 2):
            raise TypeError(
                f"A motion of {self} must be a pair (rotation, translation), but is of type "
                f"{type(a).__name__}. For a homogeneous matrix, call from_matrix first."
            )
        require_last_axes(self, "A translation", a[1], self._rotations.shape[-1])
        return self._rotations.to_matrix(a[0]), a[1]
