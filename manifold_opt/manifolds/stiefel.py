"""`Stiefel` and `ComplexStiefel`: orthonormal columns. Their base class also serves `Grassmann`."""

import math

import torch
from torch import Tensor

from .coordinates import (
    Complement,
    end_to_end,
    of_real_entries,
    real_entries,
    skew_coordinates,
    skew_matrix,
)
from .embedded import EmbeddedManifold
from .matrices import identity_like, in_one_dtype, symmetric_part
from .orthonormal import polar_factor, q_factor
from .spheres import ComplexSphere, Sphere
from .stiefel_geodesics import geodesic, logarithm, squared_lengths
from .tensors import copies, positive_sizes


class OrthonormalColumns(EmbeddedManifold):
    has_finite_diameter = True
    _rank = 2

    def __init__(self, n: int, p: int, k: int, dim_of_one: int, arguments: str = "") -> None:
        if p > n:
            space = f"{'C' if self.has_complex_points else 'R'}^{n}"
            raise ValueError(
                f"{type(self).__name__}(n, p) needs n >= p, since {space} has no {p} orthonormal "
                "columns. For orthonormal rows, optimise the transpose."
            )
        super().__init__(*copies(k, (n, p), dim_of_one, arguments or f"{n}, {p}"))

    @property
    def typical_dist(self) -> float:
        return math.sqrt(math.prod(self.shape) / self.shape[-2])

    def project_point(self, point: Tensor) -> Tensor:
        u, _, vt = torch.linalg.svd(self._promoted(point), full_matrices=False)
        return u @ vt

    def exp(self, point: Tensor, tangent_vector: Tensor) -> Tensor:
        # Q drops whatever a vector that is not quite tangent has added.
        return q_factor(geodesic(point, tangent_vector))

    def _violation(self, point: Tensor) -> Tensor:
        return point.mH @ point - identity_like(point)

    def _normal_coordinates(self, point: Tensor, vector: Tensor) -> Tensor:
        """The coordinates of the part of `vector` that is orthogonal to the columns of `point`."""
        return real_entries(Complement(point).coordinates(vector), 2)

    def _normal_part(self, point: Tensor, coordinates: Tensor) -> Tensor:
        n, p = self.shape[-2:]
        rows = of_real_entries(coordinates, (n - p, p), self.has_complex_points)
        return Complement(point).columns(rows)


def is_polar(retraction: str) -> bool:
    if retraction not in ("qr", "polar"):
        raise ValueError(f"retraction must be 'qr' or 'polar', but is {retraction!r}.")
    return retraction == "polar"


class Stiefel(OrthonormalColumns):
    """n×p matrices with orthonormal columns; for k > 1, stacks of k such matrices.

    `retraction` is "qr", or "polar", which costs a little more and is of second order.
    """

    def __init__(self, n: int, p: int, *, k: int = 1, retraction: str = "qr") -> None:
        n, p, k = positive_sizes(self, n, p, k)
        self._polar = is_polar(retraction)
        dim = 2 * n * p - p * p if self.has_complex_points else n * p - p * (p + 1) // 2
        super().__init__(n, p, k, dim, f"{n}, {p}" + ", retraction='polar'" * self._polar)

    @property
    def _has_components(self) -> bool:
        return self.shape[-2] == self.shape[-1] and not self.has_complex_points

    def projection(self, point: Tensor, vector: Tensor) -> Tensor:
        return vector - point @ symmetric_part(point.mH @ vector)

    def retraction(self, point: Tensor, tangent_vector: Tensor) -> Tensor:
        return (polar_factor if self._polar else q_factor)(point + tangent_vector)

    def weingarten(self, point: Tensor, tangent_vector: Tensor, normal_vector: Tensor) -> Tensor:
        return self.projection(point, -tangent_vector @ symmetric_part(point.mH @ normal_vector))

    def euclidean_to_riemannian_hessian(
        self,
        point: Tensor,
        euclidean_gradient: Tensor,
        euclidean_hessian: Tensor,
        tangent_vector: Tensor,
    ) -> Tensor:
        # One projection serves both terms.
        multipliers = symmetric_part(point.mH @ euclidean_gradient)
        return self.projection(point, euclidean_hessian - tangent_vector @ multipliers)

    def log(self, point_a: Tensor, point_b: Tensor) -> Tensor:
        """A shortest tangent vector whose `exp` is `point_b`. It raises if it finds none."""
        if not self.has_euclidean_metric:  # a subclass has changed the geodesics
            return super().log(point_a, point_b)
        a, b = in_one_dtype(self._promoted(point_a), point_b)
        return sphere.log(a, b) if (sphere := self._as_sphere()) else logarithm(self, a, b)

    def squared_dist(self, point_a: Tensor, point_b: Tensor) -> Tensor:
        if not self.has_euclidean_metric:
            return super().squared_dist(point_a, point_b)
        a, b = in_one_dtype(self._promoted(point_a), point_b)
        if sphere := self._as_sphere():
            return self._total(sphere.squared_dist(a, b)[..., None, None])
        return self._total(squared_lengths(self, a, b))

    def _as_sphere(self) -> Sphere | None:
        """One copy, if it is a single column, whose closed forms compile."""
        n, p = self.shape[-2:]
        return (ComplexSphere if self.has_complex_points else Sphere)(n, p) if p == 1 < n else None

    def _in_closed_basis(self, point: Tensor, vector: Tensor) -> Tensor:
        turn = skew_coordinates(point.mH @ vector)
        if self.shape[-2] == self.shape[-1]:
            return turn
        return end_to_end([turn, self._normal_coordinates(point, vector)])

    def _from_closed_basis(self, point: Tensor, coordinates: Tensor) -> Tensor:
        n, p = self.shape[-2:]
        turns = p * p if self.has_complex_points else p * (p - 1) // 2
        turn = point @ skew_matrix(coordinates[..., :turns], p, self.has_complex_points)
        return turn if n == p else turn + self._normal_part(point, coordinates[..., turns:])


class ComplexStiefel(Stiefel):
    """Complex n×p matrices with XᴴX = I. The arguments are those of `Stiefel`."""

    has_complex_points = True
