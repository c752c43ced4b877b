"""Runs an iteration's own Python, with nothing recorded."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ...helpers.trees import Tree, map_leaves, unflatten
from ..trace.iteration import Iteration
from .host_run import HostRun
from .interface import Copied, Summary


class Eager:
    name = "eager"
    diagnostics = ()
    was_compiled = False
    held_bytes = 0

    def __init__(self, iteration: Iteration, example_inputs: Tree) -> None:
        self._iteration = iteration
        self._example_inputs = example_inputs

    def start(self, inputs: Sequence[Tensor]) -> "_EagerRun":
        return _EagerRun(self._iteration, unflatten(self._example_inputs, inputs))

    def summary(self) -> Summary:
        return Summary()


def _without_graph(state: Tree) -> Tree:
    """A step may read a tensor that requires grad, and the graph would then grow on each step."""
    return map_leaves(lambda leaf: leaf.detach() if leaf.requires_grad else leaf, state)


class _EagerRun(HostRun):
    def __init__(self, iteration: Iteration, inputs: Tree) -> None:
        self._iteration, self._inputs = iteration, map_leaves(torch.clone, inputs)
        self._state = _without_graph(iteration.init(self._inputs))
        super().__init__()

    def _step(self) -> None:
        self._state = _without_graph(self._iteration.step(self._inputs, self._state))

    def _log_row(self) -> Tensor:
        return self._iteration.log_row(self._state)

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
