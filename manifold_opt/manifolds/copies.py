"""Which tangent coordinates belong to which copy in a stack.

checks/covariance.py passes a user's `blocks=`, and gets the numbers of those copies' coordinates.
For its errors it passes some coordinates, and gets words for the parts of x that they belong to.
"""

import math
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from ..helpers.trees import Tree, as_tensor, leaves, sequence_like, unflatten
from .blocks import splits_as_built
from .groups import SpecialEuclideanGroup
from .manifold import Manifold
from .power import Power
from .product import Product

_MAX_NAMED = 6


def coordinates_of_copies(M: Manifold, blocks: object) -> Tree:
    """A tree like `blocks`. Each leaf is None, or has the coordinates of a copy in each row."""
    return _chosen(_Part(M, torch.arange(M.dim, device="cpu")), blocks, "blocks")


def name_parts(M: Manifold, is_meant: Tensor) -> str:
    """The parts of x that have one of these coordinates, as in "x[0] (copies 3, 4) and x[1]"."""
    names = []
    for name, part in _named(_Part(M, is_meant.cpu()), "x"):
        copies = (rows := part.by_copy()).any(1).nonzero()[:, 0].tolist()
        listed = ", ".join(map(str, copies[:_MAX_NAMED]))
        if len(copies) > _MAX_NAMED:
            listed += f" and {len(copies) - _MAX_NAMED} more"
        if len(copies) == len(rows):
            names.append(f"all of {name}")
        elif copies:
            names.append(f"{name} at {'index' if len(copies) == 1 else 'indices'} {listed}")
    return ", and ".join(names)


class _Part:
    """A manifold, and a value for each of its coordinates: in rows, if its copies are known."""

    def __init__(self, M: Manifold, values: Tensor) -> None:
        self.manifold, self.factors = M, None
        if values.ndim == 1 and splits_as_built(M) and M._stack_shape:
            values = values.view(count := M._stack_shape[0], M.dim // count)
            M = M.manifold if isinstance(M, Power) else M
        self._values, self.is_stack = values, values.ndim == 2
        if isinstance(M, Product) and splits_as_built(M):
            parts = list(values.split([factor.dim for factor in M._factors], -1))
            if isinstance(M, SpecialEuclideanGroup) and not self.is_stack:
                count, self.is_stack = math.prod(M._rotations._stack_shape), True
                parts = [part.view(count, len(part) // count) for part in parts]
            self.factors = unflatten(M.manifolds, map(_Part, M._factors, parts))

    def by_copy(self) -> Tensor:
        if self.factors is None or self._values.ndim == 2:
            return torch.atleast_2d(self._values)
        parts = [factor.by_copy() for factor in leaves(self.factors)]
        if len({len(part) for part in parts}) > 1:
            raise _not_a_tree("blocks", self.manifold)
        return torch.cat(parts, 1)


def _named(tree: Tree, name: str) -> Iterator[tuple[str, _Part]]:
    if isinstance(tree, _Part) and tree.factors is None:
        yield name, tree
        return
    tree = tree.factors if isinstance(tree, _Part) else tree
    for key, branch in tree.items() if isinstance(tree, dict) else enumerate(tree):
        yield from _named(branch, f"{name}[{key!r}]")


def _chosen(tree: Tree, blocks: Any, name: str) -> Tree:
    """`tree` is a `_Part`, or a container of them."""
    if blocks is None or blocks is False:
        return None
    if isinstance(tree, _Part):
        means_copies = tree.is_stack if blocks is True else not _is_tree(blocks, tree.factors)
        if tree.factors is None or means_copies:
            rows = tree.by_copy()
            return rows[_indices(blocks, len(rows), name, tree.manifold)]
        tree = tree.factors
    if isinstance(tree, dict):
        blocks = dict.fromkeys(tree, True) if blocks is True else blocks
        if isinstance(blocks, Mapping) and blocks.keys() <= tree.keys():
            return {key: _chosen(tree[key], blocks[key], f"{name}[{key!r}]") for key in blocks}
    else:
        blocks = [True] * len(tree) if blocks is True else blocks
        if isinstance(blocks, (list, tuple)) and len(blocks) == len(tree):
            parts = [_chosen(tree[i], blocks[i], f"{name}[{i}]") for i in range(len(tree))]
            return sequence_like(tree, parts)
    raise _not_a_tree(name, unflatten(tree, [part.manifold for part in leaves(tree)]))


def _is_tree(blocks: object, factors: Tree) -> bool:
    """Whether it has an entry for each factor, and is no list of copies."""
    if not isinstance(blocks, (list, tuple)) or factors is None:
        return isinstance(blocks, Mapping)
    if all(isinstance(each, bool) for each in blocks):
        return len(blocks) == len(factors)
    return any((index := as_tensor(each)) is None or index.ndim for each in blocks)


def _not_a_tree(name: str, factors: object) -> ValueError:
    return ValueError(
        f"{name} must have the structure of {factors!r}, with a list of copies or None for each "
        "factor. One list serves for all only if they have the same number of copies."
    )


def _indices(given: Any, count: int, name: str, M: Manifold) -> Tensor:
    every = torch.arange(count, device="cpu")
    if given is True or isinstance(given, slice):
        return every if given is True else torch.tensor(range(count)[given]).to(every)
    indices = as_tensor(list(given) if isinstance(given, range) else given)
    if indices is not None and indices.shape == (0,):
        return every[:0]
    if indices is None or indices.ndim > 1 or indices.is_floating_point() or indices.is_complex():
        raise TypeError(f"{name} must be a list of integers, the copies of {M}, but is {given!r}.")
    if indices.dtype == torch.bool:
        if indices.shape != (count,):
            raise ValueError(f"As a mask, {name} needs one entry for each of {count} copies.")
        return every[indices.cpu()]
    indices = indices.to(every)
    if len(outside := indices[(indices < -count) | (indices >= count)]):
        raise ValueError(
            f"{name} has the index {outside[0]}, which is out of range: the copies of {M} are "
            f"numbered from 0 to {count - 1}."
        )
    return indices
