"""From the nodes of a program to steps on arrays: the one lowering of loops and branches."""

from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple, cast

import numpy
import torch

from ..ir.builder import is_unset
from ..ir.evaluate import evaluator
from ..ir.indexing import read_only_where_written, scattered_again
from ..ir.program import POINTWISE, PRIMITIVE_DTYPES, REDUCTIONS, Block, Node, Program, Value
from ..ir.reuse import Reuse, find_reuse
from ..ir.subroutines import overwritten_sites
from ..windows import Window, compose, whole
from .arrays import Array, Buffer, Literal
from .schedule import Schedule, Scope
from .steps import Callback, Enter, If, Step, While
from .templates import Template, layout_of


class Lowered(NamedTuple):
    steps: list[Step]  # the last is the main loop
    state: list[Array]
    is_remembered: Array | None  # to be cleared if the state is changed from outside


class _Instance(NamedTuple):
    """A subroutine with memory of its own."""

    entry: Enter
    parameters: list[Array]
    results: list[Array | Literal]
    own: list[Array]  # those of the results that each run overwrites
    scope: Scope


def lower(program: Program, schedule: Schedule) -> Lowered:
    parameters: dict[Value, Array | Literal] = {
        value: Array(Buffer(value.size, value.dtype, position), whole(value.shape))
        for position, value in enumerate(program.body.parameters)
        if value.layout is torch.strided
    }
    lowering = _Lowering(schedule, parameters)
    schedule.expendable = scattered_again(program.body)
    schedule.unfilled = read_only_where_written(program.body)
    reuse = find_reuse(program.main_loop.blocks[0])
    lowering.overwritten_sites = overwritten_sites(program, reuse)
    lowering.nodes(program.body.nodes[:-1])
    if program.overwritten:
        return Lowered(schedule.top.steps, lowering.overwrite(program), None)
    state, is_remembered = lowering.main_loop(program.main_loop, reuse)
    return Lowered(schedule.top.steps, state, is_remembered)


def _lower_routine(
    schedule: Schedule, routine: Block, inputs: Sequence[Array | Literal]
) -> list[Array | Literal]:
    where = dict(zip(routine.parameters, inputs, strict=True))
    _Lowering(schedule, where).nodes(routine.nodes)
    return [where[value] for value in routine.results]


