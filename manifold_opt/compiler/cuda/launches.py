"""What the host does to run a list of blocks: as little as the device allows."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import TypeAlias

import torch

from ..ir.program import Value
from .blocks import If, Item, While, Work, works
from .card import Card
from .conditional import ConditionalGraph
from .memory import Memory

Action: TypeAlias = Callable[[], None]

_MASKED_TRIPS = 8


class HostLoops:
    """The host runs each block, and reads each flag."""

    def __init__(self, memory: Memory, halt: Value) -> None:
        self._memory, self._halt = memory, halt

    def action(self, items: Sequence[Item]) -> Action:
        actions = self._actions(items)

        def run() -> None:
            for action in actions:
                action()

        return run

    def _actions(self, items: Sequence[Item]) -> list[Action]:
        return list(map(self._item, items))

    def _item(self, item: Item) -> Action:
        if isinstance(item, Work):
            return self._work(item)
        flag, halt = self._memory[item.flag], self._memory[self._halt]
        if isinstance(item, If):
            body, otherwise = self.action(item.body), self.action(item.otherwise)
            return lambda: body() if flag else otherwise()
        trips = self._trips(item)

        def loop() -> None:
            while flag & (halt == 0):
                trips()

        return loop

    def _work(self, work: Work) -> Action:
        return functools.partial(self._memory.run, work)

    def _trips(self, loop: While) -> Action:
        return self.action(loop.body)


class MaskedGraphs(HostLoops):
    """Each block is a plain CUDA graph. That of an innermost loop holds several masked trips."""

    def __init__(self, memory: Memory, halt: Value, card: Card) -> None:
        super().__init__(memory, halt)
        self._card = card

    def _work(self, work: Work) -> Action:
        run = super()._work(work)
        return run if work.on_host else self._card.capture(run).replay

    def _trips(self, loop: While) -> Action:
        work, *others = loop.body
        # No mask can undo a write in place.
        if others or not isinstance(work, Work) or any(node.op == "put" for node in work.nodes):
            return super()._trips(loop)
        memory = self._memory

        def trips() -> None:
            for _ in range(_MASKED_TRIPS):
                memory.run(work, only_if=loop.flag)

        return self._card.capture(trips).replay


class ConditionalGraphs(MaskedGraphs):
    """All that lies between two ops of the host is one launch, loops included."""

    def _actions(self, items: Sequence[Item]) -> list[Action]:
        actions: list[Action] = []
        for needs_host, group in itertools.groupby(items, _needs_host):
            stretch = list(group)
            if needs_host or all(isinstance(item, Work) for item in stretch):
                actions += map(self._item, stretch)
            else:
                actions.append(self._graph(stretch))
        return actions

    def _graph(self, items: Sequence[Item]) -> Action:
        captured: dict[Work, torch.cuda.CUDAGraph] = {
            work: self._card.capture(functools.partial(self._memory.run, work))
            for work in works(items)
        }
        return ConditionalGraph(items, captured, self._memory, self._memory[self._halt])


def _needs_host(item: Item) -> bool:
    return any(work.on_host for work in works([item]))
