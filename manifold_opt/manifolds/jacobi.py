"""The SVD, eigenvalues and Lyapunov equations of small matrices, for the manifolds' own methods.

In a compiled solve they use Jacobi sweeps, since torch's `svd` and `eigh` make a GPU wait.
"""

import torch
from torch import Tensor

from ..helpers import control
from .matrices import (
    also_complex,
    diagonal_of,
    identity_like,
    largest_magnitude,
    largest_row_sum,
    or_one,
)

_MAX_SWEEPS = 30
_SMALL = 32  # beyond this, on a CPU, a call of LAPACK is much faster


def svd(square: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """(U, s, V) of a real matrix, with s falling, and the largest entry of each v positive."""
    largest = or_one(largest_magnitude(square))
    if control.recording.get() and (square.shape[-1] <= _SMALL or not square.is_cpu):
        columns, v = _orthogonalised(square / largest)
        s = columns.square().sum(-2).sqrt()
        order = _sorting(s)
        u, s, v = (
            columns / or_one(s)[..., None, :] @ order,
            (s[..., None] * order).sum(-2),
            v @ order,
        )
    else:
        u, s, vt = torch.linalg.svd((square / largest).nan_to_num(0, 0, 0))  # it raises on NaN
        v = vt.mT
    signs = torch.where(v.amax(-2, keepdim=True) >= -v.amin(-2, keepdim=True), 1, -1)
    return u * signs, s * largest[..., 0], v * signs


def semidefinite_eigh(matrix: Tensor) -> tuple[Tensor, Tensor]:
    return svd(matrix)[1:]


def symmetric_eigh(matrix: Tensor) -> tuple[Tensor, Tensor]:
    bound = largest_row_sum(matrix)
    eigenvalues, basis = semidefinite_eigh(matrix + bound * identity_like(matrix))
    return eigenvalues - bound[..., 0], basis


@also_complex
def solve_lyapunov(semidefinite: Tensor, right_side: Tensor) -> Tensor:
    """The X with AX + XA = B. Where A is singular to roundoff, X is damped."""
    eigenvalues, basis = semidefinite_eigh(semidefinite)
    floor = torch.finfo(eigenvalues.dtype).eps * eigenvalues[..., :1, None]
    sums = torch.maximum(eigenvalues[..., None] + eigenvalues[..., None, :], floor)
    return basis @ (basis.mT @ right_side @ basis / or_one(sums)) @ basis.mT


def _orthogonalised(matrix: Tensor) -> tuple[Tensor, Tensor]:
    """(AV, V) with orthogonal columns, by Hestenes' one-sided Jacobi method."""
    n, eps, identity = matrix.shape[-1], torch.finfo(matrix.dtype).eps, identity_like(matrix)
    index = torch.arange(n, dtype=matrix.dtype, device=matrix.device)

    def turn(state: tuple[Tensor, Tensor, Tensor]) -> tuple[Tensor, Tensor, Tensor]:
        """Rotate all pairs of columns i, j with i + j = `total` modulo n, which are disjoint."""
        columns, v, total = state
        gram, sums = columns.mT @ columns, index[:, None] + index
        pairs = ((sums == total) | (sums == total + n)) * (1 - identity)
        gap = diagonal_of(gram)[..., None, :] - diagonal_of(gram)[..., None]
        twice = (gram + gram.mT) * pairs
        sign = torch.where(gap == 0, index - index[:, None], gap).sign()
        tangent = sign * twice / or_one(gap.abs() + (gap**2 + twice**2).sqrt())
        cosine = (1 + tangent.square().sum(-1, keepdim=True)).rsqrt()
        rotation = cosine * (identity + tangent)
        return columns @ rotation, v @ rotation, total + 1

    def sweep(state: tuple[Tensor, Tensor, Tensor]) -> tuple[Tensor, Tensor, Tensor]:
        columns, v, sweeps = state
        start = columns, v, torch.zeros_like(sweeps)
        return *control.while_loop(lambda s: s[2] < n, turn, start)[:2], sweeps + 1

    def unfinished(state: tuple[Tensor, Tensor, Tensor]) -> Tensor:
        gram = state[0].mT @ state[0]
        norms = diagonal_of(gram).sqrt() + eps**2
        allowed = 2 * n**0.5 * eps * norms[..., None] * norms[..., None, :]
        return ((gram * (1 - identity)).abs() > allowed).any() & (state[2] < _MAX_SWEEPS)

    start = matrix, identity.expand_as(matrix), matrix.new_zeros(())
    return control.while_loop(unfinished, sweep, start)[:2]


def _sorting(values: Tensor) -> Tensor:
    """The permutation matrix that puts columns in falling order of `values`."""
    index = torch.arange(values.shape[-1], device=values.device)
    own, other = values[..., None], values[..., None, :]
    rank = ((other > own) | ((other == own) & (index < index[:, None]))).sum(-1, keepdim=True)
    return (rank == index).to(values.dtype)
