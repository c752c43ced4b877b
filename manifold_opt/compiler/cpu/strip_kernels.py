"""A strip as one C function."""

from collections import Counter
from collections.abc import Container, Iterable, Sequence, Set
from dataclasses import replace

from ..loops.arrays import Array, Buffer, round_up
from ..loops.fuse import Group
from ..loops.nests import nest_of
from ..loops.steps import Bundle, Callback, Kernel, Statement, Transposition
from ..loops.target import Target
from ..windows import Window, whole
from . import c
from .arguments import LANE, KernelArguments
from .forms import printed_once
from .nests import LoopWriter, loop_kernels
from .parts import parts_for, with_sums
from .strips import MAX_ROWS, Strip, is_by_lanes, shape_of
from .transpositions import row_lines, transposition_lines

_WIDE = 6  # from here on, summing across a row's lanes is cheaper than transposing it


def work_of(
    target: Target, group: Group, needed: Container[Buffer]
) -> Sequence[Kernel | Callback | Bundle]:
    """Nothing if it writes nothing that is `needed`."""
    if isinstance(group.opaque, Transposition):
        return printed_once(_transposition_kernels, target, group, needed)
    return [group.opaque] if group.opaque else printed_once(loop_kernels, target, group, needed)


def _transposition_kernels(target: Target, group: Group, needed: Container[Buffer]) -> list[Kernel]:
    return strip_kernels(target, Strip([group]), needed, ())


def strip_kernels(
    target: Target, strip: Strip, needed: Container[Buffer], private: Container[Buffer]
) -> list[Kernel]:
    """`private` buffers are of use to nothing outside the strip."""
    groups = [group for group in strip.groups if any(buffer in needed for buffer in group.writes)]
    if not groups:
        return []
    length = shape_of(groups[0])[-1]
    local = {
        buffer
        for group in groups
        for buffer in group.writes
        if buffer in private
        and buffer.size <= MAX_ROWS * round_up(length, target.lanes(buffer.dtype))
        and all(is_by_lanes(target, other, buffer) for other in groups)
    }
    by_rows = _has_wide_rows(target, groups, local)
    arguments, work = KernelArguments(target, local, by_rows=by_rows), 0
    before: list[str] = []
    body: list[str] = []
    after: list[str] = []
    cycles, totals, additions = 0.0, dict[Array, str](), Counter[Buffer]()
    for group in groups:
        if isinstance(step := group.opaque, Transposition):
            lines = (row_lines if by_rows else transposition_lines)(step, arguments)
            lanes, work = target.lanes(step.columns.dtype), work + step.columns.window.size
            cycles += step.columns.window.size / 2 + 2 * length
            if step.op == "add":
                additions[step.rows.buffer] += length * step.rows.strides[0]
        else:
            nest = nest_of(_turned(group, local) if by_rows else group, needed)
            writer = LoopWriter(nest, arguments, 0 if by_rows else len(shape_of(group)) - 1)
            first, lines, last = writer.for_one_trip()
            before, after, work = before + first, after + last, work + writer.work
            lanes, cycles = writer.lanes, cycles + writer.cycles
            totals |= {x: op for x, op in writer.totals.items() if not any(x.strides)}
        body += ["{", *c.indent(lines), "}"]
    terms = additions.total() / sum(table.size for table in additions) if additions else None
    # Copies of a table cost one thread something too, which only a long pass repays.
    parts = parts_for(cycles / (4 if additions else 1), length // (2 * lanes), terms)
    sweep = c.loop(LANE, length, body, 1 if by_rows else lanes, parts=parts)
    lines = [c.FEW_PASSES, *before, *sweep, *after]
    reads, writes = _arrays(g.reads for g in groups), _arrays(g.writes for g in groups)
    tables = [Array(table, whole((table.size,))) for table in additions]
    return with_sums(target, arguments.kernel(lines, reads, writes, work, parts), totals, tables)


def _arrays(accesses: Iterable[dict[Buffer, list[Array]]]) -> list[Array]:
    return [array for access in accesses for arrays in access.values() for array in arrays]


def _has_wide_rows(target: Target, groups: Sequence[Group], local: Set[Buffer]) -> bool:
    """Whether to take one index at a time, with the vectors along the rows that it picks."""
    steps = [group.opaque for group in groups if isinstance(group.opaque, Transposition)]
    if not steps or not all(step.index and step.columns.buffer in local for step in steps):
        return False
    shape = steps[0].columns.shape
    if len(shape) != 2 or shape[0] < _WIDE or any(s.columns.shape != shape for s in steps):
        return False

    def is_simple(array: Array) -> bool:
        """Whether it is one number for each index, or all of a local matrix."""
        if array.buffer not in local:
            return len(array.shape) == 1 or 0 in array.strides
        pitch = round_up(shape[1], target.lanes(array.dtype))
        is_matrix = array.window == Window(shape, (pitch, 1))
        return array.buffer.size == pitch * (shape[0] if is_matrix else 1)

    accessed = _arrays(side for g in groups if g.loop for side in (g.reads, g.writes))
    arrays = [*accessed, *(step.columns for step in steps)]
    return all(shape_of(g) in (shape, shape[1:]) for g in groups) and all(map(is_simple, arrays))


def _turned(group: Group, local: Set[Buffer]) -> Group:
    def turn(array: Array) -> Array:
        if len(array.shape) == 1:
            return array
        window = array.window.permute([1, 0])
        if array.buffer in local and window.strides[1]:
            window = window._replace(strides=(1, 1))
        return Array(array.buffer, window)

    def turned(s: Statement) -> Group:
        operands = [turn(x) if isinstance(x, Array) else x for x in s.operands]
        lane_bytes, padded = s.lane_bytes * (len(s.shape) == 2), s.result.buffer in local
        result = turn(s.result)
        return Group(
            replace(s, operands=operands, result=result, padded=padded, lane_bytes=lane_bytes)
        )

    first, *others = map(turned, group.statements)
    for other in others:
        first.absorb(other)
    return first
