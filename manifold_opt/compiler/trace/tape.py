"""What a recording leaves behind. A tape is hashable, and equal tapes compute the same.

It holds no values: tensors are places in numbered slots of memory, and Python numbers are
indices into a list that is kept apart. Views need no entry, since a place has strides.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import torch

from ...helpers.hints import Hint
from ..torch_private import Operator
from ..windows import Shape, Window


class TensorPlace(NamedTuple):
    slot: int
    shape: Shape
    strides: Shape
    offset: int
    dtype: torch.dtype
    device: torch.device
    layout: torch.layout = torch.strided
    conjugated: bool = False
    negated: bool = False

    @property
    def window(self) -> Window:
        return Window(self.shape, self.strides, self.offset).canonical()


class Number(NamedTuple):
    position: int
    kind: type


class Exact(NamedTuple):
    """A Python scalar that is part of the tape. Its text tells 0.0 from -0.0 and 1 from True."""

    text: str
    value: Any


class Operation(NamedTuple):
    operator: Operator
    args: tuple[Any, ...]
    kwargs: tuple[tuple[str, Any], ...]
    outputs: tuple[TensorPlace | None, ...]  # one per returned item; None unless it is new memory
    site: int  # an index into the recorder's lines
    hint: Hint | None

    @property
    def written(self) -> list[TensorPlace]:
        """What it changes in place."""
        return [
            place
            for key in self.operator.written
            for place in places_in(
                self.args[key] if isinstance(key, int) else dict(self.kwargs).get(key)
            )
        ]


def places_in(arg: Any) -> list[TensorPlace]:
    if isinstance(arg, TensorPlace):
        return [arg]
    return [place for item in arg for place in places_in(item)] if type(arg) is tuple else []


class Tape(NamedTuple):
    inputs: tuple[TensorPlace, ...]
    entries: tuple["Entry", ...]
    outputs: tuple[TensorPlace, ...]


PADDING = frozenset({"slice_backward", "select_backward", "diagonal_backward"})
"""Ops that put their first argument among zeros, in the shape that the second gives."""

PYTHON = "your Python"
"""The name of a node that runs `PythonCode`."""
COLLECTIVE = "a sum over ranks"
"""That of one which talks to other processes, and so is an effect."""


class PythonCode(NamedTuple):
    """A function from tensors to a list of them, which could not be recorded."""

    function: Callable[..., Any]
    name: str = PYTHON


class Invocation(NamedTuple):
    """A call of a function that was recorded beforehand."""

    function: Tape | PythonCode
    inputs: tuple[TensorPlace, ...]
    outputs: tuple[TensorPlace, ...]
    linear_inputs: int = 0  # how many of the last ones the function is linear in


class Loop(NamedTuple):
    """`inputs` and the body's outputs are the flag to go on, and then the state."""

    body: Tape
    inputs: tuple[TensorPlace, ...]
    outputs: tuple[TensorPlace, ...]


class Scan(NamedTuple):
    """`inputs` are the carry and then the stacks to read. `outputs` end with those written."""

    body: Tape
    inputs: tuple[TensorPlace, ...]
    outputs: tuple[TensorPlace, ...]
    carried: int
    length: int
    reverse: bool


class LinearMap(NamedTuple):
    """A scan whose rows are independent, and give a matrix. `transposed` multiplies by that."""

    scan: Scan
    transposed: Tape

    @property
    def outputs(self) -> tuple[TensorPlace, ...]:
        return self.scan.outputs


class Branch(NamedTuple):
    condition: TensorPlace
    arms: tuple[Tape, Tape]
    outputs: tuple[TensorPlace, ...]
    is_costly: bool = False


Entry: TypeAlias = Operation | Invocation | Loop | Scan | LinearMap | Branch
