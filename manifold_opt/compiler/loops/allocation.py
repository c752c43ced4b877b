"""Places buffers in one workspace. Those that are never needed at the same time share memory."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from .arrays import Buffer, round_up

ALIGNMENT = 64


class Callee(NamedTuple):
    """A subroutine, by the positions of instructions."""

    body: range
    sites: list[int]


def allocate(
    uses: Sequence[Iterable[Buffer]],
    loops: Sequence[tuple[int, int]],
    lasting: Iterable[Buffer],
    callees: Sequence[Callee] = (),
) -> tuple[dict[Buffer, int], int]:
    """Each buffer's first byte, and the size of the workspace.

    `uses` are the buffers of each instruction in order, and `loops` the first and last
    instruction of each loop, inner loops first. `lasting` buffers are never shared, and come
    first. Any other takes over the one most recently freed, which is likely still in cache.

    The bodies of `callees` come last. A site must use all that the body shares with other code.
    """
    end = callees[0].body.start if callees else len(uses)
    lives, workspace = _lifetimes(uses, range(end), loops, lasting), _Workspace()
    workspace.place(lives, busy=set())
    for body, sites in callees:
        waiting = (
            b for b, (first, last) in lives.items() if any(first <= s <= last for s in sites)
        )
        own = {b: life for b, life in _lifetimes(uses, body, loops, ()).items() if b not in lives}
        workspace.place(own, busy={workspace.offsets[buffer] for buffer in waiting})
    return workspace.offsets, round_up(workspace.size, ALIGNMENT)


class _Workspace:
    def __init__(self) -> None:
        self.offsets: dict[Buffer, int] = {}
        self.size = 0
        # By dtype too: an integer left in a row's padding would be a slow, subnormal float.
        self._slots: dict[object, list[int]] = defaultdict(list)

    def place(self, lives: dict[Buffer, list[int]], busy: set[int]) -> None:
        """Earlier buffers' memory is used again, but for the offsets that are `busy`."""
        events = sorted(
            (position, is_end, order, buffer)
            for order, (buffer, life) in enumerate(lives.items())
            for is_end, position in enumerate(life)
        )
        free = {kind: [at for at in slots if at not in busy] for kind, slots in self._slots.items()}
        for _, is_end, _, buffer in events:
            alike = free.setdefault(kind := (buffer.size, buffer.dtype), [])
            if is_end:
                alike.append(self.offsets[buffer])
            elif alike:
                self.offsets[buffer] = alike.pop()
            else:
                size = buffer.size * buffer.dtype.itemsize
                self.offsets[buffer] = at = round_up(self.size, ALIGNMENT if size > 16 else 16)
                self._slots[kind].append(at)
                self.size = at + size


def _lifetimes(
    uses: Sequence[Iterable[Buffer]],
    positions: range,
    loops: Sequence[tuple[int, int]],
    lasting: Iterable[Buffer],
) -> dict[Buffer, list[int]]:
    """The first and last instruction during which each buffer must hold its value."""
    lives: dict[Buffer, list[int]] = {}
    for position in positions:
        for buffer in uses[position]:
            if buffer.parameter is None:
                lives.setdefault(buffer, [position, position])[1] = position
    for head, end in loops:
        for life in lives.values():
            if life[0] < head <= life[1]:
                life[1] = max(life[1], end)
    always = {buffer: [0, len(uses)] for buffer in lasting}
    return always | lives | always
