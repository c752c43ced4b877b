"""Copies of programs, since passes work in place and one program may serve several back ends."""

from collections.abc import Sequence
from dataclasses import replace

from .program import Block, Node, Program, Value


def copy_program(program: Program, *, inline_routines: bool = False) -> Program:
    return replace(program, body=Copier(inline_routines=inline_routines).block(program.body))


class Copier:
    """A value that it has not been told of, and has not copied, stands for itself."""

    def __init__(self, *, inline_routines: bool = False) -> None:
        self._new: dict[Value, Value] = {}
        self._inlines = inline_routines
        self._routines: dict[Block, Block] = {}

    def block(self, block: Block) -> Block:
        copy = Block(self._declare(block.parameters, None))
        copy.results = self.inline(block, copy.parameters, copy.nodes)
        return copy

    def inline(self, block: Block, arguments: Sequence[Value], into: list[Node]) -> list[Value]:
        """Append the nodes of `block`, applied to `arguments`, and give its results."""
        self._new.update(zip(block.parameters, arguments, strict=True))
        for node in block.nodes:
            inputs = [self._new.get(value, value) for value in node.inputs]
            if node.op == "invoke" and self._inlines:
                results = self.inline(node.attribute, inputs, into)
                self._new.update(zip(node.outputs, results, strict=True))
                continue
            copy = replace(node, inputs=inputs, blocks=tuple(map(self.block, node.blocks)))
            if node.op == "invoke":
                if node.attribute not in self._routines:
                    self._routines[node.attribute] = self.block(node.attribute)
                copy.attribute = self._routines[node.attribute]
            copy.outputs = self._declare(node.outputs, copy)
            into.append(copy)
        return [self._new.get(value, value) for value in block.results]

    def _declare(self, values: Sequence[Value], node: Node | None) -> list[Value]:
        for value in values:
            self._new[value] = Value(value.shape, value.dtype, value.device, value.layout, node)
        return [self._new[value] for value in values]
