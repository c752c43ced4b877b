"""Finds what a step computes at its point that the step before computed at its candidate.

A Hessian needs the whole forward and backward pass at x, and after an accepted step that pass has
just run. So a step whose solver calls `accept_if` is cut in three:

    proposal     from the point to a candidate; it reads what the last evaluation has left
    evaluation   the shared work, at the candidate
    verdict      the rest

Otherwise, as after a rejection or on resuming, the evaluation first runs at the point itself. The
same code thus gives those values in every case, and a resumed run repeats every bit.

`loops/lower.py` passes in the body of the main loop, and lowers the three parts that it gets back.
"""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from ..windows import Window, compose, memory_order, whole
from .program import ACCEPTANCE, POINTWISE, REAL_FUNCTIONS, Block, Node, Value


class Part(NamedTuple):
    """Of the point."""

    current: Value
    candidate: Value  # or what that is a view of
    window: Window  # on `candidate`, in the shape of `current`


class Reuse(NamedTuple):
    proposal: list[Node]
    evaluation: list[Node]
    verdict: list[Node]
    parts: list[Part]
    is_accepted: Value
    twins: dict[Value, Value]  # what the proposal no longer computes, and what it reads instead

    @property
    def nodes(self) -> list[Node]:
        return [*self.proposal, *self.evaluation, *self.verdict]


def find_reuse(step: Block) -> Reuse | None:
    choices = list(_choices(step))
    if not choices:
        return None
    # The cost and the gradient are chosen too, but follow from the point.
    candidates = {_base(choice.inputs[1]) for _, choice in choices}
    derived = _dependants(step.nodes, candidates)
    is_accepted = choices[0][1].inputs[0]
    made_at = {value: at for at, node in enumerate(step.nodes) for value in node.outputs}
    parts, images = [], {}
    for current, choice in choices:
        candidate = choice.inputs[1]
        window = view.attribute if (view := candidate.made_by("view")) else whole(candidate.shape)
        base = _base(candidate)
        is_whole = base.size == current.size and memory_order(window) is not None
        is_own = base in made_at and base not in derived
        if choice.inputs[0] is is_accepted and is_whole and is_own:
            parts.append(Part(current, base, window))
            images[current] = candidate
    if not parts or len({part.candidate for part in parts}) < len(parts):
        return None

    cut = 1 + max(made_at[part.candidate] for part in parts)
    early = step.nodes[:cut]
    pairs = _twin_nodes(step, early, parts, images)
    shared = {*pairs.values(), *(image.node for image in images.values() if image.made_by("view"))}
    shared -= {part.candidate.node for part in parts}
    verdict = [node for node in step.nodes[cut:] if node not in shared]
    # The verdict must see the old point's values, which the evaluation has by then overwritten.
    kept = {*step.results}.union(*(node.uses() for node in verdict))
    for node in reversed(early):
        if node.op in ("view", "invoke") and not kept.isdisjoint(node.outputs):
            kept.update(node.inputs)
    spared = {node for node in pairs if kept.isdisjoint(node.outputs)}
    proposal = [node for node in early if node not in spared and node not in shared]
    made = {value for node in shared if node for value in node.outputs}
    if not any(map(_is_costly, spared)) or any(not made.isdisjoint(n.uses()) for n in proposal):
        return None
    twins = {value: images[value] for node in spared for value in node.outputs}
    evaluation = [node for node in step.nodes if node in shared]
    return Reuse(proposal, evaluation, verdict, parts, is_accepted, twins)


def _choices(step: Block) -> Iterator[tuple[Value, Node]]:
    """The state that `accept_if` either replaces or keeps, as a whole."""
    for current, result in zip(step.parameters, step.results[1:], strict=True):
        choice = result.made_by("where")
        if choice and choice.attribute == ACCEPTANCE and current.dtype.is_floating_point:
            condition, new, old = choice.inputs
            if old is current and not condition.shape and new.shape == current.shape:
                yield current, choice


def _base(value: Value) -> Value:
    return view.inputs[0] if (view := value.made_by("view")) else value


def _dependants(nodes: list[Node], sources: set[Value]) -> set[Value]:
    found: set[Value] = set()
    for node in nodes:
        if not (sources.isdisjoint(reads := node.reads) and found.isdisjoint(reads)):
            found.update(node.outputs)
    return found


def _twin_nodes(
    step: Block, early: list[Node], parts: list[Part], images: dict[Value, Value]
) -> dict[Node, Node]:
    """Adds to `images` each value that has a twin at the candidate."""
    varying = {*step.parameters, *(value for node in step.nodes for value in node.outputs)}
    known = {node.identity(): node for node in step.nodes if not node.effect}
    part_of, pairs = {part.current: part for part in parts}, {}
    for node in early:
        inputs = node.uses() & varying
        if node.effect or not inputs or not inputs <= images.keys():
            continue
        identity = node.identity(images)
        if node.op == "view" and (part := part_of.get(node.inputs[0])):
            window = compose(node.attribute, part.window)  # since a view of a view is merged
            if window == whole(part.candidate.shape):
                images[node.outputs[0]] = part.candidate
                continue
            identity = replace(node, inputs=[part.candidate], attribute=window).identity()
        if twin := known.get(identity):
            pairs[node] = twin
            images.update(zip(node.outputs, twin.outputs, strict=True))
    return pairs


def _is_costly(node: Node) -> bool:
    return node.op != "view" and (node.op not in POINTWISE or node.op in REAL_FUNCTIONS)
