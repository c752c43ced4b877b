"""Checks each index before it is used. On a GPU a bad one would ruin the whole process."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor

from .builder import Builder
from .passes import rewrite
from .program import Block, ExternalCall, Node, Operand, Program, Value
from .term import Term

_ADVANCED = {"index", "index_put", "index_put_impl", "unsafe_index", "unsafe_index_put"}
_ALONG_AN_AXIS = {"index_select", "index_add", "index_copy", "index_reduce", "index_fill"}
_ALONG_AN_AXIS |= {"gather", "scatter", "scatter_add", "scatter_reduce"}
_LOOKUPS = {"embedding", "embedding_bag", "embedding_bag_forward_only"}
# Where the scores, the labels and the label to ignore stand among the arguments.
_LOSSES = {
    **dict.fromkeys(["nll_loss_forward", "nll_loss2d_forward"], (0, 1, 4)),
    **dict.fromkeys(["nll_loss_backward", "nll_loss2d_backward"], (1, 2, 5)),
    "multi_margin_loss": (0, 1, None),
    "multi_margin_loss_backward": (1, 2, None),
}


class Index(NamedTuple):
    operand: Operand
    length: int
    wraps: bool = False  # whether a negative one counts from the end
    ignored: int | None = None


def guard_indices(program: Program) -> None:
    """Afterwards every index is an int64 in [0, length). Any other has failed a check."""
    rewrite(program.body, _guard)


def drop_repeated_checks(block: Block, passed: frozenset[Value] = frozenset()) -> None:
    """So that indices which no step changes are tested before the first step alone."""
    nodes, block.nodes = block.nodes, []
    for node in nodes:
        if node.op == "check":
            if node.inputs[0] in passed:
                continue
            passed |= {node.inputs[0]}
        for inner in node.blocks:
            drop_repeated_checks(inner, passed)
        block.nodes.append(node)


def _guard(builder: Builder, node: Node) -> None:
    for (position,), length, wraps, ignored in indices_of(node) if node.op == "call" else ():
        index = Term(builder, node.inputs[position])
        if index.dtype not in (torch.int64, torch.int32) or not index.value.size:
            continue
        is_valid = (index >= -length * wraps) & (index < length)
        if ignored is not None:
            is_valid |= index.eq(ignored)
        failed = (~is_valid).reduce("any", None).reshape()
        worst = index.where(~is_valid, torch.iinfo(index.dtype).min).reduce("amax", None).reshape()
        call = ExternalCall("the test of an index", refuse_index, (Operand(0), length), kept=())
        builder.add(Node("check", [failed.value, worst.value], [], call, effect=True))
        from_start = index.where(index >= 0, index + length) if wraps else index
        node.inputs[position] = from_start.where(is_valid, 0).to(torch.int64).value


def refuse_index(index: Tensor, length: int) -> NoReturn:
    raise IndexError(f"index {int(index)} is out of bounds for an axis of size {length}")


def indices_of(node: Node) -> Iterator[Index]:
    name, args, is_batched = node.name.strip("_"), node.attribute.args, node.attribute.is_batched

    def shape(operand: Any) -> tuple[int, ...]:
        whole = node.inputs[operand.position].shape
        return (whole[1:] if is_batched and is_batched[operand.position] else whole) or (1,)

    if node.attribute.is_custom:
        return
    if name in _ADVANCED:
        axis = 0
        for index in args[1]:
            is_mask = index is not None and node.inputs[index.position].dtype.itemsize == 1
            if index is not None and not is_mask:
                yield Index(index, shape(args[0])[axis], wraps=True)
            axis += len(shape(index)) if is_mask else 1
    elif name in _ALONG_AN_AXIS:
        yield Index(args[2], shape(args[0])[args[1]], wraps=name == "index_fill")
    elif name in ("take", "put"):
        yield Index(args[1], math.prod(shape(args[0])), wraps=True)
    elif name in _LOOKUPS:
        yield Index(args[1], shape(args[0])[0])
    elif name == "embedding_dense_backward":
        yield Index(args[1], args[2])
    elif name in ("max_unpool2d", "max_unpool3d"):
        yield Index(args[1], math.prod(args[2]))
    elif name in _LOSSES:
        scores, labels, ignored = _LOSSES[name]
        classes = shape(args[scores])[:2][-1]
        yield Index(args[labels], classes, ignored=None if ignored is None else args[ignored])
