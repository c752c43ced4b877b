"""What indices decide: the members of the unions that dependence.py has left open.

An op, a layer and the values of its indices go in. Each function repeats the op on that layer.
"""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy
import torch
from torch import Tensor

from ..windows import Shape
from .conditions import decoded
from .layers import Layer, spread
from .tape import Operation, TensorPlace, places_in

Members: TypeAlias = tuple[Any, Any]
"""Of some unions: how many each has, and all of them end to end."""

PUTS = {"index_put", "_index_put_impl", "index_copy"}


def indexed_axes(name: str, op: Operation) -> Sequence[int]:
    rank = len(op.args[0].shape)
    if name == "index" and all(x.dtype != torch.bool for x in places_in(op.args[1])):
        return [axis for axis, index in enumerate(op.args[1]) if index is not None]
    if name in ("index_select", "gather"):
        return [op.args[1] % max(rank, 1)] if rank else []
    return [0] if name == "embedding" else range(rank)


def applied(op: Operation, numbers: Sequence[float], tensors: dict[TensorPlace, Tensor]) -> Layer:
    kwargs = {name: decoded(tensors.__getitem__, numbers, arg) for name, arg in op.kwargs}
    args = decoded(lambda place: tensors[place].clone(), numbers, op.args)
    result: Layer = op.operator.function(*args, **kwargs).numpy()
    return result


def gathered(
    op: Operation,
    numbers: Sequence[float],
    layers: dict[TensorPlace, Tensor],
    shapes: dict[TensorPlace, Shape],
    values: dict[TensorPlace, Tensor],
) -> Layer:
    indices = {x: values[x][tuple(map(slice, shape))].cpu() for x, shape in shapes.items()}
    return applied(op, numbers, layers | indices)


def of_gather(gather: Callable[..., Layer], values: dict[TensorPlace, Tensor]) -> Members:
    items = gather(values).ravel()
    return numpy.ones_like(items), items


def of_scatter(
    name: str, op: Operation, layer: Layer, values: dict[TensorPlace, Tensor]
) -> Members:
    base, given = op.args[0], decoded(lambda place: values[place].cpu(), (), op.args[1])
    positions = torch.arange(base.window.size).view(base.shape)
    if name in PUTS:
        targets = torch.ops.aten.index(positions, given)
    elif name.startswith("index"):
        targets = positions.index_select(given, values[op.args[2]].cpu())
    else:
        targets = positions.gather(given, values[op.args[2]].cpu())
        layer = layer[tuple(map(slice, targets.shape))]
    items = spread(layer.squeeze() if layer.size == 1 else layer, tuple(targets.shape)).ravel()
    return _by_owner(targets.numpy().ravel(), items, positions.numel())


def of_sparse_product(
    matrix: TensorPlace, layer: Layer, values: dict[TensorPlace, Tensor]
) -> Members:
    rows, columns = values[matrix].to_sparse_coo().coalesce().indices().cpu().numpy()
    width = layer.size // len(layer)
    owners = width * rows[:, None] + numpy.arange(width)
    return _by_owner(owners.ravel(), layer[columns].ravel(), matrix.shape[0] * width)


def _by_owner(owners: Layer, items: Layer, count: int) -> Members:
    return numpy.bincount(owners, minlength=count), items[owners.argsort(kind="stable")]
