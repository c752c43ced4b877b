"""A solve as CUDA graphs: our kernels and torch's calls, inside loops and branches."""

import enum
import itertools
from collections.abc import Container, Iterator, Sequence
from dataclasses import dataclass, field
from typing import TypeAlias

import torch

from ...helpers.diagnostics import Diagnostic
from ..ir.program import Evaluates, Node, Program
from ..loops.allocation import allocate
from ..loops.arrays import Array, Buffer
from ..loops.lower import lower
from ..loops.schedule import Scope
from ..loops.steps import Bundle, Callback, If, Step, While
from ..loops.target import Target
from ..loops.text import indent
from ..runtime.interface import CallSite, Summary
from ..windows import Window
from .launches import THREADS, Condition, Launch, packed, print_launch
from .lowering import CudaSchedule, TorchSchedule, budgeted, most_steps, printed, remembered
from .phases import VISIBLE, accesses, buffers_of, steps_inside
from .schedule import visible
from .teams import prelude

_MAX_BLOCKS = 1024  # for one phase
_INTEGERS = torch.int64, torch.int32


class DecidedBy(enum.Enum):
    """What decides whether a loop or a branch runs its body."""

    GRAPH = enum.auto()
    HOST = enum.auto()
    START = enum.auto()  # its flag never changes after the start, which picks the graph to launch


@dataclass(eq=False)
class Control:
    """A loop or a branch."""

    flag: Array
    is_loop: bool
    decided_by: DecidedBy
    arms: dict[bool, list["Item"]] = field(default_factory=dict)  # by the flag's value; none empty
    evaluates: Evaluates | None = None
    repeats: bool = False  # whether it is a loop that may take more than two trips


Item: TypeAlias = Launch | Callback | Control


def walk(items: Sequence[Item]) -> Iterator[Item]:
    for item in items:
        yield item
        for arm in item.arms.values() if isinstance(item, Control) else ():
            yield from walk(arm)


