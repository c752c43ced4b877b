"""For formulas whose value and derivatives are best computed apart."""

from torch import Tensor


def frozen(tensor: Tensor) -> Tensor:
    """Detached. The caller restores the derivatives, so the safety nets take no alarm."""
    return tensor.detach()


def with_derivatives_of(value: Tensor, smooth: Tensor) -> Tensor:
    return frozen(value) + (smooth - frozen(smooth))
