"""Lays fused steps out as one list of instructions, and their buffers in one workspace."""

import enum
import itertools
import sys
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from ..ir.lookups import rewrite_lookups
from ..ir.program import Program
from ..loops.allocation import ALIGNMENT, Callee, allocate
from ..loops.arrays import Array, Buffer, round_up, row_major_array
from ..loops.fuse import Fused, Group, fuse, loads
from ..loops.lower import lower
from ..loops.steps import Bundle, Callback, Enter, If, Kernel, Step, While, sequences
from ..loops.target import Target
from ..runtime.interface import MAX_STEPS, CallSite
from .layout import image_shapes, thin_parameters
from .lowering import CpuSchedule
from .strip_kernels import strip_kernels, work_of
from .strips import Strip, join_strips


class Opcode(enum.IntEnum):
    KERNEL = enum.auto()
    CALL = enum.auto()
    JUMP = enum.auto()
    JUMP_UNLESS = enum.auto()
    ENTER = enum.auto()  # a subroutine
    RETURN = enum.auto()
    LOG = enum.auto()
    STEP = enum.auto()  # the head of the main loop


@dataclass(slots=True)
class Instruction:
    code: Opcode
    argument: int
    arrays: Sequence[Array] = ()
    work: int = 0
    may_pause: bool = True  # False while the state is half old and half new
    parts: int = 1


