"""Prints phases, loops and branches for one team of threads, with the barriers that they need."""

import functools
from collections.abc import Callable, Hashable, Iterator, Sequence
from pathlib import Path

from ..loops.arrays import Array, Buffer
from ..loops.steps import Bundle, If, Step, While
from ..loops.text import TYPES, indent
from .nests import combiners
from .phases import OVERRUN, Access, Phase, accesses

MAX_TRIPS = 2**22
"""The host cannot interrupt a kernel or a graph, so no loop may be endless."""


@functools.cache
def prelude() -> str:
    headers = (Path(__file__).with_name(f"{name}.cuh") for name in ("kernels", "factorizations"))
    return "\n".join([*(path.read_text(encoding="ascii") for path in headers), *combiners()])


class PointerArguments:
    """The pointers that a function takes, one for each place in memory."""

    def __init__(self) -> None:
        self.arrays: list[Array] = []
        self._names: dict[tuple[Buffer, int], str] = {}

    def pointer(self, array: Array) -> str:
        if (key := (array.buffer, array.window.offset)) not in self._names:
            self._names[key] = f"p{len(self.arrays)}"
            self.arrays.append(array)
        return self._names[key]

    @property
    def declarations(self) -> list[str]:
        return [f"{TYPES[array.dtype]} *p{number}" for number, array in enumerate(self.arrays)]


def bound(phase: Phase, pointer: Callable[[Array], str]) -> list[str]:
    """The phase in a scope of its own, which declares its arrays."""
    arrays = enumerate(phase.arrays)
    names = " ".join(f"{TYPES[array.dtype]} *a{at} = {pointer(array)};" for at, array in arrays)
    return ["{", *indent([names, *phase.lines]), "}"]


class TeamPrinter:
    """A barrier stands wherever a thread may touch what another has touched since the last one.

    The code around must declare `rank`, `stop`, and the label `stopped` that a failure jumps to.
    """

    def __init__(
        self,
        threads: int,
        pointer: Callable[[Array], str],
        memory: Callable[[Buffer], Hashable | None],
        *,
        calls_phases: bool = False,
    ) -> None:
        """`memory` is equal for buffers that share theirs, and None if a thread has its own.

        With `calls_phases` each loop nest is a function, and equal ones are compiled once.
        """
        self._calls_phases = calls_phases
        self._threads, self._pointer, self._memory = threads, pointer, memory
        self._pending: dict[Hashable, set[tuple[bool, Hashable | None]]] = {}
        self.routines: dict[tuple[str, ...], str] = {}  # their names, by parameters and body

    def lines(self, steps: Sequence[Step]) -> list[str]:
        return [line for step in steps for line in self._step(step)]

    def barrier(self) -> list[str]:
        self._pending = {}
        return [f"BARRIER({self._threads});"] * (self._threads > 1)

    def _step(self, step: Step) -> Iterator[str]:
        if isinstance(step, While):
            yield from self._loop(step)
        elif isinstance(step, If):
            yield from self._branch(step)
        elif isinstance(step, Bundle):
            yield from self._touch([access._replace(owners=None) for access in accesses(step)])
            yield self._invocation(step.steps)
        else:
            assert isinstance(step, Phase)
            yield from self._touch(list(accesses(step)))
            is_called = self._calls_phases and not step.is_scalar
            yield from [self._invocation([step])] if is_called else bound(step, self._pointer)
            if step.ends_with_barrier:
                self._pending = {}
                self._touch(
                    [Access(array, True) for array in step.writes if not any(array.strides)]
                )

    def _touch(self, touched: Sequence[Access]) -> list[str]:
        """Note the accesses, and give the barrier that must come before them, if any."""
        shared = [(at, a) for a in touched if (at := self._memory(a.array.buffer)) is not None]
        has_race = any(
            (is_write or access.is_write) and (owners is None or owners != access.owners)
            for at, access in shared
            for is_write, owners in self._pending.get(at, ())
        )
        lines = self.barrier() if has_race else []
        for at, access in shared:
            self._pending.setdefault(at, set()).add((access.is_write, access.owners))
        return lines

    def _settled(self) -> list[str]:
        return self.barrier() if self._pending else []

    def _loop(self, loop: While) -> Iterator[str]:
        yield from self._settled()
        flag = [Access(loop.flag, False)]
        self._touch(flag)
        yield "#pragma unroll 1"
        yield f"for (int trips = 0; *({self._pointer(loop.flag)}); trips++) {{"
        yield f"  if (trips == {MAX_TRIPS}) {{ stop = {OVERRUN}; goto stopped; }}"
        yield from indent([*self.lines(loop.body), *self._settled()])
        yield "}"
        self._touch(flag)

    def _branch(self, branch: If) -> Iterator[str]:
        yield from self._touch([Access(branch.flag, False)])
        before = {at: set(touches) for at, touches in self._pending.items()}
        yield f"if (*({self._pointer(branch.flag)})) {{"
        yield from indent(self.lines(branch.body))
        after, self._pending = self._pending, before
        yield "} else {"
        yield from indent(self.lines(branch.otherwise))
        yield "}"
        for at, touches in after.items():
            self._pending.setdefault(at, set()).update(touches)

    def _invocation(self, steps: Sequence[Step]) -> str:
        """Equal routines are one function, so that a long loop in Python is compiled once."""
        arguments = PointerArguments()
        body = TeamPrinter(self._threads, arguments.pointer, self._memory).lines(steps)
        text = (", ".join(["u32 rank", *arguments.declarations]), *body)
        name = self.routines.setdefault(text, f"routine{len(self.routines)}")
        return f"{name}({', '.join(['rank', *map(self._pointer, arguments.arrays)])});"