class GraphPlan:
    """`start` runs once per solve. `advance` takes up to `budget` steps, and then sets `status`."""

    def __init__(
        self,
        program: Program,
        on_host: Container[Node],
        blockers: Sequence[Diagnostic],
        *,
        has_kernels: bool = True,
    ) -> None:
        """Without `has_kernels`, every op is a call of torch, and the host drives every loop."""
        self.program, self.blockers, self.has_kernels = program, blockers, has_kernels
        self._on_host = on_host
        self.target = Target(threads=THREADS, teams=_MAX_BLOCKS, fixes_rounding=program.has_ranks)
        schedule = (CudaSchedule if has_kernels else TorchSchedule)(self.target, program.dtype)
        (*start, main), self.state, self.is_remembered = lower(program, schedule)
        assert isinstance(main, While)
        self.running, self.checks, row = main.flag, schedule.checks, self.state[program.log_row]
        self.max_steps = most_steps(row.window.size)
        self.log = visible((self.max_steps + 1, *row.shape), row.dtype)
        self.budget, self.arrived = visible((), torch.int64), visible((), torch.int32)
        self.status = visible((3,), torch.int64)
        self.taken, is_running, self.halt = (
            self.status.seen_as(Window((), (), i)) for i in range(3)
        )
        advance = budgeted(schedule, main, row, self.log, self.taken, self.budget)
        with schedule.inside(Scope(0)) as report:
            schedule.compute("cast", [main.flag], is_running)
        advance[:0] = report  # before the loop and in it, since after it that would be a launch
        main.body += report
        self._state = {array.buffer for array in (main.flag, *self.state, self.taken)}
        own = self.status, self.log, self.budget, self.arrived, self.running, *self.state
        lasting = [array.buffer for array in (*own, self.is_remembered) if array]
        start, advance = printed(schedule, [start, advance], self._state, set(lasting))
        touched = [access for step in advance for access in accesses(step)]
        self._changing = {access.array.buffer for access in touched if access.is_write}
        self.start, self.advance = self._items(start, False), self._items(advance, True)
        self.kernels: dict[tuple[str, ...], str] = {}  # equal code is compiled once
        self.launches: dict[Launch, tuple[str, list[Array]]] = {}
        for launch in walk(self.start + self.advance):
            if isinstance(launch, Launch):
                text, arrays = print_launch(launch)
                name = self.kernels.setdefault(text, f"kernel{len(self.kernels)}")
                self.launches[launch] = name, arrays
        # After a failure our kernels stop, but torch's go on, and must not meet a stray index.
        calls = (item for item in walk(self.start + self.advance) if isinstance(item, Callback))
        lasting += [a.buffer for c in calls for a in c.reads if a.dtype in _INTEGERS]
        self._allocate(lasting + remembered(advance))

    @property
    def name(self) -> str:
        if not self.has_kernels:
            return "cuda_graph_masked"
        return "cuda_graph_split" if any(map(self.needs_host, self.advance)) else "cuda_graph"

    @property
    def source(self) -> str:
        header = f'extern "C" __global__ void __launch_bounds__({THREADS})'
        kernels = (
            "\n".join([f"{header} {name}({parameters}) {{", *indent(lines), "}\n"])
            for (parameters, *lines), name in self.kernels.items()
        )
        return "\n".join([prelude(), *kernels])

    @property
    def bytes(self) -> int:
        return self.workspace_bytes + sum(b.size * b.dtype.itemsize for b in self.outside)

    def needs_host(self, item: Item) -> bool:
        if not isinstance(item, Callback):
            return isinstance(item, Control) and item.decided_by is DecidedBy.HOST
        assert item.node is not None
        holds_objects = len(item.reads + item.writes) < len(item.inputs + item.outputs)
        return holds_objects or item.node.op == "check" or item.node in self._on_host

    def summary(self) -> Summary:
        calls = [
            CallSite(item.node, depth)
            for item, depth in _depths(self.start + self.advance)
            if isinstance(item, Callback) and item.node and self.needs_host(item)
        ]
        source, launches = self.source if self.has_kernels else None, sum(map(_cost, self.trip()))
        return Summary(calls, len(self.kernels), self.bytes, source, self.blockers, launches)

    def trip(self) -> list[Item]:
        """All that one trip launches of the innermost loop that holds the Hessian's product.

        Without one it is the loop that evaluates the cost. The data are taken to be symmetric.
        """
        loops = [
            (item.evaluates or 0, depth, position, item)
            for position, (item, depth) in enumerate(_depths(self.advance))
            if isinstance(item, Control) and item.repeats and (item.evaluates or not depth)
        ]
        # A loop that is small enough lies within one kernel, and so do those inside it.
        deepest = max(node.attribute or 0 for node in self.program.body.walk() if node.op == "loop")
        if not loops or max(loops)[0] < deepest:
            return []
        return list(_launched(max(loops)[-1].arms[True]))

    def _items(self, steps: Sequence[Step], is_stepping: bool) -> list[Item]:
        """Each invocation of a routine is packed alone, so that all of them share their kernels."""
        items: list[Item] = []
        for is_routine, run in itertools.groupby(steps, lambda step: isinstance(step, Bundle)):
            stretch = list(run)
            for part in map(steps_inside, stretch) if is_routine else [stretch]:
                for item in packed(part, self._state):
                    if isinstance(item, (While, If)):
                        self._add_control(item, items, is_stepping)
                    else:
                        assert isinstance(item, (Launch, Callback))
                        items.append(item)
        return items

    def _add_control(self, step: While | If, items: list[Item], is_stepping: bool) -> None:
        control = Control(step.flag, isinstance(step, While), DecidedBy.GRAPH)
        arms = {True: step.body, False: step.otherwise if isinstance(step, If) else []}
        control.arms = {flag: self._items(arm, is_stepping) for flag, arm in arms.items() if arm}
        if isinstance(step, While):
            control.evaluates, control.repeats = step.evaluates, step.is_inner
        inside = (item for arm in control.arms.values() for item in arm)
        if not self.has_kernels or any(map(self.needs_host, inside)):
            control.decided_by = DecidedBy.HOST
        elif is_stepping and not control.is_loop and step.flag.buffer not in self._changing:
            control.decided_by = DecidedBy.START
        else:
            trips = visible((), torch.int64) if control.is_loop else None
            for wanted in control.arms:
                condition = Condition((control, wanted), step.flag, wanted, trips)
                _last_launch(items).conditions.append(condition)
                if control.is_loop:
                    again = condition._replace(is_entry=False)
                    _last_launch(control.arms[True]).conditions.append(again)
        items.append(control)

    def _allocate(self, lasting: list[Buffer]) -> None:
        uses: list[list[Buffer]] = []
        loops: list[tuple[int, int]] = []

        def visit(item: Item) -> None:
            head = len(uses)
            if isinstance(item, Launch):
                uses.append([array.buffer for array in self.launches[item][1]])
            elif isinstance(item, Callback):
                uses.append(buffers_of([item]))
            else:
                uses.append([item.flag.buffer])
                for inner in itertools.chain(*item.arms.values()):
                    visit(inner)
                loops.extend([(head, len(uses) - 1)] * item.is_loop)

        for item in self.start + self.advance:
            visit(item)
        buffers = dict.fromkeys(itertools.chain(lasting, *uses))
        lasting = [buffer for buffer in lasting if buffer.parameter is None]
        # Parameters are copied to memory of their own, since a graph holds their addresses.
        self.outside = [b for b in buffers if b.parameter not in (None, VISIBLE)]
        lasting += [b for b in buffers if b.parameter == VISIBLE]
        self.offsets, self.workspace_bytes = allocate(uses, loops, lasting)


def _last_launch(items: list[Item]) -> Launch:
    if not (items and isinstance(items[-1], Launch)):
        items.append(Launch())
    assert isinstance(items[-1], Launch)
    return items[-1]


def _depths(items: Sequence[Item], depth: int = 0) -> Iterator[tuple[Item, int]]:
    for item in items:
        yield item, depth
        if isinstance(item, Control):
            yield from _depths([*itertools.chain(*item.arms.values())], depth + item.repeats)


def _launched(items: Sequence[Item]) -> Iterator[Item]:
    for item in items:
        if not isinstance(item, Control):
            yield item
        elif item.decided_by is DecidedBy.START:  # as the test that a matrix is not symmetric
            yield from _launched(item.arms.get(False, []))
        else:
            arms = [list(_launched(arm)) for arm in item.arms.values()]
            yield from max(arms, key=len, default=[])


def _cost(item: Item) -> int:
    """The results of a call are copied into place, unless it writes them there itself."""
    return 1 + (len(item.writes) if isinstance(item, Callback) and not item.takes_outputs else 0)
