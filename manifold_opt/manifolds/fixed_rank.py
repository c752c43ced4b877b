"""`FixedRankEmbedded`: matrices of one rank, as a submanifold of all (Vandereycken, 2013).

A cost sees the factors (u, s, vt), and may count on u and v being orthonormal. So its derivatives
count only along curves that keep them so, and those turn at a rate of 1/(sᵢ - sⱼ). Where two
singular values nearly coincide, the formulas are those for a cost that reads only u·s·vt.
"""

from collections.abc import Hashable
from typing import NamedTuple

import torch
from torch import Tensor

from ..helpers.trees import Tree
from .coordinates import Complement, end_to_end
from .internal import conform_tree, not_real
from .jacobi import svd
from .manifold import Device, Manifold, standard_normal
from .matrices import diagonal_of, identity_like, skew_part, symmetric_part
from .orthonormal import q_factor
from .stiefel import Stiefel
from .tangents import with_arithmetic
from .tensors import positive_sizes


class Point(NamedTuple):
    u: Tensor
    s: Tensor
    vt: Tensor


@with_arithmetic
class Tangent(NamedTuple):
    """U·M·Vᵀ + Up·Vᵀ + U·Vpᵀ, with Up orthogonal to U, and Vp to V."""

    Up: Tensor
    M: Tensor
    Vp: Tensor


class _Frame:
    """A point's factors, and the functions of its singular values that several formulas need."""

    def __init__(self, point: Tree) -> None:
        self.u, s, vt = point
        self.v, self.s, self.identity = vt.mT, s[..., None, :], identity_like(s)
        self.sums = self.s + self.s.mT
        self.ratio = (self.s - self.s.mT) / self.sums
        apart = self.ratio.abs() > torch.finfo(s.dtype).eps ** (1 / 3)
        self.inverse_ratio = torch.where(apart, 1 / torch.where(apart, self.ratio, 1.0), 0.0)
        self.is_apart = apart

    def tangent(self, left: Tensor, core: Tensor, right: Tensor) -> Tangent:
        u, v = self.u, self.v
        return Tangent(left - u @ (u.mT @ left), core, right - v @ (v.mT @ right))

    def core(self, P: Tensor, Q: Tensor, diagonal: Tensor) -> Tensor:
        """UᵀGV for the ambient gradient G, from the derivatives by u (P), by v (Q) and by s."""
        D = (P - Q) / 2
        full = (P + Q) / 2 + self.ratio * symmetric_part(D) + self.inverse_ratio * skew_part(D)
        return torch.where(self.identity == 1, diagonal[..., None], full)

    def turns(self, core: Tensor) -> tuple[Tensor, Tensor]:
        """UᵀU′ and VᵀV′ along a tangent vector with this core."""
        rate = torch.where(self.is_apart, self.inverse_ratio, 1 - self.identity)
        common, opposite = rate * symmetric_part(core) / self.sums, skew_part(core) / self.sums
        return common + opposite, common - opposite


