"""Checks of the numbers and choices that users pass."""

import math
import numbers
from collections.abc import Callable, Collection
from typing import Any

import torch

MAX_COUNT = 2**53  # settings travel as float64


def real(name: str, value: Any, wanted: str, holds: Callable[[float], bool]) -> float:
    is_scalar_tensor = isinstance(value, torch.Tensor) and value.numel() == 1
    if not (isinstance(value, numbers.Real) or is_scalar_tensor):
        raise TypeError(f"{name} must be a number, but is of type {type(value).__name__}.")
    number = float(value.item() if is_scalar_tensor else value)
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
