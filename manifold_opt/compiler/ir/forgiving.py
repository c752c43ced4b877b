"""In a batch a factorisation that fails gives NaN, so that the other instances go on."""

import math
from typing import Any

import torch
from torch import Tensor

from .builder import Builder
from .passes import rewrite
from .program import Block, Node, Value
from .term import Term


def forgive_failures(body: Block) -> None:
    """Changes `body` in place. It must not be optimised yet, so that no two ops share a result."""
    routines = {node.attribute for node in body.walk() if node.op == "invoke"}
    for block in (body, *routines):
        for node in block.walk():
            if node.op == "call" and "linalg" in node.name:
                node.attribute = node.attribute._replace(forgives=True)
                if node.name == "linalg_lstsq":
                    node.attribute = node.attribute._replace(function=_least_squares)
    _replace_checks(body)


def _least_squares(a: Tensor, b: Tensor, *args: Any, **kwargs: Any) -> Any:
    """LAPACK takes a NaN for a wrong argument, and torch then for a bug of its own."""
    if not (a.isfinite().all() and b.isfinite().all()):
        raise torch.linalg.LinAlgError("lstsq needs finite numbers")  # type: ignore[attr-defined]
    return torch.linalg.lstsq(a, b, *args, **kwargs)


def _replace_checks(body: Block) -> None:
    statuses = {
        node: info for node in body.walk() if node.op == "check" and (info := _checked(node))
    }
    status_of_call = {info.node: info for info in statuses.values()}

    def without_check(builder: Builder, node: Node) -> list[Value] | None:
        if node in statuses:
            return []
        if node not in status_of_call:
            return None
        outputs = builder.add(node)
        failed = Term(builder, status_of_call[node]).ne(0).reduce("any", None).reshape().value
        return [_unknown_if(builder, failed, value) for value in outputs]

    rewrite(body, without_check)


def _unknown_if(builder: Builder, failed: Value, value: Value) -> Value:
    if value.dtype.is_complex:
        return builder.pair(*(_unknown_if(builder, failed, part) for part in builder.parts(value)))
    if not value.dtype.is_floating_point:
        return value
    return builder.pointwise("where", failed, builder.full(value, math.nan), value)


def _checked(check: Node) -> Value | None:
    """The status that a factorisation gave."""
    info = check.inputs[1]
    while view := info.made_by("view"):
        info = view.inputs[0]
    return info if info.made_by("call") else None
