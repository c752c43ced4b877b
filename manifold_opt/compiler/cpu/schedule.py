"""Lays arrays and statements out for a CPU's vectors."""

import functools
import math
from collections.abc import Sequence, Set
from dataclasses import replace

import torch

from ..ir.program import Value
from ..loops.arrays import Array, Buffer, Literal
from ..loops.fuse import Group
from ..loops.schedule import ArrayLayout, Schedule
from ..loops.steps import Statement, Transposition
from ..loops.target import Target
from ..windows import Shape, Window, compose, whole
from .layout import WORTH_A_COPY, loop_axes, new_array, row_order, with_pixels_joined

_BEYOND_THE_CACHE = 2**15


class VectorSchedule(Schedule):
    def __init__(self, target: Target, main_dtype: torch.dtype, images: Set[Shape]) -> None:
        super().__init__(target, main_dtype)
        self._images = images
        self.thin_parameters: dict[int | None, Shape] = {}  # as layout.py finds them
        self._columns: dict[Buffer, Buffer] = {}  # the copies of those
        self._mask_bytes = max(main_dtype.itemsize, 4)  # so that logic fuses with most arithmetic
        # By their results, with the buffer that holds that in each stretch.
        self._large_gathers: dict[Buffer, tuple[Transposition, dict[object, Buffer]]] = {}
        self._padded: dict[Buffer, int] = {}  # the length of the axis that is padded

    def blank(self) -> Schedule:
        return type(self)(self.target, self.main_dtype, self._images)

    def add_gather(self, step: Transposition) -> None:
        self.add(step)
        if (result := step.columns.buffer).size > max(_BEYOND_THE_CACHE, 4 * step.rows.buffer.size):
            self._large_gathers[result] = step, {self.scope.stretch: result}

    def seal_results(self) -> None:
        """What this scope has gathered is read from now on, and not gathered again."""
        for result in [b for b in self._large_gathers if self.home[b] is self.scope]:
            del self._large_gathers[result]

    def allocate(self, shape: Shape, dtype: torch.dtype, axis: int | None = None) -> Array:
        array = new_array(self.target, shape, dtype, axis)
        self.home[array.buffer] = self.scope
        if 1 in (strides := array.window.strides):
            self._padded[array.buffer] = shape[strides.index(1)]
        return array

    def allocate_result(self, value: Value) -> Array:
        is_image = value.shape in self._images
        return (self.allocate_row_major if is_image else self.allocate)(value.shape, value.dtype)

    def contiguous_along(self, array: Array, axis: int) -> Array:
        """A padded copy of `array`, made outside every loop that does not change it."""
        own, order = _distinct_in_order(array.shape, array.strides, axis)
        source = Array(array.buffer, own.moved(array.window.offset))
        copy = self.copy_once(source, ArrayLayout.PADDED_ROWS)
        return Array(copy.buffer, _restored(copy.window, order, array.shape))

    def compute(
        self,
        op: str,
        operands: Sequence[Array | Literal],
        result: Array,
        shape: Shape | None = None,
    ) -> None:
        shape = result.window.shape if shape is None else shape
        if 0 in shape:
            return
        if shape in self._images and (joined := _over_pixels(operands, result, shape)):
            operands, result, shape = joined
        lanes = self.target.lanes(dtype := result.buffer.dtype)
        axes = loop_axes(shape, result.window.shape, result.window.strides, lanes)
        target = result.in_loop(shape, axes)
        padded = bool(axes) and self._is_padded(target, lanes)

        # A copy of a whole parameter is one pass, which a detour through columns would double.
        makes_columns = is_direct = False
        if op == "copy" and isinstance(given := operands[0], Array):
            copy = self._columns.get(given.buffer)
            makes_columns = copy is result.buffer
            is_direct = makes_columns or (copy is None and given.buffer.size == math.prod(shape))

        sources: list[Array | Literal] = []
        dtypes = [dtype]
        for x in operands:
            dtypes.append(x.dtype)
            if isinstance(x, Array):
                x = self._gathered_again(x).in_loop(shape, axes)
                if axes and x.window.strides[-1] > 1:
                    is_final = op != "copy" and x.buffer is not result.buffer
                    x = self._in_vectors(x, is_direct=is_direct, is_final=is_final)
            sources.append(x)
        if op == "copy" and padded and (step := self._transposition(sources[0], target)):
            return self.add(step)
        lane_bytes = _lane_bytes(self._mask_bytes, *dtypes) if axes else 0
        statement = Statement(op, sources, target, padded, lane_bytes)
        if not makes_columns:
            return self.add(statement)
        # In a kernel of its own, so that its readers fuse as they do in a step.
        (kernel,) = self.printed(Group(statement), {result.buffer})
        return self.add(kernel)

    def _in_vectors(self, array: Array, *, is_direct: bool, is_final: bool) -> Array:
        """An operand that is not contiguous along its loop, or else a copy that is."""
        if not is_direct and (turned := self.in_columns(array)) != array:
            return turned
        # A copy by whole vectors is quicker than reading lane by lane.
        if is_final:
            distinct = array.seen_as(array.window.without_repeats())
            if distinct.window.size in WORTH_A_COPY and row_order(self.target, distinct):
                return self.contiguous_along(array, -1)
        return self.contiguous_along(array, -1) if self.is_invariant(array) else array

    def _transposition(self, source: Array | Literal, target: Array) -> Transposition | None:
        """The copy as one of rows into columns, if it is that."""
        if not isinstance(source, Array) or not (order := row_order(self.target, source)):
            return None
        (*others, count), strides, offset = source.window
        rows = Window((count, math.prod(others)), (strides[-1], 1), offset)
        return Transposition(
            "load", Array(source.buffer, rows), target.in_loop(target.shape, order)
        )

    def in_columns(self, array: Array, axis: int = -1) -> Array:
        """A view of a thin parameter as that of its copy, if that is contiguous along `axis`."""
        if (position := array.buffer.parameter) not in self.thin_parameters:
            return array
        shape = self.thin_parameters[position]
        window = compose(array.window, new_array(self.target, shape, array.dtype).window)
        if window is None or window.strides[axis] != 1 or 2 * array.shape[axis] < shape[0]:
            return array
        if array.buffer not in self._columns:
            with self.inside(self.top):
                copy = self.allocate(shape, array.dtype)
                self._columns[array.buffer] = copy.buffer
                self.copy(Array(array.buffer, whole(shape)), copy)
        return Array(self._columns[array.buffer], window)

    def _gathered_again(self, array: Array) -> Array:
        """Repeating a gather beats storing it for later, since its table stays in cache."""
        if array.buffer not in self._large_gathers:
            return array
        gather, results = self._large_gathers[array.buffer]
        if self.scope.stretch not in results:
            buffer = self.allocate_row_major((array.buffer.size,), array.dtype).buffer
            self.add(replace(gather, columns=Array(buffer, gather.columns.window)))
            results[self.scope.stretch] = buffer
        return Array(results[self.scope.stretch], array.window)

    def _is_padded(self, array: Array, lanes: int) -> bool:
        """Whether the rows of `array` are whole rows of a padded buffer."""
        buffer, (shape, strides, offset) = array
        whole_rows = self._padded.get(buffer) == shape[-1] and strides[-1] == 1
        return whole_rows and math.gcd(offset, *strides[:-1]) % lanes == 0


