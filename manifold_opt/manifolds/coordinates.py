"""The parts from which the manifolds build `to_coordinates` and `from_coordinates`.

`GenericBasis` serves any manifold, and the rest serve the closed forms. Each map here keeps
lengths, takes leading axes, and reads no tensor's value.
"""

from __future__ import annotations

import math
from abc import ABC
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy
import torch
from torch import Tensor
from torch.nn.functional import pad

from ..helpers.stacks import repeated
from ..helpers.trees import Tree, leaves, map_leaves, unflatten
from .matrices import cholesky, diagonal_of, or_one, real_product
from .subclasses import is_built_in

if TYPE_CHECKING:
    from .manifold import Manifold

_ROOT_HALF = math.sqrt(0.5)
# Where a basis must jump, it does so at this number, on which no usual point lies. Else roundoff
# could give two calls at one point different bases.
_THRESHOLD = 1 / math.pi


def has_closed_basis(M: Manifold) -> bool:
    """Whether M's class has a closed form, and no subclass has changed what that rests on."""
    if not M._basis_rests_on.isdisjoint(vars(M)):
        return False
    for kind in type(M).__mro__:
        members = vars(kind)
        if "_in_closed_basis" in members:
            return kind.__base__ is not ABC  # `Manifold` itself only declares it
        is_made_complex = "has_complex_points" in members and not is_built_in(kind)
        if is_made_complex or not M._basis_rests_on.isdisjoint(members):
            break
    return False


def real_entries(tensor: Tensor, axes: int) -> Tensor:
    """The last `axes` axes as one. A complex entry gives its real and then its imaginary part."""
    if tensor.is_complex():
        tensor, axes = torch.stack([tensor.real, tensor.imag], -1), axes + 1
    return tensor.flatten(-axes) if axes else tensor[..., None]


def of_real_entries(entries: Tensor, shape: Sequence[int], is_complex: bool) -> Tensor:
    """The inverse of `real_entries`, for last axes of this shape."""
    if is_complex:
        entries = torch.complex(entries[..., 0::2], entries[..., 1::2])
    return entries.reshape((*entries.shape[:-1], *shape))


def end_to_end(parts: Sequence[Tensor]) -> Tensor:
    """Join along the last axis, and broadcast the others."""
    leading = numpy.broadcast_shapes(*(part.shape[:-1] for part in parts))
    return torch.cat([part.expand(*leading, part.shape[-1]) for part in parts], -1)


def _below_diagonal(matrix: Tensor) -> Tensor:
    return torch.cat([matrix[..., i, :i] for i in range(matrix.shape[-1])], -1)


def _lower_triangle(entries: Tensor, n: int) -> Tensor:
    return torch.stack(
        [pad(row, (0, n - i)) for i, row in enumerate(entries.split([*range(n)], -1))], -2
    )


def skew_coordinates(matrix: Tensor) -> Tensor:
    """√2 times the entries below the diagonal, row by row; for 3×3, √2 times the axis."""
    if matrix.is_complex():
        return torch.cat([skew_coordinates(matrix.real), symmetric_coordinates(matrix.imag)], -1)
    if matrix.shape[-1] != 3:
        return _below_diagonal(matrix - matrix.mT) * _ROOT_HALF
    axis = [matrix[..., i, j] - matrix[..., j, i] for i, j in ((2, 1), (0, 2), (1, 0))]
    return torch.stack(axis, -1) * _ROOT_HALF


