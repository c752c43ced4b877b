"""Reads and writes pose graphs as g2o files, in the plane or in space.

A file's information matrix weighs g2o's error: the translation, and then the angle or, in space,
the vector part of a quaternion, which is half the rotation vector to first order. `read_file`
converts it to weigh `SpecialEuclideanGroup.group_log`: it puts the rotation first, and in space it
halves the rotation's rows and columns. It also reorders quaternions from (x, y, z, w), and
normalises them. `write_file` converts back.
"""

from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

import manifold_opt as mo

from .text_files import Line, read_lines

Poses = tuple[Tensor, Tensor]
_QUATERNIONS, _PLANAR = mo.UnitQuaternions(), mo.SpecialOrthogonalGroup(2)


class _Format(NamedTuple):
    edge: str
    vertex: str
    width: int  # the numbers in a pose
    scales: list[float]  # of g2o's error, over the same entries of group_log


_FORMATS = {
    2: _Format("EDGE_SE2", "VERTEX_SE2", 3, [1, 1, 1]),
    3: _Format("EDGE_SE3:QUAT", "VERTEX_SE3:QUAT", 7, [1, 1, 1, 0.5, 0.5, 0.5]),
}
_DIMENSIONS = {form.edge: d for d, form in _FORMATS.items()}
_NOT_EDGES = {"FIX", *(form.vertex for form in _FORMATS.values())}


class PoseGraph(NamedTuple):
    """One entry for each edge: pose j as it was measured from pose i, and the weights of that.

    `kappa` and `tau` are the chordal cost's weights in SE-Sync (Rosen et al., 2019), which takes
    them from the information matrix as the file has it.
    """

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


class G2oFile(NamedTuple):
    """The poses that edges join are numbered from 0, in the order of their ids. Others follow."""

    graph: PoseGraph
    information: Tensor  # of each edge, for the coordinates of group_log
    ids: Tensor  # of each pose, in the file
    vertices: Poses  # NaN for a pose that has no VERTEX line
    fixed: Tensor  # whether a FIX line names the pose


def read_g2o(path: Path) -> PoseGraph:
    """Only the edges, as the chordal cost takes them."""
    return _edges(path, list(read_lines(path)))[0]


def read_file(path: Path) -> G2oFile:
    """All that the file holds."""
    lines = list(read_lines(path))
    graph, information, joined = _edges(path, lines)
    d, form = graph.dimension, _FORMATS[graph.dimension]
    _require_definite(information, [line for line in lines if line.fields[0] == form.edge])

    vertices = [line for line in lines if line.fields[0] not in (form.edge, "FIX")]
    named, motions = _table(vertices, form.vertex, 1, form.width)
    last = {name: row for row, name in enumerate(named[:, 0].tolist())}
    agrees = (motions == motions[[last[name] for name in named[:, 0].tolist()]]).all(1)
    _require(agrees.tolist(), vertices, "should not differ from a later line of the same id")
    ids = [*joined.tolist(), *sorted(last.keys() - joined.tolist())]
    rows = [last.get(name, -1) for name in ids]
    R, t = (
        torch.cat([part, part.new_full((1, *part.shape[1:]), torch.nan)])[rows]
        for part in _poses(motions, d, vertices)
    )

    known, held = set(ids), set()
    for line in (line for line in lines if line.fields[0] == "FIX"):
        names = set(line.numbers(max(len(line.fields) - 1, 1), skip=1))
        _require([names <= known], [line], "should name poses that the file has")
        held |= names
    fixed = torch.tensor([name in held for name in ids])
    return G2oFile(graph, information, torch.tensor(ids), (R, t), fixed)


