"""The modified DeepONet of Wang, Wang and Perdikaris (arXiv:2110.01654), on antiderivatives."""

from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .base import Network, seeded

MODES = 8


class DeepONet(nn.Module):
    """All the functions at once, by broadcasting."""

    def __init__(self, sensors: int, width: int, features: int) -> None:
        super().__init__()
        sizes = [width] * 4 + [features]
        self.branch = nn.ModuleList(nn.Linear(*pair) for pair in pairwise([sensors, *sizes]))
        self.trunk = nn.ModuleList(nn.Linear(*pair) for pair in pairwise([1, *sizes]))
        self.encode_u = nn.Linear(sensors, width)
        self.encode_y = nn.Linear(1, width)

    def operator(self, u: Tensor, y: Tensor) -> Tensor:
        U, V = self.encode_u(u), self.encode_y(y)

        def tower(layers: nn.ModuleList, x: Tensor) -> Tensor:
            H = torch.tanh(layers[0](x))
            for layer in layers[1:-1]:
                Z = torch.tanh(layer(H))
                H = (1 - Z) * U + Z * V
            return layers[-1](H)

        return (tower(self.branch, u) * tower(self.trunk, y)).sum(-1)

    def forward(self, u: Tensor, y: Tensor) -> Tensor:
        return self.operator(u[:, None], y)


class LoopedDeepONet(DeepONet):
    """One function at a time, into a preallocated output."""

    def forward(self, u: Tensor, y: Tensor) -> Tensor:
        output = u.new_empty(len(u), len(y))
        for i in range(len(u)):
            output[i] = self.operator(u[i], y)
        return output


def examples(functions: int, sensors: int, y: Tensor) -> tuple[Tensor, Tensor]:
    """Random cosine series at the sensors, and their antiderivatives at `y`."""
    k = torch.arange(1, MODES + 1, dtype=y.dtype)
    coefficients = torch.randn(functions, MODES).to(y.dtype) / k
    frequencies = torch.pi * k[:, None]
    x = torch.linspace(0, 1, sensors, dtype=y.dtype)
    return (
        coefficients @ torch.cos(frequencies * x),
        coefficients @ (torch.sin(frequencies * y.T) / frequencies),
    )


def build(
    *,
    looped: bool,
    functions: int = 32,
    points: int = 100,
    sensors: int = 64,
    width: int = 200,
    features: int = 32,
    dtype: torch.dtype = torch.float32,
    seed: int = 0,
) -> Network:
    y = torch.linspace(0, 1, points, dtype=dtype)[:, None]
    with seeded(seed):
        model = (LoopedDeepONet if looped else DeepONet)(sensors, width, features).to(dtype)
        training, held_out = examples(functions, sensors, y), examples(functions, sensors, y)

    def loss(u: Tensor, antiderivatives: Tensor) -> Tensor:
        return F.mse_loss(model(u, y), antiderivatives)

    return Network(model, lambda: loss(*training), lambda: loss(*held_out))
