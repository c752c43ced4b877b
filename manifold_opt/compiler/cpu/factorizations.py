"""Small Cholesky factorisations, triangular solves and symmetric eigenproblems."""

import torch

from ..ir.factorizations import is_for_jacobi
from ..ir.program import Node
from ..loops.arrays import Array, Literal, round_up
from ..loops.steps import Kernel
from . import c, panels
from .expressions import expression, type_name
from .parts import parts_for
from .schedule import VectorSchedule

_SMALL = 64
_WORTH_LANES = 4  # matrices. Alone, each is factorised without vectors.
_SMALL_ALONE = 16  # beyond it, LAPACK is sooner done with one eigenproblem than one lane is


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
        "j", f"{n} && !*info", [f"for (i64 i = j; i < {n}; i++) {{", *c.indent(column), "}"]
    )
    parts = parts_for(work := a.window.size * n, max(a.shape[:-2], default=1))
    lines = c.for_each_matrix(["*info = 0;", *sweep], parts, a=a, low=low, info=info)
    schedule.add(Kernel(lines, [a, low, info], [a, low], [low, info], work, parts=parts))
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
        *c.loop("j", n, [f"for (i64 i = j; i < {n}; i++) {{", *c.indent(column), "}"]),
        *c.loop("lane", lanes, ["info[m + lane] = failed[lane];"]),
    ]
    parts = parts_for(work := a.window.size * n // lanes, count // lanes)
    lines = [*c.pointers(a=a, low=low, info=info), *c.loop("m", count, stack, lanes, parts=parts)]
    schedule.add(Kernel(lines, [a, low, info], [a, low], [low, info], work, parts=parts))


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
    work = x.window.size * n
    of_batch = parts_for(work / lanes, max(shape[:-2], default=1))
    of_sides = parts_for(work / lanes, count // lanes)
    of_batch, of_sides = (of_batch, 1) if of_batch >= of_sides else (1, of_sides)
    sweep = c.loop("i", n, c.loop("j", round_up(count, lanes), substitute, lanes, parts=of_sides))
    lines = c.for_each_matrix(sweep, of_batch, t=t, x=x)
    schedule.add(Kernel(lines, [t, x], [t, x], [x], work, parts=of_batch * of_sides))
    return [solution]


def lower_eigh(schedule: VectorSchedule, node: Node, a: Array) -> list[Array] | None:
    *batch, n, _ = a.shape
    if not is_for_jacobi(node) or (n > _SMALL_ALONE and [1, *batch][-1] < _WORTH_LANES):
        return None
    values, vectors = (schedule.allocate(value.shape, a.dtype) for value in node.outputs)
    # Each trip takes the matrices of one vector, along the last axis of the batch.
    stacks, lanes = batch or [1], schedule.target.lanes(a.dtype)
    last, trips = len(stacks) - 1, [*stacks[:-1], -(-stacks[-1] // lanes)]
    arguments, firsts = list[str](), dict[str, Array]()
    for name, array in {"a": a, "values": values, "vectors": vectors}.items():
        window = (array if batch else array.with_axis(0)).window
        arguments += name, f"(const i64[]){{{c.lane_list(window.strides[last:])}}}"
        firsts[name] = Array(array.buffer, window.narrow(last, 0, trips[-1], lanes))
    left = f"{stacks[-1]} - n{last} * {lanes}"
    call = f"eigh_{c.TYPES[a.dtype]}v({n}, {left}, {', '.join(arguments)});"
    parts = parts_for(work := 4 * a.window.size * n, max(trips))
    lines = c.for_each_matrix([call], parts, **firsts)
    schedule.add(Kernel(lines, [a, values, vectors], [a], [values, vectors], work, parts=parts))
    return [values, vectors]
