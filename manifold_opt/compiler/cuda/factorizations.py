"""Cholesky factorisations, triangular solves and small symmetric eigenproblems."""

import math
from collections.abc import Sequence

import torch

from ..ir.factorizations import is_for_jacobi
from ..ir.program import Node
from ..loops.arrays import Array
from ..loops.text import TYPES, address
from ..windows import Window
from .nests import WARP, digits, strided_loop
from .phases import Phase
from .schedule import ThreadSchedule

_LARGE = 512  # beyond it one block, which is all that a matrix gets, would be far behind cuSOLVER
_TINY = 6  # up to it a matrix gives a warp's lanes too little to do


def lower_cholesky(schedule: ThreadSchedule, node: Node, a: Array) -> list[Array] | None:
    options, n = dict(node.attribute.kwargs), a.shape[-1]
    if n > _LARGE or not a.window.size or options.get("check_errors"):
        return None
    factor = schedule.allocate_in_memory(a.shape, a.dtype)
    info = schedule.allocate_in_memory(a.shape[:-2], torch.int32)
    a, low = (a.transposed(), factor.transposed()) if options.get("upper") else (a, factor)
    lanes = 1 if n <= _TINY else WARP if n <= 2 * WARP else schedule.target.threads
    status = info.with_axis(len(info.shape)).with_axis(len(info.shape))
    _for_each_matrix(schedule, "cholesky", lanes, [n], [a], [low, status])
    return [factor, info]


def lower_triangular_solve(
    schedule: ThreadSchedule, node: Node, triangle: Array, right_side: Array
) -> list[Array] | None:
    options, n, shape = dict(node.attribute.kwargs), triangle.shape[-1], node.outputs[0].shape
    if n > _LARGE or 0 in shape or not triangle.dtype == right_side.dtype == node.outputs[0].dtype:
        return None
    solution, upper = schedule.allocate_in_memory(shape, triangle.dtype), options["upper"]
    operands = [triangle, right_side]
    for position, is_batched in enumerate(node.attribute.is_batched):
        while is_batched and len(operands[position].shape) < len(shape):
            operands[position] = operands[position].with_axis(1)  # instances stay the first axis
    t, b, x = *operands, solution
    if not options.get("left", True):
        t, b, x, upper = t.transposed(), b.transposed(), x.transposed(), not upper
    # Each column of the right side is a matrix of its own.
    rank, columns = len(shape), (*shape[:-2], x.shape[-1])
    b, x = (y.seen_as(y.window.expand(x.shape)).transposed().with_axis(rank) for y in (b, x))
    t = t.with_axis(len(t.shape) - 2)
    t = t.seen_as(t.window.expand((*columns, n, n)))
    lanes = WARP if n > _TINY and math.prod(columns) < n else 1
    flags = [int(upper), int(options.get("unitriangular", False))]
    _for_each_matrix(schedule, "substitute", lanes, [n, *flags], [t, b], [x])
    return [solution]


def lower_eigh(schedule: ThreadSchedule, node: Node, a: Array) -> list[Array] | None:
    if not is_for_jacobi(node):
        return None
    n, values = a.shape[-1], schedule.allocate_in_memory(a.shape[:-1], a.dtype)
    *scratch, vectors = (schedule.allocate_in_memory(a.shape, a.dtype) for _ in range(3))
    outputs = [*scratch, values.with_axis(len(values.shape)), vectors]
    _for_each_matrix(schedule, "eigh", 1 if n <= _TINY else WARP, [n], [a], outputs)
    return [values, vectors]


def _for_each_matrix(
    schedule: ThreadSchedule,
    function: str,
    lanes: int,
    settings: Sequence[int],
    reads: list[Array],
    writes: list[Array],
) -> None:
    """Call a function of factorizations.cuh. The arrays are stacks of as many matrices."""
    target, arrays, batch = schedule.target, reads + writes, writes[0].shape[:-2]
    count, lanes = math.prod(batch), min(lanes, target.threads)
    teams = min(target.teams, -(-count * lanes // target.threads))
    indices = [f"({digit})" for digit in digits("(i64)matrix", batch)]
    arguments = [f"rank % {lanes}", *map(str, settings)]
    for position, array in enumerate(arrays):
        first = address(f"a{position}", indices, array.strides[:-2])
        arguments.append(f"Matrix<{TYPES[array.dtype]}>{{{first}, {_strides(array.window)}}}")
    call = [f"{function}<{lanes}>({', '.join(arguments)});"]
    lines = strided_loop("matrix", f"rank / {lanes}", count, teams * target.threads // lanes, call)
    work = count * settings[0] ** 3
    schedule.add(Phase(lines, arrays, reads, writes, work, teams=teams if teams > 1 else 0))


def _strides(window: Window) -> str:
    return ", ".join(map(str, window.strides[-2:]))