class NativePlan:
    def __init__(self, program: Program, target: Target) -> None:
        self.target = target
        self.parameter_count = len(program.body.parameters)
        self.instructions: list[Instruction] = []
        self.kernels: dict[tuple[str, ...], int] = {}  # equal code is compiled once
        self.strips: set[int] = set()  # the numbers of those kernels that are strips
        self.callbacks: list[Callback] = []
        self.torch_calls: list[CallSite] = []
        self._loops: list[tuple[int, int]] = []
        rewrite_lookups(program)
        schedule = CpuSchedule(target, program.dtype, image_shapes(program.body))
        schedule.thin_parameters = thin_parameters(program)
        schedule.hold_between_calls(program.body)
        steps, self.state, self.is_remembered = lower(program, schedule)
        self.is_table = [array in schedule.tables for array in self.state]
        self._state_buffers = {array.buffer for array in self.state}
        # Results that go into parameters take no room here: the log's row fills their places.
        self.state[: len(program.overwritten)] = self.state[-1:] * len(program.overwritten)
        entries = {s: None for part in sequences(steps) for s in part if isinstance(s, Enter)}
        self._fused = {
            id(part): join_strips(
                target, fuse(part, self._state_buffers), with_sums=not target.fixes_rounding
            )
            for body in (steps, *(entry.body for entry in entries))
            for part in sequences(body)
        }
        self._first_update = sys.maxsize
        self._halves: tuple[range, range] = range(0), range(0)
        self._sites: dict[Enter, dict[int, int]] = {entry: {} for entry in entries}  # their depths
        self._needed, self._users = set(self._state_buffers), Counter(self._state_buffers)
        for item in itertools.chain(*self._fused.values()):
            loaded = {array.buffer for array in _loads(item)}
            self._needed |= loaded
            self._users.update(loaded.union(*(group.writes for group in _groups(item))))
        *start, main = self._fused[id(steps)]
        assert isinstance(main, While)
        self.flag, row = main.flag, self.state[program.log_row]
        self.log = row_major_array((MAX_STEPS + 1, *row.shape), row.dtype)
        self._add_fused(start, 0)
        head = self._add(Opcode.LOG, row.window.size * row.dtype.itemsize, [row, self.log])
        self._add(Opcode.STEP, 0, [main.flag])
        self._add_steps(main.body, 1)
        self._loops.append((head, self._add(Opcode.JUMP, head)))
        self._keep_state_whole(head)
        stepping = range(head, len(self.instructions))
        callees = [self._add_subroutine(entry) for entry in entries]
        callees += [copy for each in callees if (copy := self._copy_for_start(each, stepping))]
        for callee in callees:
            self._link(callee)
        self.has_parts = any(step.parts != 1 for step in self.instructions)
        self.cold = set() if program.is_function else self._only_before(stepping, callees)
        self.offsets, self.workspace_bytes = self._allocate(callees)
        last = self.state[-1].buffer
        self.state_bytes = round_up(self.offsets[last] + last.size * last.dtype.itemsize, 8)

    def _add(self, code: Opcode, argument: int, arrays: Sequence[Array] = (), work: int = 0) -> int:
        self.instructions.append(Instruction(code, argument, arrays, work))
        return len(self.instructions) - 1

    def _add_steps(self, steps: list[Step], depth: int) -> None:
        self._add_fused(self._fused[id(steps)], depth)

    def _add_fused(self, items: Sequence[Fused | Strip], depth: int) -> None:
        for item in items:
            if isinstance(item, Group):
                for work in work_of(self.target, item, self._needed):
                    self._add_work(work, depth)
                continue
            if isinstance(item, Strip):
                private = {b for group in item.groups for b in group.writes if self._users[b] == 1}
                for kernel in strip_kernels(self.target, item, self._needed, private):
                    self._add_work(kernel, depth)
                    self.strips.add(self.instructions[-1].argument)
                continue
            if isinstance(item, Enter):
                self._sites[item][self._add(Opcode.ENTER, 0, [item.return_address])] = depth
                continue
            test = self._add(Opcode.JUMP_UNLESS, 0, [item.flag])
            self._add_steps(item.body, depth + (isinstance(item, While) and item.is_inner))
            if isinstance(item, While) and not item.is_inner:
                self._halves = self._proposal_and_evaluation(test + 1)
            jump = self._add(Opcode.JUMP, test)
            self.instructions[test].argument = jump + 1
            if isinstance(item, If):
                self._add_steps(item.otherwise, depth)
                self.instructions[jump].argument = len(self.instructions)
            else:
                self._loops.append((test, jump))

    def _add_work(self, step: Kernel | Callback | Bundle, depth: int) -> None:
        if depth and not self._state_buffers.isdisjoint(a.buffer for a in step.writes):
            self._first_update = min(self._first_update, len(self.instructions))
        if isinstance(step, Kernel):
            number = self.kernels.setdefault(tuple(step.lines), len(self.kernels))
            self._add(Opcode.KERNEL, number, step.arrays, step.work)
            self.instructions[-1].parts = step.parts
        elif isinstance(step, Bundle):
            for inner in step.steps:
                self._add_work(inner, depth)
        else:
            self._add(Opcode.CALL, len(self.callbacks), step.reads + step.writes)
            self.callbacks.append(step)
            self.torch_calls += [CallSite(step.node, depth)] if step.node else []

    def _add_subroutine(self, entry: Enter) -> Callee:
        sites, first, known = self._sites[entry], len(self.instructions), len(self.torch_calls)
        self._add_steps(entry.body, 0)
        self._add(Opcode.RETURN, 0, [entry.return_address])
        self.torch_calls[known:] = [
            CallSite(node, outer + depth)
            for outer in sites.values()
            for node, depth in self.torch_calls[known:]
        ]
        return Callee(range(first, len(self.instructions)), list(sites))

    def _copy_for_start(self, callee: Callee, stepping: range) -> Callee | None:
        """Takes over the sites before the main loop, if only the steps read the residuals.

        It runs the same kernels on buffers of its own, which are soon free and so stay in cache.
        """
        (body, sites), first = callee, len(self.instructions)
        early = [site for site in sites if site not in stepping]
        own = self._buffers(body) - self._buffers(range(stepping.start))
        if not early or early == sites or own.isdisjoint(self._buffers(stepping)):
            return None
        fresh = {buffer: Buffer(buffer.size, buffer.dtype) for buffer in own}

        def move(array: Array) -> Array:
            return Array(fresh[array.buffer], array.window) if array.buffer in fresh else array

        shift = first - body.start
        for step in self.instructions[body.start : body.stop]:
            argument = step.argument + shift * (step.code in (Opcode.JUMP, Opcode.JUMP_UNLESS))
            if step.code is Opcode.CALL:
                argument = len(self.callbacks)
                self.callbacks.append(self.callbacks[step.argument].moved(move))
            arrays = list(map(move, step.arrays))
            self.instructions.append(replace(step, argument=argument, arrays=arrays))
        self._loops += [(head + shift, end + shift) for head, end in self._loops if head in body]
        del sites[: len(early)]
        return Callee(range(first, len(self.instructions)), early)

    def _buffers(self, positions: range) -> set[Buffer]:
        """Those in the workspace."""
        buffers = {array.buffer for at in positions for array in self.instructions[at].arrays}
        return {buffer for buffer in buffers if buffer.parameter is None}

    def _link(self, callee: Callee) -> None:
        sites = [self.instructions[site] for site in callee.sites]
        for site in sites:
            site.argument = callee.body.start
        if not all(site.may_pause for site in sites):
            for position in callee.body:
                self.instructions[position].may_pause = False

    def _proposal_and_evaluation(self, choice: int) -> tuple[range, range]:
        restart = self.instructions[choice].argument
        evaluation = self.instructions[restart - 1].argument
        return range(choice, restart), range(evaluation, len(self.instructions))

    def _only_before(self, stepping: range, callees: list[Callee]) -> set[int]:
        """The numbers of the kernels that no step runs."""
        bodies = (body for body, sites in callees if any(site in stepping for site in sites))
        later = (self.instructions[at] for at in itertools.chain(stepping, *bodies))
        return set(self.kernels.values()) - {s.argument for s in later if s.code is Opcode.KERNEL}

    def _keep_state_whole(self, head: int) -> None:
        """So that Ctrl-C finds the last iterate, with its own cost and its row in the log."""
        for instruction in (self.instructions[head], *self.instructions[self._first_update + 1 :]):
            instruction.may_pause = False

    def _allocate(self, callees: list[Callee]) -> tuple[dict[Buffer, int], int]:
        uses = [[array.buffer for array in step.arrays] for step in self.instructions]
        for body, sites in callees:
            others = itertools.chain(range(body.start), range(body.stop, len(uses)))
            shared = _used_by_both(uses, body, others)
            for site in sites:
                uses[site] = shared
        # What both the proposal and the evaluation touch may pass from one step to the next.
        remembered = _used_by_both(uses, *self._halves)
        # The flag and the state come first, so that they are one stretch of the workspace.
        lasting = [*(a.buffer for a in (self.flag, *self.state, self.log)), *remembered]
        offsets, size = allocate(uses, self._loops, lasting, callees)
        return offsets, size + ALIGNMENT  # room to read one vector too many


def _used_by_both(
    uses: list[list[Buffer]], these: Iterable[int], those: Iterable[int]
) -> list[Buffer]:
    first, second = (
        {b: None for at in positions for b in uses[at]} for positions in (these, those)
    )
    return [buffer for buffer in first if buffer in second and buffer.parameter is None]


def _groups(item: Fused | Strip) -> list[Group]:
    return item.groups if isinstance(item, Strip) else [item] if isinstance(item, Group) else []


def _loads(item: Fused | Strip) -> list[Array]:
    if isinstance(item, (While, If)):
        return [item.flag]
    return [array for group in _groups(item) for array in loads(group)]
