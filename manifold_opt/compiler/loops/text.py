"""The pieces of C that both renderers print."""

import functools
from collections.abc import Sequence

import torch

TYPES = {
    torch.float64: "f64",
    torch.float32: "f32",
    torch.int64: "i64",
    torch.int32: "i32",
    torch.bool: "u8",
}

# {t} is the operands' type, and {choose} a macro that selects by a mask.
_EXPRESSIONS = {
    "copy": "{0}",
    "add": "{0} + {1}",
    "sub": "{0} - {1}",
    "mul": "{0} * {1}",
    "div": "{0} / {1}",
    "neg": "-{0}",
    "eq": "{0} == {1}",
    "ne": "{0} != {1}",
    "lt": "{0} < {1}",
    "le": "{0} <= {1}",
    "logical_and": "{0} & {1}",
    "logical_or": "{0} | {1}",
    "logical_xor": "{0} ^ {1}",
    "logical_not": "{0} == 0",
    "bitwise_and": "{0} & {1}",
    "bitwise_or": "{0} | {1}",
    "bitwise_xor": "{0} ^ {1}",
    "bitwise_right_shift": "{0} >> {1}",
    "where": "{choose}({t}, {0}, {1}, {2})",
    # As in torch, a NaN on either side wins.
    "maximum": "{choose}({t}, ({0} > {1}) | ({0} != {0}), {0}, {1})",
    "minimum": "{choose}({t}, ({0} < {1}) | ({0} != {0}), {0}, {1})",
}
_INTEGER_ABS = "{choose}({t}, {0} < 0, -{0}, {0})"
_LIBM_NAMES = {"abs": "fabs", "round": "rint"}


def formula(op: str, dtype: torch.dtype) -> str | None:
    """The template of an op with a result of `dtype`, or None if the op is a function."""
    return _INTEGER_ABS if op == "abs" and not dtype.is_floating_point else _EXPRESSIONS.get(op)


def libm_name(op: str) -> str:
    return _LIBM_NAMES.get(op, op)


def address(pointer: str, indices: Sequence[str], strides: Sequence[int], extra: int = 0) -> str:
    return pointer + _offset(tuple(indices), tuple(strides), extra)


@functools.lru_cache(maxsize=4096)
def _offset(indices: tuple[str, ...], strides: tuple[int, ...], extra: int) -> str:
    terms = [i if s == 1 else f"{i} * {s}" for i, s in zip(indices, strides, strict=True) if s]
    return " + ".join(["", *terms, *[str(extra)] * bool(extra)])


def indent(lines: Sequence[str]) -> list[str]:
    return [f"  {line}" for line in lines]
