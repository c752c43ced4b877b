"""A program as straight blocks between its loops and branches, which talk through cells.

A cell is a value that gets a buffer of its own. No other memory outlives a block, so captured
blocks can share one pool and run in any order.
"""

import functools
from collections.abc import Callable, Container, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import torch
from torch import Tensor

from ..ir.program import Block, Call, Node, Operand, Program, Value
from . import draws

MAX_STEPS_PER_LAUNCH = 1024
_MAX_LOGGED_ENTRIES = 2**16  # each step copies the log, whose rows are long in a batch
OVERRUN = -1
"""The value of `halt` once a loop has passed its cap. Check i, failing, sets it to i + 1."""


@dataclass(eq=False)
class Work:
    """Evaluates `nodes`, and then makes all its assignments at once."""

    on_host: bool = False
    nodes: list[Node] = field(default_factory=list)
    assignments: dict[Value, Value] = field(default_factory=dict)  # cell: its new value
    inputs: list[Value] = field(default_factory=list)


@dataclass(eq=False)
class While:
    flag: Value
    body: list["Item"]


@dataclass(eq=False)
class If:
    flag: Value
    body: list["Item"]
    otherwise: list["Item"]


Item: TypeAlias = Work | While | If


def works(items: Sequence[Item]) -> Iterator[Work]:
    for item in items:
        if isinstance(item, Work):
            yield item
        else:
            yield from works(item.body + (item.otherwise if isinstance(item, If) else []))


