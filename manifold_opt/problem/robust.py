"""Robust losses: the cost ½ Σ s²ρ(‖rᵢ‖²/s²) of residuals, and the weights that stand for it.

live.py wraps the residuals in `Reweighted`. To the solver they are then plain residuals whose
Jᵀr is the gradient of that cost, which is iteratively reweighted least squares.
"""

import math
import numbers
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from ..compiler import pull_back
from ..helpers.matmul_precision import in_users_modes
from ..helpers.trees import Tree, variable
from .vector_functions import VectorFunction


def _huber(z: Tensor) -> Tensor:
    return z.where(z <= 1, 2 * z.clamp(min=1).sqrt() - 1)


def _tukey(z: Tensor) -> Tensor:
    z = z.clamp(max=1)
    return z * (1 - z + z * z / 3)


LOSSES: dict[str, Callable[[Tensor], Tensor]] = {
    "huber": _huber,
    "soft_l1": lambda z: 2 * z / (1 + (1 + z).sqrt()),  # which keeps the digits of a small z
    "cauchy": torch.log1p,
    "tukey": _tukey,
}


def require_valid(robust: Any, scale: Any) -> None:
    for loss in robust if isinstance(robust, (list, tuple)) else [robust]:
        if not (loss is None or callable(loss) or (isinstance(loss, str) and loss in LOSSES)):
            raise ValueError(
                f"robust must be one of {tuple(LOSSES)} or a function, but is {loss!r}."
            )
    if robust is None and scale != 1:
        raise TypeError("robust_scale needs a loss. Pass one, as in robust='huber'.")
    for number in (
        [x for x in scale if x is not None] if isinstance(scale, (list, tuple)) else [scale]
    ):
        if not (isinstance(number, numbers.Real) and 0 < float(number) < math.inf):
            raise ValueError(f"robust_scale must be a positive number, but is {number!r}.")


class Reweighted(VectorFunction):
    """Each block is multiplied by √ρ′, which counts as a constant in all derivatives.

    JᵀJ then overstates the cost's curvature along rᵢ itself, where it is only the share
    1 + 2zρ″/ρ′ of that (Triggs and others, 2000). Given a `least_curvature`, products with J take
    that share, but no less than this one.
    """

    def __init__(self, own: VectorFunction, robust: Any, scale: Any) -> None:
        self._own, self._options = own, {"robust": robust, "robust_scale": scale}

    def half_squares(self, point: Tree) -> Tensor:
        blocks = self._blocks(self._own.differentiable_value(point))
        first, *rest = (s * s * _applied(rho, z).sum() for _, z, rho, s in blocks)
        return sum(rest, first) / 2

    def _parts(self, point: Tree) -> list[Tensor]:
        return [self._weighted(point, self._own.differentiable_value(point), None)]

    def pull(self, point: Tree, weights: Tensor, least_curvature: Tensor | None = None) -> Tree:
        return self._own.pull(point, self._weighted(point, weights, least_curvature))

    def push(self, point: Tree, vector: Tree, least_curvature: Tensor | None = None) -> Tensor:
        return self._weighted(point, self._own.push(point, vector), least_curvature)

    @property
    def follows_autograd(self) -> bool:
        return self._own.follows_autograd

    def sparse_jacobian(self, point: Tree) -> Tensor | None:
        return self._own.sparse_jacobian(point)

    def _weighted(self, point: Tree, vector: Tensor, least_curvature: Tensor | None) -> Tensor:
        blocks, parts = [*self._blocks(self._own.value(point))], []
        pieces = vector.split([block.numel() for block, *_ in blocks])
        for (block, squares, rho, s), piece in zip(blocks, pieces, strict=True):
            v, is_bent = piece.view(block.shape), least_curvature is not None and rho is not None
            with torch.enable_grad():
                loss = _applied(rho, z := variable(squares))
                (slope,) = pull_back([loss], [torch.ones_like(loss)], [z], is_bent)
                bend = pull_back([slope], [torch.ones_like(slope)], [z], False) if is_bent else []
            slope = slope.detach()
            if bend:
                share = (1 + 2 * squares * bend[0] / slope).nan_to_num(1, 1, 1)
                share = share.clamp(max=1).clamp(min=least_curvature)
                shrinkage = (1 - share.sqrt()) / (s * s * squares)
                along = (block * v).sum((0, 2)) * shrinkage.where(squares > 0, 0)
                v = v - along[:, None] * block
            parts.append((slope.clamp(min=0).sqrt()[:, None] * v).reshape(-1))
        return torch.cat(parts)

    def _blocks(self, values: Tensor) -> Iterator[tuple[Tensor, Tensor, Any, float]]:
        """For each tensor: its entries by part, block and place, the ‖rᵢ‖²/s², ρ and s."""
        shapes, each = self._own.shapes, []
        for name, given in self._options.items():
            if isinstance(given, (list, tuple)) and len(given) != len(shapes):
                raise ValueError(
                    f"{name} has {len(given)} entries, but the cost gives {len(shapes)} tensors of "
                    "residuals. Pass one entry for each, or a single one for all."
                )
            each.append(given if isinstance(given, (list, tuple)) else [given] * len(shapes))
        parts = values.split([math.prod(shape) for shape in shapes])
        for part, shape, rho, scale in zip(parts, shapes, *each, strict=True):
            block = part.view(shape[0], math.prod(shape[1:2]), math.prod(shape[2:]))
            yield block, block.square().sum((0, 2)) / (s := float(scale or 1)) ** 2, rho, s


def _applied(rho: Any, z: Tensor) -> Tensor:
    if not callable(rho):
        return z.clone() if rho is None else LOSSES[rho](z)
    loss = in_users_modes(rho, z.clone())
    if not (isinstance(loss, Tensor) and loss.shape == z.shape):
        raise TypeError("robust must take a tensor of squares, and give ρ of each in its shape.")
    # Less ρ(0), since a cost of squares is never negative.
    shifted: Tensor = loss - in_users_modes(rho, z.new_zeros(1))
    return shifted
