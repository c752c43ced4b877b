"""Factors on the learning rate, for `schedule=`. Each gives a function of the steps so far."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

__all__ = ["cosine", "exponential", "inverse_sqrt"]


def cosine(steps: int, *, warmup: int = 0) -> Callable[[Tensor], Tensor]:
    """Rises to 1 over `warmup` steps, and then falls along a cosine, to 0 at `steps`."""
    if not 0 <= warmup < steps:
        raise ValueError(f"cosine needs 0 <= warmup < steps, but has {warmup} and {steps}.")

    def factor(step: Tensor) -> Tensor:
        share = ((step - warmup) / (steps - warmup)).clamp(0, 1)
        return ((step + 1) / (warmup + 1)).clamp(max=1) * (1 + torch.cos(math.pi * share)) / 2

    return factor


def exponential(half_life: float) -> Callable[[Tensor], Tensor]:
    """Halves in each `half_life` steps."""
    if not half_life > 0:
        raise ValueError(f"half_life must be positive, but is {half_life}.")
    return lambda step: torch.exp(step * (-math.log(2) / half_life))


def inverse_sqrt(steps: float = 1) -> Callable[[Tensor], Tensor]:
    """1 / √(1 + step / steps)"""
    if not steps > 0:
        raise ValueError(f"steps must be positive, but is {steps}.")
    return lambda step: (1 + step / steps).rsqrt()
