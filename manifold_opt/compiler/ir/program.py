"""The program: a functional graph over a few primitives, with loops and branches as nodes.

| op | inputs | attribute |
|---|---|---|
| constant | | the `Exact` scalar, or `UNSET` |
| iota | | the length |
| counter | its first value | how much it grows each time that this node runs |
| view | base | a `Window` on the base's row-major flattening |
| assemble | base, pieces | a `Placement` per piece: a copy of the base, with pieces put in |
| take | a stack, an index into its first axis | |
| put | a stack, an index, a row | (in place: the stack is a loop's state, with no other use) |
| cast | one, of another dtype or device | |
| where | a mask, then two of one dtype, broadcast | `ACCEPTANCE`, if it comes from `accept_if` |
| another name in `POINTWISE` | of one dtype, broadcast | |
| a name in `REDUCTIONS` | one | the axes, which stay with length 1 |
| matmul | two, with equal batch axes | `SYMMETRIC`, if the first is known to be |
| sparse_matmul | a CSR matrix and a dense one | |
| call | its tensors | an `ExternalCall` of any torch function |
| check | whether it failed, then its tensors | the `ExternalCall` that then raises |
| invoke | a routine's arguments | the routine: a pure `Block` that uses nothing from outside |
| define | | the `Subroutine`; one block, its body, which runs only when it is applied |
| apply | its arguments | the `Subroutine`, whose results it gives |
| product | its arguments, a vector | the `Subroutine`; `separate_products` replaces this node |
| loop | the flag to go on, the state | what it `Evaluates`; one block gives a new flag and state |
| branch | the condition | `COSTLY`, if no work may leave its arms; two blocks |

A block may use any value of the blocks around it.
"""

import enum
import itertools
import math
from collections import Counter
from collections.abc import Callable, Collection, Hashable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from ...helpers.trees import Tree
from ..trace.tape import COLLECTIVE, Exact
from ..windows import Shape, Window

COMPARISONS = frozenset({"eq", "ne", "lt", "le"})
LOGIC = frozenset({"logical_and", "logical_or", "logical_xor", "logical_not"})
ARITHMETIC = frozenset({"add", "sub", "mul", "neg", "abs", "maximum", "minimum"})
REAL_FUNCTIONS = frozenset(
    {"div", "pow", "sqrt", "exp", "expm1", "log", "log1p", "tanh", "sin", "cos", "tan"}
    | {"asin", "acos", "atan", "atan2", "sinh", "cosh", "asinh", "acosh", "atanh", "erf", "erfc"}
    | {"exp2", "log2", "log10", "floor", "ceil", "round", "trunc", "hypot", "fmod", "copysign"}
)
BITWISE = frozenset({"bitwise_and", "bitwise_or", "bitwise_xor", "bitwise_right_shift"})
POINTWISE = COMPARISONS | LOGIC | BITWISE | ARITHMETIC | REAL_FUNCTIONS | {"where"}
REDUCTIONS = frozenset({"sum", "prod", "amax", "amin", "any", "all"})
SYMMETRIC = "symmetric"
ACCEPTANCE = "acceptance"
COSTLY = "costly"
UNSET = Exact("unset", 0)
"""A constant that nothing will use, so that it need not be stored."""

PRIMITIVE_DTYPES = frozenset({torch.float64, torch.float32, torch.int64, torch.int32, torch.bool})
"""Arithmetic on any other dtype is a `call`, unless it is complex."""

COMPLEX_DTYPES = frozenset({torch.complex128, torch.complex64})
"""These are split into real pairs, and joined again only for a call that needs them whole."""


@dataclass(eq=False, slots=True)
class Value:
    shape: Shape
    dtype: torch.dtype
    device: torch.device
    layout: torch.layout = torch.strided
    node: "Node | None" = field(default=None, repr=False)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def like(self, shape: Shape | None = None, dtype: torch.dtype | None = None) -> "Value":
        return Value(self.shape if shape is None else shape, dtype or self.dtype, self.device)

    def made_by(self, op: str) -> "Node | None":
        return self.node if self.node is not None and self.node.op == op else None


class Evaluates(enum.IntEnum):
    """Which of the user's functions a solver's loop calls itself, and not by an inner loop."""

    COST = 1  # or any other that is no product of a derivative
    PRODUCT = 2


class Placement(NamedTuple):
    window: Window
    accumulate: bool


class Operand(NamedTuple):
    """Stands for a node's input among the arguments of an `ExternalCall`."""

    position: int


