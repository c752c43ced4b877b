"""Small Cholesky factorisations, triangular solves and symmetric eigenproblems."""

import torch

from ..ir.factorizations import is_for_jacobi
from ..ir.program import Node
from ..loops.arrays import Array, Literal, round_up
from ..loops.steps import Kernel
from . import c, panels
from .expressions import expression, type_name
from .schedule import VectorSchedule

_SMALL = 64
_WORTH_LANES = 4  # matrices. Alone, each is factorised without vectors.


def lower_cholesky(schedule: VectorSchedule, node: Node, a: Array) -> list[Array] | None:
    options, n = dict(node.attribute.kwargs), a.shape[-1]
    if panels.has_panels(node, a) and not any(options.values()):
        return panels.cholesky(schedule, node, a)
    if n > _SMALL or not a.window.size or options.get("check_errors"):
        return None
    is_stack = len(a.shape) == 3 and a.shape[0] >= _WORTH_LANES
    factor = schedule.allocate(a.shape, a.dtype, 0 if is_stack else None)
    info = schedule.allocate(a.shape[:-2], torch.int32)
    schedule.copy(Literal(0, a.dtype), factor)
    a, low = (a.transposed(), factor.transposed()) if options.get("upper") else (a, factor)
    if len(a.shape) == 3 and low.strides[0] == 1:
        _cholesky_by_lanes(schedule, a, low, info)
        return [factor, info]

    def entry(i: str, j: str) -> str:
        return f"*({c.address('low', (i, j), low.strides[-2:])})"

    column = [
        f"{c.TYPES[a.dtype]} rest = *({c.address('a', 'ij', a.strides[-2:])});",
        *c.loop("k", "j", [f"rest -= {entry('i', 'k')} * {entry('j', 'k')};"]),
        f"if (i > j) {entry('i', 'j')} = rest / {entry('j', 'j')};",
        f"else if (rest > 0) {entry('j', 'j')} = {expression('sqrt', ['rest'], a.dtype, 0)};",
        "else { *info = j + 1; break; }",
    ]
    sweep = c.loop(
        "j", f"{n} && !*info", [f"for (long i = j; i < {n}; i++) {{", *c.indent(column), "}"]
    )
    lines = c.for_each_matrix(["*info = 0;", *sweep], a=a, low=low, info=info)
    schedule.add(Kernel(lines, [a, low, info], [a, low], [low, info], a.window.size * n))
    return [factor, info]


def _cholesky_by_lanes(schedule: VectorSchedule, a: Array, low: Array, info: Array) -> None:
    """A stack of matrices, one in each lane. After a failure a lane's later columns are NaN."""
    if a.strides[0] != 1 or a.buffer.parameter is not None:
        a = schedule.contiguous_along(a, 0)
    (count, n, _), lanes = a.shape, schedule.target.lanes(a.dtype)
    kind, mask = type_name(a.dtype, a.dtype.itemsize), type_name(torch.bool, a.dtype.itemsize)

    def entry(i: str, j: str) -> str:
        return c.address("low", ("m", i, j), low.strides)

    column = [
        f"{kind} rest = {c.load(kind, c.address('a', 'mij', a.strides))};",
        *c.loop(
            "k",
            "j",
            [f"rest -= {c.load(kind, entry('i', 'k'))} * {c.load(kind, entry('j', 'k'))};"],
        ),
        f"if (i == j) failed |= ~({mask})(rest > 0) & ({mask})(failed == 0) & (i32)(j + 1);",
        f"if (i == j) root = sqrt_{kind}(rest);",
        c.store(kind, entry("i", "j"), "i == j ? root : rest / root"),
    ]
    stack = [
        f"{mask} failed = {{0}}; {kind} root;",
        *c.loop("j", n, [f"for (long i = j; i < {n}; i++) {{", *c.indent(column), "}"]),
        *c.loop("lane", lanes, ["info[m + lane] = failed[lane];"]),
    ]
    lines = [*c.pointers(a=a, low=low, info=info), *c.loop("m", count, stack, lanes)]
    schedule.add(Kernel(lines, [a, low, info], [a, low], [low, info], a.window.size * n // lanes))


def lower_triangular_solve(
    schedule: VectorSchedule, node: Node, triangle: Array, right_side: Array
) -> list[Array] | None:
    options, n, shape = dict(node.attribute.kwargs), triangle.shape[-1], node.outputs[0].shape
    if panels.has_panels(node, triangle):
        return panels.substitution(schedule, node, triangle, right_side)
    if n > _SMALL or 0 in shape or not triangle.dtype == right_side.dtype == node.outputs[0].dtype:
        return None
    left, upper = options.get("left", True), options["upper"]
    # Each lane substitutes for one right-hand side.
    count = shape[-1 if left else -2]
    solution = schedule.allocate(shape, triangle.dtype, (-1 if left else -2) if count > 1 else None)
    schedule.copy(right_side, solution)
    t, x = triangle.seen_as(triangle.window.expand((*shape[:-2], n, n))), solution
    if not left:
        t, x, upper = t.transposed(), x.transposed(), not upper
    lane_bytes, lanes = (x.dtype.itemsize, schedule.target.lanes(x.dtype)) if count > 1 else (0, 1)
    kind = type_name(x.dtype, lane_bytes)

    def row(i: str) -> str:
        return c.address("x", (i, "j"), x.strides[-2:])

    def entry(i: str, j: str) -> str:
        return f"*({c.address('t', (i, j), t.strides[-2:])})"

    i, k = (f"({n - 1} - i)", f"({n - 1} - k)") if upper else ("i", "k")
    substitute = [
        f"{kind} rest = {c.load(kind, row(i))};",
        *c.loop("k", "i", [f"rest -= {entry(i, k)} * {c.load(kind, row(k))};"]),
        c.store(kind, row(i), "rest" if options.get("unitriangular") else f"rest / {entry(i, i)}"),
    ]
    sweep = c.loop("i", n, c.loop("j", round_up(count, lanes), substitute, lanes))
    schedule.add(Kernel(c.for_each_matrix(sweep, t=t, x=x), [t, x], [t, x], [x], x.window.size * n))
    return [solution]


def lower_eigh(schedule: VectorSchedule, node: Node, a: Array) -> list[Array] | None:
    *batch, n, _ = a.shape
    if not is_for_jacobi(node):
        return None
    values, vectors = (schedule.allocate(value.shape, a.dtype) for value in node.outputs)
    indices, arguments = [f"n{axis}" for axis in range(len(batch) - 1)], []
    for name, array in {"a": a, "values": values, "vectors": vectors}.items():
        strides = array.strides if batch else (0, *array.strides)
        arguments.append(c.address(name, indices, strides[: len(indices)]))
        arguments.append(f"(const long[]){{{c.lane_list(strides[len(indices) :])}}}")
    lines = [f"eigh_{c.TYPES[a.dtype]}v({n}, {[1, *batch][-1]}, {', '.join(arguments)});"]
    for index, count in zip(indices, batch, strict=False):
        lines = c.loop(index, count, lines)
    lines = [*c.pointers(a=a, values=values, vectors=vectors), *lines]
    schedule.add(Kernel(lines, [a, values, vectors], [a], [values, vectors], 4 * a.window.size * n))
    return [values, vectors]
