"""Gathers statements into groups that share one loop."""

import itertools
from collections.abc import Iterable, Sequence, Set
from typing import TypeAlias

from ..windows import Shape
from .arrays import Array, Buffer, Pointer
from .steps import (
    Bundle,
    Callback,
    Enter,
    If,
    Kernel,
    Statement,
    Step,
    Transposition,
    While,
    Work,
    may_raise,
)

_MAX_STATEMENTS = 64  # the C compiler's time grows faster than the size of a function
_MAX_DISTANCE = 24  # how far back to look for a group to join, which keeps fusion linear
_NO_BUFFERS: frozenset[Buffer] = frozenset()


class Group:
    """Statements in order, or one step that fuses with nothing."""

    __slots__ = ("loop", "opaque", "read_anywhere", "reads", "reduced_axes", "statements", "writes")
    opaque: Transposition | Kernel | Callback | Bundle | None
    loop: tuple[Shape, int] | None  # with the width of its lanes
    reduced_axes: tuple[int, ...]
    reads: dict[Buffer, list[Array]]
    read_anywhere: frozenset[Buffer]  # through pointers

    def __init__(self, step: Work) -> None:
        self.read_anywhere = _NO_BUFFERS
        if not isinstance(step, Statement):
            self.opaque, self.loop, self.statements, self.reduced_axes = step, None, [], ()
            self.reads, self.writes = _by_buffer(step.reads), _by_buffer(step.writes)
            return
        result = step.result
        self.opaque, self.loop = None, (result.window.shape, step.lane_bytes)
        self.statements, self.reduced_axes = [step], step.reduced_axes
        self.reads, self.writes = {}, {result.buffer: [result]}
        for operand in step.operands:
            if type(operand) is Array:
                self.reads.setdefault(operand.buffer, []).append(operand)
            elif type(operand) is Pointer:
                self.reads.setdefault(operand.array.buffer, []).append(operand.array)
                self.read_anywhere |= {operand.array.buffer}

    def can_run_with(self, later: "Group") -> bool:
        if self.loop is None or self.loop != later.loop:
            return False
        if len(self.statements) + len(later.statements) > _MAX_STATEMENTS:
            return False
        if self.reduced_axes and later.reduced_axes and self.reduced_axes != later.reduced_axes:
            return False
        if self.read_anywhere or later.read_anywhere:
            if not self.read_anywhere.isdisjoint(later.writes):
                return False
            if not later.read_anywhere.isdisjoint(self.writes):
                return False
        if not self.loop[0]:
            return True  # no loop: the statements simply run in order
        is_smaller = len(self.statements) < len(later.statements)
        small, large = (self, later) if is_smaller else (later, self)
        for buffer in small.writes:
            is_hazard = buffer in large.reads or buffer in large.writes
            if is_hazard and not self._is_in_step(later, buffer):
                return False
        for buffer in small.reads:
            if buffer in large.writes and not self._is_in_step(later, buffer):
                return False
        return True

    def _is_in_step(self, other: "Group", buffer: Buffer) -> bool:
        """Whether each trip of the two loops has an entry of the buffer to itself."""
        arrays: list[Array] = []
        for accesses in (self.reads, self.writes, other.reads, other.writes):
            arrays += accesses.get(buffer, ())
        return arrays.count(arrays[0]) == len(arrays) and 0 not in arrays[0].window.strides

    def absorb(self, other: "Group", *, in_front: bool = False) -> None:
        at = 0 if in_front else len(self.statements)
        self.statements[at:at] = other.statements
        self.reduced_axes = self.reduced_axes or other.reduced_axes
        if other.read_anywhere:
            self.read_anywhere |= other.read_anywhere
        for mine, theirs in ((self.reads, other.reads), (self.writes, other.writes)):
            for buffer, arrays in theirs.items():
                mine.setdefault(buffer, []).extend(arrays)


Fused: TypeAlias = Group | While | If | Enter


