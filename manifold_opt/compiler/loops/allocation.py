"""Places buffers in one workspace. Those that are never needed at the same time share memory."""

from collections import defaultdict
from collections.abc import Iterable, Sequence

from .arrays import Buffer, round_up

ALIGNMENT = 64


def allocate(
    uses: Sequence[Iterable[Buffer]], loops: Iterable[tuple[int, int]], lasting: Iterable[Buffer]
) -> tuple[dict[Buffer, int], int]:
    """Each buffer's first byte, and the size of the workspace.

    `uses` are the buffers of each instruction in order, and `loops` the first and last
    instruction of each loop, inner loops first. `lasting` buffers are never shared, and come
    first. Any other takes over the one most recently freed, which is likely still in cache.
    """
    events = sorted(
        (position, is_end, order, buffer)
        for order, (buffer, life) in enumerate(_lifetimes(uses, loops, lasting).items())
        for is_end, position in enumerate(life)
    )
    offsets: dict[Buffer, int] = {}
    # By dtype too: an integer left in a row's padding would be a slow, subnormal float.
    free: dict[object, list[int]] = defaultdict(list)
    used = 0
    for _, is_end, _, buffer in events:
        alike, size = free[buffer.size, buffer.dtype], buffer.size * buffer.dtype.itemsize
        if is_end:
            alike.append(offsets[buffer])
        elif alike:
            offsets[buffer] = alike.pop()
        else:
            offsets[buffer] = round_up(used, ALIGNMENT if size > 16 else 16)
            used = offsets[buffer] + size
    return offsets, round_up(used, ALIGNMENT)


def _lifetimes(
    uses: Sequence[Iterable[Buffer]], loops: Iterable[tuple[int, int]], lasting: Iterable[Buffer]
) -> dict[Buffer, list[int]]:
    """The first and last instruction during which each buffer must hold its value."""
    lives: dict[Buffer, list[int]] = {}
    for position, buffers in enumerate(uses):
        for buffer in buffers:
            if buffer.parameter is None:
                lives.setdefault(buffer, [position, position])[1] = position
    for head, end in loops:
        for life in lives.values():
            if life[0] < head <= life[1]:
                life[1] = max(life[1], end)
    always = {buffer: [0, len(uses)] for buffer in lasting}
    return always | lives | always
