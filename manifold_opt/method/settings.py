"""The numbers that configure a solve: the checks of their values, and their way into a program.

A solver checks each of its options with a function of this file, and keeps it as a `Setting`. The
driver packs all settings into one tensor, which the outer loop unpacks. So new values compile
nothing.
"""

import math
import numbers
import os
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy
import torch
from torch import Tensor

from ..helpers.precision import numbers_device
from ..helpers.trees import Tree, leaves, map_leaves
from ..manifolds import Manifold

MAX_COUNT = 2**53  # settings travel as float64
_TOO_MANY_COPIES = 10**7  # even of a single number, these take gigabytes and minutes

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
    values = [
        (leaf.double if is_double else leaf.single) if type(leaf) is ByDtype else leaf
        for leaf in leaves(settings)
        if type(leaf) in _DTYPES
    ]
    packed = torch.from_numpy(numpy.array(values, numpy.float64))  # sooner than torch.tensor
    return packed if like.is_cpu else packed.to(numbers_device(like.device))


def unpack(settings: Tree, packed: Tensor, like: Tensor) -> Tree:
    values = iter(packed.unbind())

    def as_tensor(leaf: Any) -> Any:
        if type(leaf) not in _DTYPES:
            return leaf
        return next(values).to(like.device, _DTYPES[type(leaf)] or like.dtype)

    return map_leaves(as_tensor, settings)


def structure(settings: Tree) -> Any:
    """Equal for settings that differ only in their numbers."""
    if isinstance(settings, tuple):
        return type(settings), *map(structure, settings)
    return _DTYPES.get(type(settings), settings)


def real(name: str, value: Any, wanted: str, holds: Callable[[float], bool]) -> float:
    if isinstance(value, (float, int, numbers.Real)):  # the first two spare a slow test
        number = float(value)
    elif isinstance(value, Tensor) and value.numel() == 1:
        number = float(value.item())
    else:
        raise TypeError(f"{name} must be a number, but is of type {type(value).__name__}.")
    if not holds(number):
        raise ValueError(f"{name} must be {wanted}, but is {value}.")
    return number


def positive(name: str, value: Any) -> float:
    return real(name, value, "positive and finite", lambda number: 0 < number < math.inf)


def fraction(name: str, value: Any, below: float = 1) -> float:
    return real(name, value, f"between 0 and {below}", lambda number: 0 < number < below)


def count(name: str, value: Any, least: int = 1) -> int:
    def holds(number: float) -> bool:
        return number >= least and (number.is_integer() or number == math.inf)

    return int(min(real(name, value, f"a whole number of at least {least}", holds), MAX_COUNT))


def not_negative(name: str, value: Any) -> float:
    return real(name, value, "at least 0", lambda number: number >= 0)


def below_one(name: str, value: Any) -> float:
    return real(name, value, "at least 0 and below 1", lambda number: 0 <= number < 1)


def one_of(name: str, value: Any, choices: Collection[str]) -> str:
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"{name} must be one of {tuple(choices)}, but is {value!r}.")
    return value


def copies(name: str, value: Any, M: Manifold, vectors: int, remedy: str, least: int = 1) -> int:
    """Checks an option that says how many sets of `vectors` points or vectors a solve holds."""
    number = count(name, value, least)
    size = 8 * number * vectors * max(M.dim, 1)  # float64 once, or float32 before and after a step
    if number >= _TOO_MANY_COPIES:
        excess = f"and must be below {_TOO_MANY_COPIES:,}"
    elif size > 2**30 and size > (memory := _memory()):
        excess = f"but this machine has {memory / 1e9:.3g} GB"
    else:
        return number
    raise ValueError(
        f"{name}={number:,} would take at least {size / 1e9:.3g} GB on {M}, {excess}. {remedy}"
    )


def _memory() -> float:
    """In bytes: that of the host, or of its largest GPU if that has more."""
    try:
        host = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    except (AttributeError, ValueError):  # the system does not tell
        return math.inf
    gpus = range(torch.cuda.device_count() if torch.cuda.is_initialized() else 0)
    return max([host, *(torch.cuda.get_device_properties(i).total_memory for i in gpus)])
