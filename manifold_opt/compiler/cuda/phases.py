"""A phase: code that a team of threads runs with no help from other threads."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from ..loops.arrays import Array, Buffer
from ..loops.steps import Bundle, Enter, If, Kernel, Statement, Step, While
from ..loops.target import Target

VISIBLE = -1
"""As `Buffer.parameter`: it has memory of its own on the device, which the host can reach."""

OVERRUN = 1
"""The code of a solve that a loop's cap has stopped. Check i, failing, has the code i + 2."""


@dataclass(eq=False, slots=True)
class Phase(Kernel):
    """Its lines know `rank`, and their arrays as `a0`, `a1` and so on."""

    teams: int = 0  # the blocks that it is spread over, or 0 if it is small enough for one team
    # For each of `reads` and `writes`, how entries are dealt to threads, if each has only one.
    owners: Sequence[Hashable | None] = ()
    is_scalar: bool = False
    ends_with_barrier: bool = False  # but for the storing of its totals

    def moved(self, move: Callable[[Array], Array]) -> "Phase":
        arrays, reads, writes = ([*map(move, xs)] for xs in (self.arrays, self.reads, self.writes))
        return replace(self, arrays=arrays, reads=reads, writes=writes)


class Access(NamedTuple):
    array: Array
    is_write: bool
    owners: Hashable | None = None


def accesses(step: Step) -> Iterator[Access]:
    """All that a printed step reads and writes, the steps inside it included."""
    if isinstance(step, (While, If)):
        yield Access(step.flag, False)
    elif isinstance(step, Phase) and step.owners:
        marked = [(a, False) for a in step.reads] + [(a, True) for a in step.writes]
        yield from (Access(*pair, owners) for pair, owners in zip(marked, step.owners, strict=True))
    else:
        assert not isinstance(step, (Statement, Enter))
        yield from (Access(array, False) for array in step.reads)
        yield from (Access(array, True) for array in step.writes)
    for inner in steps_inside(step):
        yield from accesses(inner)


def steps_inside(step: Step) -> Sequence[Step]:
    if isinstance(step, If):
        return step.body + step.otherwise
    if isinstance(step, While):
        return step.body
    return step.steps if isinstance(step, Bundle) else ()


def buffers_of(steps: Sequence[Step]) -> list[Buffer]:
    return list(dict.fromkeys(access.array.buffer for step in steps for access in accesses(step)))


def is_uniform(buffer: Buffer, target: Target) -> bool:
    """Whether each thread keeps a copy in a register, as all do of scalars within one kernel."""
    return target.teams == 1 and buffer.size == 1 and buffer.parameter is None
