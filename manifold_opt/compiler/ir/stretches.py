"""Makes each stretch of ops between two loops or branches one call, for torch to run as a whole."""

import itertools
from collections.abc import Callable, Iterable, Sequence

from torch import Tensor

from ...helpers.matmul_precision import is_reduced
from .evaluate import needs_full_precision
from .passes import remove_dead_code
from .program import Block, ExternalCall, Node, Operand, Program, Value

BlockFunction = Callable[..., Sequence[Tensor]]

_FREE = "view", "constant"  # each stretch makes these anew, so that they are never copied


def join_stretches(
    program: Program,
    blocks: Iterable[Block],
    stays_apart: Callable[[Node], bool],
    function_of: Callable[[Block], BlockFunction],
) -> int:
    """Joins the stretches of `blocks`, which belong to `program`. Gives their number."""

    def may_join(node: Node) -> bool:
        if is_reduced() and needs_full_precision(node):  # a stretch runs in the user's precision
            return False
        return not (node.blocks or node.effect or node.op == "put" or stays_apart(node))

    calls: dict[Node, Block] = {}
    for block in list(blocks):
        runs, block.nodes = itertools.groupby(block.nodes, may_join), []
        for joins, run in runs:
            nodes = list(run)
            if joins and (stretch := _stretch(nodes)).nodes:
                site = next((node.site for node in nodes if node.site is not None), None)
                block.nodes.append(
                    call := Node("call", stretch.parameters, stretch.results, site=site)
                )
                calls[call] = stretch
            block.nodes += [node for node in nodes if not joins or node.op in _FREE]
    remove_dead_code(program.body)
    used = program.body.uses()
    for call, stretch in calls.items():
        call.outputs = stretch.results = [value for value in stretch.results if value in used]
        operands, kept = map(Operand, range(len(call.inputs))), range(len(call.outputs))
        function = function_of(stretch)
        call.attribute = ExternalCall(
            "a stretch", function, (*operands,), kept=(*kept,), any_strides=True
        )
    return len(calls)


def _stretch(nodes: Sequence[Node]) -> Block:
    stretch, known = Block(), set()

    def require(value: Value) -> None:
        if value in known:
            return
        known.add(value)
        if value.node and value.node.op in _FREE:
            add(value.node)
        else:
            stretch.parameters.append(value)

    def add(node: Node) -> None:
        for value in node.inputs:
            require(value)
        stretch.nodes.append(node)
        known.update(node.outputs)

    for node in nodes:
        if node.op not in _FREE:
            add(node)
            stretch.results += node.outputs
    return stretch
