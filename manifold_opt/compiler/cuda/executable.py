"""A program's blocks, launched in one way, on buffers that last from solve to solve."""

import contextlib
import time
from collections.abc import Callable, Container, Sequence
from contextlib import AbstractContextManager
from typing import TypeAlias

import torch
from torch import Tensor

from ...helpers.trees import Tree, leaves, map_leaves
from ..ir.evaluate import evaluator
from ..ir.program import Node, Program, Value
from ..runtime.interface import Copied
from . import card, conditional, functions
from .blocks import OVERRUN, Blocks, Work, works
from .launches import HostLoops
from .memory import Memory, SparsityChanged

Launcher: TypeAlias = Callable[[Memory, Value], HostLoops]

SECONDS_PER_LAUNCH = 0.25  # the host cannot see Ctrl-C until a launch ends


class DeviceProgram:
    def __init__(
        self, program: Program, on_host: Container[Node], launcher: Launcher, *, fuse: bool
    ) -> None:
        self.program, self.launcher = program, launcher
        self.blocks = Blocks(program, on_host)
        # Compiling pays only for what is repeated.
        repeated = set(works(self.blocks.advance[1:-1])) if fuse else set()
        self.fused = {work for work in repeated if not work.on_host and work.nodes}
        self.functions = {
            work: (functions.fused if work in self.fused else functions.plain)(work)
            for work in works(self.blocks.start + self.blocks.advance)
        }
        self.steps_per_launch = 1
        self.idle: list[_Instance] = []
        self.buffer_bytes = 0

    def on_device(self) -> AbstractContextManager[object]:
        device = self.program.device
        return torch.cuda.device(device) if card.is_cuda(device) else contextlib.nullcontext()

    def warm_memory(self, inputs: Sequence[Tensor]) -> Memory:
        """Buffers that hold the state at the start, so that any block can run on them."""
        memory = Memory(self.program, self.blocks, self.functions)
        memory.load(inputs)
        HostLoops(memory, self.blocks.halt).action(self.blocks.start)()
        self.buffer_bytes = memory.bytes
        return memory

    def work_of(self, node: Node) -> Work:
        return next(w for w in works(self.blocks.start + self.blocks.advance) if node in w.nodes)

    def start(self, inputs: Sequence[Tensor]) -> "_Instance":
        with self.on_device():
            try:
                instance = self.idle.pop()
            except IndexError:
                pass
            else:
                with contextlib.suppress(SparsityChanged):
                    return instance.begin(self, inputs)
            with torch.inference_mode(False):
                return _Instance(self, inputs).begin(self, inputs)


class _Instance:
    """The buffers and graphs of one solve at a time."""

    def __init__(self, owner: DeviceProgram, inputs: Sequence[Tensor]) -> None:
        self._blocks, self._program = owner.blocks, owner.program
        self._memory = owner.warm_memory(inputs)
        launcher = self._launcher = owner.launcher(self._memory, owner.blocks.halt)
        self._start, self._launch = map(launcher.action, (owner.blocks.start, owner.blocks.advance))
        self._memory.is_captured = type(launcher) is not HostLoops
        # Only while it runs: a cycle would keep the graphs' memory until the next collection.
        self._owner: DeviceProgram | None = None
        self._rows: list[Tensor] = []
        self._running, self._is_advancing = True, False

    def begin(self, owner: DeviceProgram, inputs: Sequence[Tensor]) -> "_Instance":
        self._memory.load(inputs)
        self._start()
        self._rows = [self._state(self._program.log_row)[None]]
        self._owner = owner
        return self

    def advance(self, steps: int) -> Tensor:
        owner, blocks, memory = self._owner, self._blocks, self._memory
        assert owner is not None
        began = time.perf_counter()
        with owner.on_device():
            memory[blocks.budget].fill_(min(steps, owner.steps_per_launch))
            memory[blocks.rows].zero_()  # Ctrl-C before the launch must not find the last one's
            self._is_advancing = True
            self._launch()
            taken, running, halt = memory[blocks.status].tolist()  # the one sync of an advance
        if halt:
            self._raise(halt)
        if taken:
            affordable = SECONDS_PER_LAUNCH * taken / (time.perf_counter() - began)
            owner.steps_per_launch = int(max(1, min(affordable, blocks.max_steps)))
        self._is_advancing = False
        rows, self._rows, self._running = self._rows, [], bool(running)
        return torch.cat([*rows, memory[blocks.log][:taken]])

    def undelivered_rows(self) -> list[Tensor]:
        taken = int(self._memory[self._blocks.rows]) if self._is_advancing else 0
        return [*self._rows, self._memory[self._blocks.log][:taken].clone()]

    def _raise(self, halt: int) -> None:
        if halt != OVERRUN:
            check, kept = self._blocks.checks[halt - 1]
            evaluator(check)(True, *[self._memory[cell] for cell in kept])
        raise RuntimeError(
            f"A loop on the device was stopped after {conditional.MAX_TRIPS:,} trips, since the "
            "host cannot interrupt it. Lower the solver's limit on inner steps."
        )

    def running(self) -> bool:
        return self._running

    def outputs(self) -> Tree:
        return map_leaves(self._state, self._program.outputs)

    def snapshot(self) -> Copied:
        return Copied(map_leaves(self._state, self._program.state))

    def load(self, state: Tree, running: Tensor) -> None:
        cells = self._blocks.running, *self._blocks.state
        for cell, tensor in zip(cells, leaves((running, state)), strict=True):
            self._memory[cell].copy_(tensor)
        self._running = bool(running)

    def _state(self, position: int) -> Tensor:
        return self._memory[self._blocks.state[position]].clone()

    def close(self) -> None:
        owner, self._owner = self._owner, None
        assert owner is not None
        if card.is_cuda(self._program.device):
            # The next solve may come on another stream, and must not overtake the copies.
            torch.cuda.current_stream(self._program.device).synchronize()
        owner.idle.append(self)
