"""The whole solve as one kernel. Each team of threads takes instances until none is left.

Between launches an instance is only its saved state. So a launch first runs `init` again, which
restores all that was hoisted out of the main loop.
"""

import enum
from collections.abc import Iterator, Sequence

import torch

from ..ir.program import Program
from ..loops.arrays import Array, Literal
from ..loops.lower import Lowered, lower
from ..loops.schedule import Scope
from ..loops.steps import Callback, If, Step, While, sequences
from ..loops.target import Target
from ..loops.text import TYPES, indent
from ..runtime.fallback import Unusable
from ..runtime.interface import CallSite, Instances, Summary
from ..runtime.residency import audit
from .kernel_memory import KernelMemory
from .lowering import CudaSchedule, budgeted, printed, remembered
from .phases import VISIBLE, steps_inside
from .prologue import Prologue
from .schedule import visible
from .teams import TeamPrinter, prelude

CODE_BITS = 20
"""`HALT` holds the code of a failure in that many bits, and its instance above them."""
THREADS_PER_PROCESSOR = 512
"""That a batch keeps resident, which leaves each thread 128 registers."""
_THREADS_OF_SMALL_TEAMS = 128  # in a block
_MAX_INLINE_PHASES = 250  # NVRTC's time grows faster than the length of a function
_MAX_PARAMETERS = 480  # a kernel's arguments must fit in 4 KiB


class StatusField(enum.IntEnum):
    """Positions in the integers that the host zeroes before a launch, and reads after it."""

    ROWS = 0  # the most rows that an instance has logged, that of its old state included
    RUNNING = enum.auto()
    HALT = enum.auto()
    NEXT_INSTANCE = enum.auto()


