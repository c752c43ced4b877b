"""For formulas whose value and derivatives are best computed apart."""

from torch import Tensor

ANY_SIGNS = "l"
"""As `UPLO` of `eigh`, it says that the eigenvectors' signs do not matter. To torch it is "L".

Only then may a kernel of ours stand in for LAPACK, whose signs it cannot foretell.
"""


def frozen(tensor: Tensor) -> Tensor:
    """Detached. The caller restores the derivatives, so the safety nets take no alarm."""
    return tensor.detach()


def with_derivatives_of(value: Tensor, smooth: Tensor) -> Tensor:
    return frozen(value) + (smooth - frozen(smooth))