def write_file(path: Path, file: G2oFile) -> None:
    """Write every digit. `kappa` and `tau` are not written: they follow from the information."""
    graph, ids = file.graph, file.ids
    d, form = graph.dimension, _FORMATS[graph.dimension]
    information = file.information.roll((d, d), (1, 2)) / _scales(d)
    triangles = information[:, *torch.triu_indices(*information.shape[1:])]
    edges = torch.cat([_numbers(graph.rotations, graph.translations), triangles], 1)
    has_vertex = ~file.vertices[1].isnan().all(1)
    tables = {
        form.vertex: (ids[has_vertex, None], _numbers(*file.vertices)[has_vertex]),
        "FIX": (ids[file.fixed, None], edges.new_zeros(int(file.fixed.sum()), 0)),
        form.edge: (torch.stack([ids[graph.i], ids[graph.j]], 1), edges),
    }
    lines = [
        " ".join(map(str, [kind, *names, *numbers])) + "\n"
        for kind, table in tables.items()
        for names, numbers in zip(*(part.tolist() for part in table), strict=True)
    ]
    path.write_text("".join(lines), encoding="utf-8")


def _edges(path: Path, lines: list[Line]) -> tuple[PoseGraph, Tensor, Tensor]:
    """The graph, its converted information matrices, and the ids of its poses."""
    lines = [line for line in lines if line.fields[0] not in _NOT_EDGES]
    if not lines:
        raise ValueError(f"{path} has no line that begins with {' or '.join(_DIMENSIONS)}.")
    if not (d := _DIMENSIONS.get(lines[0].fields[0])):
        raise lines[0].error(f"should begin with {' or '.join(_DIMENSIONS)}")
    form, size = _FORMATS[d], len(_FORMATS[d].scales)
    rows, columns = torch.triu_indices(size, size)
    ends, table = _table(lines, form.edge, 2, form.width + len(rows))
    ids, numbered = ends.unique(return_inverse=True)

    information = table.new_zeros(len(lines), size, size)
    information[:, rows, columns] = information[:, columns, rows] = table[:, form.width :]
    blocks = information[:, :d, :d], information[:, d:, d:]
    for block in blocks:
        _require_definite(block, lines)
    shift_variance, turn_variance = (b.inverse().diagonal(0, 1, 2).sum(1) for b in blocks)
    kappa, tau = (1 if d == 2 else 1.5) / turn_variance, d / shift_variance

    parts = *numbered.T, *_poses(table[:, : form.width], d, lines), kappa, tau
    graph = PoseGraph(*(part.contiguous() for part in parts))
    return graph, (information * _scales(d)).roll((-d, -d), (1, 2)), ids


def _table(lines: list[Line], kind: str, ids: int, width: int) -> tuple[Tensor, Tensor]:
    """The ids with which each line begins, and the numbers after them."""
    _require([line.fields[0] == kind for line in lines], lines, f"should begin with {kind}")
    table = torch.tensor([line.numbers(ids + width, skip=1) for line in lines], dtype=torch.float64)
    names, numbers = table.view(-1, ids + width).split([ids, width], 1)
    # Beyond 2⁵³ a float would merge neighbouring ids.
    are_ids = (names == names.round()) & (names >= 0) & (names < 2**53)
    _require(are_ids.all(1).tolist(), lines, "should name its poses by integers from 0 to 2⁵³")
    return names.long(), numbers


def _poses(numbers: Tensor, d: int, lines: list[Line]) -> Poses:
    shifts, turns = numbers[:, :d], numbers[:, d:]
    if d == 2:
        return _PLANAR.group_exp(turns), shifts
    lengths = turns.norm(dim=1)
    _require((lengths > 0).tolist(), lines, "should have a quaternion that is not zero")
    return _QUATERNIONS.to_matrix(turns.roll(1, 1) / lengths[:, None]), shifts


def _numbers(R: Tensor, t: Tensor) -> Tensor:
    """The inverse of `_poses`."""
    turns = _PLANAR.group_log(R) if t.shape[1] == 2 else _QUATERNIONS.from_matrix(R).roll(-1, 1)
    return torch.cat([t, turns], 1)


def _scales(d: int) -> Tensor:
    scales = torch.tensor(_FORMATS[d].scales, dtype=torch.float64)
    return scales.outer(scales)


def _require_definite(matrices: Tensor, lines: list[Line]) -> None:
    is_definite = torch.linalg.cholesky_ex(matrices).info == 0
    _require(is_definite.tolist(), lines, "should have positive definite information")


def _require(is_good: list[bool], lines: list[Line], complaint: str) -> None:
    if not all(is_good):
        raise lines[is_good.index(False)].error(complaint)