class KernelPlan:
    """Raises Unusable if the program cannot be one kernel."""

    name = "cuda_kernel"

    def __init__(self, program: Program, instances: Instances | None, threads: int) -> None:
        self.instances, self.target = instances, Target(threads=threads)
        self.teams_per_block = max(1, _THREADS_OF_SMALL_TEAMS // threads) if instances else 1
        self.logs = instances is None or instances.logs
        schedule, lowered = self._lowered(program)
        _refuse_calls(lowered.steps[-1:], "on each step")
        calls = {call.node for call in _calls(lowered.steps) if call.node}
        self.prologue = Prologue(program, calls, instances)
        if any(node.op == "counter" for node in self.prologue.block.walk()):
            raise Unusable("it hands random numbers to an op of torch's")
        if self.prologue.block.nodes:
            schedule, lowered = self._lowered(self.prologue.program)
        self.program, self.checks = self.prologue.program, schedule.checks
        *start, main = lowered.steps
        assert isinstance(main, While)
        # These find the arrays of sparse matrices, and so need nothing that the kernel computes.
        self.bindings = [s for s in start if isinstance(s, Callback) and s.inputs and not s.reads]
        for array in (array for call in self.bindings for array in call.writes):
            array.buffer.parameter = VISIBLE
        start = [step for step in start if step not in self.bindings]
        _refuse_calls([*start, main], "for a dtype that only torch computes with")
        self._parts = self._pausable(schedule, start, main, lowered.state)
        self.memory = self._memory([main.flag, *lowered.state])
        self.source = self._source()

    def summary(self) -> Summary:
        calls = [CallSite(node, 0) for node in self.prologue.block.walk() if node.op == "call"]
        saved = sum(size * dtype.itemsize for dtype, size in self.memory.saved_sizes.items())
        size = (self.instances.size if self.instances else 1) * saved + self.memory.workspace_bytes
        return Summary(calls, 1, size, self.source, list(audit(self.program).values()), launches=0)

    def _lowered(self, program: Program) -> tuple[CudaSchedule, Lowered]:
        schedule = CudaSchedule(self.target, program.dtype)
        return schedule, lower(program, schedule)

    def _pausable(
        self, schedule: CudaSchedule, start: list[Step], main: While, state: list[Array]
    ) -> list[list[Step]]:
        """What restores an instance, what steps it, and what saves it."""
        kept, row = [main.flag, *state, *schedule.counters], state[self.program.log_row]
        saved = [visible(array.shape, array.dtype) for array in kept]
        self.running, self.state = saved[0], saved[1 : 1 + len(state)]
        self.taken, self._budget = (visible((), torch.int64) for _ in range(2))
        self._has_begun, self._log = visible((), torch.bool), visible((2, *row.shape), row.dtype)
        with schedule.inside(Scope(0)) as restoring:
            for source, array in zip(saved, kept, strict=True):
                schedule.copy(source, array)
        taken = schedule.allocate((), torch.int64)
        loop = budgeted(schedule, main, row, self._log if self.logs else None, taken, self._budget)
        with schedule.inside(Scope(0)) as saving:
            for array, target in zip([*kept, taken], [*saved, self.taken], strict=True):
                schedule.copy(array, target)
            schedule.copy(Literal(True, torch.bool), self._has_begun)
        buffers = {array.buffer for array in (*kept, taken)}
        parts = [[*start, If(self._has_begun, restoring, [])], loop, saving]
        return printed(schedule, parts, buffers, buffers)

    def _memory(self, state: list[Array]) -> KernelMemory:
        steps = [step for part in self._parts for step in part]
        lasting = [array.buffer for array in state] + remembered(steps)
        memory = KernelMemory(steps, lasting, self.target, self.teams_per_block)
        memory.pointers |= {self._log.buffer: "log_rows", self._budget.buffer: "&budget"}
        memory.place_outside((array.buffer for array in self.state), self.prologue.is_batched)
        if len(memory.parameters) > _MAX_PARAMETERS:
            raise Unusable(f"it reads over {_MAX_PARAMETERS} tensors, which no kernel can be given")
        return memory

    def _source(self) -> str:
        threads, memory, inputs = self.target.threads, self.memory, self.program.body.parameters
        length = sum(len(steps) for part in self._parts for steps in sequences(part))
        is_long = length > _MAX_INLINE_PHASES
        printer = TeamPrinter(threads, memory.pointer, memory.region, calls_phases=is_long)
        restore, advance = (printer.lines(part) for part in self._parts[:2])
        settle, save = printer.barrier(), printer.lines(self._parts[2])
        running, taken = (f"*({memory.pointer(array)})" for array in (self.running, self.taken))
        report = [
            f"atomicMax(status + {StatusField.ROWS:d}, {taken} + 1);",
            f"if ({running}) atomicMax(status + {StatusField.RUNNING:d}, 1LL);",
        ]
        instance = [
            *(
                f"{TYPES[dtype]} *saved_{TYPES[dtype]} = all_{TYPES[dtype]} + instance * {size};"
                for dtype, size in memory.saved_sizes.items()
            ),
            f"if (*({memory.pointer(self._has_begun)}) && !{running}) continue;",
            f"{TYPES[self._log.dtype]} *log_rows = logs + instance * log_stride;",
            "int stop = 0;",
            "bool has_state = false;",
            *restore,
            "has_state = true;",
            *advance,
            "stopped:",
            *settle,
            "if (stop && rank == 0)",
            f"  atomicMax(status + {StatusField.HALT:d}, instance << {CODE_BITS} | stop);",
            "if (!has_state) continue;",
            *save,
            *("if (rank == 0) {", *indent(report), "}"),
            *printer.barrier(),
        ]
        parameters = [
            "i64 budget, i64 instances, i64 log_stride, i64 *status, char *workspace",
            f"{TYPES[self._log.dtype]} *logs",
            *(f"{TYPES[dtype]} *all_{TYPES[dtype]}" for dtype in memory.saved_sizes),
            *(f"{TYPES[inputs[at].dtype]} *input{at}" for at in memory.parameters),
        ]
        take = f"next_instance<{threads}>(status + {StatusField.NEXT_INSTANCE:d}, rank)"
        # A constant makes the addresses of shared arrays constants, which need no registers.
        team = f"threadIdx.x / {threads}" if self.teams_per_block > 1 else "0"
        body = [
            f"const u32 rank = threadIdx.x % {threads}, team = {team};",
            f"const i64 team_in_grid = blockIdx.x * {self.teams_per_block} + team;",
            f"workspace += team_in_grid * {memory.workspace_bytes};",
            *memory.declarations,
            f"for (i64 instance; (instance = {take}) < instances;) {{",
            *indent(instance),
            "}",
        ]
        routines = [
            "\n".join([f"OUTLINE void {name}({signature}) {{", *indent(lines), "}"])
            for (signature, *lines), name in printer.routines.items()
        ]
        block = threads * self.teams_per_block
        resident = THREADS_PER_PROCESSOR // block if self.instances else 1
        bounds = f"__launch_bounds__({block}, {resident})"
        header = f'extern "C" __global__ void {bounds} solve({", ".join(parameters)}) {{'
        return "\n".join([prelude(), *routines, header, *indent(body), "}\n"])


def _calls(steps: Sequence[Step]) -> Iterator[Callback]:
    for step in steps:
        if isinstance(step, Callback):
            yield step
        yield from _calls(steps_inside(step))


def _refuse_calls(steps: Sequence[Step], when: str) -> None:
    if names := dict.fromkeys(call.node.name for call in _calls(steps) if call.node):
        raise Unusable(f"it calls torch {when} ({', '.join(names)})")
