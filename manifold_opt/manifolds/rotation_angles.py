"""The logarithm of a rotation or unitary matrix R, and its squared norm, for groups.py.

Both take D = R - I, which keeps the digits of a small rotation. They hold for angles up to π.
"""

import torch
from torch import Tensor

from ..helpers.derivatives import frozen, with_derivatives_of
from .arcs import ANGLE_OVER_SINE, SQUARED_ANGLE, squared_angle
from .matrices import (
    as_complex,
    as_real,
    diagonal_of,
    identity_like,
    or_one,
    safe_sqrt,
    skew_part,
    symmetric_part,
)
from .spectral import Spectrum


def squared_log_norm(D: Tensor) -> Tensor:
    if D.shape[-1] <= 3 and not D.is_complex():
        return 2 * squared_angle(*_single_angle(D))[..., 0, 0]
    spectrum, angles = _angles(D)
    return spectrum.trace(SQUARED_ANGLE, angles**2)


def rotation_log(D: Tensor) -> Tensor:
    if D.is_complex():
        blocks, i = as_real(D), as_real(1j * identity_like(D))
        return as_complex(_general_log(blocks, i))
    if D.shape[-1] == 2:
        angle = torch.atan2(skew_part(D)[..., 1:, :1], 1 + symmetric_part(D)[..., :1, :1])
        return angle * (torch.ones_like(D).tril(-1) - torch.ones_like(D).triu(1))
    return _log_in_space(D) if D.shape[-1] == 3 else _general_log(D, None)


def _single_angle(D: Tensor) -> tuple[Tensor, Tensor]:
    """The squared chord and the angle of a rotation in two or three dimensions, which has one."""
    c = D.square().sum((-2, -1), keepdim=True) / 2
    sine = safe_sqrt(skew_part(D).square().sum((-2, -1), keepdim=True) / 2)
    return c, torch.atan2(sine, 1 - c / 2)


def _log_in_space(D: Tensor) -> Tensor:
    c, _ = _single_angle(D)
    K, is_far = skew_part(D), c > 3
    # Near π the skew part vanishes, and the symmetric part gives aaᵀ, for the axis a.
    outer = identity_like(D) + 2 * symmetric_part(D) / torch.where(is_far, c, 4.0)
    squares = diagonal_of(outer)
    is_largest = squares == squares.amax(-1, keepdim=True)
    weights = is_largest * 4 ** torch.arange(3, dtype=D.dtype, device=D.device)  # no ties cancel
    x, y, z = (outer * weights[..., None, :]).sum(-1).unbind(-1)
    zero = torch.zeros_like(x)
    cross = torch.stack([zero, -z, y, z, zero, -x, -y, x, zero], -1).unflatten(-1, (3, 3))
    cross = cross * or_one(cross.square().sum((-2, -1), keepdim=True) / 2).rsqrt()
    far = cross * torch.atan2((K * cross).sum((-2, -1), keepdim=True) / 2, 1 - c / 2)
    return torch.where(is_far, far, K * ANGLE_OVER_SINE.f(c.clamp(max=3.5)))


def _angles(D: Tensor) -> tuple[Spectrum, Tensor]:
    spectrum = Spectrum(D.mH @ D)
    moved = frozen(D) @ spectrum.basis
    # The eigenvalues alone would lose half the digits near π.
    chords = (torch.linalg.vector_norm(v, dim=-2) for v in (moved, moved + 2 * spectrum.basis))
    return spectrum, 2 * torch.atan2(*chords)


def _general_log(D: Tensor, quarter_turn: Tensor | None) -> Tensor:
    """The logarithm in any dimension: the sum, over the planes, of angle times quarter turn.

    At an angle of π the direction of the turn is not unique, and `quarter_turn` chooses it.
    """
    spectrum, angles = _angles(D)
    basis, n = spectrum.basis, D.shape[-1]
    if quarter_turn is None:  # eigenvectors in pairs, from the largest angle down
        index = torch.arange(n, device=D.device)
        pairs = (index[:, None] + 1 == index) & ((n - index) % 2 == 1)
        spare = 2 * skew_part(pairs.to(D.dtype))
    else:
        spare = basis.mT @ quarter_turn @ basis
    K = basis.mT @ skew_part(frozen(D)) @ basis
    # Small angles are θ/sin θ times the skew part K. Large ones are counted back from π, along
    # the polar factor of K. The two are blended, so that no threshold splits a plane.
    far = (angles - 2).clamp(0, 1)[..., None, :]
    lengthened = far.mT * far * (K + 64 * torch.finfo(D.dtype).eps * spare)
    u, _, vt = torch.linalg.svd((lengthened + identity_like(D) * (far == 0)).nan_to_num())
    turn = skew_part(u @ vt)
    for _ in range(3):  # Newton and Schulz restore what the skew part has lost of orthogonality
        turn = turn + turn @ (identity_like(D) - turn.mT @ turn) / 2
    angles = angles[..., None, :] / torch.pi
    small = K / torch.sinc(angles.clamp(max=0.99))
    large = torch.pi * turn - K / torch.sinc(1 - angles.clamp(min=0.5))
    value = basis @ ((1 - far) * small + far * large) @ basis.mT
    return skew_part(with_derivatives_of(value, skew_part(D) @ spectrum.apply(ANGLE_OVER_SINE)))
