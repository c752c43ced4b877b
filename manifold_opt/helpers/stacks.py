"""Stacks: trees whose leaves share a first axis, such as the memory of L-BFGS.

Solvers read and write their rows by indices that are tensors, so the host never reads one.
"""

from typing import TypeVar

import torch
from torch import Tensor

from .trees import leaves, map_leaves

T = TypeVar("T")


def repeated(tree: T, count: int) -> T:
    return map_leaves(lambda leaf: leaf.expand(count, *leaf.shape), tree)


def positions(stack: object) -> Tensor:
    first = leaves(stack)[0]
    return torch.arange(len(first), device=first.device)


def row(stack: T, index: Tensor) -> T:
    # A loop's body also runs once before its test, to be recorded or captured.
    index = index.clamp(0, len(leaves(stack)[0]) - 1)[None]
    return map_leaves(lambda leaf: leaf.index_select(0, index)[0], stack)


def select_rows(mask: Tensor, if_true: T, if_false: T) -> T:
    """Take each row from `if_true` where `mask` holds. `if_true` may also be a single row."""
    return map_leaves(lambda b, a: torch.where(_along_rows(mask, b), a, b), if_false, if_true)


def with_row(stack: T, index: Tensor, new: T) -> T:
    return select_rows(positions(stack) == index, new, stack)


def scale_rows(factors: Tensor, stack: T) -> T:
    return map_leaves(lambda leaf: _along_rows(factors, leaf) * leaf, stack)


def first_index(mask: Tensor) -> Tensor:
    """The index of the first true entry, or the last index if none is true."""
    return torch.where(mask, positions(mask), len(mask) - 1).amin()


def _along_rows(values: Tensor, leaf: Tensor) -> Tensor:
    return values.reshape(-1, *[1] * (leaf.ndim - 1))
