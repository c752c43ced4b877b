"""Finds the segments of a long tape that repeat, as a Python loop or a deep model makes them.

The tape is cut where a hash of a few neighbouring ops is least. That depends on the ops alone, so
every trip of a loop is cut in the same place, and nothing has to search for the period.
"""

import functools
from collections import Counter
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from ..trace.tape import PADDING, Entry, Number, Operation, Scan, Tape, TensorPlace, places_in
from ..windows import Shape
from .rules import COMPLEX_RULES, RULES

LONG_TAPE = 1500
"""Entries. A shorter tape compiles quickly as it is, and is optimised as a whole."""

_SHORTEST, _SHORTEST_CUT, _LONGEST = 8, 32, 256
_LEAST_REPEATS = 3
_MANY_PARTS = 16


class Segment(NamedTuple):
    pattern: int  # equal for segments that do the same to their inputs and numbers
    entries: list[Operation]
    inputs: list[TensorPlace]  # what it reads of earlier memory
    outputs: list[int]  # its slots that are read later
    numbers: range


@dataclass(slots=True)
class _Item:
    entry: Any
    reads: list[TensorPlace]
    writes: Sequence[TensorPlace] = ()
    made: Sequence[int] = ()  # slots
    numbers: Sequence[int] = ()
    form: int | None = None  # equal for one op on any operands; None if it must stay in the caller


class Outliner:
    def __init__(self) -> None:
        self._forms: dict[Hashable, int] = {}
        self._patterns: dict[Hashable, int] = {}
        # With each tape, so that no other gets its id.
        self._outlined: dict[int, tuple[Tape, Sequence[Entry | Segment]]] = {}

    def __call__(self, tape: Tape) -> Sequence[Entry | Segment]:
        if len(tape.entries) < LONG_TAPE:
            return tape.entries
        if id(tape) not in self._outlined:
            self._outlined[id(tape)] = tape, self._outline(tape)
        return self._outlined[id(tape)][1]

    def _outline(self, tape: Tape) -> list[Entry | Segment]:
        items, last_read = _without_dead(list(self._items(tape.entries)), tape.outputs)
        pieces = [
            (items[start:end], self._segment(items[start:end], end, last_read))
            for start, end in _cuts([item.form for item in items])
        ]
        repeats = Counter(segment.pattern for _, segment in pieces if segment)
        outlined: list[Entry | Segment] = []
        for piece, segment in pieces:
            if segment and repeats[segment.pattern] >= _LEAST_REPEATS:
                outlined.append(segment)
            else:
                outlined += [item.entry for item in piece]
        return outlined

    def _items(self, entries: Sequence[Entry]) -> Iterator[_Item]:
        """This runs for each op of a long tape, so it makes few calls."""
        pieced, forms = _pieced_slots(entries), self._forms
        made_at: dict[int, int] = {}
        for position, entry in enumerate(entries):
            if type(entry) is not Operation:
                yield _Item(entry, all_reads(entry))
                continue
            operator, args, kwargs, outputs, _, _ = entry
            reads: list[TensorPlace] = []
            numbers: list[int] = []
            form = [operator, _skeleton(args, reads, numbers)]
            form += _skeleton(kwargs, reads, numbers) if kwargs else ()
            stays, made = len(reads) > _MANY_PARTS or not _has_rule(operator.name), []
            for place in filter(None, outputs):
                made_at[place.slot] = position
                made.append(place.slot)
                form.append(place[1:])
                stays |= place.layout is not torch.strided or place.slot in pieced
            for place in reads:
                is_summed = place.slot in pieced and operator.name == "add"
                stays |= is_summed and place.shape == pieced[place.slot]
                stays |= place.layout is not torch.strided
            for place in (writes := entry.written if operator.written else ()):
                is_old = made_at.get(place.slot, -_SHORTEST) + _SHORTEST <= position
                stays |= is_old or place.slot in pieced
            number = forms.setdefault(tuple(form), len(forms))
            yield _Item(entry, reads, writes, made, numbers, None if stays else number)

    def _segment(self, items: list[_Item], end: int, last_read: dict[int, int]) -> Segment | None:
        if len(items) < _SHORTEST:
            return None
        own: dict[int, int] = {}
        inputs: dict[TensorPlace, int] = {}
        wiring: list[Hashable] = []
        for item in items:
            if item.writes and any(place.slot not in own for place in item.writes):
                return None
            wiring.append(item.form)
            for place in item.reads:
                if place.slot in own:
                    wiring += own[place.slot], place[1:]
                else:
                    wiring += ~inputs.setdefault(place, len(inputs)), None
            for slot in item.made:
                own[slot] = len(own)
        positions = [position for item in items for position in item.numbers]
        numbers = range(min(positions), max(positions) + 1) if positions else range(0)
        outputs = [slot for slot in own if last_read.get(slot, -1) >= end]
        key = (
            tuple(wiring),
            tuple(
                (p.shape, p.dtype, p.conjugated, p.negated, *map(bool, p.strides)) for p in inputs
            ),
            tuple(own[slot] for slot in outputs),
            tuple(position - numbers.start for position in positions),
        )
        pattern = self._patterns.setdefault(key, len(self._patterns))
        return Segment(pattern, [item.entry for item in items], list(inputs), outputs, numbers)


