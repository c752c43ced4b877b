"""`UnitQuaternions`: rotations of space, as points of the sphere in R⁴ with q and −q made one."""

import math

import torch
from torch import Tensor

from . import motions
from .motions import cross, require_last_axes
from .spheres import Spheres
from .tensors import copies, positive_sizes


class UnitQuaternions(Spheres):
    """Rotations of R³ as unit vectors (w, x, y, z); for k > 1, k rows. q and −q are one point.

    The metric is the sphere's, so the distance between two rotations is half their angle.
    """

    _rank = 1
    _unit_axes = (-1,)

    def __init__(self, k: int = 1) -> None:
        (k,) = positive_sizes(self, k)
        shape, dim, _ = copies(k, (4,), 3, "")
        super().__init__(shape, dim, f"k={k}" * (k > 1))

    @property
    def typical_dist(self) -> float:
        return math.pi / 2 * math.sqrt(self.dim / 3)

    def log(self, point_a: Tensor, point_b: Tensor) -> Tensor:
        return super().log(point_a, self._nearer(point_a, point_b))

    def squared_dist(self, point_a: Tensor, point_b: Tensor) -> Tensor:
        return super().squared_dist(point_a, self._nearer(point_a, point_b))

    def inverse_retraction(self, point_a: Tensor, point_b: Tensor) -> Tensor:
        return self.projection(point_a, self._nearer(point_a, point_b))

    def point_invariants(self, point: Tensor) -> Tensor:
        return super().point_invariants(point[..., :, None] * point[..., None, :])

    def _nearer(self, a: Tensor, b: Tensor) -> Tensor:
        return torch.where(self._dot(a, b) < 0, -b, b)

    def _in_closed_basis(self, point: Tensor, vector: Tensor) -> Tensor:
        (w, u), (s, v) = self._parts(point), self._parts(vector)
        return w * v - s * u - cross(u, v)

    def _from_closed_basis(self, point: Tensor, coordinates: Tensor) -> Tensor:
        w, u = self._parts(point)
        return torch.cat([-self._dot(u, coordinates), w * coordinates + cross(u, coordinates)], -1)

    def compose(self, a: Tensor, b: Tensor) -> Tensor:
        """The rotation that does `b`, and then `a`."""
        (s, u), (t, v) = self._parts(a), self._parts(b)
        return torch.cat([s * t - self._dot(u, v), s * v + t * u + cross(u, v)], -1)

    def inverse(self, a: Tensor) -> Tensor:
        """The rotation that undoes `a`."""
        w, v = self._parts(a)
        return torch.cat([w, -v], -1)

    def act(self, a: Tensor, points: Tensor) -> Tensor:
        """Rotate `points`, whose last axis holds the coordinates."""
        require_last_axes(self, "The points", points, 3)
        w, v = self._parts(a)
        turned = 2 * cross(v, points)
        return points + w * turned + cross(v, turned)

    def to_matrix(self, a: Tensor) -> Tensor:
        """The 3×3 matrix of a rotation."""
        require_last_axes(self, "A quaternion", a, 4)
        return motions.matrix_of_quaternion(a)

    def from_matrix(self, matrix: Tensor) -> Tensor:
        """The quaternion of a rotation matrix, with w ≥ 0."""
        require_last_axes(self, "A matrix", matrix, 3, 3)
        q = self._normalize(motions.multiple_of_quaternion(matrix))
        return torch.where(q[..., :1] < 0, -q, q)

    def group_exp(self, coordinates: Tensor) -> Tensor:
        """The rotation about a vector, by the angle that is its length."""
        require_last_axes(self, "The coordinates", coordinates, 3)
        return motions.quaternion_of_vector(coordinates)

    def group_log(self, a: Tensor) -> Tensor:
        """The inverse of `group_exp`, of length up to π."""
        require_last_axes(self, "A quaternion", a, 4)
        return motions.vector_of_quaternion(a)

    def _parts(self, a: Tensor) -> tuple[Tensor, Tensor]:
        require_last_axes(self, "A quaternion", a, 4)
        return a[..., :1], a[..., 1:]
