"""The graph back ends: they capture a plan's calls, build its graphs, and launch those."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import NoReturn, TypeAlias

import torch
from torch import Tensor

from ...helpers.diagnostics import Diagnostic
from ...helpers.trees import Tree
from ..ir.program import Node, Program
from ..ir.stretches import join_stretches
from ..loops.steps import Callback
from ..runtime.fallback import summarised
from ..runtime.inductor import fuse_steps, replayed
from ..runtime.interface import Summary
from ..runtime.residency import audit, blocker, needs_host
from ..trace.tape import COLLECTIVE, PYTHON
from .capture import Capturer
from .driver import Module
from .graph_plan import Control, DecidedBy, GraphPlan, Item, walk
from .graphs import Graph, forbidden_nodes, require_conditional_nodes
from .passes import mask_trips
from .runs import DeviceRun, LaunchBudget, raise_failure
from .workspace import GraphWorkspace

Action: TypeAlias = Callable[[], None]


def graph_plan(program: Program, culprits: Mapping[Node, Diagnostic] = {}) -> GraphPlan:
    """`culprits` are calls that a capture has shown to need the host."""
    in_loop = set(program.main_loop.blocks[0].walk())
    blockers = [
        *audit(program).values(),
        *(why for node, why in culprits.items() if node in in_loop),
    ]
    return GraphPlan(program, needs_host(program) | culprits.keys(), blockers)


def masked_plan(program: Program, *, fuse: bool) -> GraphPlan:
    """Of torch's own ops, in plain graphs between which the host reads flags. Changes `program`."""
    on_host = needs_host(program, has_kernels=False)
    blockers = list(audit(program, has_kernels=False).values())
    mask_trips(program, on_host)
    # A capture would hold the addresses of a sparse matrix, which change from solve to solve.
    on_host |= {node for node in program.body.walk() if node.op == "sparse_matmul"}
    joined = set(program.main_loop.blocks[0].blocks()) if fuse else set()
    if fuse:
        fuse_steps(program, on_host.__contains__)
    rest = [block for block in program.body.blocks() if block not in joined]
    join_stretches(program, rest, on_host.__contains__, replayed)
    return GraphPlan(program, on_host, blockers, has_kernels=False)


class _Uncapturable(Exception):
    def __init__(self, culprits: dict[Node, Diagnostic]) -> None:
        self.culprits = culprits


class Graphs:
    def __init__(self, plan: GraphPlan) -> None:
        culprits: dict[Node, Diagnostic] = {}
        self.was_compiled, self.launch_budget = False, LaunchBudget(plan.max_steps)
        if plan.has_kernels:
            require_conditional_nodes()
        while True:
            try:
                self.plan, self.module = plan, self._module(plan)
                self.idle = [self._new_buffers()]
                break
            except _Uncapturable as failure:  # only those ops leave the graph
                culprits |= failure.culprits
                plan = graph_plan(plan.program, culprits)
        self.name, self.held_bytes = plan.name, plan.bytes
        self.diagnostics = [*self.module.diagnostics] if self.module else []
        # A sum over ranks is no fault of the cost's, and its Python has had a warning of its own.
        if faults := [why for why in plan.blockers if why.subject not in (COLLECTIVE, PYTHON)]:
            cause = "Some ops cannot stay in a CUDA graph."
            consequence = "the host runs them, and drives the loops that hold them"
            self.diagnostics += [
                dataclasses.replace(each, consequence=consequence)
                for each in (Diagnostic("backend_unavailable", cause), *faults)
            ]

    def start(self, inputs: Sequence[Tensor]) -> "_GraphRun":
        try:
            buffers = self.idle.pop()
        except IndexError:
            buffers = self._new_buffers()
        with torch.cuda.device(self.plan.program.device):
            return _GraphRun(self, buffers, inputs)

    def summary(self) -> Summary:
        return self.plan.summary()

    def _module(self, plan: GraphPlan) -> Module | None:
        if not plan.has_kernels:
            return None
        module = Module(plan.source, plan.target, plan.program.device)
        self.was_compiled |= module.was_compiled
        return module

    def _new_buffers(self) -> "_Buffers":
        with torch.cuda.device(self.plan.program.device), torch.inference_mode(False):
            return _Buffers(self.plan, self.module)


