"""The retraction of `proximal_gradient`, which keeps the zeros that a proximal step has made.

The end of a tangent step goes in, and a nearby point of the manifold comes out. The usual
retractions on Stiefel mix the columns, and so fill every zero in.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from ..helpers.control import branch, while_loop
from ..method.normal_spaces import Orthonormality, UnitNorms, solve_for_multipliers
from ..method.penalty_terms import Term

_MAX_STEPS = 8
_DETOUR = 4  # how much farther than the nearest point one with the same zeros may be
_NEGLIGIBLE = 0.01  # a share of the step, or of an entry


def retract(term: Term, x: Tensor, y: Tensor) -> Tensor:
    """For the step from x to y. If the zeros allow no point near y, they are filled in after all.

    That happens on Stiefel after a long step, if some columns barely overlap.
    """
    if (normals := term.normals) is None:
        return y
    if isinstance(normals, UnitNorms):
        return term.where_free(y * normals.components(y, y).rsqrt(), y)
    y = _without_specks(term, y)
    violation = term.where_free(normals.violation(y), 0.0)
    reach = torch.maximum(_DETOUR * _norms(violation) / 2, _NEGLIGIBLE * _norms(y - x))
    end = _orthonormalised(term, normals, y, violation, reach)
    is_found = (_largest(end.violation) <= _roundoff(y)) & (end.distance <= reach)

    def filled() -> Tensor:
        usual = torch.where(_largest(violation) <= _roundoff(y), y, normals.q_factor(y))
        return torch.where(is_found, end.y, _without_specks(term, usual))

    return branch(is_found.all(), end.y.clone, filled)


class _Newton(NamedTuple):
    y: Tensor
    violation: Tensor
    distance: Tensor  # from the start
    steps: Tensor


def _orthonormalised(
    term: Term, normals: Orthonormality, start: Tensor, violation: Tensor, reach: Tensor
) -> _Newton:
    """Newton's method for YᵀY = I, with the shortest steps that leave the zeros alone."""
    tiny = torch.finfo(start.dtype).eps ** 2
    # Relative to the terms of each product, so that no two columns are left to share one entry.
    noise = _roundoff(start) * normals.components(start.abs(), start.abs()) + tiny
    diagonal = normals.components(start * start, _movable(term, start)) + tiny

    def residual(now: _Newton) -> Tensor:
        """0 where it is only roundoff, and for a copy that would go beyond reach."""
        excess = torch.where(now.violation.abs() <= noise, 0.0, now.violation / 2)
        return torch.where(now.distance + _norms(excess * diagonal.rsqrt()) <= reach, excess, 0.0)

    def improve(now: _Newton) -> _Newton:
        y, movable, excess = now.y, _movable(term, now.y), residual(now)
        # The constraints may be redundant on these entries.
        shift = _NEGLIGIBLE * _largest(excess).clamp(max=1) * diagonal

        def jacobian(d: Tensor) -> Tensor:
            return normals.components(y, movable * normals.vector(y, d)) + shift * d

        # The step leaves the square of the violation in any case.
        size = excess.abs().amax()
        tolerance = torch.maximum(size, _roundoff(y) / 8 / size).clamp(max=_NEGLIGIBLE)
        multipliers = solve_for_multipliers(jacobian, diagonal, excess, tolerance)
        new = y - movable * normals.vector(y, multipliers)
        new = _without_specks(term, new, _NEGLIGIBLE * term.norms(y))
        violation = term.where_free(normals.violation(new), 0.0)
        return _Newton(new, violation, _norms(new - start), now.steps + 1)

    def is_unfinished(now: _Newton) -> Tensor:
        return (residual(now) != 0).any() & (now.steps < _MAX_STEPS)

    first = _Newton(start, violation, torch.zeros_like(reach), start.new_zeros(()))
    return while_loop(is_unfinished, improve, first)


def _movable(term: Term, y: Tensor) -> Tensor:
    return torch.where(term.is_kept(y), torch.ones_like(y), 0.0)


def _without_specks(term: Term, y: Tensor, small: Tensor | float = 0.0) -> Tensor:
    """0 for each group that is roundoff, or `small` since Newton's step has all but removed it."""
    least = small + 2 * torch.finfo(y.dtype).eps
    return term.where_free(torch.where((term.norms(y) < least) & (term.weight > 0), 0.0, y), y)


def _roundoff(y: Tensor) -> float:
    """In the inner product of two columns."""
    return (4 + y.shape[-2] ** 0.5 / 2) * torch.finfo(y.dtype).eps


def _norms(matrices: Tensor) -> Tensor:
    return (matrices * matrices).sum((-2, -1), keepdim=True).sqrt()


def _largest(matrices: Tensor) -> Tensor:
    return matrices.abs().amax((-2, -1), keepdim=True)
