"""The constants that depend on the floating-point type."""

from typing import NamedTuple

import torch
from torch import Tensor


class Precision(NamedTuple):
    min_gradient_norm: float
    membership_tolerance: float  # wide enough, in float64, for a point that was once float32
    difference_probe: float
    cost_noise_in_ulps: float  # 1e3 in float32 would hide all progress below a cost of 1e-4
    least_progress: float  # relative; at a kink the cost creeps down by its noise for ever


PRECISION = {
    torch.float64: Precision(1e-6, 1e-5, 2**-14, 1e3, 1e-10),
    torch.float32: Precision(1e-3, 1e-4, 2**-10, 16, 1e-6),
}


def cost_noise(cost: Tensor) -> Tensor:
    """The size below which a change of `cost` may be mere roundoff."""
    return cost.abs().clamp(min=1) * relative_noise(cost.dtype)


def relative_noise(dtype: torch.dtype) -> float:
    return torch.finfo(dtype).eps * PRECISION[dtype].cost_noise_in_ulps


def huge(dtype: torch.dtype) -> float:
    """Solvers square lengths, and norms square gradients. Beyond this they may overflow."""
    return torch.finfo(dtype).max ** 0.5 / 1024
