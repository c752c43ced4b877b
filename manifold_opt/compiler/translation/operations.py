"""One recorded op as primitives, or else as a call of torch."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from ...helpers.hints import Hint
from ...helpers.trees import leaves
from ..ir.builder import Builder
from ..ir.program import (
    ACCEPTANCE,
    COMPLEX_DTYPES,
    PRIMITIVE_DTYPES,
    ExternalCall,
    Node,
    Operand,
    Value,
)
from ..ir.term import Scalar, Term
from ..trace.tape import Exact, Number, Operation, TensorPlace
from ..windows import Window
from .frame import Frame, value_type
from .rules import COMPLEX_RULES, RULES, Rule

_ANY_STRIDES = {"mm", "bmm", "mv", "addmm", "dot", "sum", "index", "index_select", "gather"}


@dataclass
class Numbers:
    """A recording's Python numbers. Without a `vector` to read them from, all are literals."""

    values: Sequence[float]
    vector: Value | None = None
    first: int = 0  # the position of the vector's first entry
    baked: dict[int, str] = field(default_factory=dict)

    def scalar(self, builder: Builder, number: Number | Exact) -> Scalar:
        if isinstance(number, Exact):
            return Scalar(number.value, lambda: number.value)
        positions = range(number.position, number.position + 1 + (number.kind is complex))
        recorded = number.kind(*(self.values[position] for position in positions))
        if (vector := self.vector) is None:
            return Scalar(recorded, lambda: recorded)

        def bake() -> Any:
            self.baked.update((at, float(self.values[at]).hex()) for at in positions)
            return recorded

        def load() -> Value:
            parts = [builder.view(vector, Window((), (), at - self.first)) for at in positions]
            return builder.pair(*parts) if len(parts) == 2 else parts[0]

        return Scalar(recorded, bake, load)


class Operations:
    def __init__(self, builder: Builder, numbers: Numbers) -> None:
        self.builder, self.numbers = builder, numbers

    def translate(self, entry: Operation, frame: Frame) -> None:
        operator, kwargs = entry.operator, dict(entry.kwargs)
        written = entry.written if operator.written else []
        fresh = [place for place in entry.outputs if place is not None]
        for name in operator.out_names:
            del kwargs[name]
        results = self._by_rule(entry, kwargs, written + fresh, frame)
        if results is None:
            results = self._by_call(entry, kwargs, written, frame)
        is_acceptance = entry.hint is Hint.ACCEPTANCE and operator.name == "where"
        if is_acceptance and (choice := results[0].made_by("where")):
            choice.attribute = ACCEPTANCE
        for place, value in zip(written, results, strict=False):
            frame.write(place, value)
        for place, value in zip(fresh, results[len(written) :], strict=True):
            frame.define(place, value)

    def _decoded(self, args: Iterable[Any], frame: Frame, sources: list[TensorPlace]) -> list[Any]:
        """As a rule takes them. Their tensors are appended to `sources`."""
        decoded = []
        for arg in args:
            if (kind := type(arg)) is TensorPlace:
                sources.append(arg)
                arg = Term(self.builder, frame.read(arg))
            elif kind is Number or kind is Exact:
                arg = self.numbers.scalar(self.builder, arg)
            elif kind is tuple:
                arg = tuple(self._decoded(arg, frame, sources))
            decoded.append(arg)
        return decoded

    def _by_rule(
        self, entry: Operation, kwargs: dict[str, Any], targets: list[TensorPlace], frame: Frame
    ) -> list[Value] | None:
        operator = entry.operator
        name = operator.name.removesuffix("_") if operator.namespace == "aten" else ""
        if not targets or (name not in RULES and name not in COMPLEX_RULES):
            return None
        places = [*targets]
        args = self._decoded(entry.args, frame, places)
        if kwargs:
            kwargs = dict(zip(kwargs, self._decoded(kwargs.values(), frame, places), strict=True))
        if (rule := _rule_for(name, places, targets)) is None:
            return None
        out = Term(self.builder, value_type(targets[0]))
        results = rule.function(out, *args, **kwargs)
        if len(targets) == 1 and type(results) is Term and results.value.shape == out.value.shape:
            return [_fitted(results, out)]
        terms = [] if results is None else leaves(results)
        outs = [Term(self.builder, value_type(place)) for place in targets]
        # A device's kernel may give other results than the CPU's, which the rules follow.
        if len(terms) != len(outs) or not all(map(_fits, terms, outs)):
            return None
        return list(map(_fitted, terms, outs))

    def _by_call(
        self, entry: Operation, kwargs: dict[str, Any], written: list[TensorPlace], frame: Frame
    ) -> list[Value]:
        operator = entry.operator
        sources: list[TensorPlace] = []

        def template(arg: Any) -> Any:
            if isinstance(arg, TensorPlace):
                sources.append(arg)
                return Operand(len(sources) - 1)
            if isinstance(arg, Number):
                number = self.numbers.scalar(self.builder, arg).bake()
                return Exact(repr(number), number)
            return tuple(map(template, arg)) if type(arg) is tuple else arg

        call = ExternalCall(
            operator.name,
            operator.function,
            template(entry.args),
            template(tuple(kwargs.items())),
            kept=tuple(i for i, place in enumerate(entry.outputs) if place is not None),
            any_strides=operator.is_pointwise or operator.name in _ANY_STRIDES,
            is_custom=operator.namespace != "aten",
            any_signs=entry.hint is Hint.ANY_SIGNS,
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
            failed = Term(self.builder, inputs[0]).ne(0).reduce("any", None).reshape()
            node.op, node.inputs = "check", [failed.value, *inputs]
        return self.builder.add(node)


def _rule_for(name: str, places: list[TensorPlace], targets: list[TensorPlace]) -> Rule | None:
    """`places` are all that the op reads and writes. None if no rule accepts them."""
    dtypes, rule = {place.dtype for place in places}, RULES.get(name)
    if not COMPLEX_DTYPES.isdisjoint(dtypes):
        rule = COMPLEX_RULES.get(name, rule)
    if rule is None:
        return None
    for place in targets if rule.accepts == "sparse" else places:
        if place.layout is not torch.strided:
            return None
    if rule.accepts == "any dtype":
        return rule
    is_accepted = rule.accepts == "numbers" or targets[0].dtype.is_floating_point
    return rule if is_accepted and dtypes <= PRIMITIVE_DTYPES else None


def _fits(term: Term | Scalar | float, out: Term) -> bool:
    shape = term.shape if isinstance(term, Term) else ()  # or it is a number
    if out.value.size in (0, math.prod(shape)):
        return True
    pairs = zip(reversed(shape), reversed(out.shape), strict=False)
    return len(shape) <= len(out.shape) and all(n in (1, wanted) for n, wanted in pairs)


def _fitted(term: Term, out: Term) -> Value:
    shape = out.value.shape
    if 0 in shape:  # as the second result of log_sigmoid_forward is on CUDA
        return out.builder.full(out.value, 0)
    value = out.coerce(term).value
    if value.shape == shape:
        return value
    same_size = value.size == out.value.size
    return (out.builder.reshape if same_size else out.builder.expand)(value, shape)