class _Buffers:
    """A workspace, with the graphs that hold its addresses. They last from solve to solve."""

    def __init__(self, plan: GraphPlan, module: Module | None) -> None:
        self._plan, self._module, self.workspace = plan, module, GraphWorkspace(plan)
        self._capturer: Capturer | None = None
        self.busy_on: torch.cuda.Stream | None = None  # of a run that no one has waited for
        self._captured = self._capture_each() if module else {}
        self._settled = [
            c
            for c in walk(plan.advance)
            if isinstance(c, Control) and c.decided_by is DecidedBy.START
        ]
        self._arms: dict[Control, bool] = {}
        self.start = self._action(plan.start)
        self._advances: dict[tuple[bool, ...], Action] = {}
        if not self._settled:  # now, since a capture's warm-up would overwrite a solve's state
            self.advance()

    def advance(self) -> Action:
        """After the start: the graphs for the branches that it has settled."""
        flags = [self.workspace[control.flag] for control in self._settled]
        taken = tuple(torch.stack(flags).tolist()) if flags else ()
        if taken not in self._advances:
            self._arms = dict(zip(self._settled, taken, strict=True))
            self._advances[taken] = self._action(self._plan.advance)
        return self._advances[taken]

    def _capture(self, calls: Sequence[Callback]) -> torch.cuda.CUDAGraph:
        workspace = self.workspace

        def run() -> None:
            for call in calls:
                workspace.call(call)

        def clear() -> None:  # 0 is a valid index, and 1 a valid pivot, which is an int32
            for buffer in {array.buffer for call in calls for array in call.reads}:
                workspace.flat(buffer).fill_(buffer.dtype == torch.int32)

        self._capturer = self._capturer or Capturer(workspace.device)
        return self._capturer.capture(run, clear)

    def _capture_each(self) -> dict[Callback, torch.cuda.CUDAGraph]:
        assert self._module is not None
        plan, captured, culprits = self._plan, {}, {}
        for call in walk(plan.start + plan.advance):
            if not isinstance(call, Callback) or call.node is None or plan.needs_host(call):
                continue
            try:
                captured[call] = self._capture([call])
                if kinds := forbidden_nodes(self._module.cuda, captured[call]):
                    raise RuntimeError(f"it adds a {min(kinds)} node, which no loop may hold")
            except RuntimeError as error:
                if isinstance(error, torch.OutOfMemoryError) or not call.node.outputs:
                    raise
                self._capturer = None  # a failure may leave its stream and its pool unusable
                reason = f"cannot be captured ({summarised(error)})"
                culprits[call.node] = blocker(call.node, reason, "Use other ops.")
        if culprits:
            raise _Uncapturable(culprits)
        return captured

    def _action(self, items: Sequence[Item]) -> Action:
        """All that lies between two items of the host is one launch."""
        actions: list[Action] = []
        for on_host, run in itertools.groupby(items, self._plan.needs_host):
            if on_host:
                actions += map(self._by_host, run)
            elif self._module:
                actions.append(
                    Graph([*run], self._arms, self._module, self.workspace, self._captured)
                )
            else:
                actions.append(self._capture([c for c in run if isinstance(c, Callback)]).replay)
        return functools.partial(_in_turn, actions)

    def _by_host(self, item: Item) -> Action:
        workspace, halt = self.workspace, self.workspace[self._plan.halt]
        if isinstance(item, Callback):
            can_halt = bool(self._plan.checks)
            return lambda: None if can_halt and halt else workspace.call(item)
        assert isinstance(item, Control)
        flag = workspace[item.flag]
        body, otherwise = (self._action(item.arms.get(value, [])) for value in (True, False))

        def loop() -> None:
            while flag & (halt == 0):
                body()

        return loop if item.is_loop else lambda: body() if flag else otherwise()


def _in_turn(actions: Sequence[Action]) -> None:
    for action in actions:
        action()


class _GraphRun(DeviceRun):
    def __init__(self, owner: Graphs, buffers: _Buffers, inputs: Sequence[Tensor]) -> None:
        super().__init__(owner.plan.program, owner.launch_budget, owner.plan.checks)
        self._owner, self._buffers = owner, buffers
        self._stream = torch.cuda.current_stream(self._program.device)
        if buffers.busy_on not in (None, self._stream):
            self._stream.wait_stream(buffers.busy_on)
        self._plan, self._workspace = owner.plan, buffers.workspace
        self._workspace.load(inputs)
        self._workspace[self._plan.halt].zero_()
        buffers.start()
        self._advance = buffers.advance()

    def _leaf(self, position: int | None) -> Tensor:
        return self._workspace[
            self._plan.running if position is None else self._plan.state[position]
        ]

    def _clear_status(self) -> None:
        self._workspace[self._plan.taken].fill_(-1)

    def _launch(self, budget: int) -> None:
        self._workspace[self._plan.budget].fill_(budget)
        self._advance()

    def _status(self) -> tuple[int, bool, int]:
        taken, running, halt = self._workspace[self._plan.status].tolist()
        return taken + 1, bool(running), halt

    def _rows(self, first: int, end: int) -> Tensor:
        return self._workspace[self._plan.log][first:end].clone()

    def _raise(self, halt: int) -> NoReturn:
        raise_failure(halt, self._plan.checks, self._workspace.__getitem__)

    def load(self, state: Tree, running: Tensor) -> None:
        super().load(state, running)
        if self._plan.is_remembered:
            self._workspace[self._plan.is_remembered].zero_()

    def close(self) -> None:
        # The next solve may come on another stream, and must not overtake this one's copies.
        if self._is_asynchronous:
            self._buffers.busy_on = self._stream
        else:
            torch.cuda.current_stream(self._program.device).synchronize()
        self._workspace.release()
        self._owner.idle.append(self._buffers)
