"""The geodesics of `Stiefel`. Its logarithm corrects a guess until the geodesic hits the target.

A geodesic with velocity V solves Ẍ = -X·ẊᵀẊ, so it is a stationary path of the Lagrangian
∫‖Ẏ‖² - tr ẊᵀẊ(YᵀY - I). By Wirtinger's inequality that is convex in Y if ‖V‖₂ ≤ π. Such a
geodesic is therefore a shortest one. Any other is refused, since it may not be.
"""

import functools
import math

import torch
from torch import Tensor

from ..helpers.derivatives import eigh_any_signs, frozen, with_derivatives_of
from ..helpers.hints import Hint, hinted
from ..helpers.precision import PRECISION
from .arcs import ANGLE_OVER_SINE
from .broyden import find_root, newton_step
from .manifold import Manifold
from .matrices import identity_like, largest_magnitude, matrix_exp, real_product
from .rotation_angles import rotation_log
from .spectral import Spectrum


def geodesic(point: Tensor, vector: Tensor, derivative: int = 0) -> Tensor:
    """A geodesic's end, or its velocity there (Edelman, Arias and Smith, 1998)."""
    x, v = torch.broadcast_tensors(point, vector)
    a = x.mH @ v
    top = torch.cat([a, -v.mH @ v], -1)
    bottom = torch.cat([identity_like(a).expand_as(a), a], -1)
    flow = torch.linalg.matrix_exp(torch.cat([top, bottom], -2)).chunk(2, -1)[derivative]
    return torch.cat([x, v], -1) @ flow @ matrix_exp(-a)


def logarithm(M: Manifold, a: Tensor, b: Tensor, derivatives: int = 2) -> Tensor:
    """The shortest tangent vector from a to b, or NaN if they hold NaN. Raises if none is found."""
    a, b = torch.broadcast_tensors(a, b)
    is_square = a.shape[-2] == a.shape[-1]
    with hinted(Hint.LOOP_CONDITION):  # so that a cost which comes here is told the true cause
        log = a @ rotation_log(a.mH @ (b - a)) if is_square else _shoot(M, frozen(a), frozen(b))
        _require_shortest(M, frozen(a), frozen(b), frozen(log))
    if not is_square:
        guess = _guess(M, a, b)
        for _ in range(derivatives):
            log = log + newton_step(functools.partial(_residual, M), log, a, guess)
    return log


def squared_lengths(M: Manifold, a: Tensor, b: Tensor) -> Tensor:
    """The terms of the squared distance, whose gradient is known: twice the geodesic's velocity."""
    log = logarithm(M, a, b, derivatives=1)
    arrival = geodesic(a, log, derivative=1)
    # The trapezoidal rule for the integral of that gradient has two right derivatives.
    by_a = real_product(log + frozen(log), a - frozen(a))
    by_b = real_product(arrival + frozen(arrival), b - frozen(b))
    return with_derivatives_of(real_product(log, log), by_b - by_a)


def _guess(M: Manifold, a: Tensor, b: Tensor, is_differentiable: bool = True) -> Tensor:
    """The chord, lengthened as on a sphere. This is exact for one column, and for n columns."""
    chord = b - a
    if is_differentiable:
        return M.projection(a, chord @ Spectrum(chord.mH @ chord).apply(ANGLE_OVER_SINE))
    squares, basis = eigh_any_signs(_finite(chord.mH @ chord))
    return M.projection(a, chord @ (basis * ANGLE_OVER_SINE.f(squares)[..., None, :] @ basis.mH))


def _residual(
    M: Manifold, vector: Tensor, a: Tensor, guess: Tensor, is_differentiable: bool = True
) -> Tensor:
    """How far a geodesic misses. It compares the two ends by their guesses, to be nearly linear."""
    tangent = M.projection(a, vector)
    return guess - _guess(M, a, geodesic(a, tangent), is_differentiable) + tangent - vector


def _shoot(M: Manifold, a: Tensor, b: Tensor) -> Tensor:
    guess = _guess(M, a, b, is_differentiable=False)
    residual = functools.partial(_residual, M, a=a, guess=guess, is_differentiable=False)
    log = find_root(residual, guess * (3 / _largest_turn(guess)).clamp(max=1), longest_step=0.5)
    if (is_long := _largest_turn(log) > math.pi).any():
        # A column that turns by more than π may get there sooner the other way round.
        u, turns, vt = torch.linalg.svd(_finite(log), full_matrices=False)
        turns = torch.where(turns > math.pi, turns - math.tau, turns)
        start = torch.where(is_long, u * turns[..., None, :] @ vt, log)
        log = find_root(residual, start, longest_step=0.1)
    return log


def _require_shortest(M: Manifold, a: Tensor, b: Tensor, log: Tensor) -> None:
    precision = PRECISION[a.dtype.to_real()]
    # No geodesic ends nearer to b than the points are to the manifold.
    off_a, off_b = (largest_magnitude(x.mH @ x - identity_like(x)) for x in (a, b))
    off = (off_a + off_b).clamp(max=2 * precision.membership_tolerance)
    tolerance = 8 * torch.finfo(a.dtype).eps ** 0.75 + 8 * off
    is_found = largest_magnitude(geodesic(a, _finite(log)) - b) <= tolerance
    is_found &= _largest_turn(log) <= math.pi + tolerance
    has_failed = ~is_found & largest_magnitude(b - a).isfinite()
    if not has_failed.any():
        return
    if not (off[has_failed] < 2 * precision.membership_tolerance).all():
        cause = "A point does not have orthonormal columns. Call project_point first."
    elif a.shape[-2] == a.shape[-1]:
        cause = "No path joins square matrices whose determinants differ in sign."
    else:
        cause = (
            "The iteration did not converge to one that is sure to be shortest, as happens if a "
            "column must turn by nearly π or more. Use nearer points, or the norm of a - b."
        )
    raise RuntimeError(
        f"log and dist of {M} found no shortest geodesic for {int(has_failed.sum())} of "
        f"{has_failed.numel()} pairs of matrices. {cause}"
    )


def _largest_turn(vector: Tensor) -> Tensor:
    return torch.linalg.matrix_norm(_finite(vector), 2, keepdim=True)


def _finite(matrix: Tensor) -> Tensor:
    """With 0 for each entry that is not finite, since factorisations raise on NaN."""
    return torch.where(matrix.isfinite(), matrix, 0)
