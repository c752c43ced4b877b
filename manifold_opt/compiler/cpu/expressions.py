"""The C expression of each pointwise op, on scalars and on vectors.

A mask is 0 or 1 as a scalar, and 0 or -1 in the lanes of a vector.
"""

import functools
from collections.abc import Sequence

import torch

from ..loops.text import TYPES, formula, libm_name


@functools.cache
def type_name(dtype: torch.dtype, lane_bytes: int) -> str:
    if not lane_bytes:
        return TYPES[dtype]
    return f"i{8 * lane_bytes}v" if dtype == torch.bool else f"{TYPES[dtype]}v"


def expression(op: str, operands: Sequence[str], dtype: torch.dtype, lane_bytes: int) -> str:
    """`dtype` is the result's, and `lane_bytes` is 0 for scalars."""
    kind = type_name(dtype, lane_bytes)
    if op == "cast":
        return f"__builtin_convertvector({operands[0]}, {kind})" if lane_bytes else operands[0]
    if template := formula(op, dtype):
        text = template.format(*operands, t=kind, choose="BLEND" if lane_bytes else "CHOOSE")
        # Compilers differ in the integer type that they give to a comparison of vectors.
        return f"({kind})({text})" if dtype == torch.bool else text
    name = libm_name(op)  # libm's function, or one in real.h
    if lane_bytes:
        return f"{name}_{kind}({', '.join(operands)})"
    return f"__builtin_{name}{'f' * (dtype == torch.float32)}({', '.join(operands)})"
