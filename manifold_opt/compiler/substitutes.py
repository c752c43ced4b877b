"""Functions that are recorded as equal ones whose derivatives compile better."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor


def _trace(input: Tensor) -> Tensor:
    # The derivative of trace scatters by an index, where that of a diagonal is a view.
    return input.diagonal().sum() if input.ndim == 2 else torch.trace(input)


SUBSTITUTES: dict[Any, Callable[..., Any]] = {torch.trace: _trace, Tensor.trace: _trace}
