"""Two ways to minimise ½‖r + Jδ‖² over the tangent vectors δ with ‖Dδ‖ ≤ radius."""

from typing import NamedTuple

import torch
from torch import Tensor

from ..helpers.control import map_rows, while_loop
from ..helpers.hashing import normal_like
from ..helpers.trees import Tree, dot, from_vector, leaves, map_leaves, to_vector
from ..method.conjugate_gradients import Quadratic, conjugate_gradients
from ..method.settings import Setting
from ..problem import Iterate, Problem

_MAX_FACTORISATIONS = 20
_PROBES = 8


class ModelStep(NamedTuple):
    step: Tree
    length: Tensor  # ‖Dδ‖
    decrease: Tensor
    scales: Tree  # D
    radius: Tensor
    products: Tensor | int
    # For the test of convergence, with the column norms as they are now in the place of D.
    extent: Tensor  # ‖Dx‖
    full_length: Tensor  # of the undamped step, or infinite if that is not known
    full_decrease: Tensor
    slope: Tensor  # ‖D⁻¹Jᵀr‖
    is_accurate: Tensor


class Dense(NamedTuple):
    """Works in coordinates: the unit vectors, each projected onto the tangent space."""

    def no_scales(self, problem: Problem, x: Tree) -> Tensor:
        return to_vector(problem.manifold.zero_vector(x))

    def solve(
        self, problem: Problem, at: Iterate, scales: Tensor, radius: Tensor, is_near: Tensor
    ) -> ModelStep:
        M, x = problem.manifold, at.point
        identity = torch.eye(len(scales), dtype=scales.dtype, device=scales.device)
        basis = M.to_tangent_space(x, from_vector(at.gradient, identity))
        columns = map_rows(lambda e: problem.push(x, e), basis)
        g = M.inner_product(x, at.gradient, basis)

        # What the projection has removed is penalised as if it had a typical column of its factor.
        # Else JᵀJ would be singular, and a unit vector that is nearly normal would be cheap.
        squares = columns.square().sum(1)
        typical = map_leaves(lambda s: s.mean().expand_as(s), from_vector(at.gradient, squares))
        projector = torch.cat([leaf.reshape(len(g), -1) for leaf in leaves(basis)], 1)
        penalty = (identity - projector) * to_vector(typical).sqrt()
        norms = (squares + penalty.square().sum(1)).sqrt()
        scales = torch.maximum(scales, norms)
        extent = (norms * to_vector(M.point_as_tangent(x))).norm()
        radius = _or_first(radius, extent, at)

        # From here on in units of the norms, in which JᵀJ has a diagonal of at most 1.
        units = torch.where(norms > 0, norms, 1.0)
        columns, penalty = columns / units[:, None], penalty / units[:, None]
        gram = columns @ columns.T + penalty @ penalty.T
        weights = torch.where(norms > 0, scales / units, 1.0)
        full, z = _damped_step(gram, g / units, weights, radius)

        def decrease(z: Tensor) -> Tensor:
            return -(g / units) @ z - (z @ columns).square().sum() / 2

        return ModelStep(
            step=M.to_tangent_space(x, from_vector(at.gradient, z / units)),
            length=(weights * z).norm(),
            decrease=decrease(z),
            scales=scales,
            radius=radius,
            products=len(scales),
            extent=extent,
            full_length=full.norm(),
            full_decrease=decrease(full).abs(),
            slope=(g / units).norm(),
            is_accurate=torch.ones_like(is_near),
        )


class _Damping(NamedTuple):
    z: Tensor
    full: Tensor  # the undamped step
    damping: Tensor
    floor: Tensor  # the least that lets a singular JᵀJ be factorised
    done: Tensor
    tries: Tensor