class FixedRankEmbedded(Manifold):
    """m×n matrices of rank k, each given by its SVD as a tuple (u, s, vt), with s a vector.

    A cost must depend only on the matrix. A tangent vector is a tuple (Up, M, Vp), for the matrix
    u·M·vt + Up·vt + u·Vpᵀ. An ambient vector is a matrix, dense or sparse, or a tuple (U, S, V) for
    U·S·Vᵀ. Nothing is formed at size m×n.
    """

    def __init__(self, m: int, n: int, k: int) -> None:
        self._m, self._n, self._k = m, n, k = positive_sizes(self, m, n, k)
        if k > min(m, n):
            raise ValueError(f"FixedRankEmbedded(m, n, k) needs k <= m and k <= n, but k is {k}.")
        self.dim = (m + n - k) * k

    def __repr__(self) -> str:
        return f"FixedRankEmbedded({self._m}, {self._n}, {self._k})"

    def inner_product(self, point: Tree, tangent_vector_a: Tree, tangent_vector_b: Tree) -> Tensor:
        pairs = zip(tangent_vector_a, tangent_vector_b, strict=True)
        first, *rest = ((a * b).sum((-2, -1)) for a, b in pairs)
        return sum(rest, first)

    def projection(self, point: Tree, vector: Tree) -> Tangent:
        at = _Frame(point)
        if isinstance(vector, Tensor):
            left, right = vector @ at.v, vector.mT @ at.u
        else:
            U, S, V = vector
            left, right = U @ (S @ (V.mT @ at.v)), V @ (S.mT @ (U.mT @ at.u))
        return at.tangent(left, at.u.mT @ left, right)

    def to_tangent_space(self, point: Tree, vector: Tree) -> Tangent:
        return _Frame(point).tangent(*vector)

    def embedding(self, point: Tree, tangent_vector: Tree) -> tuple[Tensor, Tensor, Tensor]:
        (u, _, vt), (Up, M, Vp) = point, tangent_vector
        U, V = (
            torch.cat(torch.broadcast_tensors(*pair), -1) for pair in ((u @ M + Up, u), (vt.mT, Vp))
        )
        return U, identity_like(U), V

    def zero_vector(self, point: Tree) -> Tangent:
        u, s, vt = point
        return Tangent(*map(torch.zeros_like, (u, s.diag_embed(), vt.mT.contiguous())))

    def euclidean_to_riemannian_gradient(self, point: Tree, euclidean_gradient: Tree) -> Tangent:
        """`euclidean_gradient` holds the cost's derivatives by u, s and vt."""
        at, (du, ds, dvt) = _Frame(point), euclidean_gradient
        A, B = du / at.s, dvt.mT / at.s  # GV and GᵀU
        return at.tangent(A, at.core(at.u.mT @ A, B.mT @ at.v, ds), B)

    def euclidean_to_riemannian_hessian(
        self, point: Tree, euclidean_gradient: Tree, euclidean_hessian: Tree, tangent_vector: Tree
    ) -> Tangent:
        """`euclidean_hessian` is the change of those derivatives as the factors follow the vector.

        A trailing 1 marks the rate of change of a term of the gradient.
        """
        at, (du, ds, dvt), (du1, ds1, dvt1) = _Frame(point), euclidean_gradient, euclidean_hessian
        u, v, s = at.u, at.v, at.s
        u1, s1, vt1 = self.point_velocity(point, tangent_vector)
        s1, v1 = s1[..., None, :], vt1.mT
        A, B = du / s, dvt.mT / s
        A1, B1 = (du1 - A * s1) / s, (dvt1.mT - B * s1) / s
        P, Q = u.mT @ A, B.mT @ v
        M = at.core(P, Q, ds)

        ratio1, D = (s1 - s1.mT - at.ratio * (s1 + s1.mT)) / at.sums, (P - Q) / 2
        M1 = at.core(u1.mT @ A + u.mT @ A1, B1.mT @ v + B.mT @ v1, ds1)
        M1 = M1 + ratio1 * (symmetric_part(D) - at.inverse_ratio**2 * skew_part(D))
        turn_u, turn_v = at.turns(tangent_vector[1])
        core = M1 - u1.mT @ A - turn_u.mT @ (M - P) - B.mT @ v1 - (M - Q) @ turn_v
        return at.tangent(A1 + u1 @ (M - P) - A @ turn_v, core, B1 + v1 @ (M - Q).mT - B @ turn_u)

    def retraction(self, point: Tree, tangent_vector: Tree) -> Point:
        """Z = X + V projected onto the span of Z·v, which is of second order."""
        at, (Up, M, Vp) = _Frame(point), tangent_vector
        image = at.u @ (M + at.identity * at.s) + Up
        left = q_factor(image / at.s)
        rows = at.v @ (image.mT @ left) + Vp @ (at.u.mT @ left)
        right = q_factor(rows / at.s)
        u, s, v = svd(rows.mT @ right)
        return Point(left @ u, s, (right @ v).mT)

    def inverse_retraction(self, point_a: Tree, point_b: Tree) -> Tangent:
        u, s, vt = point_b
        Up, M, Vp = self.projection(point_a, (u, s.diag_embed(), vt.mT))
        return Tangent(Up, M - point_a[1].diag_embed(), Vp)

    def contains(self, point: Tree) -> Tensor:
        u, s, vt = point
        left, right = Stiefel(self._m, self._k), Stiefel(self._n, self._k)
        has_frames = left.contains(u) & right.contains(vt.mT)
        return has_frames & ((s > 0) & s.isfinite()).all(-1)

    def project_point(self, point: Tree) -> Point:
        """The best approximation of rank k, to a matrix or to any factors (u, s, vt)."""
        if isinstance(point, Tensor):
            u, s, vt = torch.linalg.svd(point, full_matrices=False)
        else:
            (left, a), (right, b) = torch.linalg.qr(point[0]), torch.linalg.qr(point[2].mT)
            u, s, v = svd(a * point[1][..., None, :] @ b.mT)
            u, vt = left @ u, (right @ v).mT
        k, limits = self._k, torch.finfo(s.dtype)
        floor = limits.eps * s[..., :1] + limits.tiny**0.5
        return Point(u[..., :k], torch.maximum(s[..., :k], floor), vt[..., :k, :])

    def random_point(
        self,
        *,
        generator: torch.Generator | None = None,
        dtype: torch.dtype = torch.float64,
        device: Device = None,
    ) -> Point:
        return self._random_points((), generator, dtype, device)

    def _random_points(
        self,
        counts: tuple[int, ...],
        generator: torch.Generator | None,
        dtype: torch.dtype,
        device: Device,
    ) -> Point:
        m, n, k = self._m, self._n, self._k
        u, v = (
            Stiefel(size, k)._random_points(counts, generator, dtype, device) for size in (m, n)
        )
        noise = standard_normal((*counts, k), generator, u.dtype, device)
        # Between 1 and 2, and well apart.
        s = 2 - (torch.arange(k, device=noise.device) + noise.sigmoid() / 2) / k
        return Point(u, s, v.mT.contiguous())

    def point_velocity(self, point: Tree, tangent_vector: Tree) -> Point:
        at, (Up, M, Vp) = _Frame(point), tangent_vector
        turn_u, turn_v = at.turns(M)
        return Point(at.u @ turn_u + Up / at.s, diagonal_of(M), (at.v @ turn_v + Vp / at.s).mT)

    def point_as_tangent(self, point: Tree) -> Tangent:
        at = _Frame(point)
        return Tangent(at.u * at.s, at.identity * at.s, at.v * at.s)

    def point_magnitude(self, point: Tree) -> Tensor:
        return point[1].amax()

    def point_invariants(self, point: Tree) -> Tensor:
        u, s, vt = point
        return (u * s[..., None, :] @ vt).flatten()

    def _in_closed_basis(self, point: Tree, vector: Tree) -> Tensor:
        (u, _, vt), (Up, M, Vp) = point, vector
        parts = Complement(u).coordinates(Up), M, Complement(vt.mT).coordinates(Vp)
        return end_to_end([part.flatten(-2) for part in parts])

    def _from_closed_basis(self, point: Tree, coordinates: Tensor) -> Tree:
        (u, _, vt), m, n, k = point, self._m, self._n, self._k
        left, core, right = coordinates.unflatten(-1, (m + n - k, k)).split([m - k, k, n - k], -2)
        Up, Vp = Complement(u).columns(left), Complement(vt.mT).columns(right)
        return Tangent(Up, core.expand(*Up.shape[:-2], k, k), Vp)

    def _conform(self, value: object, name: str, counts: tuple[int, ...] = ()) -> Point:
        m, n, k = self._m, self._n, self._k
        point = conform_tree(
            value, Point(_shaped(m, k), _shaped(k), _shaped(k, n)), counts, name, self
        )
        if any(part.is_complex() for part in point) and not self.has_complex_points:
            raise not_real(self, name)
        return point

    def _conform_tangent(self, value: object, name: str, counts: tuple[int, ...] = ()) -> Tangent:
        m, n, k = self._m, self._n, self._k
        return conform_tree(
            value, Tangent(_shaped(m, k), _shaped(k, k), _shaped(n, k)), counts, name, self
        )

    def _constructor_key(self) -> Hashable | None:
        return self._m, self._n, self._k


def _shaped(*shape: int) -> Tensor:
    return torch.empty(shape, device="meta")
