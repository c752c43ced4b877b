"""`Blocks`: a manifold as many small independent blocks, each with an orthonormal tangent basis.

A block is one copy in a stack, or one row of a Euclidean tensor. The sparse linear solver finds
which blocks each residual depends on, and works in their coordinates.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ..helpers.trees import Tree, leaves, unflatten
from .euclidean import Euclidean
from .groups import SpecialOrthogonalGroup
from .manifold import Manifold
from .power import Power
from .product import Product
from .quaternions import UnitQuaternions
from .restricted import unrestricted
from .spheres import Sphere
from .stiefel import Stiefel
from .tensors import TensorManifold

MAX_ENTRIES = 16
"""In one block."""


class _Factor(NamedTuple):
    manifold: Manifold  # of one copy, or of a stack of them
    shape: tuple[int, ...]
    block: tuple[int, ...]  # the last axes of that
    size: int  # of a block's coordinates

    @property
    def copies(self) -> int:
        return math.prod(self.shape) // math.prod(self.block)

    def basis(self, x: Tensor) -> Tensor | None:
        """Its first axis runs over the coordinates of a block. None stands for the unit vectors."""
        M, entries = self.manifold, math.prod(self.block)
        if type(M) is Euclidean:
            return None
        units = torch.eye(entries, dtype=x.dtype, device=x.device)
        units = units.view(entries, *[1] * (x.ndim - len(self.block)), *self.block)
        if type(M) is SpecialOrthogonalGroup:
            n = self.block[0]
            above = torch.stack([units[i * n + j] for i in range(n) for j in range(i + 1, n)])
            return (above - above.mT) / math.sqrt(2)
        # Gram and Schmidt's method on the projected unit vectors, the longest first.
        axes, found = tuple(range(-len(self.block), 0)), []
        left = M.projection(x, units.expand(entries, *x.shape))
        order = torch.arange(entries, device=x.device).view(-1, *[1] * x.ndim)
        for _ in range(self.size):
            squares = left.square().sum(axes, keepdim=True)
            longest = squares.amax(0)
            first = order.where(squares == longest, entries).amin(0)
            found.append(left.where(order == first, 0).sum(0) / longest.sqrt())
            left = left - (left * found[-1]).sum(axes, keepdim=True) * found[-1]
        return torch.stack(found)


def _factor(M: Manifold, x: Tensor) -> _Factor | None:
    shape = tuple(x.shape)
    while type(M) is Power:
        M = M.manifold
    if type(M) is Euclidean:
        block = shape[1:] if math.prod(shape[1:]) <= MAX_ENTRIES else ()
        return _Factor(M, shape, block, math.prod(block))
    if type(M) not in (SpecialOrthogonalGroup, Stiefel, Sphere, UnitQuaternions):
        return None
    assert isinstance(M, TensorManifold)
    block = M.shape[-(M._rank or len(M.shape)) :]
    size = M.dim * math.prod(block) // math.prod(M.shape)
    return _Factor(M, shape, block, size) if size and math.prod(block) <= MAX_ENTRIES else None


def _manifolds(M: Manifold) -> list[Manifold]:
    """One for each tensor of a point."""
    if isinstance(M, Product):
        return [each for factor in leaves(M.manifolds) for each in _manifolds(factor)]
    return _manifolds(M.manifold) if type(M) is Power else [M]


class Blocks:
    def __init__(self, factors: Sequence[_Factor]) -> None:
        self._factors = factors

    @classmethod
    def of(cls, M: Manifold, x: Tree) -> "Blocks | None":
        """None if `M` does not consist of small blocks."""
        if len(manifolds := _manifolds(unrestricted(M))) != len(leaves(x)):
            return None
        factors = [*filter(None, map(_factor, manifolds, leaves(x)))]
        return cls(factors) if len(factors) == len(manifolds) else None

    @property
    def sizes(self) -> Tensor:
        """The number of coordinates of each block."""
        return torch.cat([torch.full((x.copies,), x.size) for x in self._factors])

    def numbers(self) -> list[Tensor]:
        """For each tensor of a point, the block of each entry. They count from 1."""
        counts = [x.copies for x in self._factors]
        parts = torch.arange(1, sum(counts) + 1, dtype=torch.int32).split(counts)
        return [_spread(part, x) for part, x in zip(parts, self._factors, strict=True)]

    def bases(self, x: Tree) -> list[Tensor | None]:
        return [*map(_Factor.basis, self._factors, leaves(x))]

    def vector(self, bases: Sequence[Tensor | None], coordinates: Tensor, like: Tree) -> Tree:
        found, parts = [], coordinates.split([x.copies * x.size for x in self._factors])
        for x, basis, part in zip(self._factors, bases, parts, strict=True):
            if basis is not None:
                columns = part.view(x.copies, x.size).unbind(1)
                part = sum(_spread(c, x) * e for c, e in zip(columns, basis, strict=True))
            found.append(part.reshape(x.shape))
        return unflatten(like, found)

    def coordinates(self, bases: Sequence[Tensor | None], vector: Tree) -> Tensor:
        parts = []
        for x, basis, part in zip(self._factors, bases, leaves(vector), strict=True):
            if basis is not None:
                part = (basis * part).sum(tuple(range(-len(x.block), 0))).movedim(0, -1)
            parts.append(part.reshape(-1))
        return torch.cat(parts)

    def means(self, values: Tensor, like: Tree) -> Tree:
        """From a number for each coordinate to the shapes of `squared_component_norms`."""
        parts = values.split([x.copies * x.size for x in self._factors])
        pairs = zip(parts, leaves(like), strict=True)
        return unflatten(like, [part.view(*x.shape, -1).mean(-1) for part, x in pairs])

    def repeated(self, means: Tree) -> Tensor:
        """From those shapes to a number for each coordinate."""
        pairs = zip(self._factors, leaves(means), strict=True)
        return torch.cat(
            [part.reshape(x.copies, -1).expand(-1, x.size).flatten() for x, part in pairs]
        )


def _spread(by_block: Tensor, factor: _Factor) -> Tensor:
    leading = factor.shape[: len(factor.shape) - len(factor.block)]
    return by_block.reshape((*leading, *[1] * len(factor.block)))
