"""Collects the steps of a program while it is lowered."""

import contextlib
import enum
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from ..cpu.target import host
from ..ir.program import PRIMITIVE_DTYPES, Node, Value
from ..windows import Shape, Window, compose
from .arrays import Array, Buffer, Literal, new_array, row_major_array, row_order, vector_axis
from .steps import Callback, If, Statement, Step, Transposition, While

_WORTH_A_COPY = range(2**8, 2**20)  # entries
_BEYOND_THE_CACHE = 2**15


class Layout(enum.Enum):
    PADDED_ROWS = enum.auto()
    ROW_MAJOR = enum.auto()


@dataclass(eq=False)
class Scope:
    loop_depth: int
    steps: list[Step] = field(default_factory=list)
    stretch: object = field(default_factory=object)  # stands for the last steps that may fuse
    prelude: Step | None = None  # the end of inner steps whose results the scope itself reads
    derived: dict[Any, Any] = field(default_factory=dict)  # so that no copy is made twice
    copies: list[tuple[Array | Literal, Layout, Array]] = field(default_factory=list)


class Schedule:
    def __init__(self, main_dtype: torch.dtype) -> None:
        self.main_dtype = main_dtype
        self._mask_bytes = max(main_dtype.itemsize, 4)  # so that logic fuses with most arithmetic
        self.top = self.scope = Scope(0)
        self.home: dict[Any, Scope] = {}  # where each buffer or Python object gets its value
        self.expendable: set[Value] = set()  # what its one user may overwrite
        # By their results, with the buffer that holds that in each stretch.
        self._large_gathers: dict[Buffer, tuple[Transposition, dict[object, Buffer]]] = {}
        self._padded: dict[Buffer, int] = {}  # the length of the axis that is padded

    @contextlib.contextmanager
    def inside(self, scope: Scope) -> Iterator[list[Step]]:
        outer, self.scope = self.scope, scope
        yield scope.steps
        self.scope = outer

    def add(self, step: Step) -> None:
        self.scope.steps.append(step)
        if isinstance(step, (While, If, Callback)):
            self.scope.stretch = object()

    def add_gather(self, step: Transposition) -> None:
        self.add(step)
        if (result := step.columns.buffer).size > max(_BEYOND_THE_CACHE, 4 * step.rows.buffer.size):
            self._large_gathers[result] = step, {self.scope.stretch: result}

    def keep_gathered(self) -> None:
        """What this scope has gathered is read from now on, and not gathered again."""
        for result in [b for b in self._large_gathers if self.home[b] is self.scope]:
            del self._large_gathers[result]

    def allocate(self, shape: Shape, dtype: torch.dtype, axis: int | None = None) -> Array:
        array = new_array(shape, dtype, axis)
        self.home[array.buffer] = self.scope
        if 1 in array.strides:
            self._padded[array.buffer] = shape[array.strides.index(1)]
        return array

    def allocate_row_major(self, shape: Shape, dtype: torch.dtype) -> Array:
        array = row_major_array(shape, dtype)
        self.home[array.buffer] = self.scope
        return array

    def allocate_for(self, value: Value, window: Window) -> Array:
        """As usual, unless strides could then not express `window`."""
        array = self.allocate(value.shape, value.dtype)
        is_fit = compose(window, array.window) is not None
        return array if is_fit else self.allocate_row_major(value.shape, value.dtype)

    def is_invariant(self, array: Array) -> bool:
        """Whether `array` stays the same throughout the current loop."""
        return self.home.get(array.buffer, self.top).loop_depth < self.scope.loop_depth

    def contiguous_along(self, array: Array, axis: int) -> Array:
        """A padded copy of `array`, made outside every loop that does not change it."""
        axis %= len(array.shape)
        distinct = array.window.without_repeats().narrow(axis, 0, array.shape[axis])
        # In a fixed order of axes, so that a matrix and its transpose share their copy.
        order = sorted(range(len(array.shape)), key=lambda a: (a == axis, -distinct.strides[a]))
        source = array.seen_as(distinct.permute(order))
        copy = self.copy_once(source, Layout.PADDED_ROWS)
        restored = copy.window.permute([order.index(a) for a in range(len(order))])
        return copy.seen_as(restored.expand(array.shape))

    def row_major(self, array: Array) -> Array:
        return self.copy_once(array, Layout.ROW_MAJOR)

    def copy_once(self, source: Array | Literal, layout: Layout) -> Array:
        """Made where `source` gets its value, and shared by all who ask for it."""
        if isinstance(source, Array):
            home, shape = self.home.get(source.buffer, self.top), source.shape
        else:
            home, shape = self.top, ()
        key = source if isinstance(source, Array) else repr(source), layout  # 0.0 is not -0.0
        if key not in home.derived:
            with self.inside(home):
                is_padded = layout is Layout.PADDED_ROWS
                copy = home.derived[key] = (
                    self.allocate(shape, source.dtype, -1)
                    if is_padded
                    else self.allocate_row_major(shape, source.dtype)
                )
                home.copies.append((source, layout, copy))
                self.copy(source, copy)
        return home.derived[key]

    def in_memory(self, operand: Array | Literal, shape: Shape) -> Array:
        if isinstance(operand, Array):
            return operand
        return self.copy_once(operand, Layout.ROW_MAJOR).seen_as(Window((), ()).expand(shape))

    def copy(self, source: Array | Literal, target: Array) -> None:
        if target.dtype in PRIMITIVE_DTYPES:
            self.compute("copy", [source], target)
        elif isinstance(source, Literal):
            value = torch.tensor(source.value, dtype=source.dtype)
            self.add(Callback(Node("fill", [], []), lambda: [value], [], [target]))
        else:
            self.add(Callback(Node("copy", [], []), lambda x: [x], [source], [target]))

    def compute(
        self,
        op: str,
        operands: Sequence[Array | Literal],
        result: Array,
        shape: Shape | None = None,
    ) -> None:
        """Add a statement over `shape`, which only for a reduction is not the result's."""
        shape = result.shape if shape is None else shape
        if 0 in shape:
            return
        axes = [axis for axis, length in enumerate(shape) if length > 1]
        if axes:
            along = self._loop_axis(shape, result)
            axes.sort(key=lambda axis: axis == along)

        def in_loop(array: Array) -> Array:
            return Array(array.buffer, array.window.expand(shape).permute(axes))

        def operand_in_loop(operand: Array | Literal) -> Array | Literal:
            if isinstance(operand, Literal):
                return operand
            array = in_loop(self._gathered_again(operand))
            if not axes or array.strides[-1] <= 1:
                return array
            # A copy by whole vectors is quicker than reading lane by lane.
            is_final = op != "copy" and array.buffer is not result.buffer
            distinct = array.seen_as(array.window.without_repeats())
            pays = is_final and distinct.window.size in _WORTH_A_COPY and row_order(distinct)
            return self.contiguous_along(array, -1) if pays or self.is_invariant(array) else array

        target, operands = in_loop(result), list(map(operand_in_loop, operands))
        padded, source = bool(axes) and self._is_padded(target), operands[0]
        if op == "copy" and padded and isinstance(source, Array) and (order := row_order(source)):
            width = source.window.size // source.shape[-1]
            rows = Window((source.shape[-1], width), (source.strides[-1], 1), source.window.offset)
            columns = target.seen_as(target.window.permute(order))
            return self.add(Transposition("load", Array(source.buffer, rows), columns))
        dtypes = {result.dtype, *(operand.dtype for operand in operands)} - {torch.bool}
        widths = {dtype.itemsize for dtype in dtypes} or {self._mask_bytes}
        lane_bytes = widths.pop() if axes and len(widths) == 1 else 0
        self.add(Statement(op, operands, target, padded, lane_bytes))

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

    def _is_padded(self, array: Array) -> bool:
        """Whether the rows of `array` are whole rows of a padded buffer."""
        whole_rows = self._padded.get(array.buffer) == array.shape[-1]
        lanes = host().lanes(array.dtype)
        starts = (array.window.offset, *array.strides[:-1])
        return whole_rows and array.strides[-1] == 1 and not any(s % lanes for s in starts)

    def _loop_axis(self, shape: Shape, result: Array) -> int:
        if result.shape == shape and 1 in result.strides:
            stored_along = result.strides.index(1)
            if shape[stored_along] >= host().lanes(result.dtype):
                return stored_along
        return vector_axis(shape)
