"""From tapes to a program."""

from collections.abc import Sequence
from typing import Any

import torch

from ..helpers.trees import leaves
from .builder import Builder
from .frame import Frame, memory_type, value_type
from .iteration import RecordedIteration
from .program import COMPLEX_DTYPES, PRIMITIVE_DTYPES, Block, Call, Node, Operand, Program, Value
from .recorder import Recorder
from .rules import COMPLEX_RULES, RULES
from .rules.term import Scalar, Term
from .tape import (
    PYTHON,
    Branch,
    Exact,
    Invocation,
    Loop,
    Number,
    Operation,
    Place,
    PythonCode,
    Scan,
    Tape,
)
from .windows import Window

_ANY_STRIDES = {"mm", "bmm", "mv", "addmm", "dot", "sum", "index", "index_select", "gather"}


def translate(iteration: RecordedIteration, functions: Recorder) -> Program:
    """`functions` recorded the tapes that the iteration calls.

    The program's parameters are the iteration's inputs, those functions' numbers as one vector,
    their captured tensors, and the iteration's own. A tensor enters as the memory that it spans.
    """
    return _Translation(iteration, functions).program


def numbers_device(device: torch.device) -> torch.device:
    """Where Python numbers enter a program on `device`. Some devices have no float64."""
    return device if device.type == "cuda" else torch.device("cpu")


