"""Rewrites embeddings and losses on labels as the gathers and scatters that they are."""

from collections.abc import Sequence
from typing import Any

import torch

from ..ir.builder import Builder
from ..ir.evaluate import call_arguments
from ..ir.program import PRIMITIVE_DTYPES, ExternalCall, Node, Operand, Value
from ..ir.term import Term

_NO_REDUCTION, _MEAN = 0, 1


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
    """Each sample's scores, whether it counts, its label and its weight, as rows."""
    count = labels.value.size
    labels = labels.reshape(count, 1)
    counts = labels.ne(ignored)
    labels = labels.where(counts, 0)
    weight = scores.coerce(1).expand((count, 1))
    if weights is not None:
        weight = _indexed("index_select", (count,), weights, 0, _flat(labels)).reshape(count, 1)
    return scores.reshape(count, scores.shape[-1]), counts, labels, weight.where(counts, 0)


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
    slope = -weight * gradient.reshape(gradient.value.size, 1)
    slope = slope / total if reduction == _MEAN else slope
    return [slope.expand(scores.shape).where(counts & scores.positions(1).eq(labels), 0)]


_FORMULAS: dict[str, Any] = {
    "embedding": _embedding,
    "embedding_dense_backward": _embedding_backward,
    "nll_loss_forward": _nll_loss,
    "nll_loss_backward": _nll_loss_backward,
}