class ExternalCall(NamedTuple):
    """The node's outputs are the `written` inputs' new values, then the `kept` returned items."""

    name: str
    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: tuple[tuple[str, Any], ...] = ()
    written: tuple[int, ...] = ()
    kept: tuple[int, ...] = (0,)
    any_strides: bool = False  # some of torch's kernels assume contiguous inputs unchecked
    is_custom: bool = False  # not one of ATen's
    forgives: bool = False  # whether it gives NaN where a factorisation fails
    any_signs: bool = False  # of the eigenvectors, if it is an `eigh`
    is_batched: tuple[bool, ...] = ()  # which inputs have a leading axis of instances


@dataclass(eq=False, slots=True)
class Node:
    op: str
    inputs: list[Value]
    outputs: list[Value]
    attribute: Any = None
    blocks: tuple["Block", ...] = ()
    effect: bool = False  # no pass merges, hoists or drops it
    site: int | None = None  # an index into the lines of the user's recording
    is_linear: bool = False  # part of a derivative, whose arithmetic may be regrouped

    @property
    def name(self) -> str:
        return self.attribute.name if self.op in ("call", "check") else self.op

    def uses(self) -> set[Value]:
        """Every value that it reads, those that its blocks read included."""
        used = set(self.inputs)
        for block in self.blocks:
            used.update(block.results, *(node.reads for node in block.nodes))
        return used

    @property
    def reads(self) -> Collection[Value]:
        """As `uses`, but most nodes need no new set."""
        return self.uses() if self.blocks else self.inputs

    def identity(self, renamed: dict[Value, Value] | None = None) -> Hashable:
        """Equal for pure nodes that compute the same."""
        types = [(value.shape, value.dtype, value.device) for value in self.outputs]
        if not self.blocks:
            inputs = [renamed.get(v, v) for v in self.inputs] if renamed else self.inputs
            return self.op, self.attribute, *inputs, *types
        # Values of its own blocks go by the order in which they are made.
        return tuple(self._listing(dict(renamed or {}), itertools.count()))

    def _listing(self, own: dict[Value, Hashable], order: Iterator[int]) -> Iterator[Hashable]:
        yield self.op, self.attribute, *(own.get(value, value) for value in self.inputs)
        for block in self.blocks:
            own.update((value, next(order)) for value in block.parameters)
            for node in block.nodes:
                yield from node._listing(own, order)
            yield tuple(own.get(value, value) for value in block.results)
        for value in self.outputs:
            own[value] = next(order)
            yield value.shape, value.dtype, value.device


@dataclass(eq=False, slots=True)
class Block:
    parameters: list[Value] = field(default_factory=list)
    nodes: list[Node] = field(default_factory=list)
    results: list[Value] = field(default_factory=list)

    def stacks(self) -> set[Value]:
        """The parameters that are updated in place."""
        return {node.inputs[0] for node in self.nodes if node.op == "put"}

    def blocks(self) -> list["Block"]:
        """Itself, and every block inside it."""
        inner = [block for node in self.nodes if node.blocks for block in node.blocks]
        return [self, *(each for block in inner for each in block.blocks())]

    def uses(self) -> Counter[Value]:
        uses = Counter[Value]()
        for block in self.blocks():
            uses.update(itertools.chain(block.results, *[node.inputs for node in block.nodes]))
        return uses

    def walk(self) -> Iterator[Node]:
        """Every node in order, each before those of its blocks."""
        for node in self.nodes:
            yield node
            for block in node.blocks:
                yield from block.walk()


class Subroutine(NamedTuple):
    """A long evaluation, as subroutines.py describes it. Its block may have more of both counts."""

    block: Block
    arity: int
    result_count: int  # the cost is the first


@dataclass(eq=False)
class Program:
    """An iteration. The last node of `body` is its main loop, which a back end can pause."""

    body: Block
    log_row: int  # a position in the main loop's state
    outputs: Tree  # of such positions
    state: Tree  # all of them
    constants: list[torch.Tensor]  # the values of the last parameters
    baked_numbers: dict[int, str]  # the user's numbers that are not inputs, in hexadecimal
    is_function: bool = False  # then it takes no step, and its first state is its result
    shares_products: bool = False  # whether that pass has run
    # Positions of parameters, into which a function's first results go instead of into its state.
    overwritten: tuple[int, ...] = ()

    @property
    def device(self) -> torch.device:
        return self.main_loop.outputs[self.log_row].device

    @property
    def dtype(self) -> torch.dtype:
        return self.main_loop.outputs[self.log_row].dtype

    @property
    def has_ranks(self) -> bool:
        return any(node.name == COLLECTIVE for node in self.body.walk())

    @property
    def subroutine(self) -> Subroutine | None:
        return next((node.attribute for node in self.body.nodes if node.op == "define"), None)

    @property
    def main_loop(self) -> Node:
        return self.body.nodes[-1]
