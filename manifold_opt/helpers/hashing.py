"""Random numbers as a hash of a counter.

They are pure functions of an integer tensor, so they compile, are the same on every back end and
device, and resume with the solver's state. Solvers draw from them, and compiler/ir/draws.py builds
the same hash out of a program's values.
"""

import math
from typing import Protocol, Self, TypeVar

import torch
from torch import Tensor

from .control import while_loop
from .trees import Tree, leaves, unflatten

# SplitMix64 (Steele, Lea and Flood, 2014), with its constants as signed integers.
_GAMMA = 0x9E3779B97F4A7C15 - 2**64
_ROUNDS = (30, 0xBF58476D1CE4E5B9 - 2**64), (27, 0x94D049BB133111EB - 2**64), (31, 1)
_SHUFFLE_ROUNDS = 16  # an entry sits out all of them once in 65,000 times


class _Integers(Protocol):
    """An int64 tensor, or the compiler's `Term` for one."""

    def __mul__(self, other: int, /) -> Self: ...

    def bitwise_and(self, other: int, /) -> Self: ...

    def bitwise_xor(self, other: Self, /) -> Self: ...

    def bitwise_right_shift(self, other: int, /) -> Self: ...


Bits = TypeVar("Bits", bound=_Integers)


def hashed(counters: Bits) -> Bits:
    bits = counters * _GAMMA
    for count, multiplier in _ROUNDS:
        bits = bits.bitwise_xor(top_bits(bits, 64 - count)) * multiplier
    return bits


def top_bits(bits: Bits, count: int) -> Bits:
    # The shift copies the sign.
    return bits.bitwise_right_shift(64 - count).bitwise_and(2**count - 1)


def significant_bits(dtype: torch.dtype) -> int:
    """The most bits that a fraction may have to be exact in `dtype`, and so to stay below 1."""
    return 1 - round(math.log2(torch.finfo(dtype).eps))


def uniform_like(counter: Tensor, like: Tree) -> tuple[Tensor, Tree]:
    """The next counter, and a tree of numbers in [0, 1)."""
    parts = []
    for leaf in leaves(like):
        digits = significant_bits(leaf.dtype)
        bits = hashed(counter + torch.arange(leaf.numel(), device=leaf.device))
        parts.append((top_bits(bits, digits).to(leaf.dtype) * 2.0**-digits).reshape(leaf.shape))
        counter = counter + leaf.numel()
    return counter, unflatten(like, parts)


def normal_like(counter: Tensor, like: Tree) -> tuple[Tensor, Tree]:
    counter, (radii, angles) = uniform_like(counter, [leaves(like)] * 2)
    parts = (
        (-2 * torch.log1p(-radius)).sqrt() * torch.cos(2 * math.pi * angle)
        for radius, angle in zip(radii, angles, strict=True)
    )
    return counter, unflatten(like, parts)


def shuffled(positions: Tensor, total: int, keys: Tensor) -> Tensor:
    """Where the permutation of range(total) that each key stands for takes each position.

    This is the swap-or-not shuffle (Hoang, Morris and Rogaway, 2012), which needs no table.
    """

    def swap_or_not(state: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
        x, rounds = state
        key = hashed(keys * _SHUFFLE_ROUNDS + rounds)
        partner = torch.bitwise_right_shift(top_bits(key, 31) * total, 31) - x
        partner = torch.where(partner < 0, partner + total, partner)
        # Both members of a pair toss the same coin.
        return torch.where(hashed(key + torch.maximum(x, partner)) < 0, partner, x), rounds + 1

    start = positions, positions.new_zeros(())
    return while_loop(lambda state: state[1] < _SHUFFLE_ROUNDS, swap_or_not, start)[0]
