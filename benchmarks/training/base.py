"""`Training`, which every row builds and both sides of sides.py train."""

import importlib
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor, nn

from ..networks.base import seeded
from . import ROWS


@dataclass(frozen=True)
class Training:
    """It imports neither this library nor geoopt, so that each side's memory is its own."""

    model: nn.Module
    loss: Callable[..., Tensor]  # of some rows of each tensor in `data`
    data: tuple[Tensor, ...]
    steps: int  # in one turn
    batch_size: int | None = None  # Adam takes minibatches. Without them the solver is L-BFGS.
    learning_rate: float = 1e-3
    # Names of parameters, each with "Stiefel" or "PoincareBall". They start on that manifold.
    manifolds: dict[str, str] = field(default_factory=dict)
    fit_options: dict[str, Any] = field(default_factory=dict)


def build(row: str, tiny: bool) -> Training:
    """The same model, start and data at each call. `tiny` is for testing the benchmark itself."""
    entry, arguments = ROWS[row]
    module, function = entry.split(".")
    builder = getattr(importlib.import_module(f".{module}", __package__), function)
    with seeded(0):
        return builder(tiny=tiny, **arguments)
