"""The program of one instance as that of a batch, whose loops run under a mask."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import torch

from ..windows import Window, whole
from .builder import Builder
from .copying import Copier, copy_program
from .guards import indices_of
from .passes import optimize
from .program import COSTLY, POINTWISE, REDUCTIONS, Block, Node, Program, Value


class Instances(NamedTuple):
    """The shape of a batch. Its runs have a leading axis on each leaf of the state."""

    size: int
    is_batched: tuple[bool, ...]  # for each input
    logs: bool  # whether the rows of its log have an entry for each instance, or none at all


def why_not_vectorized(program: Program, instances: Instances) -> str | None:
    """What the program does that only a loop over the instances can do."""
    batched = _batched_values(program.body, instances, program.main_loop.inputs[:1])
    for node in program.body.walk():
        if node.effect and node.op == "call" and node.outputs:
            return "draws random numbers"
        if not (node.blocks or batched.isdisjoint(node.inputs)):
            if node.effect:
                return f"checks its values with {node.name}"
            if any(value.layout is not torch.strided for value in node.outputs):
                return "makes a sparse matrix for each instance"
    return None


def vectorize(program: Program, instances: Instances) -> Program:
    """Its state is the old one, then which instances are running, and then the row to log."""
    program = copy_program(program, inline_routines=True)
    batched = _batched_values(program.body, instances, program.main_loop.inputs[:1])
    return optimize(_Vectorizer(program.body, instances, batched, program.device).whole(program))


def vectorize_block(
    block: Block, instances: Instances, device: torch.device
) -> tuple[Block, list[bool]]:
    """Also gives which of its results have a leading axis of instances."""
    block = Copier(inline_routines=True).block(block)
    batched = _batched_values(block, instances, ())
    body = _Vectorizer(block, instances, batched, device).block()
    return body, [value in batched for value in block.results]


def can_map(node: Node) -> bool:
    """Whether `map_nodes` takes it. A call of torch would lose its kernel, and any later batch."""
    opaque = "call", "check", "invoke", "sparse_matmul"
    return not any(each.effect or each.op in opaque for each in Block(nodes=[node]).walk())


def map_nodes(
    builder: Builder,
    nodes: list[Node],
    size: int,
    stacks: dict[Value, Value],
    renamed: dict[Value, Value],
    result: Value,
) -> Value:
    """Appends `nodes` for `size` rows at once, and gives `result` for each row.

    `stacks` has the values that differ by row. Any other that the nodes use stands for itself,
    unless it is `renamed`.
    """
    block, instances = Block([], nodes, [result]), Instances(size, (), False)
    batched = _batched_values(block, instances, [*stacks])
    vectorizer = _Vectorizer(block, instances, batched, result.device, builder)
    return vectorizer.stack({value: value for value in block.uses()} | renamed | stacks)


def _batched_values(body: Block, instances: Instances, also: Sequence[Value]) -> set[Value]:
    """Those that may differ between instances."""
    pairs = zip(body.parameters, instances.is_batched, strict=False)
    batched = {value for value, is_batched in pairs if is_batched}
    batched.update(also)
    size = 0
    while size < len(batched):  # a loop's results flow back to its parameters
        size = len(batched)
        for node in body.walk():
            if not node.blocks:
                batched.update(() if batched.isdisjoint(node.inputs) else node.outputs)
                continue
            sources = [block.results for block in node.blocks]
            targets = [node.outputs]
            flags = [node.inputs[0]]
            if node.op == "loop":
                flags.append(sources[0][0])
                sources = [node.inputs[1:], sources[0][1:]]
                targets.append(node.blocks[0].parameters)
            for position in range(len(node.outputs)):
                if not batched.isdisjoint([*flags, *(values[position] for values in sources)]):
                    batched.update(values[position] for values in targets)
    return batched


class _Vectorizer:
    """The new form of a batched value has a leading axis. That of any other has its old shape."""

    def __init__(
        self,
        old: Block,
        instances: Instances,
        batched: set[Value],
        device: torch.device,
        builder: Builder | None = None,
    ) -> None:
        self._old, self._size, self._logs, self._batched = (
            old,
            instances.size,
            instances.logs,
            batched,
        )
        self._fixed = {*old.parameters, *(value for node in old.nodes for value in node.outputs)}
        self._new: dict[Value, Value] = {}
        self._body = Block(self._declare(old.parameters))
        self._builder = builder or Builder(self._body)
        self._everyone = self._builder.full(Value((self._size,), torch.bool, device), True)

    def block(self) -> Block:
        self._nodes(self._old.nodes, self._everyone)
        self._body.results = [self._new[value] for value in self._old.results]
        return self._body

    def stack(self, known: dict[Value, Value]) -> Value:
        self._new.update(known)
        self._nodes(self._old.nodes, self._everyone)
        return self._spread(self._old.results[0])

    def whole(self, program: Program) -> Program:
        self._nodes(self._old.nodes[:-1], self._everyone)
        # Back ends count their steps by the log's rows, so those always have one instance.
        logged = program.log_row, self._size if self._logs else 1
        self._masked_loop(program.main_loop, self._everyone, logged)
        count = len(program.main_loop.outputs)
        state = program.state, count, count + 1
        return replace(program, body=self._body, log_row=count + 1, state=state, baked_numbers={})

    def _declare(self, values: Sequence[Value]) -> list[Value]:
        for value in values:
            shape = (self._size,) * (value in self._batched) + value.shape
            self._new[value] = Value(shape, value.dtype, value.device, value.layout)
        return [self._new[value] for value in values]

    def _spread(self, value: Value) -> Value:
        """With the leading axis, whether or not it is batched."""
        return self._builder.expand(self._new[value], (self._size, *value.shape))

    def _fitting(self, values: Sequence[Value], targets: Sequence[Value]) -> list[Value]:
        pairs = zip(values, targets, strict=True)
        return [self._spread(v) if t in self._batched else self._new[v] for v, t in pairs]

    def _aligned(self, value: Value, rank: int) -> Value:
        """So that it broadcasts against a batch of tensors of that rank."""
        if value not in self._batched:
            return self._new[value]
        shape = (self._size, *(1,) * (rank - len(value.shape)), *value.shape)
        return self._builder.reshape(self._new[value], shape)

    def _swapped(self, value: Value) -> Value:
        return self._builder.permute(value, [1, 0, *range(2, len(value.shape))])

    def _choose(self, mask: Value, if_true: Value, if_false: Value) -> Value:
        mask = self._builder.reshape(mask, (self._size, *(1,) * (len(if_true.shape) - 1)))
        return self._builder.pointwise("where", mask, if_true, if_false)

    def _nodes(self, nodes: Sequence[Node], active: Value) -> None:
        """`active` marks the instances whose results will count."""
        for node in nodes:
            self._builder.site = node.site
            flags = node.inputs[:1] + (node.blocks[0].results[:1] if node.op == "loop" else [])
            if node.blocks and not self._batched.isdisjoint(flags):
                (self._masked_loop if node.op == "loop" else self._masked_branch)(node, active)
            elif node.blocks:
                (self._loop if node.op == "loop" else self._branch)(node, active)
            elif self._batched.isdisjoint(node.inputs):
                self._copy(node, [self._new[value] for value in node.inputs], node.attribute)
            elif node.op == "call":
                self._call(node, active)
            else:
                self._new[node.outputs[0]] = self._primitive(node)

    def _copy(self, node: Node, inputs: list[Value], attribute: object) -> None:
        outputs = self._declare(node.outputs)
        self._builder.add(Node(node.op, inputs, outputs, attribute, effect=node.effect))

    def _call(self, node: Node, active: Value) -> None:
        written = node.attribute.written
        flags = tuple(v in self._batched or i in written for i, v in enumerate(node.inputs))
        pairs = zip(node.inputs, flags, strict=True)
        inputs = [self._spread(value) if flag else self._new[value] for value, flag in pairs]
        # An instance that is masked may compute any index, and must not fail the others by it.
        for position in (index.operand.position for index in indices_of(node)):
            index = node.inputs[position]
            if index in self._batched and index not in self._fixed and index.dtype.itemsize > 1:
                zero = self._builder.full(index.like(()), 0)
                inputs[position] = self._choose(active, inputs[position], zero)
        self._copy(node, inputs, node.attribute._replace(is_batched=flags))

    def _primitive(self, node: Node) -> Value:
        builder, op, (out,), first = self._builder, node.op, node.outputs, node.inputs[0]
        if op in POINTWISE:
            return builder.pointwise(op, *(self._aligned(v, len(out.shape)) for v in node.inputs))
        if op in REDUCTIONS:
            return builder.reduce(op, self._new[first], [axis + 1 for axis in node.attribute])
        if op == "cast":
            return builder.cast(self._new[first], out.dtype, out.device)
        if op == "view":
            return builder.view(self._new[first], self._in_each(node.attribute, first))
        if op == "assemble":
            pieces = []
            for value, placement in zip(node.inputs[1:], node.attribute, strict=True):
                window = self._in_each(placement.window, first)
                piece = builder.expand(self._aligned(value, len(window.shape) - 1), window.shape)
                pieces.append((piece, placement._replace(window=window)))
            return builder.assemble(self._spread(first), pieces)
        if op in ("take", "put"):  # these belong to scans, which all instances run in step
            stack, index = self._swapped(self._spread(first)), self._new[node.inputs[1]]
            if op == "take":
                return builder.take(stack, index)
            return self._swapped(builder.put(stack, index, self._spread(node.inputs[2])))
        return self._product(op, *node.inputs)

    def _in_each(self, window: Window, base: Value) -> Window:
        return Window((self._size, *window.shape), (base.size, *window.strides), window.offset)

    def _product(self, op: str, a: Value, b: Value) -> Value:
        """A matrix that all instances share is used once, in one large product."""
        builder, size, (rows, inner), columns = self._builder, self._size, a.shape[-2:], b.shape[-1]
        if len(a.shape) == 2 and a not in self._batched:
            wide = builder.reshape(self._swapped(self._new[b]), (inner, size * columns))
            product = builder.emit(op, [self._new[a], wide], b.like((rows, size * columns)))
            return self._swapped(builder.reshape(product, (rows, size, columns)))
        if len(b.shape) == 2 and b not in self._batched:
            tall = builder.reshape(self._new[a], (size * rows, inner))
            return builder.reshape(builder.matmul(tall, self._new[b]), (size, rows, columns))
        return builder.matmul(self._spread(a), self._spread(b))

    def _branch(self, node: Node, active: Value) -> None:
        arms = Block(), Block()
        for arm, old in zip(arms, node.blocks, strict=True):
            with self._builder.inside(arm):
                self._nodes(old.nodes, active)
                arm.results = self._fitting(old.results, node.outputs)
        inputs, outputs = [self._new[node.inputs[0]]], self._declare(node.outputs)
        self._builder.add(Node("branch", inputs, outputs, node.attribute, arms, node.effect))

    def _masked_branch(self, node: Node, active: Value) -> None:
        builder, condition, results = self._builder, self._new[node.inputs[0]], []
        sides = condition, builder.pointwise("logical_not", condition)
        for arm, side in zip(node.blocks, sides, strict=True):
            run = self._arm_if_any if node.attribute is COSTLY else self._arm
            results.append(run(arm, builder.pointwise("logical_and", active, side)))
        for output, if_true, if_false in zip(node.outputs, *results, strict=True):
            self._new[output] = self._choose(condition, if_true, if_false)

    def _arm(self, arm: Block, active: Value) -> list[Value]:
        self._nodes(arm.nodes, active)
        return list(map(self._spread, arm.results))

    def _arm_if_any(self, arm: Block, active: Value) -> list[Value]:
        builder, (taken, skipped) = self._builder, (Block(), Block())
        with builder.inside(taken):
            taken.results = self._arm(arm, active)
        with builder.inside(skipped):
            skipped.results = [builder.full(value, 0) for value in taken.results]
        is_wanted = builder.reshape(builder.reduce("any", active, [0]), ())
        outputs, effect = [v.like() for v in taken.results], any(n.effect for n in taken.nodes)
        return builder.add(Node("branch", [is_wanted], outputs, COSTLY, (taken, skipped), effect))

    def _loop(self, node: Node, active: Value) -> None:
        old, builder = node.blocks[0], self._builder
        stacks = old.stacks() & self._batched

        def turned(values: Sequence[Value]) -> list[Value]:
            """A stack is written in place, a trip at a time, so its instances come second."""
            pairs = zip(values, old.parameters, strict=True)
            return [self._swapped(value) if p in stacks else value for value, p in pairs]

        start = turned(self._fitting(node.inputs[1:], old.parameters))
        body = Block([value.like() for value in start])
        with builder.inside(body):
            self._new.update(zip(old.parameters, turned(body.parameters), strict=True))
            self._nodes(old.nodes, active)
            results = turned(self._fitting(old.results[1:], old.parameters))
            body.results = [self._new[old.results[0]], *results]
        inputs, outputs = [self._new[node.inputs[0]], *start], [value.like() for value in start]
        builder.add(Node("loop", inputs, outputs, node.attribute, (body,), node.effect))
        self._new.update(zip(node.outputs, turned(outputs), strict=True))

    def _masked_loop(
        self, node: Node, active: Value, logged: tuple[int, int] | None = None
    ) -> None:
        """It goes on while any instance does. `logged` is the log's row, and how many it takes."""
        old, builder = node.blocks[0], self._builder

        def carried(state: list[Value], mask: Value, flag: Value) -> list[Value]:
            mask = builder.pointwise("logical_and", mask, self._spread(flag))
            values = [builder.reshape(builder.reduce("any", mask, [0]), ()), *state, mask]
            if logged:
                rows = state[logged[0]]
                values.append(builder.view(rows, whole(rows.shape).narrow(0, 0, logged[1])))
            return values

        inputs = carried(list(map(self._spread, node.inputs[1:])), active, node.inputs[0])
        body = Block([value.like() for value in inputs[1:]])
        mask = body.parameters[len(old.parameters)]
        with builder.inside(body):
            self._new.update(zip(old.parameters, body.parameters, strict=False))
            self._nodes(old.nodes, mask)
            pairs = zip(old.results[1:], body.parameters, strict=False)
            state = [self._choose(mask, self._spread(new), before) for new, before in pairs]
            body.results = carried(state, mask, old.results[0])
        outputs = [value.like() for value in body.parameters]
        builder.add(Node("loop", inputs, outputs, node.attribute, (body,), node.effect))
        self._new.update(zip(node.outputs, outputs, strict=False))