def fuse(steps: Sequence[Step], state: Set[Buffer] = frozenset()) -> list[Fused]:
    """Fuse each stretch of steps between two loops or branches.

    No write to `state` moves ahead of a step that may raise.
    """
    fused: list[Fused] = []
    stretch: list[Group] = []
    for step in itertools.chain(steps, [None]):
        if isinstance(step, Work):
            stretch.append(Group(step))
            continue
        fused += _join_earlier_groups(_sink_to_first_use(stretch), state)
        fused += [step] if step else []
        stretch = []
    return fused


def loads(group: Group) -> list[Array]:
    """What the group reads from memory, and not from its own registers."""
    if group.opaque:
        return group.opaque.reads
    computed: set[Array] = set()
    loaded = []
    for statement in group.statements:
        for operand in statement.operands:
            if type(operand) is Array and operand not in computed:
                loaded.append(operand)
            elif type(operand) is Pointer:
                loaded.append(operand.array)
        computed.add(statement.result)
    return loaded


def _sink_to_first_use(groups: list[Group]) -> list[Group]:
    """Compute each value in the loop that first needs it, so that it stays in a register."""
    kept: list[Group] = []  # from last to first, so a larger index runs earlier
    next_use: dict[Buffer, int] = {}
    next_write: dict[Buffer, int] = {}
    for group in reversed(groups):
        index = _latest(next_use, group.writes, -1)
        may_sink = group.loop and index >= 0 and _latest(next_write, group.reads, -1) <= index
        if may_sink and group.can_run_with(kept[index]):
            kept[index].absorb(group, in_front=True)
        else:
            index = len(kept)
            kept.append(group)
        _note(group, index, next_use, next_write)
    return kept[::-1]


def _join_earlier_groups(groups: list[Group], state: Set[Buffer]) -> list[Group]:
    """Merge loops that touch the same memory, so that it is loaded once."""
    kept: list[Group] = []
    last_use: dict[Buffer, int] = {}
    last_write: dict[Buffer, int] = {}
    last_call = 0
    for group in groups:
        index = len(kept)
        if group.loop and kept:
            first = 0 if state.isdisjoint(group.writes) else last_call
            first = _latest(last_use, group.writes, _latest(last_write, group.reads, first))
            index = _group_to_join(kept, first, group)
        elif may_raise(group.opaque):
            last_call = index
        if index < len(kept):
            kept[index].absorb(group)
        else:
            kept.append(group)
        _note(group, index, last_use, last_write)
    return kept


def _group_to_join(kept: list[Group], first: int, group: Group) -> int:
    """Its index, which is at least `first`, or else the length of `kept`."""
    loop, end = group.loop, len(kept)
    for index in (first, *range(max(first + 1, end - _MAX_DISTANCE), end)):
        earlier = kept[index]
        if earlier.loop == loop and _related(earlier, group) and earlier.can_run_with(group):
            return index
    return end


def _latest(indices: dict[Buffer, int], buffers: Iterable[Buffer], least: int) -> int:
    for buffer in buffers:
        if (index := indices.get(buffer, least)) > least:
            least = index
    return least


def _note(group: Group, index: int, uses: dict[Buffer, int], writes: dict[Buffer, int]) -> None:
    """Keep the greatest index at which each buffer is used, and that at which it is written."""
    for buffer in group.reads:
        if uses.get(buffer, -1) < index:
            uses[buffer] = index
    for buffer in group.writes:
        if uses.get(buffer, -1) < index:
            uses[buffer] = index
        if writes.get(buffer, -1) < index:
            writes[buffer] = index


def _related(earlier: Group, later: Group) -> bool:
    for buffer in later.writes:
        if buffer.parameter is not None:
            # Alike results of a function keep loops of their own, which then share their code.
            return not earlier.writes.keys().isdisjoint(later.reads)
    if later.loop is not None and not later.loop[0]:
        return True
    reads = later.reads.keys()
    return not (reads.isdisjoint(earlier.reads.keys()) and reads.isdisjoint(earlier.writes.keys()))


def _by_buffer(arrays: Sequence[Array]) -> dict[Buffer, list[Array]]:
    grouped: dict[Buffer, list[Array]] = {}
    for array in arrays:
        grouped.setdefault(array.buffer, []).append(array)
    return grouped
