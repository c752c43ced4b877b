"""A physics-informed network for Burgers' equation (Raissi, Perdikaris and Karniadakis, 2019)."""

import itertools
import math

import torch
from torch import Tensor, func, nn

from .base import LeastSquares, Training

VISCOSITY = 0.01 / math.pi


def burgers(tiny: bool, is_dense: bool = False) -> Training:
    """u(t, x) on [0, 1] × [−1, 1] starts as −sin πx, and is 0 at both ends."""
    widths, inner, outer = ([2, 6], 40, 8) if tiny else ([2, 20, 20, 20, 20], 2000, 200)
    hidden = [[nn.Linear(a, b), nn.Tanh()] for a, b in itertools.pairwise(widths)]
    model = nn.Sequential(*itertools.chain(*hidden), nn.Linear(widths[-1], 1))
    points = torch.rand(inner + outer, 2) * torch.tensor([1.0, 2.0]) - torch.tensor([0.0, 1.0])
    inside, boundary = points[:inner].clone(), points[inner:].clone()
    boundary[: outer // 2, 0] = 0
    boundary[outer // 2 :, 1] = boundary[outer // 2 :, 1].sign()
    known = -torch.sin(math.pi * boundary[:, 1])

    def errors() -> list[Tensor]:
        z = inside.detach().requires_grad_()
        u = model(z)[:, 0]
        u_t, u_x = torch.autograd.grad(u.sum(), z, create_graph=True)[0].unbind(1)
        u_xx = torch.autograd.grad(u_x.sum(), z, create_graph=True)[0][:, 1]
        return [u_t + u * u_x - VISCOSITY * u_xx, model(boundary)[:, 0] - known]

    def loss() -> Tensor:
        of_equation, of_boundary = errors()
        return of_equation.square().mean() + of_boundary.square().mean()

    if not is_dense:
        return Training(model, loss, (), steps=20 if tiny else 200)

    def residuals() -> list[Tensor]:
        return [error / len(error) ** 0.5 for error in errors()]

    def network(z: Tensor, weights: dict[str, Tensor]) -> Tensor:
        return func.functional_call(model, weights, z)[0]

    def at_inner_point(weights: dict[str, Tensor], z: Tensor) -> Tensor:
        def slope(z: Tensor) -> tuple[Tensor, tuple[Tensor, ...]]:
            (u_t, u_x), u = func.grad_and_value(network)(z, weights)
            return u_x, (u, u_t, u_x)

        (_, u_xx), (u, u_t, u_x) = func.grad(slope, has_aux=True)(z)
        return (u_t + u * u_x - VISCOSITY * u_xx) / inner**0.5

    def at_boundary_point(weights: dict[str, Tensor], z: Tensor, u: Tensor) -> Tensor:
        return (network(z, weights) - u) / outer**0.5

    per_sample = [(at_inner_point, (inside,)), (at_boundary_point, (boundary, known))]
    return Training(model, loss, (), steps=20, least_squares=LeastSquares(residuals, per_sample))
