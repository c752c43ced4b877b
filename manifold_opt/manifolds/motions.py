"""The formulas behind the group operations, for groups.py and quaternions.py.

They convert between rotation vectors, quaternions and matrices, and between a twist and its
translation. All are smooth at the identity, and are written entry by entry, so that they fuse.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from .arcs import sin_ratio

# Below these squares a closed form would lose digits, and the series gives all of them.
_SHORT_TANGENT, _SHORT_ANGLE = 1e-2, 0.25
_ATAN_RATIO = [(-1) ** n / (2 * n + 1) for n in range(9)]  # atan(s)/s
_SINE_DEFECT = [(-1) ** n / math.factorial(2 * n + 3) for n in range(7)]  # (θ − sin θ)/θ³
_BERNOULLI = 1 / 6, 1 / 30, 1 / 42, 1 / 30, 5 / 66, 691 / 2730, 7 / 6, 3617 / 510
# (1 − (θ/2)·cot(θ/2))/θ²
_COTANGENT_DEFECT = [b / math.factorial(2 * n + 2) for n, b in enumerate(_BERNOULLI)]


def _series(coefficients: Sequence[float], x: Tensor) -> Tensor:
    total = coefficients[-1] * x
    for coefficient in coefficients[-2:0:-1]:
        total = (total + coefficient) * x
    return total + coefficients[0]


def _split(square: Tensor, limit: float) -> tuple[Tensor, Tensor, Tensor]:
    """Whether it is small, and an argument for either formula that keeps NaN out of the other."""
    is_small = square < limit
    return is_small, square.where(is_small, 0.0), torch.where(is_small, 1.0, square)


def _squared(v: Tensor) -> Tensor:
    return v.square().sum(-1, keepdim=True)


def cross(a: Tensor, b: Tensor) -> Tensor:
    crossed: Tensor = torch.linalg.cross(*torch.broadcast_tensors(a, b))
    return crossed


def _as_matrix(rows: Sequence[Sequence[Tensor]]) -> Tensor:
    return torch.stack([entry for row in rows for entry in row], -1).unflatten(-1, (len(rows), -1))


# In space.


def quaternion_of_vector(vector: Tensor) -> Tensor:
    square = _squared(vector)
    cosine = 1 - square / 8 * sin_ratio(square / 16) ** 2  # of half the angle
    return torch.cat([cosine, vector * (sin_ratio(square / 4) / 2)], -1)


def vector_of_quaternion(q: Tensor) -> Tensor:
    """Of length up to π. Any multiple of a unit quaternion serves."""
    w, v = q[..., :1], q[..., 1:]
    square = _squared(v)
    is_small = square < _SHORT_TANGENT * w * w
    inverse, length = 1 / w.where(is_small, 1.0), torch.where(is_small, 1.0, square).sqrt()
    near = _series(_ATAN_RATIO, square.where(is_small, 0.0) * inverse * inverse) * inverse
    sign = torch.where(w < 0, -1, 1).to(w.dtype)
    return v * (2 * near.where(is_small, sign * torch.atan2(length, sign * w) / length))


def matrix_of_quaternion(q: Tensor) -> Tensor:
    w, x, y, z = q.unbind(-1)
    return _as_matrix(
        [
            [1 - 2 * (y * y + z * z), 2 * (x * y - w * z), 2 * (x * z + w * y)],
            [2 * (x * y + w * z), 1 - 2 * (x * x + z * z), 2 * (y * z - w * x)],
            [2 * (x * z - w * y), 2 * (y * z + w * x), 1 - 2 * (x * x + y * y)],
        ]
    )


def multiple_of_quaternion(R: Tensor) -> Tensor:
    """That row of 4qqᵀ which has the largest diagonal entry (Shepperd, 1978)."""
    xx, xy, xz, yx, yy, yz, zx, zy, zz = R.flatten(-2).unbind(-1)
    rows = [
        [1 + xx + yy + zz, zy - yz, xz - zx, yx - xy],
        [zy - yz, 1 + xx - yy - zz, xy + yx, xz + zx],
        [xz - zx, xy + yx, 1 - xx + yy - zz, yz + zy],
        [yx - xy, xz + zx, yz + zy, 1 - xx - yy + zz],
    ]

    def larger(a: int, b: int) -> tuple[Tensor, Tensor]:
        is_first = rows[a][a] >= rows[b][b]
        row = torch.stack(rows[a], -1).where(is_first[..., None], torch.stack(rows[b], -1))
        return rows[a][a].where(is_first, rows[b][b]), row

    (early, first), (late, second) = larger(0, 1), larger(2, 3)
    return first.where((early >= late)[..., None], second)


def translation_in_space(vector: Tensor, twist: Tensor) -> Tensor:
    """Where the origin goes as it turns by `vector`, at the velocity `twist` in its own frame."""
    square, turned = _squared(vector), cross(vector, twist)
    is_small, small, large = _split(square, _SHORT_ANGLE)
    defect = _series(_SINE_DEFECT, small).where(is_small, (1 - sin_ratio(large)) / large)
    return twist + sin_ratio(square / 4) ** 2 / 2 * turned + defect * cross(vector, turned)


def twist_in_space(vector: Tensor, translation: Tensor) -> Tensor:
    is_small, small, large = _split(_squared(vector), _SHORT_ANGLE)
    half, turned = large.sqrt() / 2, cross(vector, translation)
    defect = _series(_COTANGENT_DEFECT, small)
    defect = defect.where(is_small, (1 - half * half.cos() / half.sin()) / large)
    return translation - turned / 2 + defect * cross(vector, turned)


# In the plane. An angle has a last axis of length 1.


def matrix_of_angle(angle: Tensor) -> Tensor:
    cosine, sine = angle[..., 0].cos(), angle[..., 0].sin()
    return _as_matrix([[cosine, -sine], [sine, cosine]])


def angle_of_matrix(R: Tensor) -> Tensor:
    return torch.atan2(R[..., 1, :1] - R[..., 0, 1:], R[..., 0, :1] + R[..., 1, 1:])


def _quarter_turned(v: Tensor) -> Tensor:
    return torch.stack([-v[..., 1], v[..., 0]], -1)


def translation_in_plane(angle: Tensor, twist: Tensor) -> Tensor:
    sideways = angle / 2 * sin_ratio(angle * angle / 4) ** 2
    return sin_ratio(angle * angle) * twist + sideways * _quarter_turned(twist)


def twist_in_plane(angle: Tensor, translation: Tensor) -> Tensor:
    half = angle / 2
    return half.cos() / sin_ratio(half * half) * translation - half * _quarter_turned(translation)


def require_last_axes(owner: object, name: str, tensor: Tensor, *shape: int) -> None:
    if not isinstance(tensor, Tensor) or tensor.shape[tensor.ndim - len(shape) :] != shape:
        given = f"has shape {tuple(tensor.shape)}" if isinstance(tensor, Tensor) else "is no tensor"
        wanted = ", ".join(map(str, shape))
        raise ValueError(f"{name} of {owner} must have shape (..., {wanted}), but {given}.")
