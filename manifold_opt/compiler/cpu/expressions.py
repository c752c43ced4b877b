"""The C expression of each pointwise op, on scalars and on vectors."""

from collections.abc import Sequence

import torch

from .c import TYPES

# {t} is the operands' type. A mask is 0 or 1 as a scalar, and 0 or -1 in a vector's lanes.
# An op that is not listed is a function of the same name: libm's, or one in real.h.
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


def type_name(dtype: torch.dtype, lane_bytes: int) -> str:
    if not lane_bytes:
        return TYPES[dtype]
    return f"i{8 * lane_bytes}v" if dtype == torch.bool else f"{TYPES[dtype]}v"


def expression(op: str, operands: Sequence[str], dtype: torch.dtype, lane_bytes: int) -> str:
    """`dtype` is the result's, and `lane_bytes` is 0 for scalars."""
    kind = type_name(dtype, lane_bytes)
    if op == "cast":
        return f"__builtin_convertvector({operands[0]}, {kind})" if lane_bytes else operands[0]
    template = _INTEGER_ABS if op == "abs" and not dtype.is_floating_point else _EXPRESSIONS.get(op)
    if template:
        text = template.format(*operands, t=kind, choose="BLEND" if lane_bytes else "CHOOSE")
        # Compilers differ in the integer type that they give to a comparison of vectors.
        return f"({kind})({text})" if dtype == torch.bool else text
    name = _LIBM_NAMES.get(op, op)
    if lane_bytes:
        return f"{name}_{kind}({', '.join(operands)})"
    return f"__builtin_{name}{'f' * (dtype == torch.float32)}({', '.join(operands)})"
