"""A batch whose instances are solved one after another, since each needs Python of its own."""

import contextlib
import dataclasses
import operator
from collections.abc import Iterator

import torch
from torch import Tensor

from ...compiler import Copied, Run
from ...helpers.trees import Tree, map_leaves
from ...problem.bound import bound_to
from ...problem.live import Forgiving
from ..building.build import build
from ..building.ready import Ready
from ..calls.call import Call, live_oracle
from ..outer_loop import Progress, outputs_of
from ..task import Task


class LoopedRun:
    """Between advances an instance is only its state, so memory is as in any batch."""

    def __init__(self, task: Task, call: Call, ready: Ready) -> None:
        assert call.many is not None
        # One instance has been through the safety nets.
        self._task = dataclasses.replace(
            task, options=dataclasses.replace(task.options, check=False)
        )
        self._call, self._ready = call, ready
        self._size, self._logs = call.many.size, call.options.logs_instances
        self._states: list[Progress] = []
        self._undelivered: list[Tensor] = []

    def advance(self, steps: int) -> Tensor:
        if not self._states:
            self._states = [self._advanced(index, None, 0)[0] for index in range(self._size)]
            self._undelivered = [self.snapshot().state.log_row[None, : self._size * self._logs]]
        # A log needs all instances level with each other. Without one, half an advance counts.
        states, logs = list(self._states) if self._logs else self._states, []
        for index, state in enumerate(states):
            states[index], log = self._advanced(index, state, steps)
            logs.append(log)
        self._states, taken = states, max(map(len, logs))
        rows = [
            torch.cat([log, state.log_row.expand(taken - len(log), -1)])
            for state, log in zip(states, logs, strict=True)
        ]
        earlier, self._undelivered = self._undelivered, []
        return torch.cat([*earlier, torch.stack(rows, 1)[:, : self._size * self._logs]])

    def _advanced(self, index: int, state: Progress | None, steps: int) -> tuple[Progress, Tensor]:
        if state is not None and (state.outcome or not steps):
            return state, state.log_row[None][:0]
        with self._started(index) as run:
            log = run.advance(0)[:0]
            if state is not None:
                run.load(state, state.outcome == 0)
            while len(log) < steps and run.running():
                log = torch.cat([log, run.advance(steps - len(log))])
            return run.snapshot().state, log

    @contextlib.contextmanager
    def _started(self, index: int) -> Iterator[Run]:
        task, ready = self._task, self._ready
        call = self._call.at_instance(index)._replace(many=None)
        if not ready.suits(call.arguments, self._call.arguments):
            # The start may be what has failed, and its values decide nothing that is recorded.
            example = call._replace(inputs=self._call.inputs)
            ready = build(task, example, ready.concessions, [*ready.said, *ready.notes])
        oracle = Forgiving(live_oracle(task, call, ready.concessions))
        with (
            bound_to(oracle, call.inputs.start),
            contextlib.closing(ready.start(call.inputs, call.arguments)) as run,
        ):
            yield run

    def undelivered_rows(self) -> list[Tensor]:
        return self._undelivered

    def running(self) -> bool:
        return not all(state.outcome for state in self._states)

    def outputs(self) -> Tree:
        return outputs_of(self.snapshot().state)

    def snapshot(self) -> Copied:
        return Copied(map_leaves(lambda *rows: torch.stack(rows), *self._states))

    def load(self, state: Tree, running: Tensor) -> None:
        self._states = [map_leaves(operator.itemgetter(i), state) for i in range(self._size)]

    def close(self) -> None:
        pass
