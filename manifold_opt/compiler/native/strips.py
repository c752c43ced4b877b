"""Loops of different shapes that share one long vector axis, fused along it.

Gathering 3×3 matrices for each edge of a graph, multiplying them and scattering the result then
takes one pass over the edges, and all that lies between stays in registers.
"""

import itertools
import math
from collections.abc import Container, Iterator, Sequence
from typing import NamedTuple

from . import c
from .arguments import LANE, Arguments
from .arrays import Array, Buffer, round_up
from .fuse import Fused, Group
from .loops import LoopWriter, loop_kernel
from .steps import Bundle, Callback, Kernel, Transposition
from .target import host
from .transpositions import transposition_lines

_LEAST_LENGTH = 32
_MAX_ROWS = 64  # each is a stream through memory, and a processor follows only so many
_MAX_GROUPS = 32  # in one C function
_MAX_STRETCH = 200  # a longer one is an unrolled loop, whose kernels repeat only if they are small
_LARGE = 2**16  # bytes, which overflow the first cache


class _Axis(NamedTuple):
    length: int
    lane_bytes: int


class Strip(NamedTuple):
    groups: list[Group]


def join_strips(items: Sequence[Fused]) -> list[Fused | Strip]:
    """Nothing moves past a loop, a branch or a call of torch."""

    def may_move(item: Fused) -> bool:
        return isinstance(item, Group) and not isinstance(item.opaque, (Callback, Bundle))

    joined: list[Fused | Strip] = []
    for is_stretch, run in itertools.groupby(items, may_move):
        stretch = list(run)
        groups = [item for item in stretch if isinstance(item, Group)]
        joined += _reordered(groups) if is_stretch and len(groups) <= _MAX_STRETCH else stretch
    return joined


def _reordered(groups: list[Group]) -> Iterator[Group | Strip]:
    """The longest axis goes last, by when most of its loops are ready to run together."""
    axes = {group: axis for group in groups if (axis := _axis(group))}
    worthwhile = {axis for group, axis in axes.items() if _gains(group, axis)}
    axes = {group: axis for group, axis in axes.items() if axis in worthwhile}
    if not axes:
        yield from groups
        return
    waits = {g: [e for e in groups[:i] if _conflicts(e, g)] for i, g in enumerate(groups)}
    while waits:
        ready = (group for group, earlier in waits.items() if waits.keys().isdisjoint(earlier))
        strip = [first := min(ready, key=lambda group: axes.get(group, _Axis(0, 0)))]
        for group, earlier in waits.items() if first in axes else ():
            is_alike = group is not first and axes.get(group) == axes[first]
            if is_alike and len(strip) < _MAX_GROUPS:
                pending = [other for other in earlier if other in waits]
                if all(other in strip and _in_step(other, group) for other in pending):
                    strip.append(group)
        for group in strip:
            del waits[group]
        yield Strip(strip) if len(strip) > 1 else first


def _axis(group: Group) -> _Axis | None:
    if isinstance(group.opaque, Transposition):
        shape, lane_bytes = group.opaque.columns.shape, group.opaque.columns.dtype.itemsize
    else:
        shape, lane_bytes = group.loop or ((), 0)
    if not lane_bytes or shape[-1] < _LEAST_LENGTH or math.prod(shape[:-1]) > _MAX_ROWS:
        return None
    if not group.reads:  # a filling, as of the table that a strip will add into
        return None
    # A sum along the axis is carried from one vector to the next, in a single register.
    if len(shape) - 1 in group.reduced_axes and len(group.reduced_axes) < len(shape):
        return None
    return _Axis(shape[-1], lane_bytes)


def _gains(group: Group, axis: _Axis) -> bool:
    shape = group.loop[0] if group.loop else ()
    return not shape or len(shape) > 2 or math.prod(shape) * axis.lane_bytes >= _LARGE


def _conflicts(a: Group, b: Group) -> set[Buffer]:
    return a.writes.keys() & (b.reads.keys() | b.writes) | b.writes.keys() & a.reads


def _in_step(a: Group, b: Group) -> bool:
    """Whether `b` may work on a vector of its axis before `a` has gone on to the next."""
    return all(
        (_is_by_lanes(a, buffer) and _is_by_lanes(b, buffer))
        or (_adds_into(a, buffer) and _adds_into(b, buffer))
        for buffer in _conflicts(a, b)
    )


def _adds_into(group: Group, buffer: Buffer) -> bool:
    step = group.opaque
    return isinstance(step, Transposition) and step.op == "add" and step.rows.buffer is buffer


def _is_by_lanes(group: Group, buffer: Buffer) -> bool:
    """Whether trip n of the loop touches only entry n of the buffer's rows."""

    def is_aligned(array: Array) -> bool:
        pitch = round_up(array.shape[-1], host().lanes(array.dtype))
        starts = array.window.offset, *array.strides[:-1]
        return array.strides[-1] == 1 and not any(start % pitch for start in starts)

    if isinstance(group.opaque, Transposition) and group.opaque.rows.buffer is buffer:
        return False
    return all(map(is_aligned, (*group.reads.get(buffer, ()), *group.writes.get(buffer, ()))))


def work_of(group: Group, needed: Container[Buffer]) -> Kernel | Callback | Bundle | None:
    """None if it writes nothing that is `needed`."""
    if isinstance(group.opaque, Transposition):
        return strip_kernel(Strip([group]), needed, ()) if _is_of_use(group, needed) else None
    return group.opaque or loop_kernel(group, needed)


def strip_kernel(strip: Strip, needed: Container[Buffer], private: Container[Buffer]) -> Kernel:
    """`private` buffers are of use to nothing outside the strip."""
    length, lanes = _extent(strip.groups[0])
    local = {
        buffer
        for group in strip.groups
        for buffer in group.writes
        if buffer in private
        and buffer.size <= _MAX_ROWS * round_up(length, host().lanes(buffer.dtype))
        and all(_is_by_lanes(other, buffer) for other in strip.groups)
    }
    arguments, before, body, after, work = Arguments(local), [], [], [], 0
    for group in strip.groups:
        if not _is_of_use(group, needed):
            continue
        if isinstance(group.opaque, Transposition):
            lines = transposition_lines(group.opaque, arguments)
            work += group.opaque.columns.window.size
        else:
            writer = LoopWriter(group, needed, arguments)
            first, lines, last = writer.for_one_vector()
            before, after, work = before + first, after + last, work + writer.work
        body += ["{", *c.indent(lines), "}"]
    reads = [array for group in strip.groups for arrays in group.reads.values() for array in arrays]
    writes = [a for group in strip.groups for arrays in group.writes.values() for a in arrays]
    return arguments.kernel(
        [*before, *c.loop(LANE, length, body, lanes), *after], reads, writes, work
    )


def _is_of_use(group: Group, needed: Container[Buffer]) -> bool:
    return any(buffer in needed for buffer in group.writes)


def _extent(group: Group) -> tuple[int, int]:
    if isinstance(group.opaque, Transposition):
        return group.opaque.columns.shape[-1], host().lanes(group.opaque.columns.dtype)
    assert group.loop is not None
    return group.loop[0][-1], host().vector_bytes // group.loop[1]
