"""What `linear_solver="auto"` takes in the place of the sparse solver.

`LevenbergMarquardt.without_sparsity` passes the size of the problem to `choose`. All that it may
get holds the settings and the scales of `MatrixFree`, so that each can resume a solve of another.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from ..helpers.control import branch
from ..helpers.trees import Tree, from_vector, map_leaves, to_vector
from ..method.settings import Setting
from ..problem import Iterate, Problem
from .dense_gauss_newton import Dense
from .gauss_newton import MatrixFree, ModelStep

_CHEAP = 10**9  # operations of a dense step, which one core does in some hundredths of a second
_MAX_ENTRIES = 2**28  # of all the dense matrices that a solve holds: 2 GB in float64


class ChosenDense(NamedTuple):
    """`Dense`, with one remembered scale for each curved factor."""

    max_products: Setting

    def no_scales(self, problem: Problem, x: Tree) -> Tree:
        return MatrixFree(self.max_products).no_scales(problem, x)

    def solve(
        self, problem: Problem, at: Iterate, scales: Tree, radius: Tensor, is_near: Tensor
    ) -> ModelStep:
        of_entries = to_vector(map_leaves(lambda g, d: d.expand_as(g), at.gradient, scales))
        model = Dense().solve(problem, at, of_entries, radius, is_near)
        return model._replace(
            scales=map_leaves(_largest, scales, from_vector(at.gradient, model.scales)),
            products=torch.zeros_like(radius, dtype=torch.int64) + model.products,
        )


class DenseIfNeeded(ChosenDense):
    """Conjugate gradients, and a dense step wherever they fail.

    They would end within `M.dim` products, but for roundoff. That many also give the whole of J,
    so the failure has cost about as much as the step that mends it.
    """

    def solve(
        self, problem: Problem, at: Iterate, scales: Tree, radius: Tensor, is_near: Tensor
    ) -> ModelStep:
        limit = self.max_products // 2
        tried = MatrixFree(limit).solve(problem, at, scales, radius, is_near)

        def dense() -> ModelStep:
            model = ChosenDense.solve(self, problem, at, scales, radius, is_near)
            return model._replace(products=model.products + tried.products)

        return branch(tried.products >= limit, dense, lambda: tried, is_costly=True)


def choose(n: int, m: int, instances: int) -> type[ChosenDense | MatrixFree]:
    """For n parameters and m residuals, by the memory and the operations of a dense step."""
    if instances * n * (3 * m + 5 * n) > _MAX_ENTRIES:
        return MatrixFree
    # With fewer residuals JᵀJ is singular. CG's early end then suits better than damping does.
    return ChosenDense if n <= m and is_cheap(n, m) else DenseIfNeeded


def is_cheap(n: int, m: int) -> bool:
    return n * n * (m + n) <= _CHEAP


def _largest(like: Tensor, scales: Tensor) -> Tensor:
    """Of the scales that one entry of `like` stands for."""
    shape = (1,) * (scales.ndim - like.ndim) + like.shape
    axes = [axis for axis, length in enumerate(scales.shape) if length != shape[axis]]
    return (scales.amax(axes) if axes else scales).reshape(like.shape)
