"""Matrices with orthonormal columns, as frames (Stiefel) and as subspaces (Grassmann)."""

import math

import torch
from torch import Tensor

from .embedded import EmbeddedManifold, positive_sizes
from .orthonormal import identity_like, polar_factor, q_factor


class _OrthonormalColumns(EmbeddedManifold):
    _bounded = True

    def __init__(self, n: int, p: int, k: int, dim_of_one: int, more_arguments: str = "") -> None:
        n, p, k = positive_sizes(self, n, p, k)
        if p > n:
            raise ValueError(
                f"{type(self).__name__}(n, p) needs n >= p, since R^{n} has no {p} orthonormal "
                "columns. For orthonormal rows, optimise the transpose."
            )
        shape, copies = ((n, p), "") if k == 1 else ((k, n, p), f", k={k}")
        super().__init__(shape, int(k * dim_of_one), f"{n}, {p}{copies}{more_arguments}")

    @property
    def typical_dist(self) -> float:
        return math.sqrt(math.prod(self.shape) / self.shape[-2])

    def project_point(self, point: Tensor) -> Tensor:
        u, _, vt = torch.linalg.svd(point, full_matrices=False)
        return u @ vt

    def exp(self, point: Tensor, tangent_vector: Tensor) -> Tensor:
        # The geodesic of Edelman, Arias and Smith (1998).
        x, v = torch.broadcast_tensors(point, tangent_vector)
        a = x.mT @ v
        top = torch.cat([a, -v.mT @ v], -1)
        bottom = torch.cat([identity_like(a).expand_as(a), a], -1)
        flow = torch.linalg.matrix_exp(torch.cat([top, bottom], -2))[..., : x.shape[-1]]
        moved = torch.cat([x, v], -1) @ flow @ torch.linalg.matrix_exp(-a.contiguous())
        return q_factor(moved)  # a vector that is not quite tangent would lead off the manifold

    def _violation(self, point: Tensor) -> Tensor:
        return point.mT @ point - identity_like(point)


def _symmetric_part(matrix: Tensor) -> Tensor:
    return 0.5 * (matrix + matrix.mT)


class Stiefel(_OrthonormalColumns):
    """n×p matrices with orthonormal columns; for k > 1, stacks of k such matrices.

    `retraction` is "qr", or "polar", which costs a little more and is of second order.
    """

    def __init__(self, n: int, p: int, *, k: int = 1, retraction: str = "qr") -> None:
        if retraction not in ("qr", "polar"):
            raise ValueError(f"retraction must be 'qr' or 'polar', but is {retraction!r}.")
        self._polar = retraction == "polar"
        super().__init__(n, p, k, n * p - p * (p + 1) // 2, ", retraction='polar'" * self._polar)

    def projection(self, point: Tensor, vector: Tensor) -> Tensor:
        return vector - point @ _symmetric_part(point.mT @ vector)

    def retraction(self, point: Tensor, tangent_vector: Tensor) -> Tensor:
        return (polar_factor if self._polar else q_factor)(point + tangent_vector)

    def weingarten(self, point: Tensor, tangent_vector: Tensor, normal_vector: Tensor) -> Tensor:
        return self.projection(point, -tangent_vector @ _symmetric_part(point.mT @ normal_vector))

    def euclidean_to_riemannian_hessian(
        self,
        point: Tensor,
        euclidean_gradient: Tensor,
        euclidean_hessian: Tensor,
        tangent_vector: Tensor,
    ) -> Tensor:
        # One projection serves both terms.
        multipliers = _symmetric_part(point.mT @ euclidean_gradient)
        return self.projection(point, euclidean_hessian - tangent_vector @ multipliers)


class Grassmann(_OrthonormalColumns):
    """p-dimensional subspaces of Rⁿ, each given by an n×p matrix with orthonormal columns.

    For k > 1, stacks of k such matrices. A cost must not depend on the choice of basis.
    """

    def __init__(self, n: int, p: int, *, k: int = 1) -> None:
        super().__init__(n, p, k, p * (n - p))

    def projection(self, point: Tensor, vector: Tensor) -> Tensor:
        return vector - point @ (point.mT @ vector)

    def retraction(self, point: Tensor, tangent_vector: Tensor) -> Tensor:
        return polar_factor(point + tangent_vector)

    def weingarten(self, point: Tensor, tangent_vector: Tensor, normal_vector: Tensor) -> Tensor:
        return -tangent_vector @ (point.mT @ normal_vector)

    def log(self, point_a: Tensor, point_b: Tensor) -> Tensor:
        # Principal vectors need no inverse of aᵀb, which is singular at the cut locus.
        u, cosines, vt = torch.linalg.svd(point_b.mT @ point_a)
        towards = self.projection(point_a, point_b @ u)
        angles = torch.atan2(torch.linalg.vector_norm(towards, dim=-2), cosines)
        return towards / torch.sinc(angles / math.pi).unsqueeze(-2) @ vt

    def squared_dist(self, point_a: Tensor, point_b: Tensor) -> Tensor:
        # Cosines alone would lose small angles, and sines alone those near π/2.
        cosines = torch.linalg.svdvals(point_a.mT @ point_b)
        sines = torch.linalg.svdvals(self.projection(point_a, point_b - point_a)).flip(-1)
        return self._total(torch.atan2(sines, cosines).unsqueeze(-1) ** 2)
