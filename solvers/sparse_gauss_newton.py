"""The step of gauss_newton.py, by a sparse factorisation, in orthonormal coordinates.

levenberg_marquardt.py passes an iterate, and gets a `ModelStep`. A factorisation is most of a
step's work, so a step starts from what the last one has found: its damping, and near the solution
its factor too.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..helpers.control import branch, while_loop
from ..helpers.trees import Tree, dot, largest_entry, map_leaves, select
from ..method.settings import Setting
from ..problem import Iterate, Problem
from ..problem.linear_solvers import SparseCholesky
from .gauss_newton import MatrixFree, ModelStep, first_radius, moved_extent

_MAX_FACTORISATIONS = 10
_SMALL_GAIN, _NEGLIGIBLE_GAIN = 1e-3, 1e-4  # as shares of the cost


class LastStep(NamedTuple):
    point: Tree  # at which it has taken J
    is_reusable: Tensor  # whether that J serves the next step too
    decrease: Tensor
    damping: Tensor
    length: Tensor
    sensitivity: Tensor  # the derivative of -log(length) by the damping

    @classmethod
    def before(cls, start: Iterate) -> "LastStep":
        zero = torch.zeros_like(start.cost)
        return cls(start.point, zero.bool(), zero, zero, zero, zero)

    def after(self, was_as_predicted: Tensor) -> "LastStep":
        return self._replace(is_reusable=self.is_reusable & was_as_predicted)


class _Trial(NamedTuple):
    step: Tensor
    damping: Tensor
    length: Tensor
    sensitivity: Tensor
    tries: Tensor


class Sparse(NamedTuple):
    """Its scales are those of `MatrixFree`, so that either can resume a solve of the other."""

    max_products: Setting  # for another solver, if the residuals turn out not to suit this one
    last: Any = ()  # a `LastStep`, during a step

    def no_scales(self, problem: Problem, x: Tree) -> Tree:
        return MatrixFree(self.max_products).no_scales(problem, x)

    def solve(
        self, problem: Problem, at: Iterate, scales: Tree, radius: Tensor, is_near: Tensor
    ) -> ModelStep:
        M, x, last = problem.manifold, at.point, self.last
        gram = SparseCholesky(problem, point := select(last.is_reusable, last.point, x))
        basis, eps = gram.basis, torch.finfo(at.cost.dtype).eps
        own_norms = map_leaves(torch.sqrt, basis.means(gram.diagonal))
        scales = map_leaves(torch.maximum, scales, own_norms)
        scaled_point = map_leaves(torch.mul, own_norms, M.point_as_tangent(x))
        extent = dot(scaled_point, scaled_point).sqrt()
        radius = first_radius(radius, extent, at)

        g, norms = basis.coordinates(at.gradient), basis.repeated(own_norms)
        found = _damped_step(gram, g, basis.repeated(scales) ** 2, radius, last, 64 * eps * at.cost)
        is_full, slope, image = found.damping == 0, -g @ found.step, gram.image(found.step)
        is_wild = found.step.abs().amax() * eps**2 > largest_entry(x).clamp(min=1)
        is_wrong = is_full & (is_wild | _is_unfaithful(slope, image, at.cost))
        is_full = is_full & ~gram.refuse(is_wrong, "JᵀJ is too ill-conditioned for it")
        # Along a direction that is weaker than the factor's shift, the step falls short.
        falls_short = is_full & (image < slope / 2) & (slope > 1000 * eps * at.cost)
        shortfall = torch.where(falls_short, slope / image, 1.0)
        stretch = torch.fmin(shortfall, radius / found.length).clamp(min=1)
        decrease = stretch * (slope - stretch * image / 2)
        step, decrease = _modest(gram, x, g, stretch * found.step, decrease)

        # An old J serves for as long as the steps by it shrink fast.
        is_fast = ~last.is_reusable | (decrease <= last.decrease / 10)
        is_reusable = is_full & is_fast & (decrease <= _SMALL_GAIN * at.cost)
        step = M.to_tangent_space(x, basis.vector(step))
        return ModelStep(
            step=step,
            length=stretch * found.length,
            decrease=decrease.where(decrease > 0, torch.nan),  # which rejects the step
            scales=scales,
            radius=radius,
            products=gram.products,
            extent=extent,
            moved_extent=moved_extent(scaled_point, map_leaves(torch.mul, own_norms, step)),
            full_length=torch.where(is_full, shortfall * (norms * found.step).norm(), torch.inf),
            full_decrease=torch.where(is_full, shortfall * slope.abs() / 2, torch.inf),
            slope=(g / norms.where(norms > 0, 1)).norm(),
            is_accurate=torch.ones_like(is_near),
            is_level=torch.zeros_like(is_near),  # the undamped step is the sharper test
            last=LastStep(point, is_reusable, decrease, *found[1:4]),
        )


class RequiredSparse(Sparse):
    """Residuals that are not sparse are then an error."""


def _damped_step(
    gram: SparseCholesky, g: Tensor, weights: Tensor, radius: Tensor, last: LastStep, noise: Tensor
) -> _Trial:
    """The δ with (JᵀJ + λD²)δ = -g, for a λ that keeps ‖Dδ‖ near `radius` or below it."""

    def next_damping(trial: _Trial | LastStep) -> Tensor:
        """Newton's method on 1/‖Dδ‖, which is concave in λ, so it never overshoots."""
        return trial.damping + (trial.length / radius - 1) / trial.sensitivity

    def is_too_long(trial: _Trial) -> Tensor:
        return (trial.length > 1.5 * radius) & (trial.tries < _MAX_FACTORISATIONS)

    def attempt(before: _Trial) -> _Trial:
        damping = torch.where(before.tries > 0, next_damping(before), before.damping)
        factor = gram.factorised(damping * weights)
        step = factor.solve_without_gauge(-g, noise)
        square = step @ (pulled := weights * step)
        is_needed = (damping > 0) | (square > radius**2)
        slope = branch(is_needed, lambda: pulled @ factor.solve(pulled), square.clone)
        return _Trial(step, damping, square.sqrt(), slope / square, before.tries + 1)

    # After a damped step the damping falls gradually, until it has all but no effect.
    matters = last.damping * last.length**2 > last.decrease / 10
    damping = torch.fmax(next_damping(last), torch.where(matters, last.damping / 10, 0.0))
    damping = torch.where((last.damping > 0) & damping.isfinite(), damping, 0.0)
    unknown = torch.full_like(radius, torch.inf)
    start = _Trial(torch.zeros_like(g), damping, unknown, unknown, torch.zeros_like(gram.products))
    return while_loop(is_too_long, attempt, start)


def _modest(
    gram: SparseCholesky, x: Tree, g: Tensor, step: Tensor, decrease: Tensor
) -> tuple[Tensor, Tensor]:
    """Cuts short the blocks that would move far and gain little, as a distant landmark does.

    The whole cost cannot show that such a move has failed, and it may end behind a camera.
    """
    shorter = gram.basis.shortened(step, x)
    gain = branch(
        (shorter != step).any(),
        lambda: -g @ shorter - gram.image(shorter) / 2,
        lambda: 0 * decrease,
    )
    return select(gain > 0.9 * decrease.abs(), (shorter, gain), (step, decrease))


def _is_unfaithful(predicted: Tensor, found: Tensor, cost: Tensor) -> Tensor:
    """Both are ‖Jδ‖², for the undamped step: by the factorisation, and by J."""
    is_roundoff = predicted.abs() <= 1000 * torch.finfo(cost.dtype).eps * cost
    # On a very long chain the last steps fall short, but conjugate gradients would do far worse.
    is_negligible = predicted * (predicted / found).clamp(min=1) <= _NEGLIGIBLE_GAIN * cost
    return ~(is_roundoff | is_negligible | ((predicted / 2 <= found) & (found <= 2 * predicted)))
