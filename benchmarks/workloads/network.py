"""A tiny residual network, whose parameters are one flat vector, fitted to a parabola."""

from functools import partial
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from .base import Workload


def layers(theta: Any, width: int) -> list[tuple[Any, Any]]:
    """Cut a torch, NumPy or JAX vector into each layer's (outputs × inputs) weights and bias."""
    pairs, start = [], 0
    for inputs, outputs in ((1, width), (width, width), (width, width), (width, 1)):
        middle = start + outputs * inputs
        end = middle + outputs
        pairs.append((theta[start:middle].reshape(outputs, inputs), theta[middle:end]))
        start = end
    return pairs


def swish_net_residuals(theta: Tensor, x: Tensor, y: Tensor, width: int) -> Tensor:
    (W1, b1), (W2, b2), (W3, b3), (W4, b4) = layers(theta, width)
    h = F.silu(x @ W1.T + b1)
    h = h + F.silu(h @ W2.T + b2)
    h = h + F.silu(h @ W3.T + b3)
    return h @ W4.T + b4 - y


def swish_net_cost(theta: Tensor, x: Tensor, y: Tensor, width: int) -> Tensor:
    return 0.5 * (swish_net_residuals(theta, x, y, width) ** 2).sum()


def swish_net(
    width: int = 8, samples: int = 100, starts: int = 5, seed: int = 0, tolerance: float = 1e-4
) -> Workload:
    """Least squares for y = (x + 1)² − 1. It has several starts because one path is chaotic."""
    rng = np.random.default_rng(seed)
    x = rng.standard_normal((samples, 1))
    y = (x + 1) ** 2 - 1
    parameters = 2 * width**2 + 5 * width + 1
    return Workload(
        name="swish-net",
        label=f"swish-net {width}",
        manifold="Euclidean",
        cost=partial(swish_net_cost, width=width),
        args=(torch.tensor(x), torch.tensor(y)),
        starts=tuple(torch.tensor(0.3 * rng.standard_normal(parameters)) for _ in range(starts)),
        tolerance=tolerance,
        # No minimum is known. A fit must explain 99.9% of the variance, which rules out a plateau.
        optimum=0.0,
        slack=1e-3 * 0.5 * samples * float(y.var()),
        constants={"width": width},
    )
