"""Tests of a gradient or a Hessian product against differences, along one direction.

Staging calls them with a `Ray` from an iterate, and learns whether the derivative is surely wrong.
"""

import contextlib
import functools
import itertools
import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from ..helpers.trees import Tree, add_scaled, dot, map_leaves, scale
from .problem import Iterate, Problem

# Steps are relative to the point's size. In float64 one step forward confirms most derivatives: it
# is so short that the curve is straight, and that it seldom crosses any of a network's kinks.
_FORWARD_STEP = 1e-7
# Those of central differences. Noise needs long ones and kinks need short ones, so they alternate.
_STEPS = {
    torch.float64: (1e-5, 1e-8, 1e-3, 1e-7, 1e-4, 1e-6, 1e-2),
    torch.float32: (1e-2, 3e-3, 3e-2, 1e-3, 3e-4),
}
_AGREEMENT = {torch.float64: 1e-3, torch.float32: 3e-2}


class Ray:
    """The points that the retraction reaches from `at`, along multiples of the unit vector `v`."""

    def __init__(
        self,
        problem: Problem,
        cost: Callable[[Tree], Tensor],
        at: Iterate,
        v: Tree,
        *,
        tests_hessian: bool,
    ) -> None:
        """With `tests_hessian`, one evaluation after the forward step serves both tests."""
        self.manifold, self.at, self.v = problem.manifold, at, v
        self.size = max(self.manifold.point_magnitude(at.point).item(), 1)
        self.forward_step = self.size * _FORWARD_STEP
        self._evaluate, self._cost, self._tests_hessian = problem.evaluate, cost, tests_hessian

    def cost(self, t: float) -> Tensor:
        is_shared = self._tests_hessian and t == self.forward_step
        return self._ahead.cost if is_shared else self._cost(self._point(t))

    def iterate(self, t: float) -> Iterate:
        return self._ahead if t == self.forward_step else self._evaluate(self._point(t))

    @functools.cached_property
    def _ahead(self) -> Iterate:
        return self._evaluate(self._point(self.forward_step))

    def _point(self, t: float) -> Tree:
        return self.manifold.retraction(self.at.point, scale(t, self.v))


def gradient_is_wrong(ray: Ray, tolerance: float, *, is_euclidean: bool) -> bool:
    """Whether the slope along `ray` is off, by more than `tolerance` too.

    `is_euclidean` says that the gradient was converted from a Euclidean one.
    """
    M, at, x, v = ray.manifold, ray.at, ray.at.point, ray.v
    curve = _Curve(ray.cost, at.cost, abs, at.cost.abs())
    slope = M.inner_product(x, at.gradient, v)
    if not _refuted(slope, curve, ray, tolerance):
        return False
    if M.has_euclidean_metric:
        return True
    # An ill-conditioned metric loses the slope in roundoff. A Euclidean gradient needs no metric.
    noise = roundoff(lambda gradient: M.inner_product(x, gradient, v), at.gradient)
    if is_euclidean and noise > _AGREEMENT[slope.dtype] * slope.abs():
        slope, noise = dot(at.euclidean_gradient, M.point_velocity(x, v)), 0
    return _refuted(slope, curve, ray, tolerance + noise)


def roundoff(function: Callable[[Tree], Tensor], argument: Tree) -> float:
    """A bound on the error that the last digits of `argument` cause in a number."""
    generator, value = torch.Generator().manual_seed(0), function(argument)

    def jittered(leaf: Tensor) -> Tensor:
        noise = torch.randn(leaf.shape, generator=generator, dtype=leaf.dtype, device="cpu")
        return leaf + leaf * noise.to(leaf.device) * (4 * torch.finfo(leaf.dtype).eps)

    changes = torch.stack([function(map_leaves(jittered, argument)) - value for _ in range(4)])
    return 10 * changes.abs().nan_to_num(math.inf).max().item()


def hessian_is_wrong(ray: Ray, product: Tree) -> bool:
    """`product` is the Hessian's with the direction of `ray`."""
    M, at, x = ray.manifold, ray.at, ray.at.point

    if not M.has_euclidean_metric:
        # Its transport need not be parallel. But in any metric ½‖grad‖² changes by ⟨Hv, grad⟩.
        start = at.gradient_norm**2 / 2
        curve = _Curve(lambda t: ray.iterate(t).gradient_norm ** 2 / 2, start, abs, start)
        slope = M.inner_product(x, product, at.gradient)
        if not _refuted(slope, curve, ray, 0):
            return False
        noise = roundoff(lambda u: M.inner_product(x, u, at.gradient), product)
        noise += roundoff(lambda u: M.inner_product(x, product, u), at.gradient)
        return _refuted(slope, curve, ray, noise)

    def gradient(t: float) -> Tree:
        nearby = ray.iterate(t)
        return M.transport(nearby.point, x, nearby.gradient)

    curve = _Curve(gradient, at.gradient, lambda u: M.norm(x, u), at.steepness)
    return _refuted(product, curve, ray, 0)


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


def _refuted(derivative: Tree, curve: _Curve, ray: Ray, tolerance: float) -> bool:
    """True only if no step confirms `derivative`, and two agree on something else.

    Noise, kinks and the edge of a domain leave the matter open, and so raise no false alarm.
    """
    dtype, norm, size = curve.magnitude.dtype, curve.norm, ray.size
    if dtype == torch.float64:
        with contextlib.suppress(Exception):  # as below
            ahead = _minus(curve.at(ray.forward_step), curve.at_zero)
            if norm(_minus(ahead, derivative, ray.forward_step)) < _AGREEMENT[dtype] * norm(ahead):
                return False
    samples: dict[float, _Sample] = {}
    for step in (size * relative for relative in _STEPS[dtype]):
        try:
            ahead, behind = (_minus(curve.at(t), curve.at_zero) for t in (step, -step))
        except Exception:  # the user's function may refuse a point that no solver would visit
            continue
        estimate = scale(0.5 / step, _minus(ahead, behind))
        error = norm(_minus(estimate, derivative))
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
            change = norm(_minus(short.estimate, long.estimate))
            return bool(is_smooth and change < 0.02 * short.error)
    return False


def _minus(u: Tree, v: Tree, factor: float = 1) -> Tree:
    """u - factor·v in one op, since fresh memory is what a long vector costs most."""
    return map_leaves(lambda a, b: torch.sub(a, b, alpha=factor), u, v)
