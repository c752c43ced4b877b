"""A program after lowering: steps that read and write arrays, in order."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

from ..ir.program import REDUCTIONS, Evaluates, Node, Value
from ..windows import Shape
from .arrays import Array, Literal, Pointer, Position

Operand: TypeAlias = Array | Literal | Pointer | Position


@dataclass(eq=False, slots=True)
class Statement:
    """One pointwise op or reduction, which may share its loop with others.

    All its arrays have the loop's shape, with the vector axis last. The result of a reduction
    has stride 0 along the axes that it reduces.
    """

    op: str
    operands: Sequence[Operand]
    result: Array
    padded: bool = False  # whether the last vector of a row may be stored whole
    lane_bytes: int = 0  # the width of its numbers, or 0 if its loop cannot use vectors

    @property
    def shape(self) -> Shape:
        return self.result.shape

    @property
    def reads(self) -> list[Array]:
        return [operand for operand in self.operands if isinstance(operand, Array)]

    @property
    def reduced_axes(self) -> tuple[int, ...]:
        if self.op not in REDUCTIONS:
            return ()
        return tuple(axis for axis, stride in enumerate(self.result.strides) if stride == 0)


@dataclass(eq=False, slots=True)
class Transposition:
    """Pairs `columns[..., n]`, flattened, with row n of a matrix, or with row `index[n]`.

    Both are contiguous along their last axis. What is written is padded to whole vectors.
    """

    op: str  # "load" from the rows, or "store" or "add" into them
    rows: Array
    columns: Array
    index: Array | None = None

    @property
    def reads(self) -> list[Array]:
        sources = {"load": [self.rows], "store": [self.columns], "add": [self.columns, self.rows]}
        return sources[self.op] + ([self.index] if self.index else [])

    @property
    def writes(self) -> list[Array]:
        return [self.columns if self.op == "load" else self.rows]


@dataclass(eq=False, slots=True)
class Kernel:
    """Code that a target has printed, and the `arrays` whose addresses it takes."""

    lines: list[str]
    arrays: list[Array]
    reads: list[Array]
    writes: list[Array]
    work: int  # roughly, in cycles
    may_raise: bool = False
    # On a CPU it runs once for each `part`, on any thread. With 0, it is given the threads instead.
    parts: int = 1

    def moved(self, move: Callable[[Array], Array]) -> "Kernel":
        """Inside a bundle, which knows what is read and written."""
        return Kernel(self.lines, list(map(move, self.arrays)), [], [], self.work, parts=self.parts)


@dataclass(eq=False, slots=True)
class Callback:
    """A call of torch. A `Value` among its inputs or outputs is an object that Python holds."""

    node: Node | None  # None if it does nothing but raise
    function: Callable[..., Any]
    inputs: list[Array | Value]
    outputs: list[Array | Value]
    takes_outputs: bool = False  # whether it gets them after its inputs, and fills them itself

    @property
    def reads(self) -> list[Array]:
        return [array for array in self.inputs if isinstance(array, Array)]

    @property
    def writes(self) -> list[Array]:
        return [array for array in self.outputs if isinstance(array, Array)]

    def run(self, tensor_of: Callable[[Array | Value], Any], objects: dict[Any, Any]) -> None:
        """Its results go to their arrays, or else into `objects`."""
        if self.takes_outputs:
            self.function(*map(tensor_of, self.inputs + self.outputs))
            return
        for output in self.outputs if objects else ():
            objects.pop(output, None)  # so that the old and the new are never both in memory
        results = self.function(*map(tensor_of, self.inputs))
        for output, result in zip(self.outputs, results, strict=True):
            if isinstance(output, Array):
                tensor_of(output).copy_(result)
            else:
                objects[output] = result

    def moved(self, move: Callable[[Array], Array]) -> "Callback":
        inputs, outputs = (
            [move(each) if isinstance(each, Array) else each for each in side]
            for side in (self.inputs, self.outputs)
        )
        return Callback(self.node, self.function, inputs, outputs, self.takes_outputs)


@dataclass(eq=False, slots=True)
class Bundle:
    """One invocation of a routine, whose steps are fused already."""

    steps: list[Kernel | Callback]
    reads: list[Array]
    writes: list[Array]


@dataclass(eq=False, slots=True)
class While:
    flag: Array
    body: list["Step"]
    is_inner: bool = True  # False if it only restarts a step
    evaluates: Evaluates | None = None


@dataclass(eq=False, slots=True)
class If:
    flag: Array
    body: list["Step"]
    otherwise: list["Step"]


@dataclass(eq=False, slots=True)
class Enter:
    """Runs a subroutine, and returns. All its sites have this one step."""

    return_address: Array
    body: list["Step"]


Work: TypeAlias = Statement | Transposition | Kernel | Callback | Bundle
Step: TypeAlias = Work | While | If | Enter


def may_raise(step: Work | None) -> bool:
    return isinstance(step, (Callback, Bundle)) or (isinstance(step, Kernel) and step.may_raise)


def sequences(steps: list[Step]) -> Iterator[list[Step]]:
    """`steps`, and every list of steps inside it, but for the bodies of subroutines."""
    yield steps
    for step in steps:
        if isinstance(step, (While, If)):
            yield from sequences(step.body)
        if isinstance(step, If):
            yield from sequences(step.otherwise)
