"""A physics-informed network for Burgers' equation (Raissi, Perdikaris and Karniadakis, 2019)."""

import itertools
import math

import torch
from torch import Tensor, nn

from .base import Training

VISCOSITY = 0.01 / math.pi


def burgers(tiny: bool) -> Training:
    """u(t, x) on [0, 1] × [−1, 1] starts as −sin πx, and is 0 at both ends."""
    widths, inner, outer = ([2, 6], 40, 8) if tiny else ([2, 20, 20, 20, 20], 2000, 200)
    hidden = [[nn.Linear(a, b), nn.Tanh()] for a, b in itertools.pairwise(widths)]
    model = nn.Sequential(*itertools.chain(*hidden), nn.Linear(widths[-1], 1))
    points = torch.rand(inner + outer, 2) * torch.tensor([1.0, 2.0]) - torch.tensor([0.0, 1.0])
    inside, boundary = points[:inner].clone(), points[inner:].clone()
    boundary[: outer // 2, 0] = 0
    boundary[outer // 2 :, 1] = boundary[outer // 2 :, 1].sign()
    known = -torch.sin(math.pi * boundary[:, 1])

    def loss() -> Tensor:
        z = inside.detach().requires_grad_()
        u = model(z)[:, 0]
        u_t, u_x = torch.autograd.grad(u.sum(), z, create_graph=True)[0].unbind(1)
        u_xx = torch.autograd.grad(u_x.sum(), z, create_graph=True)[0][:, 1]
        residual = u_t + u * u_x - VISCOSITY * u_xx
        return residual.square().mean() + (model(boundary)[:, 0] - known).square().mean()

    return Training(model, loss, (), steps=20 if tiny else 200)
