"""Collects the steps of a program while it is lowered."""

import abc
import contextlib
import enum
import functools
from collections.abc import Container, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from ..ir.evaluate import evaluator
from ..ir.program import PRIMITIVE_DTYPES, Block, Node, Value
from ..windows import Shape, Window, compose
from .arrays import Array, Buffer, Literal, row_major_array
from .fuse import Group
from .steps import Callback, Enter, If, Step, While, Work
from .target import Target


class ArrayLayout(enum.Enum):
    PADDED_ROWS = enum.auto()
    ROW_MAJOR = enum.auto()


@dataclass(eq=False)
class Scope:
    loop_depth: int
    steps: list[Step] = field(default_factory=list)
    stretch: object = field(default_factory=object)  # stands for the last steps that may fuse
    prelude: Step | None = None  # the end of inner steps whose results the scope itself reads
    derived: dict[Any, Any] = field(default_factory=dict)  # so that no copy is made twice
    copies: list[tuple[Array | Literal, ArrayLayout, Array]] = field(default_factory=list)


class Schedule(abc.ABC):
    """A subclass for each kind of target says how arrays lie, and which ops have kernels."""

    def __init__(self, target: Target, main_dtype: torch.dtype) -> None:
        self.target, self.main_dtype = target, main_dtype
        self.top = self.scope = Scope(0)
        self.home: dict[Any, Scope] = {}  # where each buffer or Python object gets its value
        self.expendable: set[Value] = set()  # what its one user may overwrite
        self.unfilled: set[Node] = set()  # scatters whose base is never read
        self.held: set[Value] = set()  # dense values that Python holds, as it does sparse ones

    @abc.abstractmethod
    def allocate(self, shape: Shape, dtype: torch.dtype, axis: int | None = None) -> Array:
        """In the target's usual layout, or else contiguous along `axis`."""

    @abc.abstractmethod
    def allocate_stack(self, shape: Shape, dtype: torch.dtype) -> Array:
        """For `put` to fill, one index of the first axis at a time."""

    @abc.abstractmethod
    def compute(
        self,
        op: str,
        operands: Sequence[Array | Literal],
        result: Array,
        shape: Shape | None = None,
    ) -> None:
        """Add a statement over `shape`, which only for a reduction is not the result's."""

    @abc.abstractmethod
    def take(self, stack: Array, index: Array) -> Array: ...

    @abc.abstractmethod
    def put(self, stack: Array, index: Array, row: Array) -> None: ...

    @abc.abstractmethod
    def kernel(self, node: Node, inputs: Sequence[Array | Value]) -> Sequence[Array] | None:
        """The outputs of an op that is no statement, or None to leave it to torch."""

    @abc.abstractmethod
    def printed(self, group: Group, needed: Container[Buffer]) -> Sequence[Work]:
        """The group as code, which stores only those of its results that are `needed`."""

    def tables_of(self, loop: Block) -> set[Value]:
        """The parameters that it updates in place, row by row."""
        return set()

    def copy_table(self, source: Array | Literal, table: Array) -> None:
        """Give one of those its first value."""
        self.copy(source, table)

    def blank(self) -> "Schedule":
        """One that lays arrays out as this does, and has no steps yet."""
        return type(self)(self.target, self.main_dtype)

    def check(self, node: Node, failed: Array, inputs: Sequence[Array | Value]) -> None:
        """End the solve with the node's error, if `failed`."""
        self.add(If(failed, [Callback(node, evaluator(node), [failed, *inputs], [])], []))

    def seal_results(self) -> None:  # noqa: B027
        """The inputs of this scope may be overwritten, so none of its steps can be repeated."""

    @contextlib.contextmanager
    def inside(self, scope: Scope) -> Iterator[list[Step]]:
        outer, self.scope = self.scope, scope
        yield scope.steps
        self.scope = outer

    def adopt(self, arrays: Sequence[Array], made_in: Scope) -> None:
        """From here on these count as this scope's, and so do the copies that `made_in` has."""
        self.home.update((array.buffer, self.scope) for array in arrays)
        for source, layout, copy in made_in.copies:
            self.scope.derived[source, layout] = copy
            self.home[copy.buffer] = self.scope

    def add(self, step: Step) -> None:
        self.scope.steps.append(step)
        if isinstance(step, (While, If, Enter, Callback)):
            self.scope.stretch = object()

    def allocate_row_major(self, shape: Shape, dtype: torch.dtype) -> Array:
        array = row_major_array(shape, dtype)
        self.home[array.buffer] = self.scope
        return array

    def allocate_result(self, value: Value) -> Array:
        """For a statement or a call of torch, either of which can fill any layout."""
        return self.allocate(value.shape, value.dtype)

    def allocate_for(self, value: Value, window: Window) -> Array:
        """As usual, unless strides could then not express `window`."""
        array = self.allocate(value.shape, value.dtype)
        is_fit = compose(window, array.window) is not None
        return array if is_fit else self.allocate_row_major(value.shape, value.dtype)

    def is_invariant(self, array: Array) -> bool:
        """Whether `array` stays the same throughout the current loop."""
        return self.home.get(array.buffer, self.top).loop_depth < self.scope.loop_depth

    def row_major(self, array: Array) -> Array:
        return self.copy_once(array, ArrayLayout.ROW_MAJOR)

    def copy_once(self, source: Array | Literal, layout: ArrayLayout) -> Array:
        """Made where `source` gets its value, and shared by all who ask for it."""
        if isinstance(source, Array):
            home, shape = self.home.get(source.buffer, self.top), source.shape
        else:
            home, shape = self.top, ()
        key = source if isinstance(source, Array) else repr(source), layout  # 0.0 is not -0.0
        if key not in home.derived:
            with self.inside(home):
                is_padded = layout is ArrayLayout.PADDED_ROWS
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
        return self.copy_once(operand, ArrayLayout.ROW_MAJOR).seen_as(Window((), ()).expand(shape))

    def copy(self, source: Array | Literal, target: Array) -> None:
        if target.dtype in PRIMITIVE_DTYPES:
            self.compute("copy", [source], target)
        elif isinstance(source, Literal):
            fill = functools.partial(torch.Tensor.fill_, value=source.value)
            self.add(Callback(Node("fill", [], []), fill, [], [target], takes_outputs=True))
        else:
            self.add(Callback(Node("copy", [], []), lambda x: [x], [source], [target]))

    def view(self, base: Array, window: Window) -> Array:
        """`window` is on the row-major flattening of `base`, which may take a copy."""
        placed = compose(window, base.window)
        return base.seen_as(placed) if placed else self.row_major(base).seen_as(window)

    def multiply_by_sums(self, a: Array, b: Array, out: Array) -> None:
        """A matrix product as statements, which fuse with their neighbours."""
        rank = len(out.shape)
        terms = self.allocate((*out.shape, a.shape[-1]), a.dtype)
        self.compute("mul", [a.with_axis(rank - 1), b.transposed().with_axis(rank - 2)], terms)
        self.compute("sum", [terms], out.with_axis(rank), terms.shape)
