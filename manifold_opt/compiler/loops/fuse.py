"""Gathers statements into groups that share one loop."""

import itertools
from collections import defaultdict
from collections.abc import Sequence, Set
from typing import TypeAlias

from .arrays import Array, Buffer
from .steps import Enter, If, Statement, Step, While, Work, may_raise

_MAX_STATEMENTS = 64  # the C compiler's time grows faster than the size of a function
_MAX_DISTANCE = 24  # how far back to look for a group to join, which keeps fusion linear


class Group:
    """Statements in order, or one step that fuses with nothing."""

    def __init__(self, step: Work) -> None:
        self.opaque = None if isinstance(step, Statement) else step
        self.statements = [step] if isinstance(step, Statement) else []
        self.reduced_axes = step.reduced_axes if isinstance(step, Statement) else ()
        self.loop = (step.shape, step.lane_bytes) if isinstance(step, Statement) else None
        pointers = step.pointers if isinstance(step, Statement) else []
        self.reads = _by_buffer(step.reads + pointers)
        self.read_anywhere = {array.buffer for array in pointers}
        self.writes = _by_buffer([step.result] if isinstance(step, Statement) else step.writes)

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
        hazards = self.writes.keys() & later.reads | later.writes.keys() & (
            self.reads | self.writes
        )
        for buffer in hazards:
            # Safe only if each trip of the loop has an entry of the buffer to itself.
            accesses = self.reads, self.writes, later.reads, later.writes
            array, *others = set().union(*(arrays.get(buffer, ()) for arrays in accesses))
            if others or 0 in array.strides:
                return False
        return True

    def absorb(self, other: "Group", *, in_front: bool = False) -> None:
        at = 0 if in_front else len(self.statements)
        self.statements[at:at] = other.statements
        self.reduced_axes = self.reduced_axes or other.reduced_axes
        self.read_anywhere |= other.read_anywhere
        for mine, theirs in ((self.reads, other.reads), (self.writes, other.writes)):
            for buffer, arrays in theirs.items():
                mine.setdefault(buffer, set()).update(arrays)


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
        loaded += [array for array in statement.reads if array not in computed]
        loaded += statement.pointers
        computed.add(statement.result)
    return loaded


def _sink_to_first_use(groups: list[Group]) -> list[Group]:
    """Compute each value in the loop that first needs it, so that it stays in a register."""
    kept: list[Group] = []  # from last to first, so a larger index runs earlier
    next_use: dict[Buffer, int] = {}
    next_write: dict[Buffer, int] = {}
    for group in reversed(groups):
        uses = [next_use.get(buffer, -1) for buffer in group.writes]
        index = max([-1, *uses])
        blocked = any(next_write.get(buffer, -1) > index for buffer in group.reads)
        if index >= 0 and not blocked and group.can_run_with(kept[index]):
            kept[index].absorb(group, in_front=True)
        else:
            index = len(kept)
            kept.append(group)
        for buffer in (*group.reads, *group.writes):
            next_use[buffer] = max(index, next_use.get(buffer, -1))
        for buffer in group.writes:
            next_write[buffer] = max(index, next_write.get(buffer, -1))
    return kept[::-1]


def _join_earlier_groups(groups: list[Group], state: Set[Buffer]) -> list[Group]:
    """Merge loops that touch the same memory, so that it is loaded once."""
    kept: list[Group] = []
    last_use: dict[Buffer, int] = defaultdict(int)
    last_write: dict[Buffer, int] = defaultdict(int)
    last_call = 0
    for group in groups:
        barriers = [last_write[b] for b in group.reads] + [last_use[b] for b in group.writes]
        first = max([0 if state.isdisjoint(group.writes) else last_call, *barriers])
        if may_raise(group.opaque):
            last_call = len(kept)
        nearby = range(max(first + 1, len(kept) - _MAX_DISTANCE), len(kept))
        for index in (*[first] * bool(kept), *nearby) if group.loop else ():
            earlier = kept[index]
            if (
                earlier.loop == group.loop
                and _related(earlier, group)
                and earlier.can_run_with(group)
            ):
                kept[index].absorb(group)
                break
        else:
            index = len(kept)
            kept.append(group)
        for buffer in (*group.reads, *group.writes):
            last_use[buffer] = max(index, last_use[buffer])
        for buffer in group.writes:
            last_write[buffer] = max(index, last_write[buffer])
    return kept


def _related(earlier: Group, later: Group) -> bool:
    if any(buffer.parameter is not None for buffer in later.writes):
        # Alike results of a function keep loops of their own, which then share their code.
        return not earlier.writes.keys().isdisjoint(later.reads)
    is_scalar = later.loop is not None and not later.loop[0]
    return is_scalar or any(b in earlier.reads or b in earlier.writes for b in later.reads)


def _by_buffer(arrays: Sequence[Array]) -> dict[Buffer, set[Array]]:
    grouped: dict[Buffer, set[Array]] = {}
    for array in arrays:
        grouped.setdefault(array.buffer, set()).add(array)
    return grouped
