"""The ops of one small piece of a derivative, which can be written again for other tensors.

backward.py records such a piece once, and `Stencil.write` then adds it to the tape wherever it
recurs, without running anything.
"""

from collections.abc import Sequence
from typing import Any, TypeAlias

from ...helpers.frames import Line
from .recorder import Recorder
from .tape import Entry, Number, Operation, TensorPlace

Anchor: TypeAlias = tuple[int, int]
"""A slot and a byte in it. A stencil's places count from these."""

_new: Any = tuple.__new__  # several times as fast as a named tuple's own constructor


class _Blank(int):
    """Stands for a place, or counting from the end, for a number."""


class _WithBlanks(tuple[Any, ...]):
    pass


def anchor_of(place: TensorPlace) -> Anchor:
    return place.slot, place.offset * place.dtype.itemsize


class Stencil:
    def __init__(
        self,
        entries: Sequence[Entry],
        numbers: Sequence[float],
        anchors: Sequence[Anchor],
        results: Sequence[TensorPlace],
    ) -> None:
        """`anchors` are those of the tensors that `entries` are known to read."""
        made = (place for entry in entries for place in entry.outputs if place)
        self.anchors = [*anchors, *((place.slot, 0) for place in made)]
        self._made = len(self.anchors) - len(anchors)
        self.reads_others = False
        """Whether it reads a tensor that has no anchor, and so suits no other tensors."""
        self.has_joint_results = any(sum(map(bool, entry.outputs)) > 1 for entry in entries)
        """Whether one op gives several tensors, so that none can be left out later."""
        self._position = {slot: i for i, (slot, _) in reversed([*enumerate(self.anchors)])}
        self._values = list(numbers)
        self._places: dict[TensorPlace, _Blank] = {}
        self._numbers: list[Number] = []
        self._ops: list[tuple[Any, ...]] = [
            (op.operator, *map(self._with_blanks, (op.args, op.kwargs, op.outputs)), op.hint)
            for op in entries
            if isinstance(op, Operation)
        ]
        self._results = self._with_blanks(tuple(results))
        self._forms = list(map(self._form, self._places))

    def _with_blanks(self, arg: Any) -> Any:
        if type(arg) is TensorPlace:
            return self._places.setdefault(arg, _Blank(len(self._places)))
        if type(arg) is Number:
            self._numbers.append(arg)
            return _Blank(-len(self._numbers))
        if type(arg) is not tuple:
            return arg
        items = tuple(map(self._with_blanks, arg))
        return _WithBlanks(items) if {_Blank, _WithBlanks} & {*map(type, items)} else items

    def _form(self, place: TensorPlace) -> tuple[Any, ...]:
        if (position := self._position.get(place.slot)) is None:
            self.reads_others = True
            return None, place, 0, 0, ()
        size = place.dtype.itemsize
        return (
            position,
            place[1:3],
            place.offset * size - self.anchors[position][1],
            size,
            place[4:],
        )

    def write(
        self, recorder: Recorder, anchors: list[Anchor], line: Line | None
    ) -> tuple[TensorPlace, ...]:
        """Gives the results. Adds to `anchors` those of the tensors that it makes."""
        if self._made:
            anchors += [(slot, 0) for slot in recorder.memory.reserve(self._made)]
        table: list[Any] = []
        for position, head, shift, size, tail in self._forms:
            if position is None:
                table.append(head)
            else:
                slot, byte = anchors[position]
                offset, rest = divmod(byte + shift, size)
                if rest:
                    raise RuntimeError("A complex view starts between two numbers.")
                table.append(_new(TensorPlace, (slot, *head, offset, *tail)))
        if self._numbers:
            first = len(recorder.numbers)
            recorder.numbers += self._values
            table += [Number(first + at, kind) for at, kind in reversed(self._numbers)]
        entries, lines = recorder.entries, recorder.lines
        for operator, args, kwargs, outputs, hint in self._ops:
            filled = (
                _filled(args, table),
                kwargs and _filled(kwargs, table),
                _filled(outputs, table),
            )
            entries.append(_new(Operation, (operator, *filled, len(lines), hint)))
            lines.append(line)
        return _filled(self._results, table)


def _filled(items: tuple[Any, ...], table: list[Any]) -> tuple[Any, ...]:
    return tuple(
        [
            table[x] if type(x) is _Blank else _filled(x, table) if type(x) is _WithBlanks else x
            for x in items
        ]
    )
