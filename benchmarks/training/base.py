"""`Training`, which every row builds and both sides of sides.py train."""

import importlib
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import Tensor, nn

from ..networks.base import seeded
from . import ROWS


class LeastSquares(NamedTuple):
    """Residuals whose squares add up to the loss, in the form that each side takes."""

    residuals: Callable[[], list[Tensor]]
    # Functions of the weights by name and of one sample, each with the tensors of its samples.
    per_sample: list[tuple[Callable[..., Tensor], tuple[Tensor, ...]]]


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
    least_squares: LeastSquares | None = None  # then the solver is dense Levenberg-Marquardt


def build(row: str, tiny: bool) -> Training:
    """The same model, start and data at each call. `tiny` is for testing the benchmark itself."""
    entry, arguments = ROWS[row]
    module, function = entry.split(".")
    builder = getattr(importlib.import_module(f".{module}", __package__), function)
    with seeded(0):
        return builder(tiny=tiny, **arguments)
