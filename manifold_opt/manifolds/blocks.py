"""`Blocks`: a manifold as many small independent blocks, in the basis of `to_coordinates`.

A block is one copy in a stack, one row of a Euclidean tensor, or a whole small factor. The sparse
linear solver finds which blocks each residual depends on, and works in their coordinates.
"""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ..helpers.trees import Tree, leaves, map_leaves, unflatten
from .coordinates import has_closed_basis
from .euclidean import Euclidean
from .flat import flattened
from .manifold import Manifold
from .power import Power
from .product import Product
from .real_view import RealView, joined, split
from .restricted import unrestricted
from .spheres import Oblique
from .subclasses import is_built_in

MAX_SIZE = 16
"""The most coordinates of one block."""

_PUBLIC = {"to_coordinates", "from_coordinates", "squared_component_norms"}


def splits_as_built(M: Manifold) -> bool:
    """Whether M's copies or factors, and their coordinates, are those of its built-in class."""
    theirs = [vars(M), *(vars(kind) for kind in type(M).__mro__ if not is_built_in(kind))]
    return has_closed_basis(M) and all(map(_PUBLIC.isdisjoint, theirs))


class FactorBasis(NamedTuple):
    point: Tree
    vectors: list[Tensor]  # for each tensor of a tangent vector; the first axis is the coordinate


class _Factor:
    """A manifold that is no `Product` or `Power`, inside powers of sizes `counts`."""

    def __init__(self, M: Manifold, counts: tuple[int, ...], point: Tree) -> None:
        self.manifold, self.counts, self._is_stack = M, counts, splits_as_built(M)
        self.is_flat = self._is_stack and isinstance(M, Euclidean) and not M.has_complex_points
        stack = M._stack_shape if self._is_stack else ()
        first = 0 if counts else 1  # a row lies along the first axis of the whole tensor
        if self.is_flat and math.prod(stack[first:]) <= MAX_SIZE:
            stack = stack[:first]
        self.copies, self.size = counts + stack, M.dim // math.prod(stack)
        self.point_ranks = [leaf.ndim for leaf in leaves(point)]

    def spread(self, by_block: Tensor, rank: int) -> Tensor:
        """Shaped to broadcast against a tensor of a point or vector that has `rank` axes."""
        if self._is_stack and isinstance(self.manifold, Oblique):
            return by_block.reshape(self.copies).unsqueeze(-2)
        return by_block.reshape(self.copies + (1,) * (rank - len(self.copies)))

    def basis(self, point: Tree) -> FactorBasis:
        M, like = self.manifold, leaves(point)[0]
        if self.is_flat:
            return FactorBasis(point, [])
        units = torch.eye(self.size, dtype=like.dtype.to_real(), device=like.device)
        units = units.view(self.size, *[1] * len(self.copies), self.size)
        # All copies share `units`, so a basis that is the same at each point stays that small.
        vectors = (M._from_closed_basis if self._is_stack else M.from_coordinates)(point, units)
        return FactorBasis(point, leaves(split(vectors)))

    def vector(self, basis: FactorBasis, coordinates: Tensor) -> list[Tensor]:
        if self.is_flat:
            return [coordinates.reshape(basis.point.shape)]
        columns = coordinates.reshape(*self.copies, self.size).unbind(-1)

        def combined(vectors: Tensor) -> Tensor:
            first, *rest = (
                self.spread(c, e.ndim) * e for c, e in zip(columns, vectors, strict=True)
            )
            return sum(rest, first)

        return [*map(combined, basis.vectors)]

    def means(self, values: Tensor, like: list[Tensor]) -> list[Tensor]:
        if self.is_flat:
            return [values.reshape(like[0].shape)]
        means = values.reshape(*self.copies, self.size).mean(-1)
        return [self.spread(means, leaf.ndim).expand_as(leaf).clone() for leaf in like]

    def repeated(self, means: list[Tensor]) -> Tensor:
        each = means[0]
        if not self.is_flat:
            each = each.reshape(*self.copies, -1).mean(-1, keepdim=True)
            each = each.expand(*self.copies, self.size)
        return each.reshape(*self.counts, -1)


def _factors(
    M: Manifold, x: Tree, counts: tuple[int, ...] = ()
) -> Iterator[tuple[Manifold, tuple[int, ...], Tree]]:
    if isinstance(M, Product) and splits_as_built(M):
        found: list[tuple[Manifold, Tree]] = []
        map_leaves(lambda *pair: found.append(pair), M.manifolds, x)
        for factor, part in found:
            yield from _factors(factor, part, counts)
    elif isinstance(M, Power) and splits_as_built(M):
        yield from _factors(M.manifold, x, (*counts, M.n))
    else:
        yield M, counts, x


