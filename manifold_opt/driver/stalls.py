"""Telling slow progress from none."""

from typing import NamedTuple

import torch
from torch import Tensor

from ..helpers.precision import PRECISION
from ..problem import Iterate

PATIENCE = 50
"""Steps in a row without progress that make a stall. They shrink a radius by up to 10³⁰."""

_GRADIENT_PROGRESS = 0.99


class Records(NamedTuple):
    """The lowest values so far, and the steps since either fell."""

    cost: Tensor
    gradient_norm: Tensor
    age: Tensor

    @classmethod
    def of_start(cls, start: Iterate) -> "Records":
        return cls(start.cost, start.gradient_norm, torch.zeros_like(start.cost, dtype=torch.int64))

    def after(self, now: Iterate) -> "Records":
        # Once the cost is flat to roundoff, only the gradient can show progress.
        flatter = now.gradient_norm < _GRADIENT_PROGRESS * self.gradient_norm
        lower = now.cost < self.cost - PRECISION[now.cost.dtype].least_progress * self.cost.abs()
        return Records(
            torch.where(lower, now.cost, self.cost),
            torch.where(flatter, now.gradient_norm, self.gradient_norm),
            torch.where(flatter | lower, 0, self.age + 1),
        )
