"""Orthonormal factors that need no host sync, unlike those from `svd` and `eigh`."""

import math

import torch
from torch import Tensor

from ..helpers.control import while_loop

# Newton-Schulz grows a small singular value by half per step: 1.5¹⁰⁰ exceeds 1/eps.
_MAX_NEWTON_SCHULZ_STEPS = 100


def identity_like(square: Tensor) -> Tensor:
    return torch.eye(square.shape[-1], dtype=square.dtype, device=square.device)


def q_factor(matrix: Tensor) -> Tensor:
    """Q of the thin QR factorisation whose R has a positive diagonal, or NaN if rank is lost.

    Shifted CholeskyQR3 (Fukaya et al., 2020). Without the shift the first Cholesky factorisation
    fails once the condition number nears 1/√eps.
    """
    roundoff = 4 * math.sqrt(matrix.shape[-2]) * torch.finfo(matrix.dtype).eps
    shift = roundoff * (matrix * matrix).sum((-2, -1), keepdim=True)
    q = _cholesky_qr(matrix, matrix.mT @ matrix + shift * identity_like(matrix))
    q = _cholesky_qr(q, q.mT @ q)
    return _cholesky_qr(q, q.mT @ q)


def _cholesky_qr(matrix: Tensor, gram: Tensor) -> Tensor:
    r, failure = torch.linalg.cholesky_ex(gram, upper=True)
    r = torch.where(failure[..., None, None] == 0, r, math.nan)
    return torch.linalg.solve_triangular(r, matrix, upper=True, left=False)


def polar_factor(matrix: Tensor) -> Tensor:
    """The nearest matrix with orthonormal columns, by Newton-Schulz steps on the small R of QR."""
    q = q_factor(matrix)
    r = q.mT @ matrix
    identity = identity_like(r)
    # The iteration needs singular values of at most 1, and a row sum bounds their squares.
    r = r * (r.mT @ r).abs().sum(-1, keepdim=True).amax(-2, keepdim=True).rsqrt()

    def unfinished(state: tuple[Tensor, Tensor, Tensor]) -> Tensor:
        _, error, steps = state
        # The error is from before the last step, which has squared it.
        return (error > math.sqrt(torch.finfo(r.dtype).eps)) & (steps < _MAX_NEWTON_SCHULZ_STEPS)

    def improve(state: tuple[Tensor, Tensor, Tensor]) -> tuple[Tensor, Tensor, Tensor]:
        u, _, steps = state
        defect = identity - u.mT @ u
        # A NaN in one matrix of a batch must not stop the others early.
        return u + 0.5 * u @ defect, defect.abs().nan_to_num(0.0).amax(), steps + 1

    rotation, _, _ = while_loop(unfinished, improve, (r, r.new_ones(()), r.new_zeros(())))
    return q @ rotation
