"""The minibatches of `batch_size=`, shuffled on the device.

A stochastic solver gets the indices of its next `Batch` from `Minibatches`, through the problem.
The oracle passes them to `take_samples`, which slices `args`.
"""

from typing import Any, NamedTuple

import numpy
import torch
from torch import Tensor

from ..helpers.arrays import is_scipy_sparse
from ..helpers.hashing import shuffled
from ..helpers.trees import Tree, leaves, map_leaves


class Batch(NamedTuple):
    indices: Tensor
    key: Tensor  # of the permutation of the epoch in which it begins
    offset: Tensor  # into that epoch


class Minibatches(NamedTuple):
    """Each epoch visits each sample once. A batch runs on into the next epoch, so none is short."""

    total: int
    size: int

    def first(self, seed: Tensor) -> Batch:
        return self._at(seed, torch.zeros_like(seed))

    def after(self, batch: Batch) -> Batch:
        return self._at(*self._wrapped(batch.key, batch.offset + self.size))

    def at_step(self, seed: Tensor, steps: Tensor) -> Batch:
        seen = steps * self.size
        return self._at(seed + seen // self.total, seen % self.total)

    def _at(self, key: Tensor, offset: Tensor) -> Batch:
        keys, positions = self._wrapped(key, offset + torch.arange(self.size, device=key.device))
        return Batch(shuffled(positions, self.total, keys), key, offset)

    def _wrapped(self, key: Tensor, position: Tensor) -> tuple[Tensor, Tensor]:
        beyond = position >= self.total
        return key + beyond, torch.where(beyond, position - self.total, position)


def count_samples(args: Tree) -> int:
    lengths = [len(leaf) for leaf in leaves(args) if _has_samples(leaf)]
    lengths = lengths or [leaf.shape[0] for leaf in leaves(args) if is_scipy_sparse(leaf)]
    if not lengths:
        raise ValueError(
            "batch_size slices the tensors in args, and there are none. Pass the data as in "
            "args=(X, y), and take it as in cost(x, X, y)."
        )
    if len(set(lengths)) > 1:
        raise ValueError(
            f"batch_size slices every tensor in args, but their lengths are {lengths}. "
            "Let the cost capture those that hold no samples."
        )
    return lengths[0]


def take_samples(args: Tree, indices: Tensor) -> Tree:
    def taken(leaf: Any) -> Any:
        if not _has_samples(leaf):
            return leaf
        if isinstance(leaf, Tensor):
            return leaf.index_select(0, indices.to(leaf.device))
        return leaf[indices.numpy(force=True)]

    return map_leaves(taken, args)


def _has_samples(leaf: Any) -> bool:
    return isinstance(leaf, (Tensor, numpy.ndarray)) and leaf.ndim > 0
