"""Trees whose leaves share a first axis, with indices that only the device knows."""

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
    """`if_true` may also be a single row."""
    return map_leaves(lambda b, a: torch.where(_along_rows(mask, b), a, b), if_false, if_true)


def with_row(stack: T, index: Tensor, new: T) -> T:
    return select_rows(positions(stack) == index, new, stack)


def scale_rows(factors: Tensor, stack: T) -> T:
    return map_leaves(lambda leaf: _along_rows(factors, leaf) * leaf, stack)


def first_index(mask: Tensor) -> Tensor:
    """Of a true entry, or else the last."""
    return torch.where(mask, positions(mask), len(mask) - 1).amin()


def _along_rows(values: Tensor, leaf: Tensor) -> Tensor:
    return values.reshape(-1, *[1] * (leaf.ndim - 1))
