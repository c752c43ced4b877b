"""The default test of convergence, which does not depend on the units of the cost.

The iterates of a solve go in, and a `Scale` comes out: how large the cost is, and how small a
gradient now counts as converged. The outer loop keeps it in its state.

A point with gradient g lies about ‖g‖/λ from the minimiser, where λ is the least curvature. So
beside the absolute tolerance, that distance must be small. At a degenerate minimum it never is, so
a solve that has slowed down also ends once its gradient is small for a cost of its size.
"""

import dataclasses
from typing import NamedTuple

import torch
from torch import Tensor

from ..helpers.control import branch
from ..helpers.precision import PRECISION, relative_noise
from ..helpers.trees import add_scaled, largest_entry, map_leaves, scale
from ..problem import Iterate, Needs, Problem

_DISTANCE = 3  # from the minimiser, in absolute tolerances
_ORDINARY = 0.25  # a gradient at the start from which on the absolute tolerance suits the cost
_DECADE = 10  # the fall of the gradient over which the curvature is measured
_CALM_STEPS = 10  # in a row, for a solver whose steps may go uphill
_STEPS_A_DECADE = 12  # on average, up to which a solve is fast
_RUNNING_OFF = 0.1  # a distance
_UNREACHABLE = -1.0


class Scale(NamedTuple):
    """What the default test knows of the cost's size. Checkpoints store it by these names."""

    unit: Tensor  # the cost's change over a unit of distance: at most 1, and 0 if that underflows
    peak: Tensor  # the largest norm of the gradient
    steepest: Tensor  # that of the Euclidean gradient, on a manifold with a boundary
    curvature: Tensor  # an estimate of the least
    latest_curvature: Tensor  # as it was last measured, which may be far more
    anchor: Tensor  # the gradient's norm where the next measurement has begun
    path: Tensor  # the length of the steps since then
    calm_steps: Tensor  # in a row
    tolerance: Tensor  # for the gradient's norm

    @classmethod
    def unknown(cls, cost: Tensor) -> "Scale":
        one, zero = torch.ones_like(cost), torch.zeros_like(cost)
        return cls(one, zero, zero, one, zero, zero, zero, zero.long(), one * _UNREACHABLE)


class Step(NamedTuple):
    iterate: Iterate  # at its end
    number: Tensor
    length: Tensor
    cost_change: Tensor
    first_cost: Tensor  # at the start of the solve


def has_default_test(needs: Needs) -> bool:
    return Needs.GRADIENT in needs and Needs.OWN_TEST not in needs


def first_scale(
    problem: Problem, first: Iterate, needs: Needs, may_probe: Tensor
) -> tuple[Scale, Tensor]:
    """The scale at the start, and the number of evaluations that measuring it has taken."""
    norm, precision = first.gradient_norm, PRECISION[first.cost.dtype]
    is_sloping, zero = largest_entry(first.gradient) > 0, torch.zeros_like(norm)
    # The Euclidean gradient does not vanish at a minimiser on a curved manifold.
    is_telling = problem.manifold.has_euclidean_metric or Needs.CONSTRAINTS in needs
    size = torch.maximum(norm, first.steepness) if is_telling else norm
    curvature, measured, probes = size, zero, zero.bool()
    if Needs.NOISE not in needs:
        # Only a second point tells a small cost from a start that is near the minimiser.
        probes = may_probe & is_sloping & (norm <= precision.doubtful_gradient)
        measured = branch(probes, lambda: _probed_curvature(problem, first), lambda: zero + 0)
        size = torch.fmax(size if Needs.CONSTRAINTS in needs else norm, measured)
        curvature = torch.where(probes, measured, 1.0)
    is_lost = is_sloping & underflows(size)
    unit = torch.where(is_lost, 0.0, torch.where(size > 0, size / _ORDINARY, 1.0).clamp(max=1))
    tolerance = precision.min_gradient_norm * (_DISTANCE * curvature).clamp(max=1)
    if Needs.NOISE in needs:
        tolerance = torch.where(_is_exact(problem, first), precision.min_gradient_norm, tolerance)
    new = Scale(unit, norm, zero, curvature, measured, norm, zero, zero.long(), tolerance)
    new = _allowed(problem, first, needs, new)
    return new._replace(tolerance=torch.where(is_lost, _UNREACHABLE, new.tolerance)), probes.long()


def _is_exact(problem: Problem, at: Iterate) -> Tensor:
    """Whether the gradient is roundoff beside the cost, or the cost itself is roundoff."""
    noise, cost, norm = 16 * relative_noise(at.cost.dtype), at.cost.abs(), at.gradient_norm
    reach = noise * problem.manifold.point_magnitude(at.point)
    return (norm <= noise * cost) | ((cost > 0) & (cost <= reach * norm))


def underflows(norm: Tensor) -> Tensor:
    """Whether its square is too small to be represented, so that it says nothing."""
    return norm < torch.finfo(norm.dtype).tiny ** 0.5


def _probed_curvature(problem: Problem, at: Iterate) -> Tensor:
    """The curvature along the gradient, from one nearby point, or 0 if that is not finite."""
    M, x = problem.manifold, at.point
    length = torch.finfo(at.cost.dtype).eps ** 0.25 * M.point_magnitude(x).clamp(min=1)
    largest = largest_entry(at.gradient)
    uphill = map_leaves(lambda leaf: leaf / largest, at.gradient)
    there = problem.evaluate(M.retraction(x, scale(-length / M.norm(x, uphill), uphill)))
    change = add_scaled(M.transport(there.point, x, there.gradient), -1, at.gradient)
    return torch.where(there.is_finite, M.norm(x, change) / length, 0.0)


