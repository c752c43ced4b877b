"""Minimises ½‖r + Jδ‖² over the tangent vectors δ with ‖Dδ‖ ≤ radius, by conjugate gradients.

levenberg_marquardt.py passes an iterate, and gets a `ModelStep`. On an open manifold it works in
its flat form, and adds the curvature C of the boundary to JᵀJ (manifolds/flat.py). The radius then
bounds the length that D² + C gives.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from ..helpers.control import map_rows
from ..helpers.hashing import normal_like
from ..helpers.trees import Tree, add_scaled, dot, map_leaves, scale, to_vector
from ..method.conjugate_gradients import Quadratic, conjugate_gradients
from ..method.settings import Setting
from ..problem import Iterate, Problem
from ..problem.functions import Operator
from ..problem.linear_solvers import BlockDiagonal

_PROBES = 8
SLOPE_NOISE = 4  # in units of eps·‖r‖: what rounding the sums in Jᵀr leaves in D⁻¹Jᵀr


class ModelStep(NamedTuple):
    step: Tree
    length: Tensor  # ‖Dδ‖
    decrease: Tensor
    scales: Tree  # D
    radius: Tensor
    products: Tensor | int
    # For the test of convergence, with the column norms as they are now in the place of D.
    extent: Tensor  # ‖Dx‖
    moved_extent: Tensor  # the same, without large parameters that the step leaves alone
    full_length: Tensor  # of the undamped step, or not finite if that is not known
    full_decrease: Tensor
    slope: Tensor  # ‖D⁻¹Jᵀr‖
    is_accurate: Tensor
    is_level: Tensor  # whether the slope is all roundoff
    last: Tree = ()  # what `Sparse` passes on to its next step


class MatrixFree(NamedTuple):
    """Truncated CG, preconditioned by D². A curved factor of the manifold has a single scale."""

    max_products: Setting

    def no_scales(self, problem: Problem, x: Tree) -> Tree:
        M = problem.flat
        return M.squared_component_norms(x, M.zero_vector(x))

    def solve(
        self,
        problem: Problem,
        at: Iterate,
        scales: Tree,
        radius: Tensor,
        is_near: Tensor,
        blocks: BlockDiagonal | None = None,
    ) -> ModelStep:
        curved, x = problem.manifold, at.point
        M, is_start = problem.flat, radius == 0

        def pulled(weights: Tensor) -> Tree:
            return M.euclidean_to_riemannian_gradient(x, problem.pull(x, weights))

        def length(scales: Tree, v: Tree) -> Tensor:
            return M.norm(x, map_leaves(torch.mul, scales, v))

        squares = (
            blocks.basis.means(blocks.diagonal)
            if blocks
            else _estimated_squares(problem, x, pulled)
        )
        norms = map_leaves(torch.sqrt, squares)
        scales = map_leaves(torch.maximum, scales, norms)
        scaled_point = map_leaves(torch.mul, norms, M.point_as_tangent(x))
        extent = dot(scaled_point, scaled_point).sqrt()
        radius = first_radius(radius, extent, at)

        def product(v: Tree) -> Tree:
            image = pulled(problem.push(x, v))
            if M is curved:
                return image
            bend = boundary.weighted(lambda c, _: c, scales, v)
            return add_scaled(image, 1, M.to_tangent_space(x, bend))

        def divided(scales: Tree, v: Tree) -> Tree:
            """(D² + C)⁻¹v"""
            scales = map_leaves(lambda d: torch.where(d > 0, d, 1.0), scales)
            if M is curved:
                return map_leaves(lambda u, d: u / d**2, v, scales)
            v = boundary.weighted(lambda c, d: 1 / (d**2 + c), scales, boundary.reduced(v))
            return curved.to_tangent_space(x, v)

        def slope_in(scales: Tree) -> Tensor:
            return M.inner_product(x, at.gradient, divided(scales, at.gradient)).sqrt()

        if M is not curved:
            boundary = problem.boundary(at, is_start)
            gradient = problem.flat_gradient(at)
            at = at._replace(gradient=gradient, gradient_norm=M.norm(x, gradient))

        # The nearer r is to being orthogonal to J's columns, the more digits the step needs. A
        # loose solve can stop far short of the undamped step, so a tight one has the last word.
        slope, eps = slope_in(scales), torch.finfo(radius.dtype).eps
        tolerance = torch.where(is_near, 0.0, slope / (2 * at.cost).sqrt()).clamp(eps**0.5, 0.1)
        # Roundoff in the gradient has a part along the null space of J, which no step removes.
        # If CG tried, it would run off that way.
        noise = SLOPE_NOISE * eps * (2 * at.cost).sqrt() / slope_in(norms)
        tolerance, is_level = torch.maximum(tolerance, noise), noise >= 1
        precondition: Operator = partial(divided, scales)
        if blocks:
            basis = blocks.basis
            factor = blocks.factorised(basis.repeated(scales) ** 2 - basis.repeated(norms) ** 2)
            precondition = basis.on_vectors(factor.solve)
        quadratic = Quadratic(M, at, product, precondition)
        # The radius of truncated CG is in the norm that its preconditioner gives.
        model = conjugate_gradients(quadratic, radius, tolerance, self.max_products)
        is_full = ~model.on_boundary & (model.decrease > 0)
        step = scale(~is_level, model.step)
        scaled_step = map_leaves(torch.mul, norms, step)
        squared_length = length(scales, step) ** 2
        if blocks:
            squared_length = basis.coordinates(step) @ factor.times(basis.coordinates(step))
        elif M is not curved:
            squared_length += dot(step, boundary.weighted(lambda c, _: c, scales, step))
        return ModelStep(
            step=step,
            length=squared_length.sqrt(),
            decrease=model.decrease,
            scales=scales,
            radius=radius,
            products=model.hessian_products + (blocks.products if blocks else _PROBES),
            extent=extent,
            moved_extent=moved_extent(scaled_point, scaled_step),
            full_length=torch.where(is_full, M.norm(x, scaled_step), torch.inf),
            full_decrease=torch.where(is_full, model.decrease, torch.inf),
            slope=slope,
            is_accurate=is_near,
            is_level=is_level,
        )


class Blockwise(NamedTuple):
    """For sparse residuals: CG, preconditioned by the blocks on the diagonal of JᵀJ."""

    max_products: Setting

    def no_scales(self, problem: Problem, x: Tree) -> Tree:
        return MatrixFree(*self).no_scales(problem, x)

    def solve(
        self, problem: Problem, at: Iterate, scales: Tree, radius: Tensor, is_near: Tensor
    ) -> ModelStep:
        blocks = BlockDiagonal(problem, at.point)
        return MatrixFree(*self).solve(problem, at, scales, radius, is_near, blocks)


def _estimated_squares(problem: Problem, x: Tree, pulled: Callable[[Tensor], Tree]) -> Tree:
    """For a standard normal w, the squares of Jᵀw have the mean diag(JᵀJ)."""
    residuals = torch.cat(problem.values(x))
    _, probes = normal_like(
        residuals.new_ones((), dtype=torch.int64), residuals.expand(_PROBES, -1)
    )
    samples = map_rows(lambda w: problem.flat.squared_component_norms(x, pulled(w)), probes)
    return map_leaves(lambda squares: squares.mean(0), samples)


def moved_extent(scaled_point: Tree, scaled_step: Tree) -> Tensor:
    """‖Dx‖, if every entry were ten times as large as those that the step moves."""
    x, step = to_vector(scaled_point), to_vector(scaled_step)
    return torch.fmin(x.norm(), 10 * len(x) ** 0.5 * (x * (step / step.norm())).norm())


def first_radius(radius: Tensor, extent: Tensor, at: Iterate) -> Tensor:
    """Moré's first radius is ‖Dx‖. At or near the origin, a share of the residuals stands in."""
    norm = (2 * at.cost).sqrt()
    first = torch.where(extent > 0, torch.maximum(extent, 1e-3 * norm), norm / 4)
    return torch.where(radius > 0, radius, first)
