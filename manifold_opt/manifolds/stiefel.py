"""Matrices with orthonormal columns, as frames (Stiefel) and as subspaces (Grassmann)."""

import math

import torch
from torch import Tensor

from .embedded import EmbeddedManifold, positive_sizes
from .orthonormal import identity_like, polar_factor, q_factor


class _OrthonormalColumns(EmbeddedManifold):
    _bounded = True

    def __init__(self, n: int, p: int, k: int, dim_of_one: int, more_arguments: str = "") -> None:
        if p > n:
            raise ValueError(
                f"{type(self).__name__}(n, p) needs n >= p, since R^{n} has no {p} orthonormal "
                "columns. For orthonormal rows, optimise the transpose."
            )
        shape, copies = ((n, p), "") if k == 1 else ((k, n, p), f", k={k}")
        super().__init__(shape, k * dim_of_one, f"{n}, {p}{copies}{more_arguments}")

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
        # This is e·exp(−A). For a matrix of small norm, matrix_exp can lose five digits.
        turn = torch.linalg.matrix_exp(identity_like(a) - a)
        # Q drops the factor e, and whatever a vector that is not quite tangent has added.
        return q_factor(torch.cat([x, v], -1) @ flow @ turn)

    def _squared_components(self, point: Tensor, tangent_vector: Tensor) -> Tensor:
        return (tangent_vector**2).sum((-2, -1), keepdim=True)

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
        n, p, k = positive_sizes(self, n, p, k)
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
        n, p, k = positive_sizes(self, n, p, k)
        super().__init__(n, p, k, p * (n - p))

    def projection(self, point: Tensor, vector: Tensor) -> Tensor:
        return vector - point @ (point.mT @ vector)

    def retraction(self, point: Tensor, tangent_vector: Tensor) -> Tensor:
        return polar_factor(point + tangent_vector)

    def inverse_retraction(self, point_a: Tensor, point_b: Tensor) -> Tensor:
        # Through the projector onto b, which does not depend on its basis.
        return self.projection(point_a, point_b @ (point_b.mT @ point_a))

    def weingarten(self, point: Tensor, tangent_vector: Tensor, normal_vector: Tensor) -> Tensor:
        return -tangent_vector @ (point.mT @ normal_vector)

    def log(self, point_a: Tensor, point_b: Tensor) -> Tensor:
        # Principal vectors need no inverse of aᵀb, which is singular at the cut locus.
        u, cosines, vt = torch.linalg.svd(point_b.mT @ point_a)
        towards = self.projection(point_a, point_b @ u)
        angles = torch.atan2(torch.linalg.vector_norm(towards, dim=-2), cosines)
        return towards / torch.sinc(angles / math.pi).unsqueeze(-2) @ vt

    def squared_dist(self, point_a: Tensor, point_b: Tensor) -> Tensor:
        normal = self.projection(point_a, point_b - point_a)
        # Cosines alone would lose small angles, and sines alone those near π/2.
        cosines = torch.linalg.svdvals((point_a.mT @ point_b).detach())
        angles = torch.atan2(torch.linalg.svdvals(normal.detach()).flip(-1), cosines)
        return self._total(_squared_angles(angles, normal.mT @ normal))


def _squared_angles(angles: Tensor, gram: Tensor) -> Tensor:
    """diag(θ²), whose sum has right derivatives with respect to `gram`, up to the second only.

    The eigenvalues of `gram` are s = sin²θ. Autodiff divides by their gaps, and fails where angles
    repeat. So this expands tr asin²√gram to second order, by Daleckii and Krein's formula.
    """
    _, basis = torch.linalg.eigh(gram.detach())
    change = basis.mT @ (gram - gram.detach()) @ basis

    def slope(angle: Tensor) -> Tensor:  # of θ² with respect to s
        return 1 / torch.sinc(2 * angle / math.pi)

    s = angles.sin().unsqueeze(-1) ** 2
    # Where two are too close for a divided difference, a nearby value stands in for the second.
    gap = math.sqrt(torch.finfo(s.dtype).eps)
    t = torch.where((s - s.mT).abs() < gap, torch.where(s < 0.5, s + gap, s - gap), s.mT)
    curvature = (slope(s.sqrt().asin()) - slope(t.sqrt().asin())) / (s - t)
    first_order = torch.diag_embed(slope(angles)) * change
    return torch.diag_embed(angles**2) + first_order + curvature * change**2 / 2
