"""The step of gauss_newton.py, by forming JᵀJ and factorising it.

levenberg_marquardt.py passes an iterate, and gets a `ModelStep`.
"""

import operator
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from ..helpers.control import branch, map_linear, map_rows, while_loop
from ..helpers.trees import Tree, from_vector, leaves, map_leaves, select, to_vector
from ..problem import Iterate, Problem
from ..problem.functions import Hessian
from .gauss_newton import SLOPE_NOISE, ModelStep, first_radius, moved_extent

_MAX_FACTORISATIONS = 20
_GAUGE_PASSES = 4
_COSTLY_ORDER = 256  # of JᵀJ, beyond which its factorisations take much of a step
_FEW_COLUMNS = 32  # up to which the plainest program is as fast as any, and the soonest compiled


class Dense(NamedTuple):
    """Works in coordinates: the unit vectors, each projected onto the tangent space."""

    def no_scales(self, problem: Problem, x: Tree) -> Tensor:
        return to_vector(problem.manifold.zero_vector(x))

    def solve(
        self, problem: Problem, at: Iterate, scales: Tensor, radius: Tensor, is_near: Tensor
    ) -> ModelStep:
        M, x = problem.manifold, at.point
        flat, is_start = problem.flat, radius == 0
        identity = torch.eye(len(scales), dtype=scales.dtype, device=scales.device)
        unit_vectors = from_vector(at.gradient, identity)
        basis = M.to_tangent_space(x, unit_vectors)
        columns = _columns(problem, at, basis)
        is_orthogonal = M.has_euclidean_metric and flat is M and len(scales) > _FEW_COLUMNS
        if is_orthogonal:
            g = to_vector(at.gradient)
        else:
            g = flat.inner_product(x, problem.flat_gradient(at), basis)

        # What the projection has removed is penalised as if it had a typical column of its factor.
        # Else JᵀJ would be singular, and a unit vector that is nearly normal would be cheap.
        squares = columns.square().sum(1)
        typical = map_leaves(lambda s: s.mean().expand_as(s), from_vector(at.gradient, squares))
        weight = to_vector(typical).sqrt()
        penalty = (identity - _as_rows(basis)) * weight
        if flat is M and all(map(operator.is_, leaves(basis), leaves(unit_vectors))):
            penalty = penalty[:, :0]
        norms = (squares + penalty.square().sum(1)).sqrt()
        scales = torch.maximum(scales, norms)
        scaled_point = norms * to_vector(M.point_as_tangent(x))
        extent = scaled_point.norm()
        radius = first_radius(radius, extent, at)

        # From here on in units of the norms, in which JᵀJ has a diagonal of at most 1.
        units = torch.where(norms > 0, norms, 1.0)
        shrunk = None
        if flat is not M:
            # C may dwarf JᵀJ. In coordinates that shrink towards the boundary, it does not.
            boundary = problem.boundary(at, is_start)
            given = from_vector(at.gradient, units), from_vector(at.gradient, identity)
            shrunk = _as_rows(boundary.weighted(lambda c, d: d / (d**2 + c).sqrt(), *given))
            bends = _as_rows(boundary.weighted(lambda c, d: d * (c / (d**2 + c)).sqrt(), *given))
            columns, penalty = torch.cat([shrunk @ columns, bends], 1), shrunk @ penalty
            g = shrunk @ g
        columns, penalty, g = columns / units[:, None], penalty / units[:, None], g / units
        gram = columns @ columns.T
        if penalty.numel() and is_orthogonal:  # penalty @ penalty.T, by projecting each row
            rows = penalty * weight
            tangent = _as_rows(M.to_tangent_space(x, from_vector(at.gradient, rows)))
            gram = gram + (rows - tangent) / units
        elif penalty.numel():
            gram = gram + penalty @ penalty.T
        weights = torch.where(norms > 0, scales / units, 1.0)

        def decrease(z: Tensor) -> Tensor:
            return -g @ z - (z @ columns).square().sum() / 2

        def entries(z: Tensor) -> Tensor:
            return z / units if shrunk is None else (z / units) @ shrunk

        found = _damped_step(gram, g, weights, radius)
        may_drift = found.is_singular
        if len(g) > _COSTLY_ORDER:  # far from a solution, the damping holds the gauge well enough
            share = torch.finfo(g.dtype).eps ** 0.5
            is_held = (found.damping > share) & (decrease(found.z) > share * at.cost)
            may_drift = may_drift & ~is_held
        full, z = branch(
            may_drift,
            lambda: _without_gauge(gram, found, decrease, at.cost),
            lambda: (found.full, found.z),
        )
        scaled_step = units * entries(full)
        return ModelStep(
            step=M.to_tangent_space(x, from_vector(at.gradient, entries(z))),
            length=(weights * z).norm(),
            decrease=decrease(z),
            scales=scales,
            radius=radius,
            products=len(scales),
            extent=extent,
            moved_extent=moved_extent(scaled_point, scaled_step),
            full_length=scaled_step.norm(),
            full_decrease=decrease(full).abs(),
            slope=g.norm(),
            is_accurate=torch.ones_like(is_near),
            is_level=torch.zeros_like(is_near),  # the undamped step is the sharper test
        )


