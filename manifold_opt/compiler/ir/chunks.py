"""A function of one row as a loop over chunks of rows, in which its products become large ones.

`translation/translate.py` passes in the block of a `map_linear` that samples.py cannot take.
"""

import torch

from ..windows import whole
from .builder import Builder
from .program import Block, Node, Placement, Value
from .term import Term
from .vectorize import can_map, map_nodes

_CHUNK = 2**18  # entries in a chunk's largest value, so that a few such values fit in a cache
_LEAST_ROWS = 16  # in a chunk. Fewer would not fill a vector, and one row is then work enough.


def map_in_chunks(builder: Builder, block: Block, stacks: list[Value]) -> Value | None:
    """The block's result for each row of the stacks, or None if a row at a time is as good."""
    varying, nodes = set(block.parameters), list[Node]()
    for node in block.nodes:
        if not varying.isdisjoint(node.uses()):
            nodes.append(node)
            varying.update(node.outputs)
    made = (v for node in Block(nodes=nodes).walk() if node.op != "view" for v in node.outputs)
    most = _CHUNK // max([1, *(value.size for value in made)])
    if most < _LEAST_ROWS or not all(map(can_map, nodes)):
        return None
    count, (result,) = stacks[0].shape[0], block.results
    trips = -(-count // most)
    size = -(-count // trips)
    mapped = set(nodes)
    builder.block.nodes += [node for node in block.nodes if node not in mapped]

    def on(chunks: list[Value]) -> Value:
        given = dict(zip(block.parameters, chunks, strict=True))
        return map_nodes(builder, nodes, size, given, {}, result)

    def in_chunks(stack: Value) -> Value:
        if trips * size > count:
            zeros = builder.full(stack.like((trips * size, *stack.shape[1:])), 0)
            stack = builder.assemble(zeros, [(stack, Placement(whole(stack.shape), False))])
        return builder.reshape(stack, (trips, size, *stack.shape[1:]))

    if trips == 1:
        return on(stacks)
    stacks = list(map(in_chunks, stacks))
    body = Block([Value((), torch.int64, result.device), result.like((trips, size, *result.shape))])
    trip, results = body.parameters
    with builder.inside(body):
        stored = builder.put(results, trip, on([builder.take(stack, trip) for stack in stacks]))
        done = Term(builder, trip) + 1
        body.results = [(done < trips).value, done.value, stored]
    go_on = builder.full(trip.like(dtype=torch.bool), True)
    start = [go_on, builder.full(trip, 0), builder.full(results, 0)]
    _, rows = builder.add(Node("loop", start, [trip.like(), results.like()], blocks=(body,)))
    return builder.view(rows, whole((count, *result.shape)))