def skew_matrix(coordinates: Tensor, n: int, is_complex: bool = False) -> Tensor:
    """The inverse of `skew_coordinates`."""
    if is_complex:
        real, imaginary = coordinates.split([n * (n - 1) // 2, n * (n + 1) // 2], -1)
        return torch.complex(skew_matrix(real, n), symmetric_matrix(imaginary, n))
    if n == 3:
        x, y, z = coordinates.unbind(-1)
        coordinates = torch.stack([z, -y, x], -1)
    lower = _lower_triangle(coordinates * _ROOT_HALF, n)
    return lower - lower.mT


def symmetric_coordinates(matrix: Tensor) -> Tensor:
    """The diagonal, and then √2 times the entries below it, row by row."""
    if matrix.is_complex():
        return torch.cat([symmetric_coordinates(matrix.real), skew_coordinates(matrix.imag)], -1)
    return torch.cat([diagonal_of(matrix), _below_diagonal(matrix + matrix.mT) * _ROOT_HALF], -1)


def symmetric_matrix(coordinates: Tensor, n: int, is_complex: bool = False) -> Tensor:
    """The inverse of `symmetric_coordinates`."""
    if is_complex:
        real, imaginary = coordinates.split([n * (n + 1) // 2, n * (n - 1) // 2], -1)
        return torch.complex(symmetric_matrix(real, n), skew_matrix(imaginary, n))
    lower = _lower_triangle(coordinates[..., n:] * _ROOT_HALF, n)
    return coordinates[..., :n].diag_embed() + lower + lower.mT


class Complement:
    """An orthonormal basis of what is orthogonal to the p columns of an n×p `frame`.

    It is the last n - p columns of Householder's Q, which is never formed.
    """

    def __init__(self, frame: Tensor) -> None:
        self._mirrors: list[tuple[Tensor, Tensor]] = []  # w and τ of each I - wwᴴ/τ
        for left in reversed(range(frame.shape[-1])):
            column = frame[..., :1]
            column = column * or_one(real_product(column, column).sum(-2, keepdim=True)).rsqrt()
            head = column[..., :1, :]
            sign = 1 - 2 * (head.real < -_THRESHOLD).to(head.real.dtype)
            self._mirrors.append(
                (torch.cat([head + sign, column[..., 1:, :]], -2), 1 + sign * head)
            )
            if left:
                frame = _mirrored(frame[..., 1:], *self._mirrors[-1])[..., 1:, :]

    def coordinates(self, columns: Tensor) -> Tensor:
        """From n rows to n - p."""
        for w, tau in self._mirrors:
            columns = _mirrored(columns, w, tau)[..., 1:, :]
        return columns

    def columns(self, coordinates: Tensor) -> Tensor:
        """From n - p rows to n."""
        for w, tau in reversed(self._mirrors):
            coordinates = _mirrored(pad(coordinates, (0, 0, 1, 0)), w, tau.conj())
        return coordinates

    def of_vector(self, vector: Tensor) -> Tensor:
        """`coordinates` for a single vector."""
        return self.coordinates(vector[..., None])[..., 0]

    def vector(self, coordinates: Tensor) -> Tensor:
        """The inverse of `of_vector`."""
        return self.columns(coordinates[..., None])[..., 0]


def _mirrored(columns: Tensor, w: Tensor, tau: Tensor) -> Tensor:
    return columns - w * ((w.conj() * columns).sum(-2, keepdim=True) / tau)


def coordinates_across(normal: Tensor, vector: Tensor) -> Tensor:
    """The n - 1 coordinates of a real vector that is orthogonal to `normal`."""
    return Complement(normal[..., None]).of_vector(vector)


def vector_across(normal: Tensor, coordinates: Tensor) -> Tensor:
    """The inverse of `coordinates_across`."""
    return Complement(normal[..., None]).vector(coordinates)


class GenericBasis:
    """Gram and Schmidt's method on the projected unit vectors, which costs their number cubed."""

    def __init__(self, M: Manifold, point: Tree) -> None:
        self._zero = zero = M.zero_vector(point)
        leading = M.inner_product(point, zero, zero).shape
        self._shapes = [leaf.shape[len(leading) :] for leaf in leaves(zero)]

        like = self._entries(zero)
        count = like.shape[-1]
        rows = torch.eye(count, dtype=like.dtype, device=like.device)
        rows = rows.view(count, *[1] * len(leading), count).expand(count, *like.shape)
        if M.dim < count:
            points = repeated(point, count)
            projected = M.projection(points, M.embedding(points, self._vector(rows)))
            rows = orthonormal_rows(self._entries(projected).movedim(0, -2), M.dim).movedim(-2, 0)
        self._rows = rows.movedim(0, -2)  # orthonormal in the entries, and not yet in the metric
        self._root = None
        if M.dim and not M.has_euclidean_metric:
            points, vectors = repeated(point, M.dim), self._vector(rows)
            gram = [M.inner_product(points, vectors, self._vector(r.expand_as(rows))) for r in rows]
            self._root = cholesky(torch.stack(gram).movedim((0, 1), (-2, -1)))

    def coordinates(self, vector: Tree) -> Tensor:
        row = self._entries(vector)[..., None, :] @ self._rows.mT
        return (row if self._root is None else row @ self._root)[..., 0, :]

    def vector(self, coordinates: Tensor) -> Tree:
        rows = self._rows
        if self._root is not None:
            rows = torch.linalg.solve_triangular(self._root, rows, upper=False)
        return self._vector((coordinates[..., None, :] @ rows)[..., 0, :])

    def _entries(self, vector: Tree) -> Tensor:
        parts = leaves(map_leaves(lambda zero, part: part.to(zero.dtype), self._zero, vector))
        return end_to_end([*map(real_entries, parts, map(len, self._shapes))])

    def _vector(self, entries: Tensor) -> Tree:
        kinds = [leaf.is_complex() for leaf in leaves(self._zero)]
        counts = [s.numel() * (1 + kind) for s, kind in zip(self._shapes, kinds, strict=True)]
        parts = map(of_real_entries, entries.split(counts, -1), self._shapes, kinds)
        return unflatten(self._zero, parts)


def orthonormal_rows(rows: Tensor, rank: int) -> Tensor:
    """A basis of their span. Each step takes the first row of which enough is left."""
    found, left = rows[..., :0, :], rows.square().sum(-1)[..., None, :]
    order = torch.arange(count := rows.shape[-2], device=rows.device)
    for _ in range(rank):
        is_long = left >= _THRESHOLD * left.amax(-1, keepdim=True)
        first = torch.where(is_long, order, count).amin(-1, keepdim=True)
        row = (order == first).to(rows.dtype) @ rows
        for _ in range(2 * bool(found.shape[-2])):  # the second pass removes the first's roundoff
            row = row - row @ found.mT @ found
        row = row * row.square().sum(-1, keepdim=True).rsqrt()
        found, left = torch.cat([found, row], -2), left - (row @ rows.mT).square()
    return found
