"""The calls of torch that read or write at integer indices."""

from .program import Node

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
