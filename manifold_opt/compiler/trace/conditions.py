"""Flags and counts that Python reads from a minibatch, as in `if mask.all():`.

The recorder offers each such read to `Conditions`, which keeps the few ops that computed the value.
The tape of the whole function is right for every minibatch on which they give that value again.
Staging tests that: on the host for a DataLoader's batch, and in the program for `batch_size=`.
"""

import functools
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor

from ...helpers.trees import leaves
from .memory import SlotTable
from .tape import Entry, Exact, Number, Operation, Tape, TensorPlace, places_in

MAX_OPS = 100
"""In one condition. The host runs them for each minibatch, so they must be no part of the model."""


class Condition(NamedTuple):
    tape: Tape  # from the minibatch's indices, if it has any, to the tensor that was read
    value: bool | int
    line: str | None

    def value_on(self, memory: Mapping[int, Tensor], numbers: Sequence[float]) -> bool | int:
        """`memory` has a tensor for each captured slot, and for the indices, in the old layout."""
        return cast(int, run_on(self.tape, memory, numbers)[0].item())


def run_on(tape: Tape, memory: Mapping[int, Tensor], numbers: Sequence[float]) -> list[Tensor]:
    """The outputs of a tape of ops that `ops_behind` has found."""
    slots = dict(memory)
    decode = functools.partial(decoded, lambda at: _tensor_at(at, slots[at.slot]), numbers)
    for entry in tape.entries:
        assert isinstance(entry, Operation)
        kwargs = {name: decode(arg) for name, arg in entry.kwargs}
        results = leaves(entry.operator.function(*decode(entry.args), **kwargs))
        slots |= {at.slot: x for at, x in zip(entry.outputs, results, strict=True) if at}
    return list(map(decode, tape.outputs))


class Conditions:
    """Those of one function, in the order in which it has read them."""

    def __init__(self, indices: Tensor | None, arguments: Sequence[Tensor]) -> None:
        """The minibatch is the rows that an input `indices` picks, or else `arguments` are."""
        self._indices, self._arguments = indices, set(map(id, arguments))
        self._inputs: tuple[TensorPlace, ...] = ()
        self._found: dict[Hashable, Condition] = {}

    @property
    def found(self) -> tuple[Condition, ...]:
        return tuple(self._found.values())

    def note_inputs(self, examples: Sequence[Tensor], places: Sequence[TensorPlace]) -> None:
        self._inputs += tuple(
            at for x, at in zip(examples, places, strict=True) if x is self._indices
        )

    def add(
        self,
        read: Condition,
        entries: Sequence[Entry],
        memory: SlotTable,
        numbers: Sequence[float],
    ) -> bool:
        """`read` has no ops yet. False unless the minibatch and other data alone decide it."""
        (place,) = read.tape.outputs
        if (found := ops_behind([place], entries, MAX_OPS)) is None:
            return False
        ops, roots = found
        captured, own = memory.captured_by_slot, {at.slot for at in self._inputs}
        if not roots <= own | captured.keys():
            return False
        if self._indices is None:
            own = {slot for slot in captured if id(captured[slot]) in self._arguments}
        if not (ops and roots & own) or any(at.slot in roots for op in ops for at in op.written):
            return False
        tape = Tape(self._inputs, ops, (place,))
        self._found.setdefault(_key(ops, place, roots, numbers), read._replace(tape=tape))
        return True


def may_be_condition(tensor: Tensor) -> bool:
    """A float is seldom the same for two minibatches."""
    is_whole = not (tensor.is_floating_point() or tensor.is_complex())
    return is_whole and tensor.numel() == 1 and tensor.layout is torch.strided


def ops_behind(
    places: Sequence[TensorPlace], entries: Sequence[Entry], limit: float
) -> tuple[tuple[Operation, ...], set[int]] | None:
    """And the slots that those start from. None if they cannot be run apart, or are too many."""
    needed, ops = {at.slot for at in places}, list[Operation]()
    for entry in reversed(entries):
        made = {at.slot for at in entry.outputs if at is not None}
        written = {at.slot for at in entry.written} if isinstance(entry, Operation) else set()
        if needed.isdisjoint(made | written):
            continue
        if not isinstance(entry, Operation) or len(ops) == limit:
            return None
        read = places_in((entry.args, entry.kwargs))
        is_plain = entry.operator.namespace == "aten" and not entry.operator.is_random
        if not is_plain or any(x.conjugated or x.negated for x in read):
            return None
        needed = needed - made | {at.slot for at in read}
        ops.append(entry)
    return tuple(reversed(ops)), needed


def _key(
    ops: Sequence[Operation], place: TensorPlace, roots: set[int], numbers: Sequence[float]
) -> Hashable:
    """Equal for two reads of one value, as when each layer of a model tests the mask."""
    names: dict[int, int] = {}

    def renamed(arg: Any) -> Hashable:
        if isinstance(arg, TensorPlace) and arg.slot not in roots:
            return arg._replace(slot=names.setdefault(arg.slot, -1 - len(names)))
        if isinstance(arg, Number):
            return repr(_number(arg, numbers))
        return tuple(map(renamed, arg)) if type(arg) is tuple else arg

    return renamed((*((op.operator, op.args, op.kwargs, op.outputs) for op in ops), place))


def decoded(tensor_at: Callable[[TensorPlace], Tensor], numbers: Sequence[float], arg: Any) -> Any:
    """An argument of an op, as torch takes it."""
    if isinstance(arg, TensorPlace):
        return tensor_at(arg)
    if isinstance(arg, (Number, Exact)):
        return _number(arg, numbers)
    return [decoded(tensor_at, numbers, item) for item in arg] if type(arg) is tuple else arg


def _number(arg: Number | Exact, numbers: Sequence[float]) -> Any:
    if isinstance(arg, Exact):
        return arg.value
    return arg.kind(*numbers[arg.position : arg.position + 1 + (arg.kind is complex)])


def _tensor_at(place: TensorPlace, first: Tensor) -> Tensor:
    """`first` begins where the slot does."""
    if place.layout is not torch.strided:
        return first
    offset = int(first.storage_offset()) * first.itemsize // place.dtype.itemsize + place.offset
    empty = torch.empty(0, dtype=place.dtype, device=place.device)
    return empty.set_(first.untyped_storage(), offset, place.shape, place.strides)
