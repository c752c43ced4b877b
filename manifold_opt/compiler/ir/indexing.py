"""The calls of torch that read or write at integer indices."""

from collections import Counter

from .program import Block, Node, Value

GATHERS = "index", "index_select", "gather"
SCATTERS = (
    *("index_put", "index_put_", "_index_put_impl_"),
    *("index_add", "index_add_", "scatter_add", "scatter_add_"),
)


def is_accumulation(node: Node) -> bool:
    """Whether it gives its first input with values added in."""
    if node.op != "call" or node.name not in SCATTERS:
        return False
    return "put" not in node.name or node.attribute.args[3:4] == (True,)


def scattered_again(body: Block) -> set[Value]:
    """The results of scatters whose only use is as the base of the next."""
    chained = set()
    for block in body.blocks():
        made = {node.outputs[0]: node for node in block.nodes if node.name in SCATTERS}
        chained |= made.keys() & {node.inputs[0] for node in made.values()}
    uses = body.uses() if chained else Counter()
    return {value for value in chained if uses[value] == 1}