def _damped_step(gram: Tensor, g: Tensor, weights: Tensor, radius: Tensor) -> tuple[Tensor, Tensor]:
    """The z with (JᵀJ + λD²)z = -g, for λ = 0, and for the least λ that keeps ‖Dz‖ near radius."""

    def improve(s: _Damping) -> _Damping:
        shifted = gram + torch.diag(s.damping * weights**2 + s.floor)
        low, failure = torch.linalg.cholesky_ex(shifted)
        half = torch.linalg.solve_triangular(low, -g[:, None], upper=False)
        z = torch.linalg.solve_triangular(low.T, half, upper=True)[:, 0]
        length = (weights * z).norm()
        # Newton's method on 1/‖Dz‖, which is concave in λ, so it never overshoots from the left.
        q = torch.linalg.solve_triangular(low, (weights**2 * z / length)[:, None], upper=False)
        damping = s.damping + (length / radius - 1) / q.square().sum()
        works = failure == 0
        return _Damping(
            z=torch.where(works, z, s.z),
            full=torch.where(works & (s.damping == 0), z, s.full),
            damping=torch.where(works, damping, s.damping),
            floor=torch.where(works, s.floor, 16 * s.floor),
            done=works & ~(length > 1.1 * radius),
            tries=s.tries + 1,
        )

    zero, unknown = torch.zeros_like(radius), torch.full_like(g, torch.nan)
    floor = zero + len(g) * torch.finfo(g.dtype).eps
    start = _Damping(unknown, unknown, zero, floor, zero.bool(), zero.long())
    end = while_loop(lambda s: ~s.done & (s.tries < _MAX_FACTORISATIONS), improve, start)
    return end.full, end.z


class MatrixFree(NamedTuple):
    """Truncated CG, preconditioned by D². A curved factor of the manifold has a single scale."""

    max_products: Setting

    def no_scales(self, problem: Problem, x: Tree) -> Tree:
        return problem.manifold.squared_component_norms(x, problem.manifold.zero_vector(x))

    def solve(
        self, problem: Problem, at: Iterate, scales: Tree, radius: Tensor, is_near: Tensor
    ) -> ModelStep:
        M, x = problem.manifold, at.point

        def pulled(weights: Tensor) -> Tree:
            return M.euclidean_to_riemannian_gradient(x, problem.pull(x, weights))

        def length(scales: Tree, v: Tree) -> Tensor:
            return M.norm(x, map_leaves(torch.mul, scales, v))

        # For a standard normal w, the squares of Jᵀw have the mean diag(JᵀJ).
        residuals = torch.cat(problem.values(x))
        _, probes = normal_like(
            radius.new_ones((), dtype=torch.int64), residuals.expand(_PROBES, -1)
        )
        samples = map_rows(lambda w: M.squared_component_norms(x, pulled(w)), probes)
        norms = map_leaves(lambda squares: squares.mean(0).sqrt(), samples)
        scales = map_leaves(torch.maximum, scales, norms)
        scaled_point = map_leaves(torch.mul, norms, M.point_as_tangent(x))
        extent = dot(scaled_point, scaled_point).sqrt()
        radius = _or_first(radius, extent, at)

        def precondition(v: Tree) -> Tree:
            return map_leaves(lambda u, d: u / torch.where(d > 0, d, 1.0) ** 2, v, scales)

        # The nearer r is to being orthogonal to J's columns, the more digits the step needs. A
        # loose solve can stop far short of the undamped step, so a tight one has the last word.
        slope = M.inner_product(x, at.gradient, precondition(at.gradient)).sqrt()
        tolerance = torch.where(is_near, 0.0, slope / (2 * at.cost).sqrt())
        tolerance = tolerance.clamp(torch.finfo(radius.dtype).eps ** 0.5, 0.1)
        quadratic = Quadratic(M, at, lambda v: pulled(problem.push(x, v)), precondition)
        # The radius of truncated CG is in the norm that D² gives.
        model = conjugate_gradients(quadratic, radius, tolerance, self.max_products)
        is_full = ~model.on_boundary & (model.decrease > 0)
        return ModelStep(
            step=model.step,
            length=length(scales, model.step),
            decrease=model.decrease,
            scales=scales,
            radius=radius,
            products=model.hessian_products + _PROBES,
            extent=extent,
            full_length=torch.where(is_full, length(norms, model.step), torch.inf),
            full_decrease=torch.where(is_full, model.decrease, torch.inf),
            slope=slope,
            is_accurate=is_near,
        )


def _or_first(radius: Tensor, extent: Tensor, at: Iterate) -> Tensor:
    """Moré's first radius is ‖Dx‖. At or near the origin, a share of the residuals stands in."""
    return torch.where(radius > 0, radius, torch.maximum(extent, 1e-3 * (2 * at.cost).sqrt()))
