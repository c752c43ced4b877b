"""Optimisations of a program. Each changes it in place."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace

from ..windows import memory_order
from .builder import Builder, constant_of
from .evaluate import needs_full_precision
from .folding import fold_coefficients
from .indexing import is_accumulation
from .program import COSTLY, Block, Node, Program, Value
from .slices import SliceForwarding, drop_overwritten_pieces, join_rows


def optimize(program: Program) -> Program:
    program.main_loop.effect = True
    program.body.results = list(program.main_loop.outputs)  # the host reads them
    remove_dead_code(program.body)
    forward_slices(program.body)
    add_before_transposing(program.body)
    merge_assemblies(program.body)
    remove_dead_code(program.body)
    rewrite(program.body, join_rows)
    optimize_loops(program.body)
    return program


def optimize_loops(body: Block) -> None:
    hoist_invariants(body)
    merge_common_subexpressions(body)
    fold_coefficients(body)
    remove_dead_code(body)


def optimize_routine(routine: Block) -> None:
    remove_dead_code(routine)
    forward_slices(routine)
    merge_assemblies(routine)
    merge_common_subexpressions(routine)
    remove_dead_code(routine)


def rewrite(body: Block, rule: Callable[[Builder, Node], Sequence[Value] | None]) -> None:
    """Offer each node to `rule`, which may add nodes before it, or give values in its place."""
    replaced: dict[Value, Value] = {}

    def visit(block: Block) -> None:
        builder, nodes, block.nodes = Builder(block), block.nodes, []
        for node in nodes:
            if not replaced.keys().isdisjoint(node.inputs):
                node.inputs = [replaced.get(value, value) for value in node.inputs]
            for inner in node.blocks:
                visit(inner)
            builder.site = node.site
            if (results := rule(builder, node)) is None:
                block.nodes.append(node)
            else:
                replaced.update(zip(node.outputs, results, strict=True))
            if node.blocks:
                node.effect |= any(inner.effect for b in node.blocks for inner in b.nodes)
        block.results = [replaced.get(value, value) for value in block.results]

    visit(body)


def remove_dead_code(block: Block, live: set[Value] | None = None) -> None:
    live = set() if live is None else live
    live.update(block.results)
    kept = []
    for node in reversed(block.nodes):
        if node.effect or not live.isdisjoint(node.outputs):
            kept.append(node)
            if node.op == "loop":
                _remove_dead_state(node, live)
            live.update(node.inputs)
            for inner in node.blocks:
                remove_dead_code(inner, live)
    block.nodes = kept[::-1]


def _remove_dead_state(loop: Node, live: set[Value]) -> None:
    """Keep what is used after the loop, and all that the flag, effects or that depend on."""
    body = loop.blocks[0]
    kept = {position for position, value in enumerate(loop.outputs) if value in live}
    while len(kept) < len(loop.outputs):
        needed = {body.results[0], *(body.results[1 + position] for position in kept)}
        for node in reversed(body.nodes):
            if node.effect or not needed.isdisjoint(node.outputs):
                needed.update(node.reads)
        read = {position for position, value in enumerate(body.parameters) if value in needed}
        if read <= kept:
            break
        kept |= read
    order = sorted(kept)
    loop.outputs, body.parameters = (
        [xs[i] for i in order] for xs in (loop.outputs, body.parameters)
    )
    loop.inputs, body.results = (
        [xs[0], *(xs[1 + i] for i in order)] for xs in (loop.inputs, body.results)
    )


def merge_common_subexpressions(body: Block) -> None:
    replacement: dict[Value, Value] = {}
    seen: dict[Hashable, Node] = {}  # the nodes of all open blocks

    def visit(block: Block, costly: Block | None) -> None:
        kept, known = [], len(seen)
        for node in block.nodes:
            if not replacement.keys().isdisjoint(node.inputs):
                node.inputs = [replacement.get(value, value) for value in node.inputs]
            for inner in node.blocks:
                visit(inner, inner if node.attribute is COSTLY else costly)
            twin = node
            if not node.effect:
                # A rare branch repeats a subroutine, so that no residuals must be kept for it.
                key = (node.identity(), costly) if node.op == "apply" else node.identity()
                twin = seen.setdefault(key, node)
            if twin is node:
                kept.append(node)
            else:
                replacement.update(zip(node.outputs, twin.outputs, strict=True))
                if needs_full_precision(node):  # the twin may be the user's, and so be rounded
                    twin.site = None
        block.nodes = kept
        block.results = [replacement.get(value, value) for value in block.results]
        while len(seen) > known:
            seen.popitem()

    visit(body, None)


def hoist_invariants(body: Block) -> None:
    """Move each node out of the loops that do not change its inputs.

    This is what computes the part of a Hessian product that depends only on the point once per
    outer step, and what depends only on the data once per solve. A subroutine counts as a loop.
    """
    depth: dict[Value, int] = {}

    def visit(open_blocks: list[Block], loop_depths: list[int]) -> None:
        block, here = open_blocks[-1], len(open_blocks) - 1
        depth.update(dict.fromkeys(block.parameters, here))
        nodes, block.nodes = block.nodes, []
        for node in nodes:
            for inner in node.blocks:
                loops = [*loop_depths, *[here + 1] * (node.op in ("loop", "define"))]
                visit([*open_blocks, inner], [] if node.attribute is COSTLY else loops)
            target = here
            if loop_depths and not node.effect:
                depths = set(map(depth.__getitem__, node.reads))
                if here not in depths:
                    # To just outside a loop, and so never out of a branch for no gain.
                    needed = max((each for each in depths if each < here), default=0)
                    target = next((loop - 1 for loop in loop_depths if loop > needed), here)
            open_blocks[target].nodes.append(node)
            for value in node.outputs:
                depth[value] = target

    visit([body], [])


def forward_slices(body: Block) -> None:
    """So that many assignments to slices of one tensor do not each copy it."""
    if (rule := SliceForwarding(body)).links:
        rewrite(body, rule)
        remove_dead_code(body)


def add_before_transposing(body: Block) -> None:
    """Turns Aᵀ + Bᵀ into (A + B)ᵀ if either is a scatter, so that `merge_assemblies` finds it.

    The gradient of X.T[i] - X.T[j] then adds into one table, as that of X[i] - X[j] does.
    """

    def rule(builder: Builder, node: Node) -> Sequence[Value] | None:
        if node.op != "add":
            return None
        first, second = (value.made_by("view") for value in node.inputs)
        if not (first and second and first.attribute == second.attribute):
            return None
        (a,), (b,), window = first.inputs, second.inputs, first.attribute
        is_whole = a.shape == b.shape and a.size == window.size and memory_order(window) is not None
        if is_whole and any(value.node and is_accumulation(value.node) for value in (a, b)):
            (total,) = builder.add(replace(node, inputs=[a, b], outputs=[a.like()]))
            return [builder.view(total, window)]
        return None

    if any(map(is_accumulation, body.walk())):
        rewrite(body, rule)
        remove_dead_code(body)


def merge_assemblies(body: Block) -> None:
    """Put all pieces of a tensor in place with one node.

    Autograd pads the gradient of each slice or gather with zeros and adds these up, and each
    assignment to a slice copies its tensor. Both would take time quadratic in their number.
    """
    uses = body.uses()
    for block in body.blocks():
        mergeable: dict[Value, Node] = {}
        for node in block.nodes:
            if node.op == "add":
                _add_into_place(node, mergeable)
            if node.op != "assemble" and not is_accumulation(node):
                continue
            if (earlier := mergeable.get(node.inputs[0])) and earlier.op == node.op == "assemble":
                node.inputs = earlier.inputs + node.inputs[1:]
                node.attribute = earlier.attribute + node.attribute
                earlier.inputs, earlier.attribute = earlier.inputs[:1], ()  # now dead, but large
            if uses[node.outputs[0]] == 1:
                mergeable[node.outputs[0]] = node
        for node in block.nodes:
            if node.op == "assemble" and len(node.attribute) > 1:
                drop_overwritten_pieces(node)


def _add_into_place(addition: Node, mergeable: dict[Value, Node]) -> None:
    for other, padded in (addition.inputs, addition.inputs[::-1]):
        assembly = mergeable.get(padded)
        if (
            assembly
            and other.shape == padded.shape
            and constant_of(assembly.inputs[0]) == 0
            and (assembly.op == "call" or all(at.accumulate for at in assembly.attribute))
        ):
            addition.op, addition.attribute = assembly.op, assembly.attribute
            addition.inputs = [other, *assembly.inputs[1:]]
            return
