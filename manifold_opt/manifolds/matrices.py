"""Small pieces of linear algebra that the manifolds share, for real and complex stacks."""

import functools
import math
from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch
from torch import Tensor

F = TypeVar("F", bound=Callable[..., Tensor])


def identity_like(square: Tensor) -> Tensor:
    """The identity with as many columns as `square`. It is real, even for a complex matrix."""
    return torch.eye(square.shape[-1], dtype=square.dtype.to_real(), device=square.device)


def symmetric_part(matrix: Tensor) -> Tensor:
    return 0.5 * (matrix + matrix.mH)


def skew_part(matrix: Tensor) -> Tensor:
    return 0.5 * (matrix - matrix.mH)


def diagonal_of(matrix: Tensor) -> Tensor:
    return matrix.diagonal(dim1=-2, dim2=-1)


def largest_magnitude(matrix: Tensor) -> Tensor:
    """The largest absolute entry of each matrix in a stack, as a 1×1 matrix."""
    return matrix.abs().amax((-2, -1), keepdim=True)


def largest_row_sum(matrix: Tensor) -> Tensor:
    """The ∞-norm of each matrix in a stack, as a 1×1 matrix. No eigenvalue is larger."""
    return matrix.abs().sum(-1, keepdim=True).amax(-2, keepdim=True)


def real_product(u: Tensor, v: Tensor) -> Tensor:
    """Re(ū·v), entry by entry."""
    if u.is_complex() and v.is_complex():
        return u.real * v.real + u.imag * v.imag
    return u.real * v.real


def in_one_dtype(a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    """Both tensors in their common dtype, since a product of matrices refuses mixed dtypes."""
    dtype = torch.promote_types(a.dtype, b.dtype)
    return (a, b) if a.dtype == b.dtype else (a.to(dtype), b.to(dtype))


def or_one(denominator: Tensor) -> Tensor:
    return torch.where(denominator == 0, 1.0, denominator)


def safe_sqrt(square: Tensor) -> Tensor:
    """The exact square root, with derivative 0 and not infinity at 0."""
    return torch.where(square == 0, 0.0, or_one(square).sqrt())


def as_real(matrix: Tensor) -> Tensor:
    """The real matrix with a block [[a, -b], [b, a]] for each a + ib. Products carry over."""
    re, im = matrix.real, matrix.imag
    blocks = torch.stack([torch.stack([re, -im], -1), torch.stack([im, re], -1)], -3)
    return blocks.flatten(-2).flatten(-3, -2)


def as_complex(blocks: Tensor) -> Tensor:
    top, bottom = blocks[..., ::2, :], blocks[..., 1::2, :]
    re, im = top[..., ::2] + bottom[..., 1::2], bottom[..., ::2] - top[..., 1::2]
    return torch.complex(re / 2, im / 2)


def also_complex(function: F) -> F:
    """Extend a function of real matrices to complex ones, so that one kernel serves both."""

    @functools.wraps(function)
    def extended(*matrices: Tensor, **options: Any) -> Tensor:
        if not matrices[0].is_complex():
            return function(*matrices, **options)
        return as_complex(function(*map(as_real, matrices), **options))

    return cast(F, extended)


@also_complex
def cholesky(matrix: Tensor) -> Tensor:
    """The lower factor, or NaN if there is none."""
    low, failure = torch.linalg.cholesky_ex(matrix)
    return torch.where(failure[..., None, None] == 0, low, math.nan)


@also_complex
def whitening(matrix: Tensor) -> Tensor:
    """The inverse W of the Cholesky factor, with which W·matrix·Wᴴ = I."""
    return torch.linalg.solve_triangular(cholesky(matrix), identity_like(matrix), upper=False)


def matrix_exp(matrix: Tensor) -> Tensor:
    # For a matrix of small norm, torch's function can lose five digits.
    return torch.linalg.matrix_exp(identity_like(matrix) + matrix) / math.e
