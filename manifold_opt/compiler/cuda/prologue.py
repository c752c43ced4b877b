"""What torch does for a one-kernel solve before the launch, such as converting a sparse matrix."""

from collections.abc import Container, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from ..ir.evaluate import as_parameter
from ..ir.passes import remove_dead_code
from ..ir.program import Block, Node, Program
from ..ir.vectorize import Instances, vectorize_block
from ..runtime.replay import block_runner


class Prologue:
    """Takes the nodes before the main loop that hold `calls`. Their results become parameters."""

    def __init__(
        self, program: Program, calls: Container[Node], instances: Instances | None
    ) -> None:
        body, self._device = program.body, program.device
        taken = {
            n: None for n in body.nodes if any(inner in calls for inner in Block([], [n]).walk())
        }
        rest = Block([], [node for node in body.nodes if node not in taken], body.results)
        remove_dead_code(rest)
        used = rest.uses()
        results = [value for node in taken for value in node.outputs if value in used]
        rest.parameters = body.parameters + results
        self.program = replace(program, body=rest)

        needed, nodes = set(results), []
        for node in reversed(body.nodes[:-1]):
            if node in taken or not needed.isdisjoint(node.outputs):
                nodes.append(node)
                needed |= node.uses()
        self.block = Block(body.parameters, nodes[::-1], results)
        block, are_batched = self.block, [False] * len(results)
        if instances and nodes:
            block, are_batched = vectorize_block(block, instances, self._device)
        self._own = [*instances.is_batched] if instances else []
        self._own += [False] * (len(body.parameters) - len(self._own))
        self._block, self._needed = block, needed | used.keys()
        self.is_batched = self._own + are_batched

    def __call__(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        """All parameters of `self.program`, on its device, and contiguous if they are dense."""
        given = zip(
            [*inputs, *self.program.constants], self.block.parameters, self._own, strict=True
        )
        tensors = [
            as_parameter(x, value.like((len(x), *value.shape)) if is_own else value).to(
                self._device
            )
            if value in self._needed
            else x
            for x, value, is_own in given
        ]
        results = block_runner(self._block)({}, tensors) if self._block.nodes else []
        dense = torch.strided
        return tensors + [x.resolve_neg().contiguous() if x.layout is dense else x for x in results]
