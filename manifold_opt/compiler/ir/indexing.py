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


def scattered_in_place(loop: Block) -> set[Value]:
    """The parameters of a loop whose next value is a scatter into them, which needs no copy.

    Either only earlier gathers read the old value, or nothing does and the new one may be read. So
    no copy in another layout can be taken for both.
    """
    candidates = {
        old: new
        for old, new in zip(loop.parameters, loop.results[1:], strict=True)
        if new.node and new.node.name in SCATTERS and new.node.inputs[0] is old
    }
    uses, found = loop.uses() if candidates else Counter(), set()
    for old, new in candidates.items():
        if new.node in loop.nodes:
            earlier = loop.nodes[: loop.nodes.index(new.node)]
            gathers = sum(node.name in GATHERS and node.inputs[0] is old for node in earlier)
            if uses[old] == 1 + gathers and (not gathers or uses[new] == 1):
                found.add(old)
    return found


def read_only_where_written(body: Block) -> set[Node]:
    """The puts whose result only a gather at the same indices reads, so that any base serves."""
    pairs = [
        (put, node)
        for node in body.walk()
        if node.name == "index_select" and (put := node.inputs[0].node) and put.name == "index_put"
    ]
    uses = body.uses() if pairs else Counter()
    return {
        put
        for put, gather in pairs
        if len(put.outputs[0].shape) == uses[put.outputs[0]] == 1
        and put.inputs[1] is gather.inputs[1]
        and not is_accumulation(put)
    }
