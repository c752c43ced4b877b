"""Solves that take their minibatches from a `DataLoader`."""

import contextlib
import dataclasses
import time

import torch
from torch import Tensor

from ...compiler import Snapshot, layout_of
from ...helpers.slow_path import step_down
from ...helpers.trees import Tree
from ...problem.bound import bound_to
from ..building.build import build
from ..building.ready import Ready
from ..calls.call import Call, live_oracle
from ..checkpoints.random_state import random_state, set_random_state
from ..task import Task

_CHANGES = (
    "The cost reads values of the batch in Python, or the batch holds objects besides tensors. "
    "Keep the values in torch, and have the DataLoader give only tensors.",
    "each batch is recorded anew",
)


class LoaderRun:
    """Each step is a run of its own, on the next batch, that resumes the last one's state."""

    def __init__(self, task: Task, call: Call, ready: Ready) -> None:
        assert call.stream is not None
        self.call, self._stream, self.compile_time = call, call.stream, 0.0
        # The first batch has been through the safety nets.
        self._task = dataclasses.replace(
            task, options=dataclasses.replace(task.options, check=False)
        )
        self._first = ready
        self._run = ready.start(call.inputs, call.arguments)
        self._rows = [self._run.advance(0)]
        self._stream.place_after_step = self._stream.place

    def advance(self, steps: int) -> Tensor:
        for _ in range(steps):
            if not self.running():
                break
            self._step()
        rows, self._rows = torch.cat(self._rows), [self._rows[0][:0]]
        return rows

    def _step(self) -> None:
        inputs = self.call.inputs._replace(resumed=self._run.snapshot().state)
        call = self.call._replace(inputs=inputs, arguments=self._stream.next())
        ready = self._ready_for(call)
        with contextlib.ExitStack() as stack:
            if ready.runs_python:
                live = live_oracle(self._task, call, ready.concessions)
                stack.enter_context(bound_to(live, inputs.start))
            run = ready.start(inputs, call.arguments)
            stack.callback(lambda: run.close())  # by then it is the old one, unless the step fails
            self._rows.append(run.advance(1)[1:])
            run, self._run, self.call = self._run, run, call
            self._stream.place_after_step = self._stream.place

    def _ready_for(self, call: Call) -> Ready:
        first, key = self._first, tuple(map(layout_of, call.arguments.tensors))
        if key in first.steps:
            recorded_for, ready = first.steps[key]
            if ready.suits(call.arguments, recorded_for):
                return ready
            step_down([_CHANGES], first.notes, strict=call.options.strict)
            first.notes += [_CHANGES[0]] * (_CHANGES[0] not in first.notes)
        began, device = time.perf_counter(), call.like.device
        before = random_state(device)  # a resumed run records at other steps, and must draw alike
        ready = build(self._task, call, first.concessions, [*first.said, *first.notes])
        set_random_state(before, device)
        self.compile_time += time.perf_counter() - began
        first.steps[key] = call.arguments, ready
        return ready

    def undelivered_rows(self) -> list[Tensor]:
        return self._rows

    def running(self) -> bool:
        return self._run.running()

    def outputs(self) -> Tree:
        return self._run.outputs()

    def snapshot(self) -> Snapshot:
        return self._run.snapshot()

    def load(self, state: Tree, running: Tensor) -> None:
        self._run.load(state, running)

    def close(self) -> None:
        self._run.close()
