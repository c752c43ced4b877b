"""Runs an optimised program as torch calls, with the host driving its loops."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import TypeAlias

import torch
from torch import Tensor

from ...helpers.diagnostics import Diagnostic
from ...helpers.trees import Tree, leaves, map_leaves
from ..ir.evaluate import as_parameter, evaluator
from ..ir.program import Block, Node, Program, Value
from .host_run import HostRun
from .interface import CallSite, Copied, Summary

Values: TypeAlias = dict[Value, Tensor]
BlockRunner: TypeAlias = Callable[[Values, Sequence[Tensor]], list[Tensor]]


class Replay:
    name = "replay"
    was_compiled = False
    held_bytes = 0

    def __init__(self, program: Program, diagnostics: Sequence[Diagnostic] = ()) -> None:
        self.program, self.diagnostics = program, diagnostics
        loop = program.main_loop
        self.init = block_runner(
            Block(program.body.parameters, program.body.nodes[:-1], loop.inputs), loop
        )
        self.step = block_runner(loop.blocks[0])

    def start(self, inputs: Sequence[Tensor]) -> "_ReplayRun":
        return _ReplayRun(self, inputs)

    def summary(self) -> Summary:
        return Summary(list(_torch_calls(self.program.body, 0)))


class _ReplayRun(HostRun):
    def __init__(self, replay: Replay, inputs: Sequence[Tensor]) -> None:
        self._replay, self._program = replay, replay.program
        tensors = [*inputs, *self._program.constants]
        self._values: Values = {}
        self._flag, *self._state = replay.init(
            self._values, list(map(as_parameter, tensors, self._program.body.parameters))
        )
        super().__init__()

    def _step(self) -> None:
        self._flag, *self._state = self._replay.step(self._values, self._state)

    def _log_row(self) -> Tensor:
        return self._state[self._program.log_row]

    def running(self) -> bool:
        return bool(self._flag)

    def outputs(self) -> Tree:
        return map_leaves(self._copy, self._program.outputs)

    def snapshot(self) -> Copied:
        return Copied(map_leaves(self._copy, self._program.state))

    def load(self, state: Tree, running: Tensor) -> None:
        self._flag, self._state = running, leaves(state)

    def _copy(self, position: int) -> Tensor:
        return self._state[position].clone(memory_format=torch.contiguous_format)

    def close(self) -> None:
        self._values.clear()


def block_runner(block: Block, followed_by: Node | None = None) -> BlockRunner:
    """A function that runs `block`, and frees each of its values after the last use."""
    needed = {*block.results, *(followed_by.uses() if followed_by else ())}
    own = {value for node in block.nodes for value in node.outputs}
    plan = []
    for node in reversed(block.nodes):
        last_uses = (node.uses() & own) - needed
        needed |= last_uses
        plan.append((_action(node), last_uses))
    plan.reverse()

    def run(values: Values, arguments: Sequence[Tensor]) -> list[Tensor]:
        values.update(zip(block.parameters, arguments, strict=True))
        for action, last_uses in plan:
            action(values)
            for value in last_uses:
                del values[value]
        return [values[value] for value in block.results]

    return run


_routine_runner = functools.lru_cache(maxsize=64)(block_runner)


def _action(node: Node) -> Callable[[Values], None]:
    inputs, outputs = node.inputs, node.outputs
    if node.op == "invoke":
        routine = _routine_runner(node.attribute)
        return lambda values: values.update(
            zip(outputs, routine({}, [values[value] for value in inputs]), strict=True)
        )
    runners = [block_runner(block) for block in node.blocks]
    in_place = [i for b in node.blocks for i, p in enumerate(b.parameters) if p in b.stacks()]
    function = None if runners else evaluator(node)

    def loop(values: Values) -> None:
        flag, *state = [values[value] for value in inputs]
        for position in in_place:
            state[position] = state[position].clone(memory_format=torch.contiguous_format)
        while flag:
            flag, *state = runners[0](values, state)
        values.update(zip(outputs, state, strict=True))

    def branch(values: Values) -> None:
        arm = runners[0 if values[inputs[0]] else 1]
        values.update(zip(outputs, arm(values, ()), strict=True))

    if function is None:
        return loop if node.op == "loop" else branch

    def call(values: Values) -> None:
        values.update(zip(outputs, function(*[values[value] for value in inputs]), strict=True))

    def primitive(values: Values) -> None:
        values[outputs[0]] = function(*[values[value] for value in inputs])

    return call if node.op in ("call", "check") else primitive


def _torch_calls(block: Block, depth: int) -> Iterator[CallSite]:
    for node in block.nodes:
        for inner in node.blocks:
            yield from _torch_calls(inner, depth + (node.op == "loop"))
        if not node.blocks and node.op not in ("view", "constant"):
            yield CallSite(node, depth)
