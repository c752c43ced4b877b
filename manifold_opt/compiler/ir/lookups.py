"""Rewrites embeddings, losses on labels and flips as the gathers and scatters that they are.

The back ends that generate code offer each node to `as_indexing`. Replay keeps torch's own ops,
each of which is one call.
"""

from collections.abc import Sequence
from typing import Any

import torch

from .builder import Builder
from .evaluate import call_arguments
from .passes import optimize, rewrite
from .program import PRIMITIVE_DTYPES, ExternalCall, Node, Operand, Program, Value
from .term import Term

_NO_REDUCTION, _MEAN = 0, 1
# Entries. Beyond them torch's kernel on the CPU repays the call, by its vectors or its threads.
MAX_FLIPPED, MAX_SCORES = 2**14, 2**20


def rewrite_lookups(program: Program) -> None:
    """For the CPU, in place."""
    if any(node.name in _FORMULAS for node in program.body.walk()):
        rewrite(program.body, _unless_large)
        optimize(program)


def _unless_large(builder: Builder, node: Node) -> list[Value] | None:
    if node.name == "flip" or node.name.startswith("nll_loss"):
        limit = MAX_FLIPPED if node.name == "flip" else MAX_SCORES
        if any(value.size > limit for value in node.inputs):
            return None
    return as_indexing(builder, node)


def as_indexing(builder: Builder, node: Node) -> list[Value] | None:
    if node.op != "call" or node.name not in _FORMULAS or node.attribute.is_custom:
        return None
    values = *node.inputs, *node.outputs
    if not all(
        v.dtype in PRIMITIVE_DTYPES and v.layout is torch.strided and v.size for v in values
    ):
        return None
    args, options = call_arguments(node.attribute, [Term(builder, v) for v in node.inputs])
    if (terms := _FORMULAS[node.name](*args, **options)) is None:
        return None
    return [term.reshape(*out.shape).value for term, out in zip(terms, node.outputs, strict=True)]


def _indexed(name: str, shape: Sequence[int], x: Term, axis: int, *others: Term) -> Term:
    """A call of torch's op of that name, which our kernels then take."""
    inputs = [term.value for term in (x, *others)]
    args = Operand(0), axis, *map(Operand, range(1, len(inputs)))
    call = ExternalCall(name, getattr(torch, name), args, any_strides=True)
    return x.wrap(x.builder.add(Node("call", inputs, [x.value.like(tuple(shape))], call))[0])


def _flat(x: Term) -> Term:
    return x.reshape(x.value.size)


def _embedding(table: Term, indices: Term, *_: Any) -> list[Term]:
    shape = indices.value.size, table.shape[1]
    return [_indexed("index_select", shape, table, 0, _flat(indices))]


def _embedding_backward(
    gradient: Term, indices: Term, rows: int, padding: int, by_frequency: bool
) -> list[Term] | None:
    if by_frequency:
        return None
    count, width = indices.value.size, gradient.shape[-1]
    values = gradient.reshape(count, width).where(indices.reshape(count, 1).ne(padding), 0)
    zeros = gradient.coerce(0).expand((rows, width))
    return [_indexed("index_add", zeros.shape, zeros, 0, _flat(indices), values)]


def _labelled(scores: Term, labels: Term, weights: Term | None, ignored: int) -> tuple[Term, ...]:
    """Each sample's scores, whether it counts, its label and its weight. Classes are axis 1."""
    if len(scores.shape) == 1:
        scores = scores.reshape(1, *scores.shape)
    labels = labels.reshape(scores.shape[0], 1, *scores.shape[2:])
    counts = labels.ne(ignored)
    labels = labels.where(counts, 0)
    weight = scores.coerce(1).expand(labels.shape)
    if weights is not None:
        weight = _indexed("index_select", (labels.value.size,), _flat(weights), 0, _flat(labels))
    return scores, counts, labels, weight.reshape(*labels.shape).where(counts, 0)


def _nll_loss(
    scores: Term, labels: Term, weights: Term | None, reduction: int, ignored: int
) -> list[Term]:
    is_single = len(scores.shape) == 1
    scores, counts, labels, weight = _labelled(scores, labels, weights, ignored)
    losses = (-weight * _indexed("gather", labels.shape, scores, 1, labels)).where(counts, 0)
    total = weight.reduce("sum", None)
    if reduction == _NO_REDUCTION:
        return [losses, total if is_single else total.filled(0)]
    loss = losses.reduce("sum", None)
    return [loss / total if reduction == _MEAN else loss, total]


def _nll_loss_backward(
    gradient: Term,
    scores: Term,
    labels: Term,
    weights: Term | None,
    reduction: int,
    ignored: int,
    total: Term,
) -> list[Term]:
    scores, counts, labels, weight = _labelled(scores, labels, weights, ignored)
    slope = -weight * gradient.reshape(*labels.shape if reduction == _NO_REDUCTION else ())
    slope = slope / total if reduction == _MEAN else slope
    return [slope.expand(scores.shape).where(counts & scores.positions(1).eq(labels), 0)]


def _flip(x: Term, dims: Sequence[int]) -> list[Term]:
    for axis in x.axes(dims) if dims else ():
        if (length := x.shape[axis]) > 1:
            x = _indexed("index_select", x.shape, x, axis, (length - 1) - _flat(x.positions(axis)))
    return [x]


_FORMULAS: dict[str, Any] = {
    "embedding": _embedding,
    "embedding_dense_backward": _embedding_backward,
    **dict.fromkeys(["nll_loss_forward", "nll_loss2d_forward"], _nll_loss),
    **dict.fromkeys(["nll_loss_backward", "nll_loss2d_backward"], _nll_loss_backward),
    "flip": _flip,
}
