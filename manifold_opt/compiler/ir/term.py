"""Values of a program under construction, with operators, so that rules read as formulas."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import torch

from ..windows import Shape, Window, whole
from .builder import Builder
from .program import Placement, Value


@dataclass(frozen=True)
class Scalar:
    """A Python number of the recorded code."""

    recorded: Any
    bake: Callable[[], Any]  # gives its value, and ties the program to that
    load: Callable[[], Value] | None = None  # gives it as an input of the program


TermLike: TypeAlias = "Term | Scalar | float"


def literal(number: Scalar | float | None) -> Any:
    return number.bake() if isinstance(number, Scalar) else number


class Term:
    __slots__ = ("builder", "value")

    def __init__(self, builder: Builder, value: Value) -> None:
        self.builder, self.value = builder, value

    @property
    def shape(self) -> Shape:
        return self.value.shape

    @property
    def dtype(self) -> torch.dtype:
        return self.value.dtype

    @property
    def window(self) -> Window:
        return whole(self.shape)

    def wrap(self, value: Value) -> "Term":
        return Term(self.builder, value)

    def coerce(self, operand: TermLike, dtype: torch.dtype | None = None) -> "Term":
        """`operand` on this term's device, and by default in its dtype."""
        builder, dtype, device = self.builder, dtype or self.value.dtype, self.value.device
        if isinstance(operand, Term):
            value = operand.value
            is_ready = value.dtype is dtype and value.device == device
            return operand if is_ready else self.wrap(builder.cast(value, dtype, device))
        if isinstance(operand, Scalar) and operand.load:
            return self.wrap(builder.cast(operand.load(), dtype, device))
        return self.wrap(builder.full(Value((), dtype, device), literal(operand)))

    def to(self, dtype: torch.dtype) -> "Term":
        return self.coerce(self, dtype)

    def filled(self, operand: TermLike) -> "Term":
        return self.coerce(operand).expand(self.shape)

    def apply(self, op: str, *others: TermLike) -> "Term":
        values = [self.coerce(other).value for other in others]
        return Term(self.builder, self.builder.pointwise(op, self.value, *values))

    def where(self, mask: "Term", otherwise: TermLike) -> "Term":
        """This term where `mask` holds."""
        operands = self.coerce(mask, torch.bool).value, self.value, self.coerce(otherwise).value
        return self.wrap(self.builder.pointwise("where", *operands))

    def axes(self, dim: int | Sequence[int] | None) -> list[int]:
        """As torch reads `dim`: None and () mean all."""
        if not self.shape or dim is None or dim == ():
            return list(range(len(self.shape)))
        return [axis % len(self.shape) for axis in ([dim] if isinstance(dim, int) else dim)]

    def count(self, dim: int | Sequence[int] | None) -> int:
        return math.prod(self.shape[axis] for axis in self.axes(dim))

    def reduce(self, op: str, dim: int | Sequence[int] | None) -> "Term":
        return self.wrap(self.builder.reduce(op, self.value, self.axes(dim)))

    def view(self, window: Window) -> "Term":
        return self.wrap(self.builder.view(self.value, window))

    def reshape(self, *shape: int) -> "Term":
        return self.wrap(self.builder.reshape(self.value, shape))

    def expand(self, shape: Shape) -> "Term":
        return self.wrap(self.builder.expand(self.value, shape))

    def transposed(self) -> "Term":
        return self.wrap(self.builder.permute(self.value, (1, 0)))

    def positions(self, axis: int) -> "Term":
        """Each entry's index along `axis`, ready to broadcast against this term."""
        length = self.shape[axis]
        iota = self.builder.emit("iota", [], self.value.like((length,), torch.int64), length)
        return self.wrap(iota).reshape(length, *[1] * (~axis % len(self.shape)))

    def put(self, pieces: Sequence[tuple["Term", Window]], *, accumulate: bool = False) -> "Term":
        placed = [
            (self.coerce(piece).reshape(*window.shape).value, Placement(window, accumulate))
            for piece, window in pieces
        ]
        return self.wrap(self.builder.assemble(self.value, placed))

    def eq(self, other: TermLike) -> "Term":
        return self.apply("eq", other)

    def ne(self, other: TermLike) -> "Term":
        return self.apply("ne", other)

    def bitwise_and(self, other: TermLike) -> "Term":
        return self.apply("bitwise_and", other)

    def bitwise_xor(self, other: TermLike) -> "Term":
        return self.apply("bitwise_xor", other)

    def bitwise_right_shift(self, other: TermLike) -> "Term":
        return self.apply("bitwise_right_shift", other)

    def __add__(self, other: TermLike) -> "Term":
        return self.apply("logical_or" if self.dtype == torch.bool else "add", other)

    def __mul__(self, other: TermLike) -> "Term":
        if type(other) is int and other == 1:  # as most rules' `alpha` is
            return self
        return self.apply("logical_and" if self.dtype == torch.bool else "mul", other)

    __radd__, __rmul__ = __add__, __mul__
    __or__, __and__ = __add__, __mul__

    def __sub__(self, other: TermLike) -> "Term":
        return self.apply("sub", other)

    def __rsub__(self, other: TermLike) -> "Term":
        return self.coerce(other) - self

    def __truediv__(self, other: TermLike) -> "Term":
        return self.apply("div", other)

    def __rtruediv__(self, other: TermLike) -> "Term":
        return self.coerce(other) / self

    def __neg__(self) -> "Term":
        return self.apply("neg")

    def __abs__(self) -> "Term":
        return self.apply("abs")

    def __invert__(self) -> "Term":
        return self.apply("logical_not")

    def __lt__(self, other: TermLike) -> "Term":
        return self.apply("lt", other)

    def __le__(self, other: TermLike) -> "Term":
        return self.apply("le", other)

    def __gt__(self, other: TermLike) -> "Term":
        return self.coerce(other) < self

    def __ge__(self, other: TermLike) -> "Term":
        return self.coerce(other) <= self
