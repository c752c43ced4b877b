"""Packs the phases of a graph into as few kernels as their dependencies allow, and prints those.

A kernel runs large phases that do not depend on one another, each on blocks of its own. The block
that ends last then runs the kernel's tail: the sums of partial totals, scalar work and other small
phases, and the setting of the graph's conditions. So scalars cost no launch.
"""

from collections import defaultdict
from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from ..loops.arrays import Array, Buffer
from ..loops.steps import Bundle, Callback, Step
from ..loops.text import TYPES, indent
from . import teams
from .phases import OVERRUN, Phase, accesses, steps_inside
from .teams import PointerArguments, TeamPrinter, bound

THREADS = 256
_MAX_POINTERS = 400  # a kernel's arguments must fit in 4 KiB
_MAX_PHASES = 48  # the compiler's time grows faster than the size of a kernel


class Condition(NamedTuple):
    """Tells a conditional node of the graph whether to run its body."""

    node: object  # names the conditional node
    flag: Array
    wanted: bool = True
    trips: Array | None = None  # counts those of a loop
    is_entry: bool = True  # or else it follows a trip


@dataclass(eq=False)
class Launch:
    head: list[Phase] = field(default_factory=list)  # scalars that each thread works out first
    spread: list[Phase] = field(default_factory=list)
    tail: list[Step] = field(default_factory=list)
    conditions: list[Condition] = field(default_factory=list)
    places: set[tuple[Buffer, int]] = field(default_factory=set)

    @property
    def blocks(self) -> int:
        return max(1, sum(phase.teams for phase in self.spread))

    def take(self, step: Step, part: list[Step] | list[Phase]) -> bool:
        """Add the step to one of its parts, unless the kernel is full."""
        places = self.places | _places(step)
        is_full = len(places) > _MAX_POINTERS or len(self.spread + self.tail) >= _MAX_PHASES
        if self.places and is_full:
            return False
        self.places = places
        part.append(step)  # type: ignore[arg-type]
        return True


def _places(step: Step) -> set[tuple[Buffer, int]]:
    return {(access.array.buffer, access.array.window.offset) for access in accesses(step)}


def is_small(step: Step) -> bool:
    """Whether one block can run it, with the loops and branches inside."""
    if isinstance(step, (Phase, Callback, Bundle)):
        return isinstance(step, Phase) and not step.teams
    return all(map(is_small, steps_inside(step))) and len(_places(step)) <= _MAX_POINTERS


def packed(steps: Sequence[Step], state: Container[Buffer]) -> list[Launch | Step]:
    """Kernels, between the calls and the large loops and branches, which keep their order."""
    order, small = _Order(steps, state), set(filter(is_small, steps))
    items: list[Launch | Step] = []
    while order.ready:
        apart = order.take(lambda step: not isinstance(step, Phase) and step not in small, limit=1)
        items += apart or [_next_launch(order, small)]
    return items


def _next_launch(order: "_Order", small: Container[Step]) -> Launch:
    launch = Launch()
    leading = order.take(lambda step: _can_lead(step) and launch.take(step, launch.tail))
    head = [step for step in leading if isinstance(step, Phase)]
    in_use = {array.buffer for phase in head for array in phase.reads}  # until the tail is done

    def may_spread(step: Step) -> bool:
        if not isinstance(step, Phase) or step in small:
            return False
        return in_use.isdisjoint(array.buffer for array in step.writes)

    order.take(lambda step: may_spread(step) and launch.take(step, launch.spread))
    wanted = {array.buffer for phase in launch.spread for array in phase.reads}
    launch.head = [p for p in head if any(array.buffer in wanted for array in p.writes)]
    while order.take(lambda step: step in small and launch.take(step, launch.tail)):
        pass
    return launch


def _can_lead(step: Step) -> bool:
    """Whether it is scalar work that every thread can repeat in registers."""
    if not (isinstance(step, Phase) and step.is_scalar) or step.may_raise:
        return False
    written = {array.buffer for array in step.writes}
    is_pure = written.isdisjoint(array.buffer for array in step.reads)
    return is_pure and all(buffer.size == 1 for buffer in written)


