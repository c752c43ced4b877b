"""The contents of a tape's memory as values of a program. Here in-place ops disappear."""

import torch
from torch import Tensor

from ..ir.builder import Builder
from ..ir.program import COMPLEX_DTYPES, Placement, Value
from ..trace.tape import TensorPlace
from ..windows import Window, memory_order, whole


def memory_type(place: TensorPlace) -> Value:
    """The type of a slot's value, whose row-major flattening is the slot's memory."""
    if place.layout is not torch.strided:
        return value_type(place)
    window = place.window
    axes = memory_order(window)
    shape = (window.span,) if axes is None else window.permute(axes).shape
    return Value(shape, place.dtype, place.device)


def value_type(place: TensorPlace) -> Value:
    return Value(place.shape, place.dtype, place.device, place.layout)


def _is_all_of(place: TensorPlace, memory: Value) -> bool:
    """Whether it is that value as it stands. Most places are, and so need no window."""
    return (
        place.shape == memory.shape
        and place.strides == whole(place.shape).strides
        and place.dtype is memory.dtype
        and not (place.offset or place.conjugated or place.negated)
    )


def _reinterpret(memory: Tensor, dtype: torch.dtype) -> Tensor:
    return memory.flatten().clone().view(dtype)


class Frame:
    def __init__(
        self,
        builder: Builder,
        slots: dict[int, Value],
        given: dict[TensorPlace, Value] | None = None,
    ) -> None:
        """`given` is what a routine reads of its caller's memory, before any signs."""
        self._builder, self.slots, self._given = builder, slots, given or {}

    def read(self, place: TensorPlace) -> Value:
        if (memory := self.slots.get(place.slot)) is None:
            return self._resolve_signs(place, self._given[place])
        if place.layout is not torch.strided or _is_all_of(place, memory):
            return memory
        shape, strides, offset = window = place.window
        is_part = memory.dtype in COMPLEX_DTYPES and place.dtype == memory.dtype.to_real()
        if is_part and not any(stride % 2 for stride in strides):  # as z.real is
            halved = Window(shape, tuple(stride // 2 for stride in strides), offset // 2)
            value = self._builder.view(self._builder.parts(memory)[offset % 2], halved)
        else:
            value = self._builder.view(self._memory(place), window)
        return self._resolve_signs(place, value)

    def define(self, place: TensorPlace, value: Value) -> None:
        """Fill a new slot."""
        if place.layout is not torch.strided or _is_all_of(place, value):
            self.slots[place.slot] = value
        elif (axes := memory_order(place.window)) is not None:
            self.slots[place.slot] = self._builder.permute(self._resolve_signs(place, value), axes)
        else:
            self.slots[place.slot] = self._builder.full(memory_type(place), 0)
            self.write(place, value)

    def write(self, place: TensorPlace, value: Value) -> None:
        memory, window = self._memory(place), place.window.without_repeats()
        if window.size >= memory.size and memory_order(place.window) is not None:
            self.define(place, value)
            return
        distinct = self._builder.view(value, whole(value.shape)._replace(shape=window.shape))
        piece = self._resolve_signs(place, distinct), Placement(window, accumulate=False)
        self.slots[place.slot] = self._builder.assemble(memory, [piece])

    def _memory(self, place: TensorPlace) -> Value:
        memory = self.slots[place.slot]
        if memory.dtype == place.dtype:
            return memory
        builder = self._builder
        count = memory.size * memory.dtype.itemsize // place.dtype.itemsize
        if memory.dtype in COMPLEX_DTYPES and place.dtype == memory.dtype.to_real():
            interleaved = builder.full(memory.like((*memory.shape, 2), place.dtype), 0)
            planes = [whole(interleaved.shape).narrow(-1, i, 1) for i in range(2)]
            parts = zip(builder.parts(memory), planes, strict=True)
            pieces = [(builder.reshape(part, at.shape), Placement(at, False)) for part, at in parts]
            return builder.assemble(interleaved, pieces)
        if place.dtype in COMPLEX_DTYPES and memory.dtype == place.dtype.to_real():
            return builder.pair(
                *(builder.view(memory, Window((count,), (2,), i)) for i in range(2))
            )
        return builder.call(_reinterpret, [memory], memory.like((count,), place.dtype), place.dtype)

    def _resolve_signs(self, place: TensorPlace, value: Value) -> Value:
        """Apply the conjugation and negation that torch keeps as flags. Each undoes itself."""
        builder = self._builder
        if not (value.dtype.is_complex and (place.conjugated or place.negated)):
            return builder.pointwise("neg", value) if place.negated else value
        re, im = builder.parts(value)
        return builder.pair(
            builder.pointwise("neg", re) if place.negated else re,
            builder.pointwise("neg", im) if place.negated != place.conjugated else im,
        )
