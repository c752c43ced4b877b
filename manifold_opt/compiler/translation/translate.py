"""From tapes to a program."""

import itertools
from collections.abc import Sequence

import torch

from ...helpers.precision import numbers_device
from ..ir.builder import Builder
from ..ir.chunks import map_in_chunks
from ..ir.copying import Copier
from ..ir.passes import optimize_routine
from ..ir.program import (
    COSTLY,
    Block,
    Evaluates,
    ExternalCall,
    Node,
    Operand,
    Program,
    Subroutine,
    Value,
)
from ..ir.samples import stack_by_samples
from ..ir.term import Term
from ..trace.iteration import RecordedIteration
from ..trace.recorder import Recorder
from ..trace.tape import (
    COLLECTIVE,
    Branch,
    Entry,
    Invocation,
    LinearMap,
    Loop,
    Operation,
    PythonCode,
    Scan,
    Tape,
)
from .frame import Frame, memory_type, value_type
from .operations import Numbers, Operations
from .outline import Outliner, Segment, all_reads
from .routines import Routines
from .sites import Sites, shared_sites

_NOTHING = Tape((), (), ())


def translate(
    iteration: RecordedIteration, functions: Recorder, *, with_subroutine: bool = False
) -> Program:
    """`functions` recorded the tapes that the iteration calls.

    The program's parameters are the iteration's inputs, those functions' numbers as one vector,
    their captured tensors, and the iteration's own. A tensor enters as the memory that it spans.
    What repeats in a long tape becomes a routine. `with_subroutine` lets all sites of a long
    evaluation share it, and the program then needs `separate_products`.
    """
    sites = shared_sites(iteration.tape) if with_subroutine else None
    return _Translation(iteration, functions, sites).program


