"""Loops of different shapes that share one long vector axis, fused along it.

Gathering 3×3 matrices for each edge of a graph, multiplying them and scattering the result then
takes one pass over the edges, and all that lies between stays in registers.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ..loops.arrays import Array, Buffer, round_up
from ..loops.fuse import Fused, Group
from ..loops.steps import Bundle, Transposition, may_raise
from ..loops.target import Target
from ..windows import Shape

_LEAST_LENGTH = 32
MAX_ROWS = 64  # each is a stream through memory, and a processor follows only so many
_MAX_GROUPS = 32  # in one C function
_MAX_STRETCH = 200  # a longer one is an unrolled loop, whose kernels repeat only if they are small
_MANY_PIECES = 4
_ROUTINES_DOMINATE = 4  # times as many steps as all else
_LARGE = 2**16  # bytes, which overflow the first cache


class _VectorAxis(NamedTuple):
    length: int
    lane_bytes: int


class Strip(NamedTuple):
    groups: list[Group]


def join_strips(target: Target, items: Sequence[Fused], *, with_sums: bool) -> list[Fused | Strip]:
    """Nothing moves past a loop, a branch or a call of torch."""

    def may_move(item: Fused) -> bool:
        return isinstance(item, Group) and not may_raise(item.opaque)

    # Where routines do nearly all the work, strips of small arrays are not worth compiling.
    bundles = (x.opaque for x in items if isinstance(x, Group) and isinstance(x.opaque, Bundle))
    is_minor = sum(len(bundle.steps) for bundle in bundles) > _ROUTINES_DOMINATE * len(items)
    joined: list[Fused | Strip] = []
    for is_stretch, run in itertools.groupby(items, may_move):
        stretch = list(run)
        groups = [item for item in stretch if isinstance(item, Group)]
        joined += (
            _reordered(target, groups, with_sums, is_minor)
            if is_stretch and len(groups) <= _MAX_STRETCH
            else stretch
        )
    return joined


def _reordered(
    target: Target, groups: list[Group], with_sums: bool, is_minor: bool
) -> Iterator[Group | Strip]:
    """The longest axis goes last, by when most of its loops are ready to run together."""
    axes = {group: axis for group in groups if (axis := _axis(group, with_sums))}
    worthwhile = {axis for group, axis in axes.items() if _gains(group, axis, is_minor)}
    axes = {group: axis for group, axis in axes.items() if axis in worthwhile}
    if not axes:
        yield from groups
        return
    waits = {g: [e for e in groups[:i] if _conflicts(e, g)] for i, g in enumerate(groups)}
    while waits:
        ready = (group for group, earlier in waits.items() if waits.keys().isdisjoint(earlier))
        strip = [first := min(ready, key=lambda group: axes.get(group, _VectorAxis(0, 0)))]
        for group, earlier in waits.items() if first in axes else ():
            is_alike = group is not first and axes.get(group) == axes[first]
            if is_alike and len(strip) < _MAX_GROUPS:
                pending = [other for other in earlier if other in waits]
                if all(other in strip and _in_step(target, other, group) for other in pending):
                    strip.append(group)
        for group in strip:
            del waits[group]
        yield Strip(strip) if len(strip) > 1 else first


def shape_of(group: Group) -> Shape:
    """Of its loops."""
    if isinstance(group.opaque, Transposition):
        return group.opaque.columns.shape
    return group.loop[0] if group.loop else ()


def _axis(group: Group, with_sums: bool) -> _VectorAxis | None:
    shape, lane_bytes = shape_of(group), group.loop[1] if group.loop else 0
    if isinstance(group.opaque, Transposition):
        lane_bytes = group.opaque.columns.dtype.itemsize
    if not lane_bytes or shape[-1] < _LEAST_LENGTH or math.prod(shape[:-1]) > MAX_ROWS:
        return None
    if not group.reads:  # a filling, as of the table that a strip will add into
        return None
    if _moves_a_piece(group) or (
        len(shape) == 1 and any(b.parameter is not None for b in group.writes)
    ):
        return None
    # A sum along the axis is carried from one vector to the next, in a single register.
    is_total = with_sums and len(group.reduced_axes) == len(shape)
    if len(shape) - 1 in group.reduced_axes and not is_total:
        return None
    return _VectorAxis(shape[-1], lane_bytes)


def _moves_a_piece(group: Group) -> bool:
    """Between a parameter and a part of a stack. Alone, all such copies share one C function."""
    if len(group.reads) != 1 or len(group.writes) != 1 or len(group.statements) > 1:
        return False
    small, large = sorted((*group.reads, *group.writes), key=lambda buffer: buffer.size)
    is_piece = small.parameter is not None and large.size >= _MANY_PIECES * small.size
    return is_piece and small.size == math.prod(shape_of(group))


def _gains(group: Group, axis: _VectorAxis, is_minor: bool) -> bool:
    shape = shape_of(group)
    is_large = math.prod(shape) * axis.lane_bytes >= _LARGE
    return is_large or (not is_minor and (not group.loop or len(shape) > 2))


def _conflicts(a: Group, b: Group) -> set[Buffer]:
    return a.writes.keys() & (b.reads.keys() | b.writes) | b.writes.keys() & a.reads


def _in_step(target: Target, a: Group, b: Group) -> bool:
    """Whether `b` may work on a vector of its axis before `a` has gone on to the next."""
    return all(
        (is_by_lanes(target, a, buffer) and is_by_lanes(target, b, buffer))
        or (_adds_into(a, buffer) and _adds_into(b, buffer))
        for buffer in _conflicts(a, b)
    )


def _adds_into(group: Group, buffer: Buffer) -> bool:
    step = group.opaque
    return isinstance(step, Transposition) and step.op == "add" and step.rows.buffer is buffer


def is_by_lanes(target: Target, group: Group, buffer: Buffer) -> bool:
    """Whether trip n of the loop touches only entry n of the buffer's rows."""
    if buffer not in group.reads and buffer not in group.writes:
        return True

    def is_aligned(array: Array) -> bool:
        pitch = round_up(array.shape[-1], target.lanes(array.dtype))
        starts = array.window.offset, *array.strides[:-1]
        return array.strides[-1] == 1 and not any(start % pitch for start in starts)

    if isinstance(group.opaque, Transposition) and group.opaque.rows.buffer is buffer:
        return False
    return all(map(is_aligned, (*group.reads.get(buffer, ()), *group.writes.get(buffer, ()))))
