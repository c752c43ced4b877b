"""A plan as C, which holds its distinct kernels, and as tables of when to run which on what.

The tables are data, so the time in `cc` follows the number of distinct kernels alone.
"""

import functools
from array import array

from ..loops.arrays import Array
from ..loops.target import Target
from . import c
from .families import definitions
from .plan import NativePlan, Opcode
from .toolchain import header, in_units
from .transpositions import transpose_functions

PAUSED, OUT_OF_FUEL = -1, -2
_FUEL = 10**8  # of `Kernel.work`, between chances for Python to handle a signal
_WORK_OF_A_CALL = 20


def c_source(plan: NativePlan) -> str:
    work = [0] * len(plan.kernels)
    for step in plan.instructions:
        if step.code is Opcode.KERNEL:
            work[step.argument] += step.work + _WORK_OF_A_CALL
    functions, table = definitions(plan.kernels, work, plan.strips & plan.cold)
    runner = [
        *table,
        f"enum {{ {', '.join(f'{code.name} = {code.value}' for code in Opcode)} }};",
        f"enum {{ PAUSED = {PAUSED}, OUT_OF_FUEL = {OUT_OF_FUEL}, FUEL = {_FUEL} }};",
        header("threads.h"),
        header("machine.h"),
    ]
    return _prelude(plan.target) + in_units([*functions, "\n".join(runner)])


def tables(plan: NativePlan) -> tuple["array[int]", "array[int]"]:
    """The instructions and their operands, as the structures of machine.h."""
    instructions: list[int] = []
    arrays: list[Array] = []
    for step in plan.instructions:
        work = min(step.work + _WORK_OF_A_CALL, _FUEL // 2)
        instructions += step.code, step.argument, len(arrays), work, step.may_pause, step.parts
        if step.code is not Opcode.CALL:
            arrays += step.arrays
    operands, offsets = [0] * (2 * len(arrays)), plan.offsets
    operands[0::2] = [0 if b.parameter is None else 1 + b.parameter for b, _ in arrays]
    operands[1::2] = [offsets.get(b, 0) + window.offset * b.dtype.itemsize for b, window in arrays]
    return array("q", instructions), array("q", operands)


@functools.cache
def _prelude(target: Target) -> str:
    lines = [f"#define VECTOR_BYTES {target.vector_bytes}", header("vectors.h")]
    for bits, suffix in ((64, ""), (32, "##f")):
        lanes = 8 * target.vector_bytes // bits
        macros = {
            "BITS": bits,
            "S": f"f{bits}",
            "V": f"f{bits}v",
            "I": f"i{bits}v",
            "NAME(x)": f"x##_f{bits}v",
            "LIBM(x)": f"__builtin_##x{suffix}",
            "LANE_NUMBERS": f"LANES_i{bits}v",
            "EVEN_LANES": c.lane_list(range(0, 2 * lanes, 2)),
            "ODD_LANES": c.lane_list(range(1, 2 * lanes, 2)),
        }
        lines.append(f"#define LANES_i{bits}v ((i{bits}v){{{c.lane_list(range(lanes))}}})")
        lines += [f"#define {name} {value}" for name, value in macros.items()]
        lines += header("real.h"), header("eigh.h"), header("thin.h")
        lines += transpose_functions(bits, lanes) + c.sum_functions(bits, lanes)
        lines += [f"#undef {name.removesuffix('(x)')}" for name in macros]
    return "\n".join(lines)
