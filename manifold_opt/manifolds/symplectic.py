"""`SymplecticStiefel`: matrices with XᵀJX = J, in the Euclidean metric.

The normal vectors at X are JXΩ for skew Ω, so each projection solves a small Lyapunov equation
(Gao, Son, Absil and Stykel, 2021).
"""

import math

import torch
from torch import Tensor

from ..helpers.control import while_loop
from .coordinates import Complement, skew_matrix
from .embedded import EmbeddedManifold
from .jacobi import solve_lyapunov
from .matrices import identity_like, largest_magnitude, skew_part
from .orthonormal import q_factor
from .tensors import copies, positive_sizes

# Far from the manifold each Newton step halves the distance.
_MAX_NEWTON_STEPS = 100


class SymplecticStiefel(EmbeddedManifold):
    """2n×2p matrices with XᵀJX = J, where J = [[0, I], [-I, 0]]; for k > 1, stacks of k of them.

    For p = n this is the symplectic group. The set is unbounded.
    """

    _rank = 2

    def __init__(self, n: int, p: int, *, k: int = 1) -> None:
        n, p, k = positive_sizes(self, n, p, k)
        if p > n:
            raise ValueError(
                f"{type(self).__name__}(n, p) needs n >= p, since its points are 2n×2p matrices "
                "with independent columns."
            )
        super().__init__(*copies(k, (2 * n, 2 * p), 4 * n * p - p * (2 * p - 1), f"{n}, {p}"))

    def projection(self, point: Tensor, vector: Tensor) -> Tensor:
        return vector - _times_j(point) @ _multipliers(point, vector)

    def weingarten(self, point: Tensor, tangent_vector: Tensor, normal_vector: Tensor) -> Tensor:
        bend = _times_j(tangent_vector) @ _multipliers(point, normal_vector)
        return self.projection(point, -bend)

    def euclidean_to_riemannian_hessian(
        self,
        point: Tensor,
        euclidean_gradient: Tensor,
        euclidean_hessian: Tensor,
        tangent_vector: Tensor,
    ) -> Tensor:
        bend = _times_j(tangent_vector) @ _multipliers(point, euclidean_gradient)
        return self.projection(point, euclidean_hessian - bend)

    def retraction(self, point: Tensor, tangent_vector: Tensor) -> Tensor:
        return _made_symplectic(point + tangent_vector)

    def project_point(self, point: Tensor) -> Tensor:
        found = _made_symplectic(point)
        # Newton's steps have no direction to take at some points, such as 0.
        is_stuck = found.isnan() & point.isfinite().all(dim=(-2, -1), keepdim=True)
        n, p = (size // 2 for size in self.shape[-2:])
        columns = torch.eye(n, p, dtype=point.dtype, device=point.device)
        return torch.where(is_stuck, _real_form(columns, torch.zeros_like(columns)), found)

    def _from_noise(self, noise: Tensor) -> Tensor:
        # Near an orthonormal point, since the projection of mere noise may be ill-conditioned.
        n, p = (size // 2 for size in self.shape[-2:])
        unitary = q_factor(torch.complex(noise[..., :n, :p], noise[..., n:, :p]))
        return _made_symplectic(_real_form(unitary.real, unitary.imag) + noise / math.sqrt(32 * n))

    def _violation(self, point: Tensor) -> Tensor:
        return _relative_defect(point)

    def _in_closed_basis(self, point: Tensor, vector: Tensor) -> Tensor:
        return _tangent_space(point).of_vector(vector.flatten(-2))

    def _from_closed_basis(self, point: Tensor, coordinates: Tensor) -> Tensor:
        entries = _tangent_space(point).vector(coordinates)
        return entries.unflatten(-1, self.shape[-2:])


def _times_j(matrix: Tensor) -> Tensor:
    top, bottom = matrix.chunk(2, -2)
    return torch.cat([bottom, -top], -2)


def _real_form(re: Tensor, im: Tensor) -> Tensor:
    """The real form of re + i·im, which is symplectic if that has orthonormal columns."""
    return torch.cat([torch.cat([re, -im], -1), torch.cat([im, re], -1)], -2)


def _multipliers(point: Tensor, vector: Tensor) -> Tensor:
    """The Ω for which JXΩ is the normal part of `vector`."""
    return _solve_skew(point, 2 * skew_part(_times_j(point).mT @ vector))


def _solve_skew(point: Tensor, right_side: Tensor) -> Tensor:
    # The equation magnifies symmetric roundoff most, by the least eigenvalue alone.
    return skew_part(solve_lyapunov(point.mT @ point, right_side))


def _defect(point: Tensor) -> Tensor:
    return point.mT @ _times_j(point) - _times_j(identity_like(point))


def _relative_defect(point: Tensor) -> Tensor:
    """XᵀJX − J, in proportion to the terms that cancel in each entry, if those are large."""
    lengths = point.square().sum(-2, keepdim=True).sqrt()
    return _defect(point) / (lengths.mT * lengths).clamp(min=1)


def _made_symplectic(matrix: Tensor) -> Tensor:
    """Project by Newton's shortest corrections, which are normal. Gives NaN if they fail.

    So this retraction is of second order. Unlike Cayley's it has no poles, and does not drift.
    """
    small = math.sqrt(torch.finfo(matrix.dtype).eps)

    def unfinished(state: tuple[Tensor, Tensor, Tensor]) -> Tensor:
        _, is_far, steps = state
        return is_far & (steps < _MAX_NEWTON_STEPS)

    def improve(state: tuple[Tensor, Tensor, Tensor]) -> tuple[Tensor, Tensor, Tensor]:
        x, _, steps = state
        correction = _times_j(x) @ _solve_skew(x, _defect(x))
        # The new defect is quadratic in the correction. A NaN does not stop the other matrices.
        is_far = (correction.abs() > small / 8 * largest_magnitude(x)).any()
        return x + correction, is_far, steps + 1

    start = matrix, matrix.new_ones((), dtype=torch.bool), matrix.new_zeros(())
    x, _, _ = while_loop(unfinished, improve, start)
    is_found = (_relative_defect(x).abs() <= small).all(dim=(-2, -1), keepdim=True)
    return torch.where(is_found, x, math.nan)


def _tangent_space(point: Tensor) -> Complement:
    """What is orthogonal to all the normal vectors, among the flattened matrices."""
    count = math.comb(point.shape[-1], 2)
    units = torch.eye(count, dtype=point.dtype, device=point.device)
    normals = _times_j(point)[..., None, :, :] @ skew_matrix(units, point.shape[-1])
    return Complement(normals.flatten(-2).mT)
