"""A group of fused statements as a loop nest: axes, and the loads, arithmetic and stores inside.

A nest is plain data. It does not say in which order its parallel axes run, or on which threads.
"""

import math
from collections.abc import Container
from typing import NamedTuple, TypeAlias

import torch

from ..windows import Shape
from .arrays import Array, Buffer, Literal, Pointer, Position
from .fuse import Group

COMBINE = {
    "sum": "add",
    "prod": "mul",
    "amax": "maximum",
    "amin": "minimum",
    "any": "logical_or",
    "all": "logical_and",
}
"""The pointwise op that each reduction repeats."""

Input: TypeAlias = int | Literal | Pointer | Position
"""An `int` stands for the result of the operation at that place in the body."""


class Axis(NamedTuple):
    length: int
    is_reduced: bool  # or else parallel: its trips are independent of one another


class Load(NamedTuple):
    array: Array


class Compute(NamedTuple):
    op: str
    inputs: tuple[Input, ...]
    dtype: torch.dtype


class Reduce(NamedTuple):
    """Over all reduced axes. Only a store may use the result, once those axes are done."""

    op: str
    term: Input
    dtype: torch.dtype

    @property
    def neutral(self) -> Literal:
        op, _, dtype = self
        if op not in ("amax", "amin"):
            return Literal(op in ("prod", "all"), dtype)
        if dtype.is_floating_point:
            return Literal(math.inf if op == "amin" else -math.inf, dtype)
        return Literal(torch.iinfo(dtype).max if op == "amin" else torch.iinfo(dtype).min, dtype)


class Store(NamedTuple):
    array: Array
    value: int
    padded: bool = False  # whether the last vector of a row may be stored whole


Operation: TypeAlias = Load | Compute | Reduce | Store


class Nest(NamedTuple):
    """Every array has the shape of the axes, with stride 0 where it does not vary."""

    axes: tuple[Axis, ...]
    body: tuple[Operation, ...]
    lane_bytes: int = 0  # the width of its numbers, if the last axis can run in vectors

    @property
    def shape(self) -> Shape:
        return tuple(axis.length for axis in self.axes)

    @property
    def reduced_axes(self) -> tuple[int, ...]:
        return tuple(position for position, axis in enumerate(self.axes) if axis.is_reduced)

    @property
    def pointers(self) -> list[Pointer]:
        computations = (step for step in self.body if type(step) is Compute)
        return [x for step in computations for x in step.inputs if type(x) is Pointer]

    @property
    def reads(self) -> list[Array]:
        loads = [step.array for step in self.body if type(step) is Load]
        return loads + [pointer.array for pointer in self.pointers]

    @property
    def writes(self) -> list[Array]:
        return [step.array for step in self.body if type(step) is Store]


def nest_of(group: Group, needed: Container[Buffer]) -> Nest:
    """Only results in `needed` buffers are stored. The others stay in registers."""
    body: list[Operation] = []
    registers: dict[Array, int] = {}

    def read(operand: Array | Literal | Pointer | Position) -> Input:
        if not isinstance(operand, Array):
            return operand
        if operand not in registers:
            registers[operand] = len(body)
            body.append(Load(operand))
        return registers[operand]

    for statement in group.statements:
        inputs, result = tuple(map(read, statement.operands)), statement.result
        if statement.reduced_axes:
            body.append(Reduce(statement.op, inputs[0], result.dtype))
        else:
            registers[result] = len(body)
            body.append(Compute(statement.op, inputs, result.dtype))
        if result.buffer in needed:
            body.append(Store(result, len(body) - 1, statement.padded))
    first = group.statements[0]
    axes = (Axis(length, axis in group.reduced_axes) for axis, length in enumerate(first.shape))
    return Nest(tuple(axes), tuple(body), first.lane_bytes)