class _Translation:
    def __init__(
        self, iteration: RecordedIteration, functions: Recorder, sites: Sites | None
    ) -> None:
        self._in_function = False
        self._evaluates: Evaluates | None = None  # of the loop that is being translated
        self._outliner = Outliner()
        inputs = {place.slot: memory_type(place) for place in iteration.tape.inputs}
        home = numbers_device(iteration.device)
        numbers = Value((len(functions.numbers),), torch.float64, home)
        self._captured, constants = (
            {place.slot: memory_type(place) for place in recorder.memory.captured_places}
            for recorder in (functions, iteration.recorder)
        )
        body = Block([*inputs.values(), numbers, *self._captured.values()])
        body.parameters += constants.values()
        self._builder = Builder(body)
        self._solvers = Operations(self._builder, Numbers(iteration.recorder.numbers))
        self._users = Operations(self._builder, Numbers(functions.numbers, numbers))
        self._routines = Routines(self._users)
        self._sites = self._define(sites) if sites else {}
        self._play(iteration.tape, Frame(self._builder, inputs | constants))
        self.program = Program(
            body,
            iteration.log_row,
            iteration.outputs,
            iteration.state,
            iteration.recorder.memory.captured,
            self._users.numbers.baked,
        )

    def _define(self, sites: Sites) -> dict[int, Subroutine]:
        """The evaluation and then the product, in one block. Gives that for the id of each site."""
        builder, evaluation, product = self._builder, sites.evaluation, sites.product or _NOTHING
        inputs, arity = (*evaluation.inputs, *product.inputs), len(evaluation.inputs)
        block, frame = Block(list(map(value_type, inputs))), Frame(builder, dict(self._captured))
        later = self._outliner(product)
        reads = (e.inputs if isinstance(e, Segment) else all_reads(e) for e in later)
        kept = itertools.chain(evaluation.outputs, product.outputs, *reads)
        self._in_function = True
        with builder.inside(block):
            for place, value in zip(inputs, block.parameters, strict=True):
                frame.define(place, value)
            self._entries(self._outliner(evaluation._replace(outputs=tuple(kept))), frame)
            block.results, first = list(map(frame.read, evaluation.outputs)), len(block.nodes)
            self._entries(later, frame)
            block.results += map(frame.read, product.outputs)
        self._in_function, builder.site = False, None
        _mark_linear(block.nodes, block.parameters[arity:])
        for node in block.nodes[first:]:
            node.is_linear |= node.effect  # so that an evaluation never runs the product's checks
        subroutine = Subroutine(block, arity, len(evaluation.outputs))
        builder.add(Node("define", [], [], subroutine, (block,), effect=True))
        return dict.fromkeys(sites.ids, subroutine)

    def _play(self, tape: Tape, frame: Frame, arguments: Sequence[Value] = ()) -> list[Value]:
        for place, value in zip(tape.inputs, arguments, strict=False):
            frame.define(place, value)
        self._entries(self._outliner(tape) if self._in_function else tape.entries, frame)
        return [frame.read(place) for place in tape.outputs]

    def _entries(self, entries: Sequence[Entry | Segment], frame: Frame) -> None:
        operations = self._users if self._in_function else self._solvers
        for entry in entries:
            if isinstance(entry, Operation):
                self._builder.site = entry.site if self._in_function else None
                operations.translate(entry, frame)
            elif not isinstance(entry, Segment):
                for place, value in zip(entry.outputs, self._nested(entry, frame), strict=True):
                    frame.define(place, value)
            elif not self._routines.invoke(entry, frame):
                self._entries(entry.entries, frame)

    def _nested(
        self, entry: Invocation | Loop | Scan | LinearMap | Branch, frame: Frame
    ) -> list[Value]:
        if isinstance(entry, LinearMap):
            return self._linear_map(entry, frame)
        if isinstance(entry, Scan):
            return self._scan(entry, frame)
        tapes: tuple[Tape, ...]
        if isinstance(entry, Branch):
            op, inputs, tapes = "branch", [frame.read(entry.condition)], entry.arms
        else:
            inputs = [frame.read(place) for place in entry.inputs]
            if isinstance(entry, Invocation):
                return self._invoke(entry, inputs)
            op, tapes = "loop", (entry.body,)
        blocks = tuple(Block(list(map(value_type, tape.inputs))) for tape in tapes)
        outer, self._evaluates = self._evaluates, None
        for block, tape in zip(blocks, tapes, strict=True):
            with self._builder.inside(block):
                block.results = self._play(tape, frame, block.parameters)
        evaluates = self._evaluates if op == "loop" else None
        self._evaluates = outer if op == "loop" else _greater(outer, self._evaluates)
        self._builder.site = None
        effect = any(node.effect for block in blocks for node in block.nodes)
        outputs = list(map(value_type, entry.outputs))
        attribute = COSTLY if isinstance(entry, Branch) and entry.is_costly else evaluates
        return self._builder.add(Node(op, inputs, outputs, attribute, blocks, effect))

    def _linear_map(self, entry: LinearMap, frame: Frame) -> list[Value]:
        builder, scan, out = self._builder, entry.scan, value_type(entry.outputs[0])
        block = Copier(inline_routines=True).block(self._block(entry.transposed, frame))
        if columns := stack_by_samples(builder, block, out.like(out.shape[::-1])):
            return [builder.permute(columns, (1, 0))]
        stacks = [frame.read(place) for place in scan.inputs]
        rows = map_in_chunks(builder, self._block(scan.body, frame), stacks)
        return [rows] if rows else self._scan(scan, frame)

    def _block(self, tape: Tape, frame: Frame) -> Block:
        block = Block(list(map(value_type, tape.inputs)))
        sites, self._sites = self._sites, {}  # since its user must see every op
        with self._builder.inside(block):
            block.results = self._play(tape, frame, block.parameters)
        self._sites = sites
        optimize_routine(block)
        return block

    def _scan(self, entry: Scan, frame: Frame) -> list[Value]:
        builder, count = self._builder, entry.carried
        inputs = [frame.read(place) for place in entry.inputs]
        outputs = list(map(value_type, entry.outputs))
        body = Block([Value((), torch.int64, outputs[0].device), *(v.like() for v in outputs)])
        trips, *state = body.parameters
        with builder.inside(body):
            done = Term(builder, trips)
            index = (entry.length - 1 - done if entry.reverse else done).value
            rows = [builder.take(stack, index) for stack in inputs[count:]]
            results = self._play(entry.body, frame, state[:count] + rows)
            pairs = zip(state[count:], results[count:], strict=True)
            stacks = [builder.put(stack, index, row) for stack, row in pairs]
            body.results = [(done + 1 < entry.length).value, (done + 1).value]
            body.results += results[:count] + stacks
        start = [builder.full(trips.like(dtype=torch.bool), True), builder.full(trips, 0)]
        start += inputs[:count] + [builder.full(stack, 0) for stack in outputs[count:]]
        effect = any(node.effect for node in body.nodes)
        loop = Node("loop", start, [trips.like(), *outputs], blocks=(body,), effect=effect)
        return builder.add(loop)[1:]

    def _invoke(self, entry: Invocation, arguments: list[Value]) -> list[Value]:
        function = entry.function
        kind = Evaluates.PRODUCT if entry.linear_inputs else Evaluates.COST
        self._evaluates = _greater(self._evaluates, kind)
        if isinstance(function, PythonCode):
            operands, kept = map(Operand, range(len(arguments))), range(len(entry.outputs))
            name, outputs = function.name, list(map(value_type, entry.outputs))
            call = ExternalCall(
                name, function.function, (*operands,), kept=(*kept,), is_custom=True
            )
            self._builder.site = None
            node = Node("call", arguments, outputs, call, effect=name == COLLECTIVE)
            return self._builder.add(node)
        if subroutine := self._sites.get(id(entry)):
            op = "product" if entry.linear_inputs else "apply"
            outputs, effect = list(map(value_type, entry.outputs)), _draws(subroutine.block)
            return self._builder.add(Node(op, arguments, outputs, subroutine, effect=effect))
        self._in_function, first = True, len(self._builder.block.nodes)
        results = self._play(function, Frame(self._builder, dict(self._captured)), arguments)
        self._in_function = False
        if entry.linear_inputs:
            _mark_linear(self._builder.block.nodes[first:], arguments[-entry.linear_inputs :])
        return results


def _draws(block: Block) -> bool:
    """Any other effect is a check, which need not be repeated at the same point."""
    return any(node.effect and node.outputs and not node.blocks for node in block.walk())


def _greater(a: Evaluates | None, b: Evaluates | None) -> Evaluates | None:
    return max(a, b) if a and b else a or b


def _mark_linear(nodes: Sequence[Node], sources: Sequence[Value]) -> None:
    # The builder sees through views, and so may use what a source is a view of.
    reached = {*sources, *(view.inputs[0] for v in sources if (view := v.made_by("view")))}
    for node in nodes:
        if not reached.isdisjoint(node.reads):
            node.is_linear = True
            reached.update(node.outputs)
