"""Each node of a program as a call of torch."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import torch
from torch import Tensor

from ...helpers.matmul_precision import in_full_precision
from ...helpers.trees import leaves
from ..torch_private import without_sign_flags
from ..trace.tape import Exact
from ..windows import Window, compose, whole
from .program import POINTWISE, REDUCTIONS, ExternalCall, Node, Operand, Placement, Value

Evaluator: TypeAlias = Callable[..., Any]


def evaluator(node: Node) -> Evaluator:
    """A function from the node's inputs to its output. For a call, to the list of its outputs.

    That of a matmul also takes `out=`. Under TF32, only the user's own nodes round their factors.
    """
    function = _torch_function(node)
    return in_full_precision(function) if needs_full_precision(node) else function


def needs_full_precision(node: Node) -> bool:
    """Whether it is the solver's own, and torch's mode for float32 products could round it."""
    return (
        node.site is None
        and node.op in ("matmul", "sparse_matmul", "call")
        and any(value.dtype in (torch.float32, torch.complex64) for value in node.inputs)
    )


def _torch_function(node: Node) -> Evaluator:
    op, attribute = node.op, node.attribute
    if op in POINTWISE:
        return getattr(torch, op)
    if op == "call":
        call = _call_on_instances if attribute.is_batched else _call
        return lambda *inputs: call(attribute, inputs, node.outputs)
    if op == "check":
        return lambda failed, *inputs: _call(attribute, inputs, []) if failed else []
    out = node.outputs[0]
    if op == "prod":  # torch multiplies along one axis at a time
        return lambda x: _product(x, attribute)
    if op in REDUCTIONS:
        reduce = getattr(torch, op)
        if op == "sum":  # which would widen int32
            return lambda x: reduce(x, attribute, True, dtype=out.dtype)
        return lambda x: reduce(x, attribute, True)
    evaluators: dict[str, Evaluator] = {
        "constant": lambda: torch.full((), attribute.value, dtype=out.dtype, device=out.device),
        "iota": lambda: torch.arange(attribute, device=out.device),
        "cast": lambda x: x.to(out.device, out.dtype),
        "view": lambda base: view(base, attribute),
        "assemble": lambda base, *pieces: _assemble(base, pieces, attribute),
        "take": take,
        "put": put,
        "matmul": torch.matmul,
        "sparse_matmul": torch.mm,
    }
    return evaluators[op]


def view(base: Tensor, window: Window) -> Tensor:
    placed = compose(window, Window(tuple(base.shape), base.stride()))
    if placed is None:
        base, placed = base.contiguous(), window
    return base.as_strided(placed.shape, placed.strides, base.storage_offset() + placed.offset)


def as_parameter(tensor: Tensor, parameter: Value) -> Tensor:
    """The memory that `tensor` spans, in the shape that the program expects."""
    tensor = tensor.detach()
    if parameter.layout is not torch.strided:
        return tensor
    tensor = without_sign_flags(tensor)  # the program applies them itself
    return tensor.as_strided(parameter.shape, whole(parameter.shape).strides)


def take(stack: Tensor, index: Tensor) -> Tensor:
    return stack.index_select(0, _row(stack, index))[0]


def put(stack: Tensor, index: Tensor, row: Tensor) -> Tensor:
    return stack.index_copy_(0, _row(stack, index), row[None])


def _row(stack: Tensor, index: Tensor) -> Tensor:
    # A call that is warmed up for a capture, or that follows a failure, may have any index.
    return index.clamp(0, len(stack) - 1)[None]


def _product(x: Tensor, axes: Sequence[int]) -> Tensor:
    for axis in axes:
        x = x.prod(axis, keepdim=True, dtype=x.dtype)
    return x


def _assemble(base: Tensor, pieces: Sequence[Tensor], placements: Sequence[Placement]) -> Tensor:
    ends = list(itertools.accumulate(piece.numel() for piece in pieces))
    if ends[-1] == base.numel() and all(
        placement == (whole(window.shape)._replace(offset=end - window.size), False)
        for placement, end in zip(placements, ends, strict=True)
        for window in [placement.window]
    ):  # one kernel, and not one per piece
        return torch.cat([piece.reshape(-1) for piece in pieces]).view(base.shape)
    result = base.clone(memory_format=torch.contiguous_format)
    for piece, (window, accumulate) in zip(pieces, placements, strict=True):
        target = result.as_strided(*window)
        (target.add_ if accumulate else target.copy_)(piece)
    return result


def call_arguments(call: ExternalCall, tensors: Sequence[Any]) -> tuple[list[Any], dict[str, Any]]:
    return _filled(call.args, tensors), dict(_filled(call.kwargs, tensors))


def _filled(arg: Any, tensors: Sequence[Any]) -> Any:
    """No closure: one that calls itself is a cycle, and would keep the tensors alive."""
    if type(arg) is Operand:
        return tensors[arg.position]
    if type(arg) is Exact:
        return arg.value
    return [_filled(item, tensors) for item in arg] if type(arg) is tuple else arg


def _call(call: ExternalCall, inputs: Sequence[Tensor], outputs: Sequence[Value]) -> list[Tensor]:
    tensors = list(inputs)
    for position, tensor in enumerate(tensors):
        if position in call.written:
            tensors[position] = tensor.clone(memory_format=torch.contiguous_format)
        elif not call.any_strides and tensor.layout is torch.strided:
            tensors[position] = tensor.contiguous()
    args, kwargs = call_arguments(call, tensors)
    try:
        returned = leaves(call.function(*args, **kwargs))
    except torch.linalg.LinAlgError:  # type: ignore[attr-defined]
        if not call.forgives:
            raise
        return list(map(_unknown, outputs))
    results = [tensors[position] for position in call.written] + [returned[i] for i in call.kept]
    for result, expected in zip(results, outputs, strict=True):
        if result.shape != expected.shape:
            raise RuntimeError(
                f"{call.name} gave shape {tuple(result.shape)}, but shape {expected.shape} when it "
                "was recorded. Compile again for this data, or pass backend='eager'."
            )
    return results


def _unknown(value: Value) -> Tensor:
    filling = torch.nan if value.dtype.is_floating_point or value.dtype.is_complex else 0
    return torch.full(value.shape, filling, dtype=value.dtype, device=value.device)


def _call_on_instances(
    call: ExternalCall, inputs: Sequence[Tensor], outputs: Sequence[Value]
) -> list[Tensor]:
    each = [value.like(value.shape[1:]) for value in outputs]
    axes = tuple(0 if is_batched else None for is_batched in call.is_batched)
    unforgiving = call._replace(forgives=False)
    try:
        return torch.vmap(lambda *tensors: _call(unforgiving, tensors, each), axes)(*inputs)
    except RuntimeError:  # the op has no rule for batches, or it fails on some instance
        pairs = list(zip(inputs, call.is_batched, strict=True))
        results = [
            _call(call, [x[i] if is_batched else x for x, is_batched in pairs], each)
            for i in range(outputs[0].shape[0])
        ]
        return list(map(torch.stack, zip(*results, strict=True)))
