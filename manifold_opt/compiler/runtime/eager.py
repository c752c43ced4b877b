"""Runs an iteration's own Python, with nothing recorded."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ...helpers.trees import Tree, map_leaves, unflatten
from ..trace.iteration import Iteration
from .interface import Copied, Summary


class Eager:
    name = "eager"
    step_downs = ()
    was_compiled = False
    held_bytes = 0

    def __init__(self, iteration: Iteration, example_inputs: Tree) -> None:
        self._iteration = iteration
        self._example_inputs = example_inputs

    def start(self, inputs: Sequence[Tensor]) -> "_EagerRun":
        return _EagerRun(self._iteration, unflatten(self._example_inputs, inputs))

    def summary(self) -> Summary:
        return Summary()


class _EagerRun:
    def __init__(self, iteration: Iteration, inputs: Tree) -> None:
        self._iteration, self._inputs = iteration, map_leaves(torch.clone, inputs)
        self._state = iteration.init(self._inputs)
        self._rows = [iteration.log_row(self._state)]

    def advance(self, steps: int) -> Tensor:
        for _ in range(steps):
            if not self.running():
                break
            self._state = self._iteration.step(self._inputs, self._state)
            self._rows.append(self._iteration.log_row(self._state))
        rows, self._rows = self._rows, []
        return torch.stack(rows) if rows else self._iteration.log_row(self._state)[None][:0]

    def undelivered_rows(self) -> list[Tensor]:
        return [row[None] for row in self._rows]

    def running(self) -> bool:
        return bool(self._iteration.running(self._state))

    def outputs(self) -> Tree:
        return map_leaves(torch.clone, self._iteration.outputs(self._state))

    def snapshot(self) -> Copied:
        return Copied(map_leaves(torch.clone, self._state))

    def load(self, state: Tree, running: Tensor) -> None:
        self._state = state

    def close(self) -> None:
        pass