def _pieced_slots(entries: Sequence[Entry]) -> dict[int, Shape]:
    """The shapes of the tensors that a far smaller piece is put into.

    Ops on those stay in the caller, which merges the pieces. In a routine each would make a copy.
    """
    made: dict[int, TensorPlace] = {}
    pieced = {}
    for entry in entries:
        if not isinstance(entry, Operation):
            continue
        if first := entry.outputs and entry.outputs[0]:
            made[first.slot] = first
        if first and entry.operator.name in PADDING:
            pieces = [(first, entry.args[0])]
        elif entry.operator.written:
            pieces = [(made[place.slot], place) for place in entry.written if place.slot in made]
        else:
            continue
        for whole, piece in pieces:
            if whole.window.size > 8 * piece.window.size:
                pieced[whole.slot] = whole.shape
    return pieced


@functools.cache
def _has_rule(name: str) -> bool:
    return name.removesuffix("_") in RULES or name in COMPLEX_RULES


def _skeleton(
    args: tuple[Any, ...], places: list[TensorPlace], numbers: list[int]
) -> tuple[Any, ...]:
    """`args` without their tensors and numbers, which are added to the two lists."""
    skeleton: list[Any] = []
    for arg in args:
        kind = type(arg)
        if kind is TensorPlace:
            places.append(arg)
            skeleton.append(TensorPlace)
        elif kind is Number:
            numbers += range(arg.position, arg.position + 1 + (arg.kind is complex))
            skeleton.append(arg.kind)
        else:
            skeleton.append(_skeleton(arg, places, numbers) if kind is tuple else arg)
    return tuple(skeleton)


def all_reads(entry: Entry) -> list[TensorPlace]:
    if isinstance(entry, Operation):
        return places_in((entry.args, entry.kwargs))
    assert isinstance(entry, Scan), "only a solver has other loops"
    inner = [place for inner in entry.body.entries for place in all_reads(inner)]
    return [*entry.inputs, *inner, *entry.body.outputs]


def _without_dead(
    items: list[_Item], results: Iterable[TensorPlace]
) -> tuple[list[_Item], dict[int, int]]:
    """The items that matter, and the position among them of each slot's last use."""
    from_end = {place.slot: 0 for place in results}
    kept, known = list[_Item](), from_end.keys()
    for item in reversed(items):
        if item.form is None or item.writes or not known.isdisjoint(item.made):
            kept.append(item)
            for place in item.reads:
                from_end.setdefault(place.slot, len(kept))
    return kept[::-1], {slot: len(kept) - count for slot, count in from_end.items()}


def _cuts(forms: list[int | None]) -> Iterator[tuple[int, int]]:
    tokens = [-1 if form is None else form for form in forms]
    marks = [hash(tuple(tokens[i : i + 4])) for i in range(len(tokens))]  # the same in any process
    start = 0
    while start < len(forms):
        window = forms[start : start + _LONGEST]
        if None in window:
            end = start + max(window.index(None), 1)
        elif len(window) < _LONGEST:
            end = len(forms)
        else:
            candidates = marks[start + _SHORTEST_CUT : start + _LONGEST]
            end = start + _SHORTEST_CUT + candidates.index(min(candidates))
        yield start, end
        start = end
