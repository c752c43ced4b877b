"""`SphereSubspaceIntersection` and its complement: the unit vectors of a linear subspace."""

import math

import torch
from torch import Tensor

from ..helpers.trees import as_tensor
from .coordinates import Complement, coordinates_across, vector_across
from .matrices import or_one
from .spheres import Spheres
from .tensors import real_matrix


class _CutSphere(Spheres):
    _unit_axes = (-1,)
    _is_complement: bool

    def __init__(self, matrix: object) -> None:
        span = real_matrix(self, "The matrix", matrix)
        n, columns = span.shape
        rank = int(torch.linalg.matrix_rank(span, rtol=_rank_tolerance(matrix, n, columns)))
        self._basis = torch.linalg.svd(span, full_matrices=False).U[:, :rank].contiguous()
        size = n - rank if self._is_complement else rank
        if size == 0:
            raise ValueError(
                f"{type(self).__name__} is empty, since the columns of its {n}×{columns} matrix "
                f"span {rank} dimensions. Pass the vectors as columns."
            )
        super().__init__((n,), size - 1, f"<{n}×{columns} matrix>")
        self._data_key = object()
        noise = torch.randn(2, n, dtype=span.dtype, generator=torch.Generator().manual_seed(0))
        self._spares = self._normalize(self._cut(noise))  # for where any direction will do

    @property
    def typical_dist(self) -> float:
        return math.pi

    def projection(self, point: Tensor, vector: Tensor) -> Tensor:
        return super().projection(point, self._cut(vector))

    def project_point(self, point: Tensor) -> Tensor:
        # Twice, since a point that is nearly orthogonal to the subspace leaves much roundoff.
        inside = self._cut(point / or_one(point.abs().amax(-1, keepdim=True)))
        inside = self._cut(super().project_point(inside) * inside.any(-1, keepdim=True))
        is_lost = self._dot(inside, inside) < 1e-6
        return self._normalize(torch.where(is_lost, self._spares[0].to(point), inside))

    def exp(self, point: Tensor, tangent_vector: Tensor) -> Tensor:
        return super().exp(point, self._cut(tangent_vector))

    def _cut(self, vector: Tensor) -> Tensor:
        basis = self._basis.to(vector)
        inside = vector @ basis @ basis.mT
        return vector - inside if self._is_complement else inside

    def _any_tangent(self, point: Tensor) -> Tensor:
        u, v = (self.projection(point, spare.to(point)) for spare in self._spares)
        return torch.where(self._dot(u, u) >= self._dot(v, v), u, v)

    def _violation(self, point: Tensor) -> Tensor:
        return super()._violation(point).abs() + (point - self._cut(point)).abs()


def _rank_tolerance(matrix: object, n: int, columns: int) -> float:
    """The relative size below which a singular value is roundoff, in the data's own dtype."""
    given = as_tensor(matrix)
    if given is not None and given.dtype == torch.float32:
        # Not times the length of a column, as is usual: that would drop real ones for a large n.
        return min(n, columns) * torch.finfo(torch.float32).eps
    return max(n, columns) * torch.finfo(torch.float64).eps


class SphereSubspaceIntersection(_CutSphere):
    """The unit vectors in the span of the columns of `matrix`."""

    _is_complement = False

    def _in_closed_basis(self, point: Tensor, vector: Tensor) -> Tensor:
        basis = self._basis.to(point)
        return coordinates_across(point @ basis, vector @ basis)

    def _from_closed_basis(self, point: Tensor, coordinates: Tensor) -> Tensor:
        basis = self._basis.to(point)
        return vector_across(point @ basis, coordinates) @ basis.mT


class SphereSubspaceComplementIntersection(_CutSphere):
    """The unit vectors that are orthogonal to the columns of `matrix`."""

    _is_complement = True

    def _in_closed_basis(self, point: Tensor, vector: Tensor) -> Tensor:
        outside = Complement(self._basis.to(point))
        return coordinates_across(*(outside.of_vector(z) for z in (point, vector)))

    def _from_closed_basis(self, point: Tensor, coordinates: Tensor) -> Tensor:
        outside = Complement(self._basis.to(point))
        vector = vector_across(outside.of_vector(point), coordinates)
        return outside.vector(vector)
