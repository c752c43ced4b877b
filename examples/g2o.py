"""Reads pose graphs from g2o files, with the weights of SE-Sync (Rosen et al., 2019)."""

from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from .text_files import Line, read_lines

# For each kind of edge: the dimension, the numbers in a motion, and the information matrix's rows.
_EDGES = {"EDGE_SE2": (2, 3, 3), "EDGE_SE3:QUAT": (3, 7, 6)}
_IGNORED = ("VERTEX_SE2", "VERTEX_SE3:QUAT", "FIX")  # A guess, and a choice of frame.


class PoseGraph(NamedTuple):
    """One entry for each edge: pose j as it was measured from pose i, and the weights of that."""

    i: Tensor
    j: Tensor
    rotations: Tensor
    translations: Tensor
    kappa: Tensor
    tau: Tensor

    @property
    def poses(self) -> int:
        return int(max(self.i.max(), self.j.max())) + 1

    @property
    def dimension(self) -> int:
        return self.translations.shape[1]


def read_g2o(path: Path) -> PoseGraph:
    """The poses that edges join are numbered from 0, in the order of their ids."""
    lines = [line for line in read_lines(path) if line.fields[0] not in _IGNORED]
    if not lines:
        raise ValueError(f"{path} has no line that begins with {' or '.join(_EDGES)}.")
    kind = lines[0].fields[0]
    if kind not in _EDGES:
        raise lines[0].error(f"should begin with {' or '.join(_EDGES)}")
    _require([line.fields[0] == kind for line in lines], lines, f"should begin with {kind}")

    d, width, size = _EDGES[kind]
    widths = [2, width, size * (size + 1) // 2]
    table = torch.tensor([line.numbers(sum(widths), skip=1) for line in lines], dtype=torch.float64)
    ids, motions, triangles = table.split(widths, 1)
    # Beyond 2⁵³ a float would merge neighbouring ids.
    are_ids = (ids == ids.round()) & (ids >= 0) & (ids < 2**53)
    _require(are_ids.all(1).tolist(), lines, "should name its poses by integers from 0 to 2⁵³")
    i, j = ids.unique(return_inverse=True)[1].T

    information = table.new_zeros(len(lines), size, size)
    rows, columns = torch.triu_indices(size, size)
    information[:, rows, columns] = information[:, columns, rows] = triangles
    blocks = information[:, :d, :d], information[:, d:, d:]
    for block in blocks:
        is_definite = torch.linalg.cholesky_ex(block).info == 0
        _require(is_definite.tolist(), lines, "should have positive definite information")
    shift_variance, turn_variance = (b.inverse().diagonal(0, 1, 2).sum(1) for b in blocks)

    if d == 2:
        rotations, kappa = _from_angles(motions[:, 2]), 1 / turn_variance
    else:
        lengths = motions[:, 3:].norm(dim=1)
        _require((lengths > 0).tolist(), lines, "should have a quaternion that is not zero")
        rotations, kappa = _from_quaternions(motions[:, 3:] / lengths[:, None]), 1.5 / turn_variance
    parts = i, j, rotations, motions[:, :d], kappa, d / shift_variance
    return PoseGraph(*(part.contiguous() for part in parts))


def _require(is_good: list[bool], lines: list[Line], complaint: str) -> None:
    if not all(is_good):
        raise lines[is_good.index(False)].error(complaint)


def _from_angles(angles: Tensor) -> Tensor:
    cos, sin = angles.cos(), angles.sin()
    return torch.stack([cos, -sin, sin, cos], 1).view(-1, 2, 2)


def _from_quaternions(quaternions: Tensor) -> Tensor:
    x, y, z, w = quaternions.T
    zero = torch.zeros_like(w)
    cross = torch.stack([zero, -z, y, z, zero, -x, -y, x, zero], 1).view(-1, 3, 3)
    return torch.eye(3) + 2 * (w[:, None, None] * cross + cross @ cross)
