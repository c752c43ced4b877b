"""Helpers for manifolds' formulas whose value and derivatives are best computed apart.

`frozen` and `eigh_any_signs` take part in torch's override protocol. So the compiler's function
modes see each as a call of its own, and not as the `detach` or `eigh` that it runs.
"""

from collections.abc import Callable
from typing import TypeVar

import torch
from torch import Tensor
from torch.overrides import wrap_torch_function

from .hints import Hint, hinted

T = TypeVar("T")


def _overridable(function: Callable[[Tensor], T]) -> Callable[[Tensor], T]:
    def operands(tensor: Tensor, /) -> tuple[Tensor]:
        return (tensor,)

    return wrap_torch_function(operands)(function)


@_overridable
def frozen(tensor: Tensor) -> Tensor:
    """`tensor.detach()`, but the recorder reports no cut: the caller restores the derivatives."""
    return tensor.detach()


@_overridable
def eigh_any_signs(matrix: Tensor) -> tuple[Tensor, Tensor]:
    """`torch.linalg.eigh`, for a caller to whom the signs of the eigenvectors do not matter.

    Only then may a kernel of ours stand in for LAPACK, whose signs it cannot reproduce.
    """
    with hinted(Hint.ANY_SIGNS):
        return torch.linalg.eigh(matrix)


def with_derivatives_of(value: Tensor, smooth: Tensor) -> Tensor:
    return frozen(value) + (smooth - frozen(smooth))
