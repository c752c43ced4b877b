"""Angles and ratios such as sin(s)/s, as smooth functions of a squared length.

The curved manifolds use them in `exp`, `log` and `dist`. They keep their digits and derivatives
near 0, where the usual `acos` loses every angle below √eps.
"""

import math

import torch
from numpy.polynomial import Polynomial
from torch import Tensor

from .spectral import Smooth

_SHORT = 0.3
# θ / sin θ, in powers of the squared chord c = 4 sin²(θ/2). Up to _SHORT these give every digit.
_SERIES = Polynomial([math.factorial(n) ** 2 / math.factorial(2 * n + 1) for n in range(16)])


def _horner(polynomial: Polynomial, x: Tensor) -> Tensor:
    total = torch.zeros_like(x)
    for coefficient in reversed(polynomial.coef.tolist()):
        total = total * x + coefficient
    return total


def _derivative_of_squared_angle(order: int, c: Tensor) -> Tensor:
    # At θ = π there is none. Just short of it they are finite, which keeps NaN out of the value.
    far = c.clamp(_SHORT, 4 - 16 * torch.finfo(c.dtype).eps)
    angle = 2 * torch.atan2(far.sqrt(), (4 - far).sqrt())
    sine, cosine = (far * (4 - far)).sqrt() / 2, 1 - far / 2
    excess = sine - angle * cosine
    closed_forms = (
        lambda: angle**2,
        lambda: angle / sine,
        lambda: excess / (2 * sine**3),
        lambda: (angle * sine**2 - 3 * cosine * excess) / (4 * sine**2) / sine**3,
    )
    return torch.where(c < _SHORT, _horner(_SERIES.integ().deriv(order), c), closed_forms[order]())


def _from_order(first: int) -> Smooth:
    return Smooth(
        lambda c: _derivative_of_squared_angle(first, c),
        lambda c: _derivative_of_squared_angle(first + 1, c),
        lambda c: _derivative_of_squared_angle(first + 2, c),
        lambda c: (4 - c).abs(),
    )


SQUARED_ANGLE, ANGLE_OVER_SINE = _from_order(0), _from_order(1)
"""θ² and θ / sin θ, as functions of the squared chord."""


def squared_angle(squared_chord: Tensor, angle: Tensor) -> Tensor:
    """θ², by a series where the chord is short. `angle` is used only for longer chords."""
    c = squared_chord
    series = c * (1 + c * (1 / 12 + c * (1 / 90 + c * (1 / 560 + c / 3150))))
    return torch.where(c < 1e-3, series, angle**2)


def asinh_ratio(square: Tensor) -> Tensor:
    """asinh(s) / s, from s²."""
    is_small = square < 1e-3
    # For far points the series would overflow, and its NaN reach the derivative.
    small = torch.where(is_small, square, 0.0)
    series = 1 - small * (1 / 6 - small * (3 / 40 - small * (5 / 112 - small * 35 / 1152)))
    root = torch.where(is_small, 1.0, square).sqrt()
    return torch.where(is_small, series, root.asinh() / root)


def sin_ratio(square: Tensor) -> Tensor:
    """sin(s) / s, from s²."""
    is_small = square < 1e-3
    series = 1 - square * (1 / 6 - square * (1 / 120 - square / 5040))
    root = torch.where(is_small, 1.0, square).sqrt()
    return torch.where(is_small, series, root.sin() / root)


def sinh_ratio(square: Tensor) -> Tensor:
    """sinh(s) / s, from s²."""
    is_small = square < 1e-3
    series = 1 + square * (1 / 6 + square * (1 / 120 + square / 5040))
    root = torch.where(is_small, 1.0, square).sqrt()
    return torch.where(is_small, series, root.sinh() / root)
