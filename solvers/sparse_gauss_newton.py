"""The step of dense_gauss_newton.py's `Dense`, by a sparse factorisation.

levenberg_marquardt.py passes an iterate, and gets a `ModelStep`.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from ..helpers.control import branch
from ..helpers.trees import Tree, dot, map_leaves
from ..method.settings import Setting
from ..problem import Iterate, Problem
from ..problem.sparsity import sparse_step
from .gauss_newton import MatrixFree, ModelStep, first_radius, moved_extent


class Sparse(NamedTuple):
    """Its scales are those of `MatrixFree`, so that either can resume a solve of the other."""

    max_products: Setting  # for `MatrixFree`, if the residuals turn out not to be sparse

    def no_scales(self, problem: Problem, x: Tree) -> Tree:
        return MatrixFree(self.max_products).no_scales(problem, x)

    def solve(
        self, problem: Problem, at: Iterate, scales: Tree, radius: Tensor, is_near: Tensor
    ) -> ModelStep:
        M, x, g = problem.manifold, at.point, at.gradient
        full, full_decrease, squares, products, damped = sparse_step(problem, at, scales)
        norms = map_leaves(torch.sqrt, squares)
        scales = map_leaves(torch.maximum, scales, norms)
        scaled_point = map_leaves(torch.mul, norms, M.point_as_tangent(x))
        extent = dot(scaled_point, scaled_point).sqrt()
        radius = first_radius(radius, extent, at)

        def length(v: Tree) -> Tensor:
            scaled = map_leaves(torch.mul, scales, v)
            return dot(scaled, scaled).sqrt()

        def undamped_step() -> tuple[Tree, Tensor]:
            return map_leaves(torch.clone, full), full_decrease.clone()

        def damped_step() -> tuple[Tree, Tensor]:
            step = damped(scales, radius)
            return step, -dot(g, step) - problem.push(x, step).square().sum() / 2

        step, decrease = branch(length(full) > 1.1 * radius, damped_step, undamped_step)
        slopes = map_leaves(lambda u, d: u / torch.where(d > 0, d, 1.0), g, norms)
        scaled_step = map_leaves(torch.mul, norms, full)
        return ModelStep(
            step=step,
            length=length(step),
            decrease=decrease.where(decrease > 0, torch.nan),  # which rejects the step
            scales=scales,
            radius=radius,
            products=products,
            extent=extent,
            moved_extent=moved_extent(scaled_point, scaled_step),
            full_length=dot(scaled_step, scaled_step).sqrt(),
            full_decrease=full_decrease.abs(),
            slope=dot(slopes, slopes).sqrt(),
            is_accurate=torch.ones_like(is_near),
            is_level=torch.zeros_like(is_near),  # the undamped step is the sharper test
        )


class RequiredSparse(Sparse):
    """Residuals that are not sparse are then an error."""
