"""The constants that depend on the floating-point type."""

from typing import NamedTuple

import torch
from torch import Tensor


class Precision(NamedTuple):
    min_gradient_norm: float
    doubtful_gradient: float  # at the start: below it the cost may be small, or nearly minimal
    far_distance: float  # from a minimiser, which a slow solver is not expected to close
    membership_tolerance: float  # wide enough, in float64, for a point that was once float32
    difference_probe: float
    cost_noise_in_ulps: float  # 1e3 in float32 would hide all progress below a cost of 1e-4
    least_progress: float  # relative; at a kink the cost creeps down by its noise for ever


PRECISION = {
    torch.float64: Precision(1e-6, 1e-2, 3e-3, 1e-5, 2**-14, 1e3, 1e-10),
    torch.float32: Precision(1e-3, 1e-1, 0.3, 1e-4, 2**-10, 16, 1e-6),
}
# A frozen branch or value is a gross fault, while a cost may well be float32 inside.
_SAME_VALUE = {torch.float64: 1e-5, torch.float32: 1e-3}


def cost_noise(cost: Tensor, terms: Tensor | float = 0) -> Tensor:
    """The size below which a change of `cost` may be roundoff. `terms` may have cancelled in it."""
    return cost.abs().clamp(min=terms) * relative_noise(cost.dtype)


def same_value(a: Tensor, b: Tensor, magnitude: float) -> bool:
    """Whether two evaluations of one number agree. `magnitude` is that of the terms in them."""
    x, y = a.item(), b.item()
    if x == y or (x != x and y != y):
        return True
    roundoff = abs(x) * relative_noise(a.dtype)
    return abs(x - y) <= _SAME_VALUE[a.dtype] * max(abs(x), magnitude) + roundoff


def relative_noise(dtype: torch.dtype) -> float:
    return torch.finfo(dtype).eps * PRECISION[dtype].cost_noise_in_ulps


def huge(dtype: torch.dtype) -> float:
    """The size beyond which the squares in a solver or a norm may overflow."""
    return torch.finfo(dtype).max ** 0.5 / 1024


def numbers_device(device: torch.device) -> torch.device:
    """Where Python numbers enter a program on `device`. Some devices have no float64."""
    return device if device.type == "cuda" else torch.device("cpu")
