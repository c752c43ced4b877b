"""In a batch a factorisation that fails gives NaN, so that the other instances go on."""

import math
from typing import Any

import torch
from torch import Tensor

from .builder import Builder
from .program import Block, Node, Value
from .rules.term import Term


def forgive_failures(body: Block) -> None:
    """Changes `body` in place. It must not be optimised yet, so that no two ops share a result."""
    routines = {node.attribute for node in body.walk() if node.op == "invoke"}
    for block in (body, *routines):
        for node in block.walk():
            if node.op == "call" and "linalg" in node.name:
                node.attribute = node.attribute._replace(forgives=True)
                if node.name == "linalg_lstsq":
                    node.attribute = node.attribute._replace(function=_least_squares)
    _replace_checks(body, {})


def _least_squares(a: Tensor, b: Tensor, *args: Any, **kwargs: Any) -> Any:
    """LAPACK takes a NaN for a wrong argument, and torch then for a bug of its own."""
    if not (a.isfinite().all() and b.isfinite().all()):
        raise torch.linalg.LinAlgError("lstsq needs finite numbers")  # type: ignore[attr-defined]
    return torch.linalg.lstsq(a, b, *args, **kwargs)


def _replace_checks(block: Block, replaced: dict[Value, Value]) -> None:
    checks = [node for node in block.nodes if node.op == "check" and _checked(node)]
    infos = {info.node: info for check in checks if (info := _checked(check))}
    builder, nodes, block.nodes = Builder(block), block.nodes, []
    for node in nodes:
        if node in checks:
            continue
        node.inputs = [replaced.get(value, value) for value in node.inputs]
        for inner in node.blocks:
            _replace_checks(inner, replaced)
        block.nodes.append(node)
        if node in infos:
            failed = Term(builder, infos[node]).ne(0).reduce("any", None).reshape().value
            for value in node.outputs:
                if value.dtype.is_floating_point or value.dtype.is_complex:
                    replaced[value] = _unknown_if(builder, failed, value)
    block.results = [replaced.get(value, value) for value in block.results]


def _unknown_if(builder: Builder, failed: Value, value: Value) -> Value:
    if value.dtype.is_complex:
        return builder.pair(*(_unknown_if(builder, failed, part) for part in builder.parts(value)))
    return builder.pointwise("where", failed, builder.full(value, math.nan), value)


def _checked(check: Node) -> Value | None:
    """The status that a factorisation gave."""
    info = check.inputs[1]
    while view := info.made_by("view"):
        info = view.inputs[0]
    return info if info.made_by("call") else None
