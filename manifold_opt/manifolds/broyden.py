"""Roots of equations in matrices, and their derivatives, for stiefel_geodesics.py.

Each matrix of a stack is an equation of its own. The iteration reads values on the host.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..helpers.derivatives import frozen
from .matrices import largest_magnitude, or_one, real_product

Residual = Callable[..., Tensor]
"""Of the unknown and then the data. Its derivative by the unknown is roughly minus the identity."""

_MAX_STEPS = 60
_PATIENCE = 3  # steps without progress, once the residual may be roundoff


def find_root(residual: Residual, start: Tensor, longest_step: float = math.inf) -> Tensor:
    """The best iterate of Broyden's (1965) second method, for a root whose size is about 1.

    The caller must check that it is a root.
    """
    eps = torch.finfo(start.dtype).eps
    x, r = start, residual(start)
    best, least, idle = x, _norm(r), torch.zeros_like(_norm(r))
    updates: list[tuple[Tensor, Tensor]] = []  # of rank one, to the inverse Jacobian

    def step_for(r: Tensor) -> Tensor:
        return sum((u * _dot(w, r) for u, w in updates), r)

    for _ in range(_MAX_STEPS):
        is_stalled = (least < eps**0.5) & (idle >= _PATIENCE)
        is_active = (least > 4 * eps * _norm(best).clamp(min=1)) & ~is_stalled
        if not is_active.any():
            break
        step = step_for(r)
        step = step * (longest_step / _norm(step)).clamp(max=1)
        step = torch.where(is_active & step.isfinite(), step, 0)
        x, last = x + step, r
        r = residual(x)
        fall = last - r
        updates.append((step - step_for(fall), fall / or_one(_dot(fall, fall))))
        is_better = is_active & (_norm(r) < least)
        best, least = torch.where(is_better, x, best), torch.where(is_better, _norm(r), least)
        idle = torch.where(is_better, 0, idle + 1)
    return best


def newton_step(residual: Residual, root: Tensor, *data: Tensor) -> Tensor:
    """A step of length 0. Adding it gives a root one more right derivative by `data`."""
    r = residual(root, *data)
    return _solved(r - frozen(r), residual, False, frozen(root), *map(frozen, data))


class _NewtonStep(torch.autograd.Function):
    """The linear map -J⁻¹, or its transpose, for the Jacobian J at a point that is held still."""

    @staticmethod
    def forward(r: Tensor, residual: Residual, is_transposed: bool, *at: Tensor) -> Tensor:
        if not r.any():
            return torch.zeros_like(r)
        with torch.enable_grad():
            unknown = at[0].detach().requires_grad_()
            output = residual(unknown, *at[1:])
            if not is_transposed:  # J is the derivative of the product with its transpose
                weights = torch.zeros_like(output, requires_grad=True)
                (output,) = torch.autograd.grad(output, unknown, weights, create_graph=True)
                unknown = weights
        size = or_one(largest_magnitude(r)) * math.sqrt(math.prod(r.shape[-2:]))

        def remainder(step: Tensor) -> Tensor:
            return r / size + torch.autograd.grad(output, unknown, step, retain_graph=True)[0]

        step = find_root(remainder, r / size)
        if (_norm(remainder(step)) > torch.finfo(r.dtype).eps ** 0.5).any():
            raise RuntimeError(
                "The iteration for the derivative of log did not converge, since the points are "
                "too near the cut locus. Use nearer points, or the norm of a - b."
            )
        return step * size

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        _, ctx.residual, ctx.is_transposed, *at = inputs
        ctx.save_for_backward(*at)
        ctx.save_for_forward(*at)

    @staticmethod
    def backward(ctx: Any, r: Tensor) -> tuple[Tensor | None, ...]:
        at = ctx.saved_tensors
        return _solved(r, ctx.residual, not ctx.is_transposed, *at), *[None] * (2 + len(at))

    @staticmethod
    def jvp(ctx: Any, r: Tensor, *_: Any) -> Tensor:
        return _solved(r, ctx.residual, ctx.is_transposed, *ctx.saved_tensors)

    @staticmethod
    def vmap(info: Any, axes: tuple[int | None, ...], *inputs: Any) -> tuple[Tensor, int]:
        r, residual, is_transposed, *at = (
            x if axis is None else x.movedim(axis, 0) for x, axis in zip(inputs, axes, strict=True)
        )
        r, *at = torch.broadcast_tensors(r, *at)
        return _solved(r, residual, is_transposed, *at), 0


_solved: Callable[..., Tensor] = _NewtonStep.apply


def _dot(u: Tensor, v: Tensor) -> Tensor:
    return real_product(u, v).sum((-2, -1), keepdim=True)


def _norm(matrix: Tensor) -> Tensor:
    return _dot(matrix, matrix).sqrt()
