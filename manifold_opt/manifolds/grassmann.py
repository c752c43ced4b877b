"""`Grassmann` and `ComplexGrassmann`: subspaces, each given by an orthonormal basis."""

import math

import torch
from torch import Tensor

from ..helpers.derivatives import frozen, with_derivatives_of
from .arcs import ANGLE_OVER_SINE, SQUARED_ANGLE
from .matrices import in_one_dtype
from .orthonormal import polar_factor
from .spectral import Spectrum
from .stiefel import OrthonormalColumns
from .tensors import positive_sizes


class Grassmann(OrthonormalColumns):
    """p-dimensional subspaces of Rⁿ, each given by an n×p matrix with orthonormal columns.

    For k > 1, stacks of k such matrices. A cost must not depend on the choice of basis.
    """

    def __init__(self, n: int, p: int, *, k: int = 1) -> None:
        n, p, k = positive_sizes(self, n, p, k)
        super().__init__(n, p, k, p * (n - p) * (2 if self.has_complex_points else 1))

    def projection(self, point: Tensor, vector: Tensor) -> Tensor:
        return vector - point @ (point.mH @ vector)

    def retraction(self, point: Tensor, tangent_vector: Tensor) -> Tensor:
        return polar_factor(point + tangent_vector)

    def inverse_retraction(self, point_a: Tensor, point_b: Tensor) -> Tensor:
        # Through the projector onto b, which does not depend on its basis.
        return self.projection(point_a, point_b @ (point_b.mH @ point_a))

    def weingarten(self, point: Tensor, tangent_vector: Tensor, normal_vector: Tensor) -> Tensor:
        return -tangent_vector @ (point.mH @ normal_vector)

    def log(self, point_a: Tensor, point_b: Tensor) -> Tensor:
        point_a, point_b = in_one_dtype(point_a, point_b)
        normal, overlap = self.projection(point_a, point_b - point_a), point_b.mH @ point_a
        # Principal vectors need no inverse of aᵀb, which is singular at the cut locus.
        u, cosines, vt = torch.linalg.svd(frozen(overlap))
        towards = frozen(normal) @ u
        angles = torch.atan2(torch.linalg.vector_norm(towards, dim=-2), cosines)
        value = towards / torch.sinc(angles / math.pi).unsqueeze(-2) @ vt
        return with_derivatives_of(
            value, normal @ _doubled(normal).apply(ANGLE_OVER_SINE) @ overlap
        )

    def squared_dist(self, point_a: Tensor, point_b: Tensor) -> Tensor:
        point_a, point_b = in_one_dtype(point_a, point_b)
        normal = self.projection(point_a, point_b - point_a)
        # Cosines alone would lose small angles, and sines alone those near π/2.
        cosines = torch.linalg.svdvals(frozen(point_a.mH @ point_b))
        angles = torch.atan2(torch.linalg.svdvals(frozen(normal)).flip(-1), cosines)
        squares = _doubled(normal).trace(SQUARED_ANGLE, (2 * angles) ** 2) / 4
        return self._total(squares[..., None, None])

    def point_invariants(self, point: Tensor) -> Tensor:
        return super().point_invariants(point @ point.mH)

    def _in_closed_basis(self, point: Tensor, vector: Tensor) -> Tensor:
        return self._normal_coordinates(point, vector)

    def _from_closed_basis(self, point: Tensor, coordinates: Tensor) -> Tensor:
        return self._normal_part(point, coordinates)


def _doubled(normal: Tensor) -> Spectrum:
    """A spectrum with the eigenvalues 4 sin²θ: the squared chords of twice the principal angles."""
    return Spectrum(4 * normal.mH @ normal)


class ComplexGrassmann(Grassmann):
    """p-dimensional subspaces of Cⁿ. The arguments are those of `Grassmann`."""

    has_complex_points = True
