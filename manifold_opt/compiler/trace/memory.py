"""Which slot of memory each tensor of a recording lives in."""

import contextlib
import functools
import weakref
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from .tape import TensorPlace

VARYING = 1
"""The bit of `Slot.sources` for a function's inputs. Bit i + 1 stands for captured tensor i."""


@dataclass(slots=True)
class Slot:
    number: int
    first_byte: int  # places count from here, so a slice of a larger tensor has offset 0
    sources: int
    captured: Tensor | None = None


class SlotTable:
    def __init__(self) -> None:
        self.captured: list[Tensor] = []
        self.captured_places: list[TensorPlace] = []
        self.consulted = 0  # the sources whose values the tapes assume
        self._count, self._count_apart = 0, 2**40
        self._forgotten: dict[int, tuple[weakref.ref[torch.UntypedStorage], Slot]] = {}
        # Weak, so that a recording needs no more memory than the code that it records.
        self._by_storage: dict[int, tuple[weakref.ref[torch.UntypedStorage], Slot]] = {}
        # Sparse tensors have no storage, and captured ones may share theirs.
        self._by_identity: dict[int, tuple[Tensor, Slot]] = {}

    def find(self, tensor: Tensor) -> Slot | None:
        if known := self._by_identity.get(id(tensor)):
            return known[1]
        if tensor.layout is not torch.strided:
            return None
        storage = tensor.untyped_storage()
        entry = self._by_storage.get(id(storage))
        return entry[1] if entry and entry[0]() is storage else None

    def slot_of(self, tensor: Tensor) -> Slot:
        """The tensor's slot. One that the recording did not make is captured."""
        if slot := self.find(tensor):
            return slot
        if tensor.layout is torch.strided:
            storage = tensor.untyped_storage()
            reference, earlier = self._forgotten.get(id(storage), (None, None))
            if reference and earlier and reference() is storage:
                self.consulted |= earlier.sources  # no tape computes it from them any more
        slot = self._new_slot(tensor, 2 << len(self.captured))
        slot.captured = tensor
        self.alias(tensor, slot)
        self.captured.append(tensor)
        self.captured_places.append(place_in(slot, tensor))
        return slot

    def allocate(self, tensor: Tensor, sources: int) -> TensorPlace:
        slot = self._new_slot(tensor, sources)
        if tensor.layout is torch.strided:
            self._keep(tensor, slot)
        else:
            self.alias(tensor, slot)
        return place_in(slot, tensor)

    def reserve(self, count: int) -> range:
        """The numbers of new slots that no tensor lives in."""
        self._count += count
        return range(self._count - count, self._count)

    def settle(self, tensor: Tensor, place: TensorPlace) -> None:
        """Puts a new tensor in a place that it has not been computed in."""
        self._keep(tensor, Slot(place.slot, -place.offset * tensor.itemsize, VARYING))

    def _keep(self, tensor: Tensor, slot: Slot) -> None:
        storage = tensor.untyped_storage()
        self._by_storage[id(storage)] = weakref.ref(storage), slot

    @contextlib.contextmanager
    def counting_apart(self) -> Iterator[None]:
        """The slots that are made inside have no effect on the numbers of later ones."""
        self._count, self._count_apart = self._count_apart, self._count
        try:
            yield
        finally:
            self._count, self._count_apart = self._count_apart, self._count

    def alias(self, tensor: Tensor, slot: Slot) -> None:
        self._by_identity[id(tensor)] = tensor, slot

    def forget(self, tensor: Tensor) -> None:
        """From now on the tensor's memory is foreign: its next use captures it."""
        self._by_storage.pop(id(tensor.untyped_storage()), None)

    def forget_constants(self) -> None:
        """A constant that outlives the function which made it is, to the next one, captured."""
        self._forgotten |= self._by_storage
        self._by_storage = {
            key: entry for key, entry in self._by_storage.items() if entry[1].sources & VARYING
        }
        self._by_identity = {
            key: (tensor, slot)
            for key, (tensor, slot) in self._by_identity.items()
            if slot.captured is not None or slot.sources & VARYING
        }

    def has_moved(self) -> bool:
        """Whether a captured tensor has changed its shape or strides, as by `t_()`."""
        now = (place_in(self.slot_of(tensor), tensor) for tensor in self.captured)
        return list(now) != self.captured_places

    @property
    def captured_by_slot(self) -> dict[int, Tensor]:
        return {at.slot: x for at, x in zip(self.captured_places, self.captured, strict=True)}

    @property
    def next_slot(self) -> int:
        return self._count

    def _new_slot(self, tensor: Tensor, sources: int) -> Slot:
        self._count += 1
        offset = tensor.storage_offset() if tensor.layout is torch.strided else 0
        return Slot(self._count - 1, int(offset) * tensor.itemsize, sources)


def place_in(slot: Slot, tensor: Tensor) -> TensorPlace:
    dtype = tensor.dtype
    if tensor.layout is not torch.strided:
        shape = tuple(tensor.shape)
        return TensorPlace(
            slot.number, shape, (0,) * len(shape), 0, dtype, tensor.device, tensor.layout
        )
    offset = tensor.storage_offset() - slot.first_byte // dtype.itemsize
    seen = tensor.shape, tensor.stride(), offset, dtype, tensor.is_conj(), tensor.is_neg()
    return TensorPlace._make((slot.number, *_shared(seen, tensor.device)))


@functools.lru_cache(maxsize=4096)
def _shared(seen: tuple[Any, ...], device: torch.device) -> tuple[Any, ...]:
    """The fields of a place, as objects that a long tape holds only once."""
    shape, strides, offset, dtype, *signs = seen
    return tuple(shape), strides, offset, dtype, device, torch.strided, *signs


class UndoingWrites:
    """Puts back, on exit, the captured tensors that a function is known to write to."""

    def __init__(self) -> None:
        self.tensors: list[Tensor] = []
        self._saved: list[list[Tensor]] = []

    def __enter__(self) -> None:
        self._saved.append([tensor.detach().clone() for tensor in self.tensors])

    def __exit__(self, *_: object) -> None:
        for tensor, original in zip(self.tensors, self._saved.pop(), strict=True):
            tensor.data.copy_(original)