def next_scale(problem: Problem, old: Scale, latest: Step, needs: Needs) -> Scale:
    """The scale after a step of a monotone solver."""
    now, steps = latest.iterate, latest.number
    norm, limit = now.gradient_norm, PRECISION[now.cost.dtype].min_gradient_norm
    # On the way out of a saddle or off a boundary, what was measured before no longer counts.
    has_risen, peak = norm > old.peak, torch.maximum(norm, old.peak)
    unit = torch.maximum(old.unit, (peak / _ORDINARY).clamp(max=1))
    path = old.path + latest.length
    has_fallen, measured = (_DECADE * norm <= old.anchor) & (path > 0), old.anchor / path
    # One fall may have been down the side of a valley, so the estimate may rise only slowly, and
    # counts only after several.
    curvature = torch.where(has_fallen, torch.minimum(measured, 2 * old.curvature), old.curvature)
    curvature = torch.where(has_risen, 1.0, curvature)
    least = torch.fmin(curvature, measured)
    by_distance = limit * (_DISTANCE * least).clamp(max=1)

    # The absolute tolerance is kept for an ordinary cost. For a small one this is far stricter.
    by_size = limit * unit * unit.clamp(min=1 / 400)
    # While the gradient falls fast, more steps are cheap. But if the distance does not fall with
    # it, x is running off, to infinity or to the boundary.
    is_running_off = (norm > _RUNNING_OFF * least) & (norm <= peak / _DECADE**5)
    if_fast = torch.where(is_running_off, by_size, by_size * limit**2)
    if_fast = torch.maximum(torch.minimum(by_distance, peak / _DECADE**3), if_fast)
    # A slow solver that is still far off has met a degenerate minimum, which it never gets near.
    is_far = norm > PRECISION[norm.dtype].far_distance * least
    if_slow = torch.where(is_far, by_size, torch.minimum(by_size, limit * peak / 100))
    is_fast = steps <= _STEPS_A_DECADE * (1 + (peak / norm).log10())
    tolerance = torch.where(is_fast, if_fast, torch.maximum(by_distance, if_slow))
    new = old._replace(
        unit=unit,
        peak=peak,
        curvature=curvature,
        latest_curvature=torch.where(has_fallen, measured, old.latest_curvature),
        anchor=torch.where(has_fallen | has_risen, norm, old.anchor),
        path=torch.where(has_fallen | has_risen, 0.0, path),
        tolerance=tolerance,
    )
    return _allowed(problem, now, needs, new)


def next_noisy_scale(problem: Problem, old: Scale, latest: Step, needs: Needs) -> Scale:
    """The scale after a step that may go uphill. The cost must be level before the solve ends."""
    now, change, first_cost = latest.iterate, latest.cost_change, latest.first_cost
    precision = PRECISION[now.cost.dtype]
    limit = precision.min_gradient_norm * old.unit
    is_calm = change.abs() <= precision.least_progress * now.cost.abs()
    count = torch.where(is_calm & (now.gradient_norm <= limit), old.calm_steps + 1, 0)
    has_vanished = now.cost.abs() <= precision.min_gradient_norm**2 * first_cost.abs()
    tolerance = torch.where((count >= _CALM_STEPS) | has_vanished, limit, 0.0)
    tolerance = torch.where(old.unit > 0, tolerance, _UNREACHABLE)
    return _allowed(problem, now, needs, old._replace(calm_steps=count, tolerance=tolerance))


def tolerance_on_all_data(cost: Tensor, first_cost: Tensor, first_norm: Tensor) -> Tensor:
    """The tolerance for the gradient on all the data, after a solve on minibatches.

    No steps can show that the cost is level, so its slope must be small beside the cost itself.
    """
    absolute = PRECISION[cost.dtype].min_gradient_norm
    limit = absolute * (first_norm / _ORDINARY).clamp(max=1)
    has_vanished = cost.abs() <= 100 * absolute**2 * first_cost.abs()
    return torch.where(has_vanished, limit, torch.minimum(limit, absolute**0.5 * cost.abs()))


def _allowed(problem: Problem, at: Iterate, needs: Needs, new: Scale) -> Scale:
    """`new`, with a tolerance that cannot be met while the cost falls away from a boundary."""
    unit, limit = new.unit, PRECISION[at.cost.dtype].min_gradient_norm
    if not problem.manifold.dim:  # so the gradient is only roundoff
        return new._replace(tolerance=torch.full_like(unit, limit))
    if Needs.CONSTRAINTS in needs:  # each outer step minimises anew, which shows no curvature
        return new._replace(tolerance=limit * torch.where(unit < 1, unit / 40, 1.0))
    steepest, noise = torch.fmax(new.steepest, at.steepness), 100 * relative_noise(unit.dtype)
    problem = dataclasses.replace(problem, unit=unit)
    is_hidden = problem.falls_inward(at.point, at.euclidean_gradient, steepest, noise * new.peak)
    if is_hidden is None:
        return new
    tolerance = torch.where(is_hidden, _UNREACHABLE, new.tolerance)
    return new._replace(steepest=steepest, tolerance=tolerance)


def is_at_roundoff(problem: Problem, scale: Scale, at: Iterate) -> Tensor:
    """For a solve that has stalled: whether that is because it has reached the answer."""
    limit, M = PRECISION[at.cost.dtype].min_gradient_norm, problem.manifold
    # The size of the terms that cancel in the gradient.
    terms = scale.latest_curvature * M.point_magnitude(at.point).clamp(min=1)
    terms = torch.maximum(terms, at.steepness) if M.has_euclidean_metric else terms
    noise = torch.maximum(100 * relative_noise(at.cost.dtype) * terms, limit * scale.unit)
    return (at.gradient_norm <= noise) & (scale.tolerance >= 0)
