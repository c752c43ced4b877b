"""The C text of a plan: its distinct kernels, and tables that say when to run which on what.

No function grows with the program, so the time in `cc` follows the number of distinct kernels.
"""

import functools
from pathlib import Path

from . import c
from .plan import Code, Plan
from .target import host

PAUSED, OUT_OF_FUEL = -1, -2
_FUEL = 10**8  # of `Kernel.work`, between chances for Python to handle a signal
_WORK_OF_A_CALL = 20


def c_source(plan: Plan) -> str:
    lines = [_prelude()]
    for kernel, number in plan.kernels.items():
        lines += [f"static void kernel{number}(void **p) {{", *c.indent(kernel), "}", ""]
    operands: list[str] = []
    instructions = []
    for instruction in plan.instructions:
        work = min(instruction.work + _WORK_OF_A_CALL, _FUEL // 2)
        fields = instruction.code.name, instruction.argument, len(operands), work
        instructions.append("{{{}, {}, {}, {}, {:d}}},".format(*fields, instruction.may_pause))
        for buffer, window in instruction.arrays if instruction.code is not Code.CALL else ():
            base = 0 if buffer.parameter is None else 1 + buffer.parameter
            offset = plan.offsets.get(buffer, 0) + window.offset * buffer.dtype.itemsize
            operands.append(f"{{{base}, {offset}}}")
    names = ", ".join(f"kernel{number}" for number in plan.kernels.values())
    lines += [
        f"enum {{ {', '.join(code.name for code in Code)} }};",
        f"enum {{ PAUSED = {PAUSED}, OUT_OF_FUEL = {OUT_OF_FUEL}, FUEL = {_FUEL} }};",
        f"enum {{ BASES = {1 + plan.parameter_count} }};",
        f"static void (*const kernels[])(void **) = {{{names}}};",
        f"static const struct {{ i64 base, offset; }} operands[] = {{{', '.join(operands)}}};",
        "struct instruction { int code, argument, operands, work, may_pause; };",
        "static const struct instruction program[] = {",
        *c.indent(instructions),
        "};",
        _header("machine.h"),
    ]
    return "\n".join(lines)


@functools.cache
def _prelude() -> str:
    lines = [f"#define VECTOR_BYTES {host().vector_bytes}", _header("vectors.h")]
    for bits, suffix in ((64, ""), (32, "##f")):
        lanes = 8 * host().vector_bytes // bits
        macros = {
            "BITS": bits,
            "S": f"f{bits}",
            "V": f"f{bits}v",
            "I": f"i{bits}v",
            "NAME(x)": f"x##_f{bits}v",
            "LIBM(x)": f"__builtin_##x{suffix}",
            "EVEN_LANES": c.lane_list(range(0, 2 * lanes, 2)),
            "ODD_LANES": c.lane_list(range(1, 2 * lanes, 2)),
        }
        lines.append(f"#define LANES_i{bits}v ((i{bits}v){{{c.lane_list(range(lanes))}}})")
        lines += [f"#define {name} {value}" for name, value in macros.items()]
        lines.append(_header("real.h"))
        lines += [f"#undef {name.removesuffix('(x)')}" for name in macros]
    return "\n".join(lines)


@functools.cache
def _header(name: str) -> str:
    return Path(__file__).with_name(name).read_text(encoding="ascii")
