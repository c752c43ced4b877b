"""One recorded op as primitives, or else as a call of torch."""

import math
from collections.abc import Sequence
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
from ..trace.tape import Exact, Number, Operation, TensorPlace, places_in
from ..windows import Window
from .frame import Frame, value_type
from .rules import COMPLEX_RULES, RULES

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
        written = entry.written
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

    def _by_rule(
        self, entry: Operation, kwargs: dict[str, Any], targets: list[TensorPlace], frame: Frame
    ) -> list[Value] | None:
        operator = entry.operator
        name = operator.name.removesuffix("_") if operator.namespace == "aten" else ""
        sources = places_in((*entry.args, *kwargs.values()))
        rule = RULES.get(name)
        if any(place.dtype in COMPLEX_DTYPES for place in sources + targets):
            rule = COMPLEX_RULES.get(name, rule)
        if rule is None or not targets or not _accepts(rule.accepts, sources, targets):
            return None

        def decode(arg: Any) -> Any:
            if isinstance(arg, TensorPlace):
                return Term(self.builder, frame.read(arg))
            if isinstance(arg, (Number, Exact)):
                return self.numbers.scalar(self.builder, arg)
            return tuple(map(decode, arg)) if type(arg) is tuple else arg

        outs = [Term(self.builder, value_type(place)) for place in targets]
        results = rule.function(
            outs[0], *map(decode, entry.args), **{k: decode(v) for k, v in kwargs.items()}
        )
        terms = [] if results is None else leaves(results)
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


def _accepts(accepts: str, sources: list[TensorPlace], targets: list[TensorPlace]) -> bool:
    dense = targets if accepts == "sparse" else sources + targets
    if any(place.layout is not torch.strided for place in dense):
        return False
    if accepts == "any dtype":
        return True
    if any(place.dtype not in PRIMITIVE_DTYPES for place in sources + targets):
        return False
    return accepts == "numbers" or targets[0].dtype.is_floating_point


def _fits(term: Term | Scalar | float, out: Term) -> bool:
    shape = term.shape if isinstance(term, Term) else ()  # or it is a number
    if out.value.size in (0, math.prod(shape)):
        return True
    pairs = zip(reversed(shape), reversed(out.shape), strict=False)
    return len(shape) <= len(out.shape) and all(n in (1, wanted) for n, wanted in pairs)


def _fitted(term: Term, out: Term) -> Value:
    if out.value.size == 0:  # as the second result of log_sigmoid_forward is on CUDA
        return out.builder.full(out.value, 0)
    term = out.coerce(term)
    same_size = term.value.size == out.value.size
    return (term.reshape(*out.shape) if same_size else term.expand(out.shape)).value
