"""Matrix products. Small and sparse ones are statements, which fuse. Large ones are cuBLAS's."""

import math

from ..ir.evaluate import evaluator
from ..ir.program import Node, Value
from ..loops.arrays import Array, Pointer, Position
from ..loops.sparse import csr_addresses
from ..loops.steps import Callback
from ..windows import Window
from .schedule import ThreadSchedule

_LARGE = 2**23  # multiply-adds, which take a GPU about as long as a few launches do
ENTRIES_PER_ROW = 64
"""A guess, since the number of a sparse matrix's entries is no part of the compiled code."""
_SHORT, _MEDIUM = 16, 128  # lengths of a dot product


def lower_matmul(schedule: ThreadSchedule, node: Node, a: Array, b: Array) -> list[Array]:
    shape, inner, target = node.outputs[0].shape, a.shape[-1], schedule.target
    size = math.prod(shape)
    # cuBLAS gains by using each entry many times, or by tuning for a matrix beyond the cache.
    is_tiny = max(*shape[-2:], inner) <= _SHORT
    if target.teams > 1 and size * inner > _LARGE and not is_tiny:
        return [_by_cublas(schedule, node, a, b)]
    out = schedule.allocate(shape, a.dtype)
    fills_the_threads = size >= target.threads * (1 if target.teams == 1 else 64)
    if inner <= _SHORT or target.threads == 1 or (fills_the_threads and inner <= _MEDIUM):
        row, column = a.seen_as(a.window.narrow(-1, 0, 1)), b.seen_as(b.window.narrow(-2, 0, 1))
        op = f"dot<{inner}, {a.strides[-1]}, {b.strides[-2]}>"
        schedule.compute(op, [Pointer(row, inner), Pointer(column)], out)
    else:
        schedule.multiply_by_sums(a, b, out)
    return [out]


def _by_cublas(schedule: ThreadSchedule, node: Node, a: Array, b: Array) -> Array:
    """Operands and result lie as cuBLAS needs them, so that torch makes no copy on each trip."""

    def operand(x: Array) -> Array:
        (rows, columns), (down, across) = x.shape[-2:], x.strides[-2:]
        is_row_major = (across == 1 or columns == 1) and (down >= columns or rows == 1)
        is_column_major = (down == 1 or rows == 1) and (across >= rows or columns == 1)
        return x if is_row_major or is_column_major else schedule.row_major(x)

    shape = node.outputs[0].shape
    out = (schedule.allocate if len(shape) == 2 else schedule.allocate_row_major)(shape, a.dtype)
    multiply, factors = evaluator(node), [operand(a), operand(b)]
    schedule.add(Callback(node, lambda x, y, z: multiply(x, y, out=z), [*factors], [out], True))
    return out


def lower_sparse_matmul(
    schedule: ThreadSchedule, node: Node, matrix: Value, dense: Array
) -> list[Array] | None:
    if not dense.dtype.is_floating_point or not dense.window.size:
        return None
    csr, out = (
        csr_addresses(schedule, matrix),
        schedule.allocate(node.outputs[0].shape, dense.dtype),
    )
    row, column = Window(out.shape, (1, 0)), dense.seen_as(dense.window.narrow(0, 0, 1))
    operands = Pointer(csr.seen_as(Window((), ()))), Position(row), Pointer(column, ENTRIES_PER_ROW)
    schedule.compute(f"sparse_dot<{dense.strides[0]}>", operands, out)
    return [out]