def _columns(problem: Problem, at: Iterate, basis: Tree) -> Tensor:
    """J times each vector of the basis, as the rows of a matrix."""
    M, x = problem.manifold, at.point

    def push(vector: Tree) -> Tensor:
        return problem.push(x, vector)

    def transposed(weights: Tensor) -> Tensor:
        pulled = problem.pull(x, weights)
        if M.has_euclidean_metric:
            return to_vector(M.to_tangent_space(x, pulled))
        return map_rows(lambda e: to_vector(M.point_velocity(x, e)), basis) @ to_vector(pulled)

    if len(leaves(basis)[0]) <= _FEW_COLUMNS or problem.hessian_source is Hessian.DIFFERENCES:
        return map_rows(push, basis)
    return map_linear(push, basis, transposed)


def _as_rows(stack: Tree) -> Tensor:
    return torch.cat([leaf.reshape(len(leaf), -1) for leaf in leaves(stack)], 1)


class _Damping(NamedTuple):
    z: Tensor
    full: Tensor  # the undamped step
    damping: Tensor
    floor: Tensor  # the least that lets a singular JᵀJ be factorised
    is_singular: Tensor  # whether a pivot was so small that the floor may matter
    done: Tensor
    bounds: tuple[Tensor, Tensor]  # on the damping that is sought
    tries: Tensor


def _damped_step(gram: Tensor, g: Tensor, weights: Tensor, radius: Tensor) -> _Damping:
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
        works, done, bounds = failure == 0, ~(length > 1.1 * radius), s.bounds
        if len(g) > _COSTLY_ORDER:
            damping, bounds = _leap(s, damping, length / radius, q.square().sum())
            done = done & ~((s.damping > 0) & (length < 0.7 * radius))
        is_singular = low.diagonal().square().amin() <= 100 * len(g) * s.floor
        return _Damping(
            z=torch.where(works, z, s.z),
            full=torch.where(works & (s.damping == 0), z, s.full),
            damping=torch.where(works, damping, s.damping),
            floor=torch.where(works, s.floor, 16 * s.floor),
            is_singular=s.is_singular | (works & is_singular),
            done=works & done,
            bounds=select(works, bounds, s.bounds),
            tries=s.tries + 1,
        )

    zero, unknown = torch.zeros_like(radius), torch.full_like(g, torch.nan)
    floor = zero + len(g) * torch.finfo(g.dtype).eps
    bounds = zero, (g / weights).norm() / radius
    start = _Damping(unknown, unknown, zero, floor, zero.bool(), zero.bool(), bounds, zero.long())
    return while_loop(lambda s: ~s.done & (s.tries < _MAX_FACTORISATIONS), improve, start)


def _leap(
    s: _Damping, newton: Tensor, excess: Tensor, rate: Tensor
) -> tuple[Tensor, tuple[Tensor, Tensor]]:
    """The next λ if ‖Dz‖ goes on falling as a power of λ, and new bounds on it.

    Newton's λ is a lower bound, and a poor one if the eigenvalues spread over many decades.
    `excess` is ‖Dz‖ over the radius, and `rate` how fast its logarithm falls with λ.
    """
    lower = torch.maximum(s.bounds[0], newton)
    upper = torch.where(excess < 1, s.damping, s.bounds[1])
    shift = s.damping + s.floor
    guess = torch.maximum(shift * excess ** (1 / (shift * rate)) - s.floor, lower)
    return torch.where(guess < upper, guess, lower.sqrt() * upper.sqrt()), (lower, upper)


def _without_gauge(
    gram: Tensor, found: _Damping, decrease: Callable[[Tensor], Tensor], cost: Tensor
) -> tuple[Tensor, Tensor]:
    """The undamped and the damped step, less their parts along the null space of J.

    There roundoff in g is divided by the floor, and gives a long step that changes no residual.
    A direction that is merely weak lowers the cost, and so the step that has it is kept.
    """
    shift = 16 * found.floor
    low, _ = torch.linalg.cholesky_ex(gram + torch.diag(shift.expand(len(gram))))

    def filtered(state: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
        """Multiplies the part with eigenvalue λ by λ/(λ + shift)."""
        steps, passes = state
        half = torch.linalg.solve_triangular(low, shift * steps, upper=False)
        return steps - torch.linalg.solve_triangular(low.T, half, upper=True), passes + 1

    start = torch.stack([found.full, found.z], 1), torch.zeros_like(found.tries)
    full, z = while_loop(lambda state: state[1] < _GAUGE_PASSES, filtered, start)[0].unbind(1)
    noise = 2 * SLOPE_NOISE**2 * torch.finfo(cost.dtype).eps * cost
    before = decrease(found.full)
    loss = before - decrease(full)
    # The step that is taken may lose a little more, since the next one can make up for it.
    is_harmless = loss <= noise + before / 1000
    return torch.where(loss <= noise, full, found.full), torch.where(is_harmless, z, found.z)
