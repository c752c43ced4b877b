"""Fusion by torch's own compiler: `backend="inductor"`, and `fuse=True` where ours cannot run."""

import warnings
from collections.abc import Callable

import torch
from torch import Tensor

from ..ir.copying import copy_program
from ..ir.program import Block, Node, Program
from ..ir.stretches import BlockFunction, join_stretches
from ..torch_private import compile_with_inductor
from .interface import Summary
from .replay import Replay, block_runner
from .residency import needs_host


class Inductor(Replay):
    """Replay, with the stretches of ops inside the main loop compiled."""

    name = "inductor"
    was_compiled = True

    def __init__(self, program: Program) -> None:
        program = copy_program(program)
        self._on_host = needs_host(program, has_kernels=False)
        self._fused = fuse_steps(program, self._on_host.__contains__)
        super().__init__(program)

    def summary(self) -> Summary:
        calls = [call for call in super().summary().torch_calls if call.node in self._on_host]
        return Summary(calls, self._fused)


def fuse_steps(program: Program, stays_apart: Callable[[Node], bool]) -> int:
    """Compiling pays only for what is repeated. Gives the number of compiled stretches."""
    return join_stretches(
        program,
        program.main_loop.blocks[0].blocks(),
        lambda node: stays_apart(node) or node.op == "sparse_matmul",  # unknown to inductor
        _compiled,
    )


def replayed(block: Block) -> BlockFunction:
    run = block_runner(block)
    return lambda *inputs: run({}, inputs)


def _compiled(block: Block) -> BlockFunction:
    examples = [torch.zeros(v.shape, dtype=v.dtype, device=v.device) for v in block.parameters]
    with warnings.catch_warnings(action="ignore"):  # they are about our graph, not the user's code
        compiled = compile_with_inductor(replayed(block), examples)
    # Inductor fixes the layout of its inputs.
    return lambda *inputs: compiled(*map(_packed, inputs))


def _packed(tensor: Tensor) -> Tensor:
    if tensor.is_contiguous() and not tensor.storage_offset():
        return tensor
    return tensor.clone(memory_format=torch.contiguous_format)
