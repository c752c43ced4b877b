"""A small regression network with skip connections: 169 parameters at full size."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .base import Network, seeded


class SwishNet(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.first = nn.Linear(1, width)
        self.middle = nn.ModuleList(nn.Linear(width, width) for _ in range(2))
        self.last = nn.Linear(width, 1)
        for parameter in self.parameters():
            nn.init.normal_(parameter, std=0.3)

    def forward(self, x: Tensor) -> Tensor:
        hidden = F.silu(self.first(x))
        for layer in self.middle:
            hidden = hidden + F.silu(layer(hidden))
        return self.last(hidden)


def build(
    *, width: int = 8, points: int = 100, dtype: torch.dtype = torch.float64, seed: int = 0
) -> Network:
    with seeded(seed):
        model = SwishNet(width).to(dtype)
        training, held_out = torch.randn(2, points, 1).to(dtype)

    def loss(x: Tensor) -> Tensor:
        return 0.5 * (model(x) - ((x + 1) ** 2 - 1)).square().sum()

    return Network(model, lambda: loss(training), lambda: loss(held_out))
