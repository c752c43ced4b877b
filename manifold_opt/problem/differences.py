"""Finite differences: a gradient where autograd has none, and tests of derivatives."""

import itertools
from collections.abc import Callable

import torch
from torch import Tensor

from ..helpers.trees import Tree, add_scaled, largest_entry, leaves, scale, unflatten
from .functions import LiveOracle
from .problem import Iterate, Problem

MAX_DIFFERENCED_ENTRIES = 1000

# Relative to the point's size. The first is where a right derivative agrees soonest.
_STEPS = {
    torch.float64: (1e-5, 1e-4, 1e-3, 1e-2, 1e-6, 1e-7, 1e-8),
    torch.float32: (1e-2, 3e-3, 3e-2, 1e-3, 3e-4),
}
_AGREEMENT = {torch.float64: 1e-3, torch.float32: 3e-2}


class DifferencedOracle(LiveOracle):
    """Takes central differences of the cost, at two evaluations for each entry of the point."""

    def evaluate(self, point: Tree) -> tuple[Tensor, Tree]:
        parts = [leaf.clone(memory_format=torch.contiguous_format) for leaf in leaves(point)]
        moved, gradient = unflatten(point, parts), [torch.empty_like(part) for part in parts]
        relative_step = torch.finfo(parts[0].dtype).eps ** (1 / 3)
        for part, slopes in zip(parts, gradient, strict=True):
            for entry, slope in zip(part.view(-1), slopes.view(-1), strict=True):
                centre = entry.clone()
                step = relative_step * centre.abs().clamp(min=1)
                high, low = centre + step, centre - step
                entry.copy_(high)
                above = self.cost(moved)
                entry.copy_(low)
                slope.copy_((above - self.cost(moved)).detach() / (high - low))
                entry.copy_(centre)
        return self.cost(moved).detach(), unflatten(point, gradient)


def gradient_is_wrong(
    problem: Problem, cost: Callable[[Tree], Tensor], at: Iterate, v: Tree
) -> bool:
    M, x = problem.manifold, at.point
    slope = M.inner_product(x, at.gradient, v)
    return _refuted(slope, lambda t: cost(M.retraction(x, scale(t, v))), abs, at.cost.abs(), x)


def hessian_is_wrong(problem: Problem, product: Tree, at: Iterate, v: Tree) -> bool:
    M, x = problem.manifold, at.point

    def gradient(t: float) -> Tree:
        nearby = problem.evaluate(M.retraction(x, scale(t, v)))
        return M.transport(nearby.point, x, nearby.gradient)

    magnitude = M.norm(x, at.euclidean_gradient)
    return _refuted(product, gradient, lambda u: M.norm(x, u), magnitude, x)


def _refuted(
    derivative: Tree,
    function: Callable[[float], Tree],
    norm: Callable[[Tree], Tensor],
    magnitude: Tensor,
    point: Tree,
) -> bool:
    """True only if no step confirms `derivative`, and two agree on something else.

    Noise, kinks and the edge of a domain leave the matter open, and so raise no false alarm.
    """
    dtype, size = magnitude.dtype, max(largest_entry(point).item(), 1)
    estimates, errors = {}, {}
    for step in (size * relative for relative in _STEPS[dtype]):
        try:
            estimate = scale(0.5 / step, add_scaled(function(step), -1, function(-step)))
        except Exception:  # the user's function may refuse a point that no solver would visit
            continue
        error = norm(add_scaled(estimate, -1, derivative))
        if error < _AGREEMENT[dtype] * norm(estimate):
            return False
        estimates[step], errors[step] = estimate, error
    return any(
        norm(add_scaled(estimates[short], -1, estimates[long])) < 0.02 * errors[short]
        and errors[short] > 100 * torch.finfo(dtype).eps * magnitude / short
        # A cost that rounds to fewer digits inside looks flat over short steps only.
        and (norm(estimates[short]) > 0 or long == max(estimates))
        for short, long in itertools.pairwise(sorted(estimates))
    )
