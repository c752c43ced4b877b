"""Appends primitives to a block, and simplifies them on the way."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from ..trace.tape import Exact
from ..windows import Shape, Window, broadcast_shapes, compose, whole
from .program import (
    COMPARISONS,
    COMPLEX_DTYPES,
    UNSET,
    Block,
    ExternalCall,
    Node,
    Operand,
    Placement,
    Value,
)

# op: the constant operand that leaves the other one unchanged, and the positions it may have.
_NEUTRAL = {"add": (0, (0, 1)), "sub": (0, (1,)), "mul": (1, (0, 1)), "div": (1, (1,))}
_EMPTY_REDUCTION = {"sum": 0, "prod": 1, "any": False, "all": True}


class Builder:
    def __init__(self, block: Block) -> None:
        self.block = block
        self.site: int | None = None

    @contextlib.contextmanager
    def inside(self, block: Block) -> Iterator[None]:
        outer, self.block = self.block, block
        yield
        self.block = outer

    def add(self, node: Node) -> list[Value]:
        node.site = self.site
        for value in node.outputs:
            value.node = node
        self.block.nodes.append(node)
        return node.outputs

    def emit(self, op: str, inputs: list[Value], output: Value, attribute: Any = None) -> Value:
        if 0 in output.shape:
            return self.full(output, 0)
        return self._add_one(op, inputs, output, attribute)

    def _add_one(self, op: str, inputs: list[Value], output: Value, attribute: Any) -> Value:
        output.node = node = Node(op, inputs, [output], attribute, site=self.site)
        self.block.nodes.append(node)
        return output

    def full(self, like: Value, scalar: complex) -> Value:
        constant = self._add_one("constant", [], like.like(()), Exact(repr(scalar), scalar))
        return self.expand(constant, like.shape)

    def call(
        self, function: Callable[..., Any], inputs: list[Value], out: Value, *args: Any
    ) -> Value:
        call = _plain_call(function, len(inputs))
        if args:
            call = call._replace(args=call.args + args)
        return self._add_one("call", inputs, out, call)

    def pair(self, re: Value, im: Value) -> Value:
        """A complex value. The call is dead code unless something needs more than its `parts`."""
        if re.shape != im.shape:
            shape = broadcast_shapes(re.shape, im.shape)
            re, im = self.expand(re, shape), self.expand(im, shape)
        return self.call(torch.complex, [re, im], re.like(dtype=re.dtype.to_complex()))

    def parts(self, value: Value) -> tuple[Value, Value]:
        if (call := value.made_by("call")) and call.attribute.function is torch.complex:
            return call.inputs[0], call.inputs[1]
        real = value.like(dtype=value.dtype.to_real())
        if (scalar := constant_of(value)) is not None:
            return self.full(real, scalar.real), self.full(real, scalar.imag)
        if view := value.made_by("view"):
            re, im = self.parts(view.inputs[0])
            return self.view(re, view.attribute), self.view(im, view.attribute)
        return self.call(torch.real, [value], real), self.call(torch.imag, [value], real.like())

    def view(self, base: Value, window: Window) -> Value:
        window = window.canonical()
        if window == whole(base.shape):
            return base
        if (earlier := base.made_by("view")) and (direct := compose(window, earlier.attribute)):
            base, window = earlier.inputs[0], direct
            if window == whole(base.shape):
                return base
        return self._add_one("view", [base], Value(window.shape, base.dtype, base.device), window)

    def reshape(self, value: Value, shape: Shape) -> Value:
        return value if value.shape == shape else self.view(value, whole(shape))

    def expand(self, value: Value, shape: Shape) -> Value:
        return value if value.shape == shape else self.view(value, whole(value.shape).expand(shape))

    def permute(self, value: Value, axes: Sequence[int]) -> Value:
        if tuple(axes) == tuple(range(len(axes))):
            return value
        return self.view(value, whole(value.shape).permute(axes))

    def cast(self, value: Value, dtype: torch.dtype, device: torch.device) -> Value:
        if value.dtype == dtype and value.device == device:
            return value
        if value.dtype == torch.bool != dtype and dtype not in COMPLEX_DTYPES:
            one, zero = (self.full(Value((), dtype, device), scalar) for scalar in (1, 0))
            return self.pointwise("where", self.cast(value, torch.bool, device), one, zero)
        if dtype == torch.bool and value.dtype in COMPLEX_DTYPES:
            re, im = (self.cast(part, dtype, device) for part in self.parts(value))
            return self.pointwise("logical_or", re, im)
        if dtype == torch.bool != value.dtype:
            nonzero = self.pointwise("ne", value, self.full(value.like(()), 0))
            return self.cast(nonzero, dtype, device)
        if dtype in COMPLEX_DTYPES:
            real = Value((), dtype.to_real(), device)
            parts = (
                self.parts(value) if value.dtype in COMPLEX_DTYPES else (value, self.full(real, 0))
            )
            return self.pair(*(self.cast(part, real.dtype, device) for part in parts))
        if value.dtype in COMPLEX_DTYPES:
            return self.cast(self.parts(value)[0], dtype, device)
        compact = self._without_repeats(value)
        converted = self.emit("cast", [compact], Value(compact.shape, dtype, device))
        return self.expand(converted, value.shape)

    def pointwise(self, op: str, *operands: Value) -> Value:
        shape = operands[0].shape
        for value in operands:
            if value.shape != shape:
                shape = broadcast_shapes(shape, value.shape)
        compact = tuple(map(self._without_repeats, operands))
        inner = shape if compact == operands else broadcast_shapes(*(v.shape for v in compact))
        return self.expand(self._simplified(op, compact, inner), shape)

    def _simplified(self, op: str, operands: Sequence[Value], shape: Shape) -> Value:
        if op in _NEUTRAL:
            neutral, positions = _NEUTRAL[op]
            for position in positions:
                if constant_of(operands[position]) == neutral:
                    return operands[1 - position]
        elif op == "neg" and (negation := operands[0].made_by("neg")):
            return negation.inputs[0]
        elif op == "neg" and (scalar := constant_of(operands[0])):
            return self.full(operands[0], -scalar)
        last = operands[-1]
        dtype = torch.bool if op in COMPARISONS else last.dtype
        return self.emit(op, [*operands], Value(shape, dtype, last.device))

    def _without_repeats(self, value: Value) -> Value:
        """So that work on a broadcast value is done once, and not once per copy."""
        view = value.node
        if view is None or view.op != "view" or 0 not in view.attribute.strides:
            return value
        window = view.attribute.without_repeats()
        if window.size == 1:
            window = Window((), (), window.offset)
        return value if window.shape == value.shape else self.view(view.inputs[0], window)

    def reduce(self, op: str, value: Value, axes: Sequence[int]) -> Value:
        long_axes = tuple(sorted(axis for axis in axes if value.shape[axis] != 1))
        shape = tuple(1 if axis in long_axes else n for axis, n in enumerate(value.shape))
        if not long_axes:
            return value
        if value.size == 0:
            return self.full(value.like(shape), _EMPTY_REDUCTION.get(op, 0))
        return self.emit(op, [value], value.like(shape), long_axes)

    def matmul(self, a: Value, b: Value) -> Value:
        *batch, rows, inner = a.shape
        shape = (*batch, rows, b.shape[-1])
        if inner == 0:
            return self.full(a.like(shape), 0)
        if inner == 1:
            return self.pointwise("mul", a, b)
        if shape[-2:] == (1, 1):
            product = self.pointwise("mul", a, self.reshape(b, a.shape))
            return self.reduce("sum", product, [len(shape) - 1])
        return self.emit("matmul", [a, b], a.like(shape))

    def take(self, stack: Value, index: Value) -> Value:
        row = stack.like(stack.shape[1:])
        view = stack.made_by("view")
        if stack.shape[0] == 1 or (view and view.attribute.strides[0] == 0):
            return self.reshape(self.view(stack, whole(stack.shape).narrow(0, 0, 1)), row.shape)
        return self.emit("take", [stack, index], row)

    def put(self, stack: Value, index: Value, row: Value) -> Value:
        return self.emit("put", [stack, index, row], stack.like())

    def assemble(self, base: Value, pieces: Sequence[tuple[Value, Placement]]) -> Value:
        if base.dtype in COMPLEX_DTYPES:
            split = [(self.parts(piece), placement) for piece, placement in pieces]
            planes = enumerate(self.parts(base))
            return self.pair(
                *(self.assemble(b, [(p[i], at) for p, at in split]) for i, b in planes)
            )
        pieces = [self._unflattened(*piece) for piece in pieces if piece[0].size]
        if not pieces:
            return base
        values, placements = zip(*pieces, strict=True)
        return self.emit("assemble", [base, *values], base.like(), placements)

    def _unflattened(self, piece: Value, placement: Placement) -> tuple[Value, Placement]:
        """Reshaping the destination is free, while reshaping the piece may need a copy."""
        view = piece.made_by("view")
        if view and view.attribute == whole(piece.shape) and view.inputs[0].size == piece.size:
            source = view.inputs[0]
            if window := compose(whole(source.shape), placement.window):
                return source, placement._replace(window=window)
        return piece, placement._replace(window=placement.window.canonical())


@functools.lru_cache(maxsize=64)
def _plain_call(function: Callable[..., Any], count: int) -> ExternalCall:
    operands = tuple(map(Operand, range(count)))
    return ExternalCall(function.__name__.lstrip("_"), function, operands, any_strides=True)


def constant_of(value: Value) -> Any:
    """The scalar that fills `value`, if that is known, and else None."""
    node = value.node
    if node and node.op == "view":
        node = node.inputs[0].node
    return node.attribute.value if node and node.op == "constant" else None


def is_unset(value: Value) -> bool:
    if view := value.made_by("view"):
        value = view.inputs[0]
    return (node := value.made_by("constant")) is not None and node.attribute is UNSET
