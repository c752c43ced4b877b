"""What the methods without derivatives share.

A simplex or a swarm can collapse where the cost still slopes. So each collapse is followed by a
fresh start around the best point, and the search has converged once that finds nothing better.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from ..helpers.control import map_rows
from ..helpers.stacks import first_index, row
from ..helpers.trees import Tree, map_leaves
from ..manifolds import Manifold
from ..method.settings import ByDtype, Setting, not_negative, positive
from ..problem import Iterate, Problem


class Points(NamedTuple):
    """A stack of them."""

    points: Tree
    costs: Tensor

    @classmethod
    def evaluated(cls, problem: Problem, points: Tree) -> "Points":
        return cls(points, map_rows(lambda x: ranked_cost(problem, x), points))

    def best(self) -> Iterate:
        return Iterate.without_gradient(*row(self, first_index(self.costs == self.costs.amin())))


def ranked_cost(problem: Problem, point: Tree) -> Tensor:
    """Infinite where the cost is not finite, which ranks the point last."""
    cost = problem.cost(point)
    return torch.where(cost.isfinite(), cost, torch.inf)


class Scales(NamedTuple):
    initial: Setting  # or 0, for one that follows the point
    tolerance: Setting

    @classmethod
    def of(cls, initial_step_size: float | None, step_tolerance: float | None) -> "Scales":
        initial = (
            0.0 if initial_step_size is None else positive("initial_step_size", initial_step_size)
        )
        if step_tolerance is None:
            return cls(initial, ByDtype(1e-7, 1e-4))
        return cls(initial, not_negative("step_tolerance", step_tolerance))

    def first_spread(self, M: Manifold, x: Tree, share: float) -> Tensor:
        return torch.where(
            self.initial > 0, self.initial, share * M.point_magnitude(x).clamp(min=1)
        )

    def resolution(self, M: Manifold, x: Tree) -> Tensor:
        return self.tolerance * M.point_magnitude(x).clamp(min=1)

    def next_spread(self, M: Manifold, x: Tree, collapsed_size: Tensor) -> Tensor:
        """Wide enough to reach beyond a plateau on which the search has come to rest."""
        return torch.maximum(100 * self.resolution(M, x), 30 * collapsed_size)

    def is_confirmed(self, M: Manifold, before: Iterate, after: Iterate) -> Tensor:
        moved = relative_length(M, before.point, M.inverse_retraction(before.point, after.point))
        return is_level(before.cost, after.cost) | (moved <= 10 * self.resolution(M, after.point))


def is_level(cost: Tensor, lowest: Tensor) -> Tensor:
    return cost - lowest <= 8 * torch.finfo(cost.dtype).eps * lowest.abs()


def distance(M: Manifold, x: Tree, y: Tree) -> Tensor:
    return M.norm(x, M.inverse_retraction(x, y))


def stretched(M: Manifold, x: Tree, v: Tree) -> Tree:
    """With each entry in proportion to the point's, so that a large one does not set all steps."""
    return M.to_tangent_space(x, map_leaves(torch.mul, v, _proportions(M, x)))


def relative_length(M: Manifold, x: Tree, v: Tree) -> Tensor:
    return M.norm(x, map_leaves(torch.div, v, _proportions(M, x)))


def _proportions(M: Manifold, x: Tree) -> Tree:
    largest = M.point_magnitude(x).clamp(min=1)
    return map_leaves(
        lambda entries: (entries.abs().clamp(min=1) / largest).clamp(max=1), M.point_as_tangent(x)
    )
