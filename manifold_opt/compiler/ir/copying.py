"""Copies of programs, since passes work in place and one program may serve several back ends."""

from collections.abc import Sequence
from dataclasses import replace

from ..windows import compose
from .program import Block, Node, Program, Value


def copy_program(program: Program, *, inline_routines: bool = False) -> Program:
    return replace(program, body=Copier(inline_routines=inline_routines).block(program.body))


class Copier:
    """A value that it has not been told of, and has not copied, stands for itself.

    It always inlines a subroutine.
    """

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
            if node.op == "apply" or (node.op == "invoke" and self._inlines):
                callee = node.attribute.block if node.op == "apply" else node.attribute
                self._new.update(zip(node.outputs, self.inline(callee, inputs, into), strict=True))
            elif node.op != "define":
                into.append(self._node(node, inputs))
        return [self._new.get(value, value) for value in block.results]

    def _node(self, node: Node, inputs: list[Value]) -> Node:
        op, attribute = node.op, node.attribute
        if op == "invoke":
            if attribute not in self._routines:
                self._routines[attribute] = self.block(attribute)
            attribute = self._routines[attribute]
        # An argument may be a view, and the passes expect a view of a view to be merged.
        earlier = inputs[0].made_by("view") if op == "view" else None
        if earlier and (window := compose(attribute, earlier.attribute)):
            inputs, attribute = [*earlier.inputs], window
        blocks = tuple(map(self.block, node.blocks))
        copy = Node(op, inputs, [], attribute, blocks, node.effect, node.site, node.is_linear)
        copy.outputs = self._declare(node.outputs, copy)
        return copy

    def _declare(self, values: Sequence[Value], node: Node | None) -> list[Value]:
        for value in values:
            self._new[value] = Value(value.shape, value.dtype, value.device, value.layout, node)
        return [self._new[value] for value in values]