class _Translation:
    def __init__(self, iteration: RecordedIteration, functions: Recorder) -> None:
        self._iteration_numbers = iteration.recorder.numbers
        self._function_numbers = functions.numbers
        self._in_function = False
        self._baked: dict[int, str] = {}
        inputs = {place.slot: memory_type(place) for place in iteration.tape.inputs}
        main_loop = iteration.tape.entries[-1]
        assert isinstance(main_loop, Loop)
        home = numbers_device(main_loop.outputs[iteration.log_row].device)
        self._numbers = Value((len(functions.numbers),), torch.float64, home)
        self._captured, constants = (
            {place.slot: memory_type(place) for place in recorder.memory.captured_places}
            for recorder in (functions, iteration.recorder)
        )
        body = Block([*inputs.values(), self._numbers, *self._captured.values()])
        body.parameters += constants.values()
        self._builder = Builder(body)
        self._play(iteration.tape, Frame(self._builder, inputs | constants))
        self.program = Program(
            body,
            iteration.log_row,
            iteration.outputs,
            iteration.recorder.memory.captured,
            self._baked,
        )

    def _play(self, tape: Tape, frame: Frame, arguments: Sequence[Value] = ()) -> list[Value]:
        for place, value in zip(tape.inputs, arguments, strict=False):
            frame.define(place, value)
        for entry in tape.entries:
            if isinstance(entry, Operation):
                self._builder.site = entry.site if self._in_function else None
                self._operation(entry, frame)
                continue
            results = self._nested(entry, frame)
            for place, value in zip(entry.outputs, results, strict=True):
                frame.define(place, value)
        return [frame.read(place) for place in tape.outputs]

    def _nested(self, entry: Invocation | Loop | Scan | Branch, frame: Frame) -> list[Value]:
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
        for block, tape in zip(blocks, tapes, strict=True):
            with self._builder.inside(block):
                block.results = self._play(tape, frame, block.parameters)
        self._builder.site = None
        effect = any(node.effect for block in blocks for node in block.nodes)
        outputs = list(map(value_type, entry.outputs))
        return self._builder.add(Node(op, inputs, outputs, blocks=blocks, effect=effect))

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
        if isinstance(function, PythonCode):
            operands, kept = map(Operand, range(len(arguments))), range(len(entry.outputs))
            call = Call(PYTHON, function.function, (*operands,), kept=(*kept,), is_custom=True)
            self._builder.site = None
            return self._builder.add(
                Node("call", arguments, [*map(value_type, entry.outputs)], call)
            )
        self._in_function = True
        results = self._play(function, Frame(self._builder, dict(self._captured)), arguments)
        self._in_function = False
        return results

    def _operation(self, entry: Operation, frame: Frame) -> None:
        operator, kwargs = entry.operator, dict(entry.kwargs)
        written = [
            place
            for key in operator.written
            for place in _places(entry.args[key] if isinstance(key, int) else kwargs.get(key))
        ]
        fresh = [place for place in entry.outputs if place is not None]
        for name in operator.out_names:
            del kwargs[name]
        results = self._by_rule(entry, kwargs, written + fresh, frame)
        if results is None:
            results = self._by_call(entry, kwargs, written, frame)
        for place, value in zip(written, results, strict=False):
            frame.write(place, value)
        for place, value in zip(fresh, results[len(written) :], strict=True):
            frame.define(place, value)

    def _by_rule(
        self, entry: Operation, kwargs: dict[str, Any], targets: list[Place], frame: Frame
    ) -> list[Value] | None:
        operator = entry.operator
        name = operator.name.removesuffix("_") if operator.namespace == "aten" else ""
        sources = _places((*entry.args, *kwargs.values()))
        rule = RULES.get(name)
        if any(place.dtype in COMPLEX_DTYPES for place in sources + targets):
            rule = COMPLEX_RULES.get(name, rule)
        if rule is None or not _accepts(rule.accepts, sources, targets):
            return None

        def decode(arg: Any) -> Any:
            if isinstance(arg, Place):
                return Term(self._builder, frame.read(arg))
            if isinstance(arg, (Number, Exact)):
                return self._scalar(arg)
            return tuple(map(decode, arg)) if type(arg) is tuple else arg

        outs = [Term(self._builder, value_type(place)) for place in targets]
        results = rule.function(
            outs[0], *map(decode, entry.args), **{k: decode(v) for k, v in kwargs.items()}
        )
        if results is None:
            return None
        return [_fitted(term, out) for term, out in zip(leaves(results), outs, strict=True)]

    def _by_call(
        self, entry: Operation, kwargs: dict[str, Any], written: list[Place], frame: Frame
    ) -> list[Value]:
        operator = entry.operator
        sources: list[Place] = []

        def template(arg: Any) -> Any:
            if isinstance(arg, Place):
                sources.append(arg)
                return Operand(len(sources) - 1)
            if isinstance(arg, Number):
                number = self._scalar(arg).bake()
                return Exact(repr(number), number)
            return tuple(map(template, arg)) if type(arg) is tuple else arg

        call = Call(
            operator.name,
            operator.function,
            template(entry.args),
            template(tuple(kwargs.items())),
            kept=tuple(i for i, place in enumerate(entry.outputs) if place is not None),
            any_strides=operator.is_pointwise or operator.name in _ANY_STRIDES,
            is_custom=operator.namespace != "aten",
        )
        if operator.out_names:
            call = call._replace(function=operator.any_overload, kept=tuple(range(len(written))))
        else:
            call = call._replace(written=tuple(sources.index(place) for place in written))
        outputs = [value_type(place) for place in (*written, *entry.outputs) if place is not None]
        inputs = [frame.read(place) for place in sources]
        node = Node("call", inputs, outputs, call, effect=operator.is_random or not outputs)
        if operator.name == "_linalg_check_errors":
            # So that a factorisation that succeeds costs no call, and no sync.
            failed = Term(self._builder, inputs[0]).ne(0).reduce("any", None).reshape()
            node.op, node.inputs = "check", [failed.value, *inputs]
        return self._builder.add(node)

    def _scalar(self, number: Number | Exact) -> Scalar:
        if isinstance(number, Exact):
            return Scalar(number.value, lambda: number.value)
        numbers = self._function_numbers if self._in_function else self._iteration_numbers
        positions = range(number.position, number.position + 1 + (number.kind is complex))
        recorded = number.kind(*(numbers[position] for position in positions))
        if not self._in_function:
            return Scalar(recorded, lambda: recorded)

        def bake() -> Any:
            self._baked.update((position, float(numbers[position]).hex()) for position in positions)
            return recorded

        def load() -> Value:
            parts = [self._builder.view(self._numbers, Window((), (), at)) for at in positions]
            return self._builder.pair(*parts) if len(parts) == 2 else parts[0]

        return Scalar(recorded, bake, load)


def _places(arg: Any) -> list[Place]:
    if isinstance(arg, Place):
        return [arg]
    return [place for item in arg for place in _places(item)] if type(arg) is tuple else []


def _accepts(accepts: str, sources: list[Place], targets: list[Place]) -> bool:
    dense = targets if accepts == "sparse" else sources + targets
    if any(place.layout is not torch.strided for place in dense):
        return False
    if accepts == "any dtype":
        return True
    if any(place.dtype not in PRIMITIVE_DTYPES for place in sources + targets):
        return False
    return accepts == "numbers" or targets[0].dtype.is_floating_point


def _fitted(term: Term, out: Term) -> Value:
    term = out.coerce(term)
    same_size = term.value.size == out.value.size
    return (term.reshape(*out.shape) if same_size else term.expand(out.shape)).value
