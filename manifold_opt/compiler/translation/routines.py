"""A segment that repeats is translated once, as a routine that each repeat invokes."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from ..ir.builder import Builder
from ..ir.passes import optimize_routine
from ..ir.program import COMPLEX_DTYPES, Block, Node, Value
from ..trace.tape import TensorPlace
from ..windows import Window
from .frame import Frame
from .operations import Numbers, Operations
from .outline import Segment

_MAX_VARIANTS = 8


class _Routine(NamedTuple):
    block: Block
    baked: dict[int, str]  # by position among the segment's numbers
    is_complex: list[bool]  # for each output, which then takes two results


class Routines:
    def __init__(self, operations: Operations) -> None:
        self._builder, self._numbers = operations.builder, operations.numbers
        self._variants: dict[int, list[_Routine]] = defaultdict(list)
        self._calls_torch: set[int] = set()

    def invoke(self, segment: Segment, frame: Frame) -> bool:
        """False if the segment must be translated op by op."""
        if segment.pattern in self._calls_torch or (routine := self._routine(segment)) is None:
            return False
        builder, numbers, first = self._builder, self._numbers, segment.numbers.start
        numbers.baked.update((first + at, text) for at, text in routine.baked.items())
        assert numbers.vector is not None
        inputs = [builder.view(numbers.vector, Window((len(segment.numbers),), (1,), first))]
        inputs += _real_parts(builder, (frame.read(_compact(place)) for place in segment.inputs))
        outputs = [value.like() for value in routine.block.results]
        results = iter(builder.add(Node("invoke", inputs, outputs, routine.block)))
        for slot, is_complex in zip(segment.outputs, routine.is_complex, strict=True):
            frame.slots[slot] = _next_value(builder, results, is_complex)
        return True

    def _routine(self, segment: Segment) -> _Routine | None:
        values, first = self._numbers.values, segment.numbers.start
        variants = self._variants[segment.pattern]
        for routine in variants:
            if all(float(values[first + at]).hex() == text for at, text in routine.baked.items()):
                return routine
        if len(variants) == _MAX_VARIANTS:
            return None
        routine = self._translate(segment)
        # Calls stay in the program itself, where the audit and `explain` see each of them.
        if any(node.op in ("call", "check") for node in routine.block.nodes):
            self._calls_torch.add(segment.pattern)
            return None
        variants.append(routine)
        return routine

    def _translate(self, segment: Segment) -> _Routine:
        assert self._numbers.vector is not None
        block = Block([self._numbers.vector.like((len(segment.numbers),))])
        builder = Builder(block)
        numbers = Numbers(self._numbers.values, block.parameters[0], segment.numbers.start)
        given = {}
        for place in segment.inputs:
            is_complex = place.dtype in COMPLEX_DTYPES
            dtype = place.dtype.to_real() if is_complex else place.dtype
            parts = [Value(_compact(place).shape, dtype, place.device) for _ in range(2)]
            block.parameters += parts[: 1 + is_complex]
            given[place] = builder.expand(
                _next_value(builder, iter(parts), is_complex), place.shape
            )
        frame, operations = Frame(builder, {}, given), Operations(builder, numbers)
        for entry in segment.entries:
            builder.site = entry.site
            operations.translate(entry, frame)
        outputs = [frame.slots[slot] for slot in segment.outputs]
        block.results = list(_real_parts(builder, outputs))
        optimize_routine(block)
        baked = {at - numbers.first: text for at, text in numbers.baked.items()}
        return _Routine(block, baked, [value.dtype in COMPLEX_DTYPES for value in outputs])


def _compact(place: TensorPlace) -> TensorPlace:
    """The memory itself. Broadcasting and signs are left to the routine, which can fuse them."""
    if place.conjugated or place.negated:
        place = place._replace(conjugated=False, negated=False)
    if 0 not in place.strides:
        return place
    steps = zip(place.shape, place.strides, strict=True)
    return place._replace(shape=tuple(n if stride else min(n, 1) for n, stride in steps))


def _real_parts(builder: Builder, values: Iterable[Value]) -> Iterator[Value]:
    for value in values:
        yield from builder.parts(value) if value.dtype in COMPLEX_DTYPES else [value]


def _next_value(builder: Builder, parts: Iterator[Value], is_complex: bool) -> Value:
    return builder.pair(next(parts), next(parts)) if is_complex else next(parts)
