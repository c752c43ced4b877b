"""Tests of a gradient or a Hessian product against differences, along one direction.

Staging calls them with a problem and an iterate, and learns whether the derivative is surely wrong.
"""

import itertools
import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from ..helpers.trees import Tree, add_scaled, dot, map_leaves, scale
from .problem import Iterate, Problem

# Relative to the point's size. The first is where a right derivative agrees soonest.
_STEPS = {
    torch.float64: (1e-5, 1e-4, 1e-3, 1e-2, 1e-6, 1e-7, 1e-8),
    torch.float32: (1e-2, 3e-3, 3e-2, 1e-3, 3e-4),
}
_AGREEMENT = {torch.float64: 1e-3, torch.float32: 3e-2}


def gradient_is_wrong(
    problem: Problem,
    cost: Callable[[Tree], Tensor],
    at: Iterate,
    v: Tree,
    tolerance: float,
    *,
    is_euclidean: bool,
) -> bool:
    """Whether the slope along `v` is off, by more than `tolerance` too.

    `is_euclidean` says that the gradient was converted from a Euclidean one.
    """
    M, x = problem.manifold, at.point
    curve = _Curve(lambda t: cost(M.retraction(x, scale(t, v))), at.cost, abs, at.cost.abs())
    slope, size = M.inner_product(x, at.gradient, v), M.point_magnitude(x)
    if not _refuted(slope, curve, size, tolerance):
        return False
    if M.has_euclidean_metric:
        return True
    # An ill-conditioned metric loses the slope in roundoff. A Euclidean gradient needs no metric.
    noise = roundoff(lambda gradient: M.inner_product(x, gradient, v), at.gradient)
    if is_euclidean and noise > _AGREEMENT[slope.dtype] * slope.abs():
        slope, noise = dot(at.euclidean_gradient, M.point_velocity(x, v)), 0
    return _refuted(slope, curve, size, tolerance + noise)


def roundoff(function: Callable[[Tree], Tensor], argument: Tree) -> float:
    """A bound on the error that the last digits of `argument` cause in a number."""
    generator, value = torch.Generator().manual_seed(0), function(argument)

    def jittered(leaf: Tensor) -> Tensor:
        noise = torch.randn(leaf.shape, generator=generator, dtype=leaf.dtype, device="cpu")
        return leaf + leaf * noise.to(leaf.device) * (4 * torch.finfo(leaf.dtype).eps)

    changes = torch.stack([function(map_leaves(jittered, argument)) - value for _ in range(4)])
    return 10 * changes.abs().nan_to_num(math.inf).max().item()


def hessian_is_wrong(problem: Problem, product: Tree, at: Iterate, v: Tree) -> bool:
    M, x = problem.manifold, at.point

    if not M.has_euclidean_metric:
        # Its transport need not be parallel. But in any metric ½‖grad‖² changes by ⟨Hv, grad⟩.
        def energy(t: float) -> Tensor:
            return problem.evaluate(M.retraction(x, scale(t, v))).gradient_norm ** 2 / 2

        start = at.gradient_norm**2 / 2
        slope = M.inner_product(x, product, at.gradient)
        curve, size = _Curve(energy, start, abs, start), M.point_magnitude(x)
        if not _refuted(slope, curve, size, 0):
            return False
        noise = roundoff(lambda u: M.inner_product(x, u, at.gradient), product)
        noise += roundoff(lambda u: M.inner_product(x, product, u), at.gradient)
        return _refuted(slope, curve, size, noise)

    def gradient(t: float) -> Tree:
        nearby = problem.evaluate(M.retraction(x, scale(t, v)))
        return M.transport(nearby.point, x, nearby.gradient)

    curve = _Curve(gradient, at.gradient, lambda u: M.norm(x, u), at.steepness)
    return _refuted(product, curve, M.point_magnitude(x), 0)


class _Curve(NamedTuple):
    at: Callable[[float], Tree]
    at_zero: Tree
    norm: Callable[[Tree], Tensor]
    magnitude: Tensor  # of the numbers that its values are computed from


class _Sample(NamedTuple):
    estimate: Tree
    error: Tensor
    noise: Tensor
    bend: Tensor  # it falls with the step on a smooth curve, stays at a kink, and grows in chaos


def _refuted(derivative: Tree, curve: _Curve, magnitude: Tensor, tolerance: float) -> bool:
    """True only if no step confirms `derivative`, and two agree on something else.

    Noise, kinks and the edge of a domain leave the matter open, and so raise no false alarm.
    """
    dtype, norm = curve.magnitude.dtype, curve.norm
    size = max(magnitude.item(), 1)
    samples: dict[float, _Sample] = {}
    for step in (size * relative for relative in _STEPS[dtype]):
        try:
            ahead, behind = (add_scaled(curve.at(t), -1, curve.at_zero) for t in (step, -step))
        except Exception:  # the user's function may refuse a point that no solver would visit
            continue
        estimate = scale(0.5 / step, add_scaled(ahead, -1, behind))
        error = norm(add_scaled(estimate, -1, derivative))
        if error < _AGREEMENT[dtype] * norm(estimate):
            return False
        # Rounding the point moves the value too, by its slope times the point's last digit.
        noise = 100 * torch.finfo(dtype).eps * (curve.magnitude + norm(ahead) * size / step) / step
        samples[step] = _Sample(estimate, error, noise, norm(add_scaled(ahead, 1, behind)) / step)
    # The shortest step that shows a clear error decides: longer ones show only a cost's trend.
    ordered = [samples[step] for step in sorted(samples)]
    for short, long in itertools.pairwise(ordered):
        is_clear = short.error > short.noise + 2 * short.bend + tolerance
        # A cost that rounds to fewer digits inside looks flat over short steps only.
        if is_clear and (norm(short.estimate) > 0 or long is ordered[-1]):
            is_smooth = short.bend <= long.bend + short.noise
            change = norm(add_scaled(short.estimate, -1, long.estimate))
            return bool(is_smooth and change < 0.02 * short.error)
    return False