def _cut(M: Manifold, values: Tensor) -> list[Tensor]:
    """From a number for each coordinate to those of each factor, after the axes of its powers."""
    if isinstance(M, Product) and splits_as_built(M):
        parts = values.split([factor.dim for factor in M._factors], -1)
        return [piece for pieces in map(_cut, M._factors, parts) for piece in pieces]
    if isinstance(M, Power) and splits_as_built(M):
        return _cut(M.manifold, values.unflatten(-1, (M.n, M.manifold.dim)))
    return [values]


def _uncut(M: Manifold, pieces: Iterator[Tensor]) -> Tensor:
    if isinstance(M, Product) and splits_as_built(M):
        return torch.cat([_uncut(factor, pieces) for factor in M._factors], -1)
    if isinstance(M, Power) and splits_as_built(M):
        return _uncut(M.manifold, pieces).flatten(-2)
    return next(pieces)


class Blocks:
    """Each block has consecutive coordinates. Points and vectors are real, as solvers have them."""

    def __init__(self, M: Manifold, x: Tree) -> None:
        self._manifold = M.complex if isinstance(M, RealView) else M
        self._factors = [_Factor(*each) for each in _factors(self._manifold, x)]

    @classmethod
    def of(cls, M: Manifold, x: Tree, *, may_be_open: bool = False) -> "Blocks | None":
        """None if `M` does not consist of small blocks, or if a solver must flatten it."""
        if not may_be_open and flattened(M) is not M:
            return None
        blocks = cls(unrestricted(M), x)
        return blocks if all(0 < each.size <= MAX_SIZE for each in blocks._factors) else None

    @property
    def sizes(self) -> Tensor:
        """The number of coordinates of each block."""
        return self._block_of_coordinates().bincount()[1:]

    @property
    def are_flat(self) -> list[bool]:
        """For each factor, whether it is Euclidean."""
        return [each.is_flat for each in self._factors]

    def numbers(self) -> list[Tensor]:
        """For each tensor of a point, the block of each entry. They count from 1."""
        parts = _cut(self._manifold, self._block_of_coordinates().int())
        return [
            factor.spread(part[..., :: factor.size].contiguous(), rank)
            for factor, part in zip(self._factors, parts, strict=True)
            for rank in factor.point_ranks
        ]

    def bases(self, x: Tree) -> list[FactorBasis]:
        points = (point for _, _, point in _factors(self._manifold, joined(x)))
        return [*map(_Factor.basis, self._factors, points)]

    def vector(self, bases: Sequence[FactorBasis], coordinates: Tensor, like: Tree) -> Tree:
        parts = map(_Factor.vector, self._factors, bases, _cut(self._manifold, coordinates))
        return unflatten(like, leaves([*parts]))

    def coordinates(self, bases: Sequence[FactorBasis], vector: Tree) -> Tensor:
        parts = zip(bases, _factors(self._manifold, joined(vector)), strict=True)
        return _uncut(self._manifold, (M.to_coordinates(b.point, v) for b, (M, _, v) in parts))

    def by_factor(self, values: Tensor) -> list[Tensor]:
        """From a number for each coordinate to a matrix for each factor, with a row a block.

        In a `Power` of a `Product` the blocks of the factors alternate, so a split will not do.
        """
        parts = zip(self._factors, _cut(self._manifold, values), strict=True)
        return [part.reshape(math.prod(factor.copies), factor.size) for factor, part in parts]

    def of_factors(self, matrices: Sequence[Tensor]) -> Tensor:
        """The inverse of `by_factor`."""
        parts = zip(self._factors, matrices, strict=True)
        return _uncut(
            self._manifold, (part.reshape(*each.counts, each.manifold.dim) for each, part in parts)
        )

    def units(self, sizes: Tensor) -> Tensor:
        """For each coordinate the largest size in its block, but for a Euclidean entry its own."""
        parts = zip(self._factors, self.by_factor(sizes), strict=True)
        return self.of_factors(
            [
                part if each.is_flat or not each.size else part.amax(1, True).expand_as(part)
                for each, part in parts
            ]
        )

    def means(self, values: Tensor, like: Tree) -> Tree:
        """From a number for each coordinate to the shapes of `squared_component_norms`."""
        parts = _cut(self._manifold, values), self._tensors(like)
        return unflatten(like, leaves([*map(_Factor.means, self._factors, *parts)]))

    def repeated(self, means: Tree) -> Tensor:
        """The inverse of `means`: from its shapes to a number for each coordinate."""
        return _uncut(self._manifold, map(_Factor.repeated, self._factors, self._tensors(means)))

    def _tensors(self, vector: Tree) -> list[list[Tensor]]:
        return [leaves(part) for _, _, part in _factors(self._manifold, vector)]

    def _block_of_coordinates(self) -> Tensor:
        starts = (
            (torch.arange(each.manifold.dim) % each.size == 0).expand(*each.counts, -1)
            for each in self._factors
        )
        return _uncut(self._manifold, starts).cumsum(0)
