"""Central differences, which stand in for derivatives that autograd cannot give.

A function goes in, and its slope along one direction, or along each entry of a point, comes out.
"""

from collections.abc import Callable
from typing import TypeAlias, TypeVar

import torch
from torch import Tensor

from ..helpers.trees import Tree, from_vector, to_vector

Step = TypeVar("Step", float, Tensor)
EntryLimits: TypeAlias = Callable[[Tree], tuple[Tree, Tree]] | None
"""Gives the least and the greatest value of each entry of a point, for fixed= and bounds=."""

MAX_DIFFERENCED_ENTRIES = 1000


def central_difference(function: Callable[[Step], Tensor], step: Step) -> Tensor:
    """The slope of `function` at 0."""
    return (function(step) - function(-step)) / (2 * step)


def best_step(size: Tensor) -> Tensor:
    """The step at which truncation and roundoff err equally, for a variable of this size."""
    return torch.finfo(size.dtype).eps ** (1 / 3) * size


def jacobian(
    function: Callable[[Tree], Tensor], point: Tree, least_size: float, limits: EntryLimits = None
) -> Tensor:
    """The Jacobian, with a last axis over the entries of `point`. Each takes two evaluations."""
    x = to_vector(point)
    sizes, positions = x.abs(), torch.arange(len(x), device=x.device)
    steps = (sizes + best_step(sizes.clamp(min=least_size))) - sizes  # which x ± step holds exactly

    ahead, behind, widths = x + steps, x - steps, 2 * steps
    if limits:
        lower, upper = map(to_vector, limits(point))
        ahead, behind = ahead.clamp(max=upper), behind.clamp(min=lower)
        widths = (ahead - behind).where(ahead > behind, 1.0)

    def column(entry: int) -> Tensor:
        def at(end: Tensor) -> Tensor:
            return function(from_vector(point, end.where(positions == entry, x))).detach()

        return (at(ahead) - at(behind)) / widths[entry]

    return torch.stack([column(entry) for entry in range(len(x))], -1)
