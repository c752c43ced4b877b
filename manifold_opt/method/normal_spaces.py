"""The manifolds that take a penalty, each described by its constraint.

A manifold goes in, and its `NormalSpace` comes out. The normal vectors at x are `vector(x, m)` for
multipliers m, and v is tangent if `components(x, v)` is 0. proximal_gradient needs no more of it.
"""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from ..manifolds import Euclidean, Manifold, Oblique, Sphere, Stiefel
from ..manifolds.matrices import identity_like, symmetric_part
from ..manifolds.orthonormal import q_factor
from ..problem import Iterate
from .conjugate_gradients import Quadratic, conjugate_gradients

# Not their subclasses, which may be other sets.
PENALISABLE = Euclidean, Sphere, Oblique, Stiefel

_MAX_PRODUCTS = 50


@dataclass(frozen=True)
class UnitNorms:
    """x has unit norm along `axes`, and there is one multiplier for each such norm."""

    axes: tuple[int, ...]

    def vector(self, x: Tensor, multipliers: Tensor) -> Tensor:
        return x * multipliers

    def components(self, x: Tensor, v: Tensor) -> Tensor:
        return (x * v).sum(self.axes, keepdim=True)

    def violation(self, x: Tensor) -> Tensor:
        return self.components(x, x) - 1


class Orthonormality:
    """XᵀX = I, and the multipliers form a symmetric matrix."""

    axes = -2, -1
    q_factor = staticmethod(q_factor)

    def vector(self, x: Tensor, multipliers: Tensor) -> Tensor:
        return x @ multipliers

    def components(self, x: Tensor, v: Tensor) -> Tensor:
        return symmetric_part(x.mT @ v)

    def violation(self, x: Tensor) -> Tensor:
        return self.components(x, x) - identity_like(x)


NormalSpace = UnitNorms | Orthonormality


def normal_space(M: Manifold) -> NormalSpace | None:
    """The normal space of a manifold in `PENALISABLE`, or None for Euclidean space."""
    if isinstance(M, Sphere):
        return UnitNorms(tuple(range(-len(M.shape), 0)))
    if isinstance(M, Oblique) or (isinstance(M, Stiefel) and M.shape[-1] == 1):
        return UnitNorms((-2,))
    return Orthonormality() if isinstance(M, Stiefel) else None


def solve_for_multipliers(
    operator: Callable[[Tensor], Tensor], diagonal: Tensor, right_side: Tensor, tolerance: Tensor
) -> Tensor:
    """Solve by conjugate gradients, for a positive definite operator and a nonzero right side."""
    norm = right_side.square().sum().sqrt()
    origin = Iterate(right_side, norm, -right_side, norm, ())
    quadratic = Quadratic(Euclidean(*right_side.shape), origin, operator, lambda r: r / diagonal)
    limit = torch.full_like(norm, _MAX_PRODUCTS)
    return conjugate_gradients(quadratic, None, tolerance, limit).step