class _Order:
    """Which steps may run next. No write to the state moves ahead of a step that may raise."""

    def __init__(self, steps: Sequence[Step], state: Container[Buffer]) -> None:
        self._position = {step: position for position, step in enumerate(steps)}
        self._waits: dict[Step, int] = {}
        self._later: dict[Step, list[Step]] = defaultdict(list)
        writer: dict[Buffer, Step] = {}
        readers: dict[Buffer, list[Step]] = defaultdict(list)
        last_effect: Step | None = None
        for step in steps:
            touched = list(accesses(step))
            written = {access.array.buffer for access in touched if access.is_write}
            read = {access.array.buffer for access in touched}
            earlier = {writer.get(buffer) for buffer in read}
            earlier.update(*(readers.pop(buffer, ()) for buffer in written))
            has_effect = not isinstance(step, Phase) or step.may_raise
            if has_effect or any(buffer in state for buffer in written):
                earlier.add(last_effect)
            last_effect = step if has_effect else last_effect
            writer.update(dict.fromkeys(written, step))
            for buffer in read - written:
                readers[buffer].append(step)
            self._waits[step] = len(earlier - {None})
            for other in earlier:
                self._later[other].append(step) if other else None
        self.ready = [step for step in steps if not self._waits[step]]

    def take(self, accept: Callable[[Step], bool], limit: int | None = None) -> list[Step]:
        """Those of the steps that are ready now which `accept` takes."""
        taken, left = list[Step](), list[Step]()
        for step in self.ready:
            (taken if len(taken) != limit and accept(step) else left).append(step)
        for later in (later for step in taken for later in self._later[step]):
            self._waits[later] -= 1
            left += [later] * (not self._waits[later])
        self.ready = sorted(left, key=self._position.__getitem__)
        return taken


def print_launch(launch: Launch) -> tuple[tuple[str, ...], list[Array]]:
    """The kernel's parameters and then its lines, and the arrays that it takes.

    It takes `halt` and `arrived` first, then those arrays, and then a handle for each condition.
    """
    arguments = PointerArguments()
    own = {a.buffer: f"own{n}" for n, a in enumerate(a for p in launch.head for a in p.writes)}

    def pointer(array: Array) -> str:
        return own.get(array.buffer) or arguments.pointer(array)

    spread = [f"{TYPES[buffer.dtype]} {name}[1];" for buffer, name in own.items()]
    for phase in launch.head:
        spread += ["{", "  const u32 rank = 0;", *indent(bound(phase, pointer)), "}"]
    first = 0
    for phase in launch.spread:
        spread += [
            f"{'else ' * bool(first)}if (blockIdx.x < {first + phase.teams}) {{",
            f"  const u32 rank = (blockIdx.x - {first}) * {THREADS} + threadIdx.x;",
            *indent(bound(phase, pointer)),
            "}",
        ]
        first += phase.teams
    # After a failure the kernels that are left change nothing, and end every loop.
    lines = ["i64 stop = *halt;", *(["if (!stop) {", *indent(spread), "}"] if first else [])]
    if launch.tail or launch.conditions:
        printer = TeamPrinter(THREADS, arguments.pointer, lambda buffer: buffer)
        conditions = [
            line
            for number, condition in enumerate(launch.conditions)
            for line in _setting(condition, f"handle{number}", arguments.pointer)
        ]
        lines += ["if (!is_last_block(arrived)) return;"] * bool(first)
        lines += ["const u32 rank = threadIdx.x;", "if (stop) goto stopped;"]
        lines += [*printer.lines(launch.tail), "stopped:", *printer.barrier()]
        lines += ["if (rank == 0) {", *indent([*conditions, "if (stop) *halt = stop;"]), "}"]
    handles = [f"u64 handle{number}" for number in range(len(launch.conditions))]
    parameters = ["i64 *halt", "u32 *arrived", *arguments.declarations, *handles]
    return (", ".join(parameters), *lines), arguments.arrays


def _setting(condition: Condition, handle: str, pointer: Callable[[Array], str]) -> list[str]:
    holds, lines = f"{'!' * (not condition.wanted)}*{pointer(condition.flag)}", []
    if condition.trips is not None:
        trips = f"*{pointer(condition.trips)}"
        overrun = f"if (++{trips} == {teams.MAX_TRIPS} && {holds} && !stop) stop = {OVERRUN};"
        lines.append(f"{trips} = 0;" if condition.is_entry else overrun)
    return [*lines, f"cudaGraphSetConditional({handle}, {holds} && !stop);"]
