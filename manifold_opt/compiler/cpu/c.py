"""Pieces of C text that all kernels share."""

import math
from collections.abc import Sequence

import torch

from ..loops.arrays import Array, Literal
from ..loops.text import TYPES as TYPES
from ..loops.text import address as address
from ..loops.text import indent as indent

_FEW_TRIPS = 4
UNROLL = f"#pragma GCC unroll {_FEW_TRIPS}"
FEW_PASSES, FEWEST_PASSES = "// FEW_PASSES", "// FEWEST_PASSES"
"""Such a line in a kernel asks for the macro of that name in vectors.h."""


def pointers(**arrays: Array) -> list[str]:
    """Declare a kernel's arguments."""
    return [
        f"{TYPES[array.dtype]} *{name} = p[{position}];"
        for position, (name, array) in enumerate(arrays.items())
    ]


def literal(constant: Literal) -> str:
    value, dtype = constant
    if dtype == torch.bool:
        return "1" if value else "0"
    if not dtype.is_floating_point:
        return f"({TYPES[dtype]}){int(value) % 2**64}ULL"
    if math.isnan(value):
        text = '__builtin_nan("")'
    elif math.isinf(value):
        text = "-__builtin_inf()" if value < 0 else "__builtin_inf()"
    else:
        text = repr(float(value))
    return f"({TYPES[dtype]}){text}"


def loop(
    index: str,
    count: int | str,
    body: Sequence[str],
    step: int = 1,
    *,
    unroll: bool = False,
    parts: int = 1,
) -> list[str]:
    """With `unroll`, a loop of a few trips is written out. Of many `parts`, it runs only `part`."""
    if parts > 1:
        return [f"FOR_PART({index}, {count}, {step}, {parts}) {{", *indent(body), "}"]
    header = f"for (i64 {index} = 0; {index} < {count}; {index} += {step}) {{"
    is_short = unroll and isinstance(count, int) and count <= _FEW_TRIPS * step
    return [*[UNROLL] * is_short, header, *indent(body), "}"]


def tiles(index: str, count: int, size: int, body: Sequence[str], parts: int = 1) -> list[str]:
    """A loop over tiles. The last overlaps its neighbour, so that the edge needs no code."""
    if count % size == 0:
        return loop(index, count, body, size, parts=parts)
    last = count - size
    start = f"i64 {index} = {index}_ < {last} ? {index}_ : {last};"
    return loop(f"{index}_", count, [start, *body], size, parts=parts)


def for_each_matrix(body: Sequence[str], parts: int = 1, /, **arrays: Array) -> list[str]:
    """Declare the arguments, and run `body` with them at each matrix of a batch.

    `parts` divide its longest axis. The loops' indices are `n0`, `n1` and so on.
    """
    batch = next(iter(arrays.values())).shape[:-2]
    indices = [f"n{axis}" for axis in range(len(batch))]
    lines = []
    for position, (name, array) in enumerate(arrays.items()):
        kind = TYPES[array.dtype]
        start = address(f"({kind} *)p[{position}]", indices, array.strides[: len(batch)])
        lines.append(f"{kind} *{name} = {start};")
    lines += body
    for axis, count in reversed([*enumerate(batch)]):
        lines = loop(indices[axis], count, lines, parts=parts if axis == longest(batch) else 1)
    return lines


def longest(shape: Sequence[int]) -> int:
    return shape.index(max(shape))


def load(kind: str, at: str) -> str:
    return f"LOAD({kind}, {at})" if kind.endswith("v") else f"*({at})"


def store(kind: str, at: str, value: str) -> str:
    return f"STORE({kind}, {at}, {value});" if kind.endswith("v") else f"*({at}) = {value};"


def sums(vectors: list[str], kind: str, lanes: int) -> str:
    """A vector whose lane i is the sum of the lanes of vector i."""
    for power in range(lanes.bit_length() - 1):
        pairs = zip(vectors[::2], [*vectors[1::2], f"({kind}){{0}}"], strict=False)
        vectors = [f"add_lanes{1 << power}_{kind}({a}, {b})" for a, b in pairs]
    return vectors[0]


def sum_functions(bits: int, lanes: int) -> list[str]:
    """The rounds of `sums`. Each adds lanes that lie `apart`, those of a and of b in turn.

    Only the last moves anything between the halves of a vector, which is slow.
    """
    kind, functions = f"f{bits}v", []
    for apart in (1 << power for power in range(lanes.bit_length() - 1)):
        own = [lane + lanes * bool(lane & apart) for lane in range(lanes)]
        orders = own, [lane ^ apart for lane in own]
        total = " + ".join(f"SHUFFLE(i{bits}v, a, b, {lane_list(order)})" for order in orders)
        header = f"INLINE {kind} add_lanes{apart}_{kind}({kind} a, {kind} b)"
        functions.append(f"{header} {{ return {total}; }}")
    return functions


def lane_list(lanes: Sequence[int]) -> str:
    return ", ".join(map(str, lanes))