class Blocks:
    """`start` runs once per solve. `advance` takes up to `budget` steps, and then sets `status`."""

    def __init__(self, program: Program, on_host: Container[Node]) -> None:
        self._on_host = on_host
        self._items: list[Item] = []
        self._same_cell: dict[Value, Value] = {}
        self._seeding = Work(on_host=True)
        loop = program.main_loop
        self.state = loop.blocks[0].parameters
        self.checks: list[tuple[Node, list[Value]]] = []  # with the cells that keep its inputs
        self.halt, self.budget, rows = (Value((), torch.int64, program.device) for _ in range(3))
        running, go_on = (Value((), torch.bool, program.device) for _ in range(2))
        self.rows, self.running = rows, running
        row = self.state[program.log_row]
        self.max_steps = max(1, min(MAX_STEPS_PER_LAUNCH, _MAX_LOGGED_ENTRIES // row.size))
        self.log = row.like((self.max_steps + 1, *row.shape))
        self.status = rows.like((3,))  # steps taken, whether it is running, halt

        self._update(self.halt, torch.zeros_like, self.halt)
        self._nodes(program.body.nodes[:-1])
        self._assign([running, *self.state], loop.inputs)
        start, self._items = self._items, []

        def step() -> None:
            self._nodes(loop.blocks[0].nodes)
            self._assign([running, *self.state], loop.blocks[0].results)
            self._update(self.log, _logged, self.log, rows, row)
            self._update(rows, lambda taken: taken + 1, rows)
            self._update(go_on, _may_step, running, rows, self.budget)

        self._update(rows, torch.zeros_like, rows)
        self._update(go_on, _may_step, running, rows, self.budget)
        self._items.append(While(go_on, self._nested(step)))
        self._update(self.status, _status, rows, running, self.halt)
        self.start, self.advance = (
            [*[self._seeding] * bool(self._seeding.nodes), *start],
            self._items,
        )
        self._connect(list(works(self.start + self.advance)))

    def cell(self, value: Value) -> Value:
        return self._same_cell.get(value, value)

    def _work(self) -> Work:
        last = self._items[-1] if self._items else None
        if not isinstance(last, Work) or last.on_host:
            self._items.append(last := Work())
        return last

    def _nested(self, fill: Callable[[], None]) -> list[Item]:
        outer, self._items = self._items, []
        fill()
        inner, self._items = self._items, outer
        return inner

    def _nodes(self, nodes: Sequence[Node]) -> None:
        for node in nodes:
            if node.op == "view":
                continue  # each block that uses it takes it anew, so that it is never copied
            if node in self._on_host:
                self._items.append(Work(on_host=True, nodes=[node]))
            elif node.op == "loop":
                self._loop(node)
            elif node.op == "branch":
                self._branch(node)
            elif node.op == "check":
                self._check(node)
            elif node.effect and draws.can_hash(node):
                self._draw(node)
            else:
                self._work().nodes.append(node)

    def _assign(self, cells: Sequence[Value], values: Sequence[Value]) -> None:
        self._work().assignments.update(zip(cells, values, strict=True))

    def _update(self, cell: Value, function: Callable[..., Tensor], *cells: Value) -> None:
        """cell = function(*cells), after the assignments that this block has made so far."""
        work = self._work()
        inputs = [work.assignments.get(value, value) for value in cells]
        work.nodes.append(_node(function, inputs, [cell.like()]))
        work.assignments[cell] = work.nodes[-1].outputs[0]

    def _run_and_assign(self, block: Block, cells: Sequence[Value]) -> list[Item]:
        def fill() -> None:
            self._nodes(block.nodes)
            self._assign(cells, block.results)

        return self._nested(fill)

    def _loop(self, node: Node) -> None:
        body = node.blocks[0]
        cells = [node.inputs[0].like(), *body.parameters]
        self._assign(cells, node.inputs)
        self._items.append(While(cells[0], self._run_and_assign(body, cells)))
        self._same_cell.update(zip(node.outputs, body.parameters, strict=True))

    def _branch(self, node: Node) -> None:
        flag = node.inputs[0].like()
        self._assign([flag], node.inputs)
        self._items.append(If(flag, *(self._run_and_assign(b, node.outputs) for b in node.blocks)))

    def _check(self, node: Node) -> None:
        """The first check to fail ends all loops, and keeps what the host needs to raise it."""
        failed, *inputs = node.inputs
        kept = [value.like() for value in inputs]
        self.checks.append((node, kept))
        code = len(self.checks)
        for cell, value in zip(kept, inputs, strict=True):
            self._update(
                cell, lambda halt, new, old: new.where(halt == 0, old), self.halt, value, cell
            )
        self._update(
            self.halt,
            lambda halt, now: halt.masked_fill(now & (halt == 0), code),
            self.halt,
            failed,
        )

    def _draw(self, node: Node) -> None:
        counter = self.halt.like()
        self._seeding.nodes.append(_node(functools.partial(draws.seed, node), [], [counter.like()]))
        self._seeding.assignments[counter] = self._seeding.nodes[-1].outputs[0]
        work, outputs = self._work(), [counter.like(), *node.outputs]
        work.nodes.append(
            _node(functools.partial(draws.draw, node), [counter, *node.inputs], outputs)
        )
        work.assignments[counter] = outputs[0]

    def _connect(self, all_works: list[Work]) -> None:
        """Give each block its views and its inputs, and a cell to each value that leaves one."""
        for work in all_works:
            nodes, work.nodes = work.nodes, []
            known: set[Value] = set()
            for node in nodes:
                _require(work, node.inputs, known)
                work.nodes.append(node)
                known.update(node.outputs)
            _require(work, list(work.assignments.values()), known)
        shared = {value for work in all_works for value in work.inputs}
        for work in all_works:
            made = (value for node in work.nodes for value in node.outputs)
            work.assignments.update((value, value) for value in made if value in shared)


def _require(work: Work, values: Sequence[Value], known: set[Value]) -> None:
    for value in values:
        if value in known:
            continue
        known.add(value)
        if view := value.made_by("view"):
            _require(work, view.inputs, known)
            work.nodes.append(view)
        else:
            work.inputs.append(value)


def _node(function: Callable[..., Any], inputs: list[Value], outputs: list[Value]) -> Node:
    operands, kept = tuple(map(Operand, range(len(inputs)))), tuple(range(len(outputs)))
    return Node("call", inputs, outputs, Call("", function, operands, kept=kept, any_strides=True))


def _logged(log: Tensor, rows: Tensor, row: Tensor) -> Tensor:
    return log.index_copy(0, rows[None], row[None])


def _may_step(running: Tensor, rows: Tensor, budget: Tensor) -> Tensor:
    return running & (rows < budget)


def _status(rows: Tensor, running: Tensor, halt: Tensor) -> Tensor:
    return torch.stack([rows, running.long(), halt])