class _Lowering:
    def __init__(self, schedule: Schedule, where: dict[Value, Array | Literal]) -> None:
        self.schedule, self._where = schedule, where
        self._templates: dict[Hashable, Template] = {}
        self._instances: dict[Hashable, _Instance] = {}
        self.overwritten_sites: dict[Node, bool] = {}

    def array(self, value: Value) -> Array:
        return self.schedule.in_memory(self._where[value], value.shape)

    def nodes(self, nodes: Sequence[Node]) -> None:
        for node in nodes:
            placed = filter(self._is_array, node.outputs)
            self._where.update(zip(placed, self._node(node), strict=True))

    def _is_array(self, value: Value) -> bool:
        """Otherwise it has no place here: Python holds it."""
        return value.layout is torch.strided and value not in self.schedule.held

    def _node(self, node: Node) -> Sequence[Array | Literal]:
        if node.op == "constant":
            return [Literal(node.attribute.value, node.outputs[0].dtype)]
        if node.op == "view":
            return [self._view(self._where[node.inputs[0]], node.attribute)]
        if node.op == "invoke":
            return self._invoke(node.attribute, [self._where[value] for value in node.inputs])
        if node.op == "define":
            return []
        if node.op == "apply":
            return self._apply(node)
        if node.op == "loop":
            return self._loop(node)
        if node.op == "branch":
            return self._branch(node)
        if node.op == "take":
            return [self.schedule.take(*map(self.array, node.inputs))]
        if node.op == "put":
            self.schedule.put(*map(self.array, node.inputs))
            return [self.array(node.inputs[0])]
        if node.op == "check":
            self.schedule.check(node, self.array(node.inputs[0]), self._operands(node)[1:])
            return []
        if not all(v.dtype in PRIMITIVE_DTYPES for v in (*node.inputs, *node.outputs)):
            return self._callback(node)
        if node.op == "assemble":
            return [self._assemble(node)]
        if node.op in POINTWISE or node.op in REDUCTIONS or node.op == "cast":
            result = self.schedule.allocate_result(node.outputs[0])
            shape = node.inputs[0].shape if node.op in REDUCTIONS else None
            self.schedule.compute(node.op, [self._where[v] for v in node.inputs], result, shape)
            return [result]
        return self.schedule.kernel(node, self._operands(node)) or self._callback(node)

    def _invoke(self, routine: Block, inputs: list[Array | Literal]) -> list[Array | Literal]:
        key = routine, *(layout_of(self.schedule, operand) for operand in inputs)
        if key not in self._templates:
            self._templates[key] = Template(self.schedule, routine, inputs, _lower_routine)
        return self._templates[key].invoke(self.schedule, inputs)

    def _apply(self, node: Node) -> list[Array | Literal]:
        """The results stay where the subroutine leaves them, unless another site would follow.

        Then the cost and the gradient are copied. Residuals are too many for that, so a site that
        needs them gets an instance of its own.
        """
        schedule, (block, _, count) = self.schedule, node.attribute
        is_apart = self.overwritten_sites.get(node, False)
        if (key := node if is_apart else block) not in self._instances:
            self._instances[key] = self._instance(block)
        entry, parameters, results, own, scope = self._instances[key]
        self._assign(parameters, node.inputs)
        schedule.add(entry)
        if is_apart or node not in self.overwritten_sites:
            schedule.adopt(own, scope)
            return results
        copies = self._new_arrays(node.outputs[:count])
        # In a scope of its own, so that the next site finds no stale copy in another layout.
        with schedule.inside(Scope(schedule.scope.loop_depth, schedule.scope.steps)):
            schedule.adopt(own, scope)
            for result, copy in zip(results, copies, strict=False):
                schedule.copy(result, copy)
        return [*copies, *results[count:]]

    def _instance(self, block: Block) -> _Instance:
        schedule, scope = self.schedule, Scope(1)  # as in a loop, so that data are copied outside
        with schedule.inside(scope):
            entry = Enter(schedule.allocate((), torch.int64), scope.steps)
            parameters = self._new_arrays(block.parameters)
            self._where.update(zip(block.parameters, parameters, strict=True))
            self.nodes(block.nodes)
        results = [self._where[value] for value in block.results]
        own = [r for r in results if isinstance(r, Array) and schedule.home.get(r.buffer) is scope]
        return _Instance(entry, parameters, results, own, scope)

    def _operands(self, node: Node) -> list[Array | Value]:
        return [self.array(v) if self._is_array(v) else v for v in node.inputs]

    def _view(self, base: Array | Literal, window: Window) -> Array | Literal:
        return base if isinstance(base, Literal) else self.schedule.view(base, window)

    def _callback(self, node: Node) -> list[Array]:
        outputs: list[Array | Value] = []
        for value in node.outputs:
            if self._is_array(value):
                outputs.append(self.schedule.allocate_result(value))
            else:
                self.schedule.home[value] = self.schedule.scope
                outputs.append(value)
        evaluate = evaluator(node)
        function = evaluate if node.op == "call" else lambda *inputs: [evaluate(*inputs)]
        callback = Callback(node, function, self._operands(node), outputs)
        self.schedule.add(callback)
        return callback.writes

    def _assemble(self, node: Node) -> Array:
        schedule, out = self.schedule, node.outputs[0]
        base, *pieces = (self._where[value] for value in node.inputs)
        windows = [placement.window for placement in node.attribute]
        result = schedule.allocate(out.shape, out.dtype)
        if not all(compose(window, result.window) for window in windows):
            result = schedule.allocate_row_major(out.shape, out.dtype)
        starts_at_zero = isinstance(base, Literal) and base.value == 0
        touched = numpy.zeros(out.size, dtype=bool)
        adds = []
        for window, accumulate in node.attribute:
            region = numpy.ndarray(window.shape, bool, touched, window.offset, window.strides)
            adds.append(accumulate and (not starts_at_zero or region.any()))
            region[...] = True
        if any(adds) or not touched.all():
            schedule.copy(base, result)
        for piece, window, add in zip(pieces, windows, adds, strict=True):
            target = self._view(result, window)
            assert isinstance(target, Array)
            if add:
                op = "logical_or" if out.dtype == torch.bool else "add"
                schedule.compute(op, [target, piece], target)
            else:
                schedule.copy(piece, target)
        return result

    def overwrite(self, program: Program) -> list[Array]:
        """The main loop of a function, whose state begins with arrays of its parameters."""
        node, declared = program.main_loop, program.body.parameters
        targets = [
            Array(self.array(declared[position]).buffer, whole(value.shape))
            for position, value in zip(program.overwritten, node.outputs, strict=False)
        ]
        flag, *state = carried = [
            *self._new_arrays(node.inputs[:1]),
            *targets,
            *self._new_arrays(node.outputs[len(targets) :]),
        ]
        self._assign(carried, node.inputs)
        self.schedule.add(While(flag, []))
        return state

    def main_loop(self, node: Node, reuse: Reuse | None) -> tuple[list[Array], Array | None]:
        if reuse is None:
            return self._loop(node), None
        is_remembered = self.schedule.allocate((), torch.bool)
        self.schedule.copy(Literal(False, torch.bool), is_remembered)
        return self._loop(node, lambda: self._step(reuse, is_remembered)), is_remembered

    def _step(self, reuse: Reuse, is_remembered: Array) -> None:
        """The evaluation is lowered first, since the proposal reads what it leaves."""
        schedule, bases = self.schedule, [part.candidate for part in reuse.parts]
        schedule.expendable -= {*reuse.twins, *reuse.twins.values()}
        schedule.held -= {*reuse.twins, *reuse.twins.values()}
        evaluation, proposal, restart = (Scope(schedule.scope.loop_depth) for _ in range(3))
        again = schedule.allocate((), torch.bool)
        with schedule.inside(evaluation):
            candidate = [schedule.allocate_for(part.candidate, part.window) for part in reuse.parts]
            self._where.update(zip(bases, candidate, strict=True))
            self.nodes(reuse.evaluation)
            schedule.compute("logical_not", [is_remembered], again)
            schedule.copy(Literal(True, torch.bool), is_remembered)
        self._where.update((old, self._where[new]) for old, new in reuse.twins.items())
        with schedule.inside(proposal):
            self.nodes(reuse.proposal)
            self._assign(candidate, bases)
            schedule.seal_results()  # since the evaluation may overwrite what it has read
        self._where.update(zip(bases, candidate, strict=True))
        with schedule.inside(restart):
            targets = [self._view(a, p.window) for a, p in zip(candidate, reuse.parts, strict=True)]
            self._assign(cast(list[Array], targets), [part.current for part in reuse.parts])
        schedule.copy(Literal(True, torch.bool), again)
        evaluation.steps.insert(0, If(is_remembered, proposal.steps, restart.steps))
        schedule.scope.prelude = While(again, evaluation.steps, is_inner=False)
        schedule.add(schedule.scope.prelude)
        self.nodes(reuse.verdict)
        schedule.copy(self._where[reuse.is_accepted], is_remembered)

    def _loop(self, node: Node, lower_body: Callable[[], None] | None = None) -> list[Array]:
        schedule, body = self.schedule, node.blocks[0]
        # A step that is cut for reuse runs parts of itself twice.
        tables = set() if lower_body else schedule.tables_of(body)
        schedule.expendable |= tables
        allocators = dict.fromkeys(body.stacks(), schedule.allocate_stack)
        allocators |= dict.fromkeys(tables, schedule.allocate_row_major)
        carried = self._new_arrays(node.inputs[:1]) + [
            allocators.get(v, schedule.allocate)(v.shape, v.dtype) for v in body.parameters
        ]
        flag, *state = carried
        firsts = dict(zip(carried, node.inputs, strict=True))
        for value, array in zip(body.parameters, state, strict=True):
            if value in tables:
                schedule.copy_table(self._where[firsts.pop(array)], array)
        self._assign([*firsts], [*firsts.values()])
        self._where.update(zip(body.parameters, state, strict=True))
        scope = Scope(schedule.scope.loop_depth + 1)
        with schedule.inside(scope) as steps:
            schedule.home.update((array.buffer, scope) for array in state)
            lower_body() if lower_body else self.nodes(body.nodes)
            self._assign(carried, body.results)
        schedule.home.update((array.buffer, schedule.scope) for array in state)
        schedule.add(While(flag, steps, evaluates=node.attribute))
        return state

    def _branch(self, node: Node) -> list[Array]:
        schedule, first, second = self.schedule, *node.blocks
        with schedule.inside(Scope(schedule.scope.loop_depth)) as if_true:
            self.nodes(first.nodes)
        # A product's own array serves, which saves a copy.
        spare = {n.outputs[0] for n in first.nodes if n.op in ("matmul", "sparse_matmul")}
        outputs = []
        for value in first.results:
            outputs.append(self.array(value) if value in spare else self._new_arrays([value])[0])
            schedule.home[outputs[-1].buffer] = schedule.scope
            spare.discard(value)
        with schedule.inside(Scope(schedule.scope.loop_depth, if_true)):
            for output, value in zip(outputs, first.results, strict=True):
                if self._where[value] != output:
                    schedule.copy(self._where[value], output)
        with schedule.inside(Scope(schedule.scope.loop_depth)) as if_false:
            self.nodes(second.nodes)
            self._assign(outputs, second.results)
        schedule.add(If(self.array(node.inputs[0]), if_true, if_false))
        return outputs

    def _new_arrays(self, values: Sequence[Value]) -> list[Array]:
        return [self.schedule.allocate(value.shape, value.dtype) for value in values]

    def _assign(self, targets: Sequence[Array], values: Sequence[Value]) -> None:
        """Copy all at once: one target's old value may be the source of another."""
        overwritten = {target.buffer for target in targets}
        moves = []
        for target, value in zip(targets, values, strict=True):
            source = self._where[value]
            if source == target or is_unset(value):
                continue
            if isinstance(source, Array) and source.buffer in overwritten:
                saved = self.schedule.allocate(value.shape, value.dtype)
                self.schedule.copy(source, saved)
                source = saved
            moves.append((source, target))
        for source, target in moves:
            self.schedule.copy(source, target)
