"""The numbers in a tree of settings travel as one tensor, so that new values compile nothing."""

from dataclasses import dataclass
from typing import Any, TypeAlias

import torch
from torch import Tensor

from ..compiler import numbers_device
from ..helpers.trees import Tree, leaves, map_leaves

Setting: TypeAlias = Any
"""A Python number in a configured method. In `init` and `step` it is a scalar tensor."""


class Fixed(int):
    """A number that shapes the program, as strings and flags do, and so stays a Python number."""


@dataclass(frozen=True)
class ByDtype:
    """A setting whose default depends on the precision of the solve."""

    double: float
    single: float


_DTYPES: dict[type, torch.dtype | None] = {int: torch.int64, float: None, ByDtype: None}


def pack(settings: Tree, like: Tensor) -> Tensor:
    is_double = like.dtype == torch.float64
    numbers = [
        (leaf.double if is_double else leaf.single) if type(leaf) is ByDtype else leaf
        for leaf in leaves(settings)
        if type(leaf) in _DTYPES
    ]
    return torch.tensor(numbers, dtype=torch.float64, device=numbers_device(like.device))


def unpack(settings: Tree, packed: Tensor, like: Tensor) -> Tree:
    numbers = iter(packed.unbind())

    def as_tensor(leaf: Any) -> Any:
        if type(leaf) not in _DTYPES:
            return leaf
        return next(numbers).to(like.device, _DTYPES[type(leaf)] or like.dtype)

    return map_leaves(as_tensor, settings)


def structure(settings: Tree) -> Any:
    """Equal for settings that differ only in their numbers."""
    if isinstance(settings, tuple):
        return type(settings), *map(structure, settings)
    return _DTYPES.get(type(settings), settings)
