"""The Q factor and the polar factor of a matrix, for retractions.

Unlike factors from `svd` and `eigh`, these never make a GPU wait for the host.
"""

import math

import torch
from torch import Tensor

from ..helpers.control import while_loop
from .matrices import also_complex, identity_like, largest_magnitude, largest_row_sum

# Newton-Schulz grows a small singular value by half per step: 1.5¹⁰⁰ exceeds 1/eps.
_MAX_NEWTON_SCHULZ_STEPS = 100
# A shifted pass grows one by about 1/√eps: these span the whole range of a float.
_MAX_SHIFTED_PASSES = 60


@also_complex
def q_factor(matrix: Tensor) -> Tensor:
    """Q of the thin QR factorisation whose R has a positive diagonal, or NaN if rank is lost.

    CholeskyQR squares the condition number, so it is accurate only for columns that are nearly
    orthonormal. Shifted passes (Fukaya et al., 2020), which cannot fail, first make them so.
    """
    identity = identity_like(matrix)
    roundoff = 4 * math.sqrt(matrix.shape[-2]) * torch.finfo(matrix.dtype).eps

    def far_from_orthonormal(state: tuple[Tensor, Tensor, Tensor]) -> Tensor:
        _, gram, passes = state
        # Row sums of at most ½ keep the eigenvalues of the Gram matrix within ½ of 1.
        return ((gram - identity).abs().sum(-1) > 0.5).any() & (passes < _MAX_SHIFTED_PASSES)

    def shifted_pass(state: tuple[Tensor, Tensor, Tensor]) -> tuple[Tensor, Tensor, Tensor]:
        q, gram, passes = state
        shift = roundoff * (gram * identity).sum((-2, -1), keepdim=True)
        q = _cholesky_qr(q, gram + shift * identity)
        return q, q.mT @ q, passes + 1

    q = _safe_to_square(matrix)
    q, gram, _ = while_loop(far_from_orthonormal, shifted_pass, (q, q.mT @ q, q.new_zeros(())))
    return _cholesky_qr(q, gram)


def _safe_to_square(matrix: Tensor) -> Tensor:
    """A multiple of `matrix` with no entry above 1, since a huge step's square overflows."""
    return matrix * (1 / largest_magnitude(matrix).clamp(min=1))


def _cholesky_qr(matrix: Tensor, gram: Tensor) -> Tensor:
    r, failure = torch.linalg.cholesky_ex(gram, upper=True)
    r = torch.where(failure[..., None, None] == 0, r, math.nan)
    return torch.linalg.solve_triangular(r, matrix, upper=True, left=False)


@also_complex
def polar_factor(matrix: Tensor) -> Tensor:
    """The nearest matrix with orthonormal columns, by Newton-Schulz steps on the small R of QR."""
    q = q_factor(matrix)
    r = q.mT @ _safe_to_square(matrix)
    identity = identity_like(r)
    # The iteration needs singular values of at most 1, and a row sum bounds their squares.
    r = r * largest_row_sum(r.mT @ r).rsqrt()
    # After a huge step roundoff can leave a singular value at exactly 0, where it would stay.
    r = r + torch.finfo(r.dtype).eps * identity

    def unfinished(state: tuple[Tensor, Tensor, Tensor]) -> Tensor:
        _, is_far, steps = state
        return is_far & (steps < _MAX_NEWTON_SCHULZ_STEPS)

    def improve(state: tuple[Tensor, Tensor, Tensor]) -> tuple[Tensor, Tensor, Tensor]:
        u, _, steps = state
        defect = identity - u.mT @ u
        # This step squares the defect. A NaN in one matrix does not stop the others.
        is_far = (defect.abs() > math.sqrt(torch.finfo(r.dtype).eps)).any()
        return u + 0.5 * u @ defect, is_far, steps + 1

    start = r, r.new_ones((), dtype=torch.bool), r.new_zeros(())
    rotation, _, _ = while_loop(unfinished, improve, start)
    # A singular value far below eps has not reached 1 in the steps allowed.
    return q @ q_factor(rotation)