@functools.cache
def _lane_bytes(mask_bytes: int, *dtypes: torch.dtype) -> int:
    """The one width of these numbers, or 0 if they have several."""
    widths = {dtype.itemsize for dtype in dtypes if dtype != torch.bool} or {mask_bytes}
    return widths.pop() if len(widths) == 1 else 0


@functools.lru_cache(maxsize=4096)
def _distinct_in_order(shape: Shape, strides: Shape, last: int) -> tuple[Window, Shape]:
    """Its entries without repeats, and the order in which that window has its axes.

    The order is by strides, so that a matrix and its transpose share their copy.
    """
    last %= len(shape)
    distinct = Window(shape, strides).without_repeats().narrow(last, 0, shape[last])
    order = sorted(range(len(shape)), key=lambda axis: (axis == last, -strides[axis]))
    return distinct.permute(order).canonical(), tuple(order)


@functools.lru_cache(maxsize=4096)
def _restored(copy: Window, order: Shape, shape: Shape) -> Window:
    return copy.permute([order.index(axis) for axis in range(len(order))]).expand(shape).canonical()


def _over_pixels(
    operands: Sequence[Array | Literal], result: Array, shape: Shape
) -> tuple[list[Array | Literal], Array, Shape] | None:
    """A statement on images as one whose vectors run along all the pixels of a channel."""
    pixels, target = math.prod(shape[2:]), with_pixels_joined(result)
    if len(result.shape) != len(shape) or not target or target.shape[2] not in (1, pixels):
        return None
    sources: list[Array | Literal] = []
    for operand in operands:
        if isinstance(operand, Literal):
            sources.append(operand)
        elif source := with_pixels_joined(operand.seen_as(operand.window.expand(shape))):
            sources.append(source)
        else:
            return None
    return sources, target, (*shape[:2], pixels)
