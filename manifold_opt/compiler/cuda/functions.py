"""A block as a pure function from its inputs to the new values of its cells."""

import warnings
from collections.abc import Callable, Sequence
from typing import TypeAlias

import torch
from torch import Tensor

from ..ir.program import Block, Node
from ..runtime.replay import block_runner
from ..torch_private import compile_with_inductor
from .blocks import Work

BlockFunction: TypeAlias = Callable[..., Sequence[Tensor]]

_NOT_FUSED = "sparse_matmul", "put"  # inductor knows no sparse tensors, and would copy a stack


def plain(work: Work) -> BlockFunction:
    return _function(Block(work.inputs, work.nodes, list(work.assignments.values())))


def fused(work: Work) -> BlockFunction:
    """Compiled by inductor, around the ops that are not for it."""
    stages: list[tuple[Block, BlockFunction]] = []
    needed = dict.fromkeys(work.assignments.values())
    for nodes in reversed(_stretches(work)):
        made = {value for node in nodes for value in node.outputs}
        inputs = dict.fromkeys(v for node in nodes for v in node.inputs if v not in made)
        block = Block(list(inputs), nodes, [value for value in needed if value in made])
        needed |= inputs
        is_plain = nodes[0].op in _NOT_FUSED or all(node.op == "view" for node in nodes)
        stages.insert(0, (block, _function(block) if is_plain else _compiled(block)))

    def run(*inputs: Tensor) -> list[Tensor]:
        values = dict(zip(work.inputs, inputs, strict=True))
        for block, function in stages:
            outputs = function(*[values[value] for value in block.parameters])
            values.update(zip(block.results, outputs, strict=True))
        return [values[value] for value in work.assignments.values()]

    return run


def _stretches(work: Work) -> list[list[Node]]:
    stretches: list[list[Node]] = [[]]
    for node in work.nodes:
        if node.op in _NOT_FUSED:
            stretches += [[node], []]
        else:
            stretches[-1].append(node)
    return [nodes for nodes in stretches if nodes]


def _function(block: Block) -> BlockFunction:
    run = block_runner(block)
    return lambda *inputs: run({}, inputs)


def _compiled(block: Block) -> BlockFunction:
    examples = [torch.zeros(v.shape, dtype=v.dtype, device=v.device) for v in block.parameters]
    with warnings.catch_warnings(action="ignore"):  # they are about our graph, not the user's code
        compiled = compile_with_inductor(_function(block), examples)
    # Inductor fixes the layout of its inputs.
    return lambda *inputs: compiled(*map(_packed, inputs))


def _packed(tensor: Tensor) -> Tensor:
    if tensor.is_contiguous() and not tensor.storage_offset():
        return tensor
    return tensor.clone(memory_format=torch.contiguous_format)
