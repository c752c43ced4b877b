"""Records the derivatives of a long cost, and runs each distinct one only once.

torch's engine would run every op of both backward passes through the recorder. But a loop or a deep
model has few distinct ops. So this file walks autograd's graph itself. The first node of each kind
is run, with torch's own formula, and leaves a stencil. The others only write that stencil onto the
tape. The tape then holds the ops that the engine would have run. Anything unusual, such as a hook,
is left to the engine. problem/live.py calls `differentiate`.
"""

import contextlib
import functools
import itertools
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor

from ...helpers.collection import return_freed_memory
from ...helpers.frames import Line
from .. import torch_private
from ..torch_private import Edge, edge_of, pull_back
from .memory import VARYING
from .placeholders import NeedsValues, SharedZeros
from .recorder import Recorder, active_recorder
from .stencils import Anchor, Stencil, anchor_of
from .tape import Number, Operation, TensorPlace

LONG_COST = 200
"""Entries. On a shorter tape too few ops recur."""
_STENCILS_PER_TRIM = 500

Product: TypeAlias = Callable[[Sequence[Tensor]], list[Tensor]]
Cotangent: TypeAlias = tuple[TensorPlace, Hashable]  # and the edge of its own derivative, or None


class _NeedsEngine(Exception):
    pass


def differentiate(
    cost: Tensor, inputs: Sequence[Tensor], *, twice: bool
) -> tuple[list[Tensor], Product]:
    """The gradient, and the product with the Hessian, which serves only with `twice`.

    In a recording their values may be wrong, since a tape holds none.
    """
    seed = torch.ones_like(cost)

    def by_engine() -> tuple[list[Tensor], Product]:
        gradient = pull_back([cost], [seed], inputs, twice, keep_graph=twice)
        # A Hessian is symmetric, so reverse mode serves. It covers more ops than forward mode.
        return gradient, lambda vectors: pull_back(gradient, vectors, inputs, False)

    def product(vectors: Sequence[Tensor]) -> list[Tensor]:
        with _attempt(backward.recorder):
            return backward.product(vectors)
        return by_engine()[1](vectors)

    recorder = active_recorder.get()
    if recorder and len(recorder.entries) >= LONG_COST and recorder.has_plain_graph:
        with _attempt(recorder):
            backward = _Backward(recorder, cost, inputs)
            return backward.gradient(seed, twice), product
    return by_engine()


@contextlib.contextmanager
def _attempt(recorder: Recorder) -> Iterator[None]:
    """Swallows a failure, so that the code after it runs. The engine raises a true error again."""
    length = len(recorder.entries)
    try:
        with torch_private.without_function_modes():
            yield
    except (_NeedsEngine, NeedsValues, RuntimeError):
        del recorder.entries[length:]


class _Subgraph(NamedTuple):
    """Nodes of autograd that can be run, and the tensors that they may have saved."""

    nodes: Sequence[Any]
    sources: Sequence[Edge]  # where cotangents enter
    targets: Sequence[Edge | None]  # and leave
    anchors: Sequence[Anchor]


class _Step(NamedTuple):
    """One use of a subgraph, with edges and tensors of its own."""

    kind: Hashable  # equal for steps that have the same derivative
    graph: _Subgraph
    sources: Sequence[Hashable]
    targets: Sequence[Hashable]
    anchors: Sequence[Anchor]
    line: Line | None
    has_own_graph: bool = True  # or else it has that of an earlier step of its kind


@dataclass(eq=False, slots=True)
class _Derivative:
    """What a kind of step makes of cotangents in given layouts."""

    stencil: Stencil
    targets: list[int]  # of the stencil's results, as positions among the step's
    # Those of the results, as positions in `_edges_around`, followed by the sources of `graph`.
    edges: list[int | None]
    graph: _Subgraph | None  # its own derivative
    only_for: _Step | None  # if it has read values, or tensors that are not known to be the step's


class _Backward:
    def __init__(self, recorder: Recorder, cost: Tensor, inputs: Sequence[Tensor]) -> None:
        self.recorder, self._inputs = recorder, inputs
        self._derivatives: dict[Hashable, _Derivative] = {}
        self._recorded = itertools.count(1)
        self._kinds: dict[tuple[Any, ...], int] = {}
        self._new_edges, self._zeros = itertools.count(), SharedZeros()
        self._root, self._leaves = edge_of(cost), list(map(edge_of, inputs))
        self._gradient_edges: list[Hashable] = []
        if self._root is None:
            raise _NeedsEngine
        # Asking takes as long as a node has results, and a split may have thousands.
        self._results_of = functools.cache(torch_private.results_of)
        writes = (
            op for op in recorder.entries if isinstance(op, Operation) and op.operator.written
        )
        self._last_write = {place.slot: op.site for op in writes for place in op.written}
        self._steps: list[_Step] = []  # each before those that use its result
        self._needed: set[Hashable] = set(self._leaves)
        for node in reversed(torch_private.nodes_in_order([self._root])):
            if not self._needed.isdisjoint(targets := node.next_functions):
                self._steps.append(step := self._step_of(node, targets))
                self._needed.update(step.sources)

    def gradient(self, seed: Tensor, twice: bool) -> list[Tensor]:
        found = self._sweep([self._root], [seed], twice)
        self._gradient_edges = [cotangent and cotangent[1] for cotangent in found]
        return self._as_tensors(found)

    def product(self, vectors: Sequence[Tensor]) -> list[Tensor]:
        return self._as_tensors(self._sweep(self._gradient_edges, vectors, False))

    def _as_tensors(self, found: Sequence[Cotangent | None]) -> list[Tensor]:
        tensors = []
        for cotangent, x in zip(found, self._inputs, strict=True):
            tensors.append(self._zeros.like(cotangent[0]) if cotangent else torch.zeros_like(x))
            if cotangent:
                self.recorder.memory.settle(tensors[-1], cotangent[0])
        return tensors

    def _step_of(self, node: Any, targets: Sequence[Edge]) -> _Step:
        if not callable(node):  # an autograd.Function
            raise _NeedsEngine
        origins = self.recorder.origins
        origin, line = origins.of(node), origins.line_of(torch_private.number_of(node))
        anchors: list[Anchor] = []
        if isinstance(origin, Operation):
            origin, anchors = self._form_and_anchors(origin)
        kind = node  # of unknown origin, and so like no other
        if origin is not None:
            position_of = _positions(targets)
            wiring = [target[0] and position_of[target] for target in targets]
            kind = self._kinds.setdefault((type(node), origin, *wiring), len(self._kinds))
        sources = self._edges_into(node)
        graph = _Subgraph([node], sources, targets, anchors)
        return _Step(kind, graph, sources, targets, anchors, line)

    def _form_and_anchors(self, op: Operation) -> tuple[Hashable, list[Anchor]]:
        """Ops of one form differ only in their anchors: the first place in each of their slots."""
        places: list[TensorPlace] = []
        form = [op.operator, self._form((op.args, op.kwargs, op.outputs), places)]
        firsts: dict[int, tuple[int, int]] = {}
        for slot, byte in map(anchor_of, places):
            position, first = firsts.setdefault(slot, (len(firsts), byte))
            # If it needs a tensor that has since been changed, the node must run and say so.
            form += position, byte - first, self._last_write.get(slot, -1) > op.site
        return tuple(form), [(slot, first) for slot, (_, first) in firsts.items()]

    def _edges_into(self, node: Any) -> list[Edge]:
        return [(node, position) for position in range(len(self._results_of(node)))]

    def _form(self, args: tuple[Any, ...], places: list[TensorPlace]) -> tuple[Any, ...]:
        """`args` with the values of their numbers. Of their tensors only the layouts are left."""
        form: list[Any] = []
        for arg in args:
            kind = type(arg)
            if kind is TensorPlace:
                places.append(arg)
                form.append(_layout(arg))
            elif kind is Number:
                parts = self.recorder.numbers[
                    arg.position : arg.position + 1 + (arg.kind is complex)
                ]
                form.append(repr(parts))
            else:
                form.append(self._form(arg, places) if kind is tuple else arg)
        return tuple(form)

    def _sweep(
        self, roots: Sequence[Hashable], seeds: Sequence[Tensor], twice: bool
    ) -> list[Cotangent | None]:
        found: dict[Hashable, Cotangent] = {}

        def accumulate(edge: Hashable, cotangent: Cotangent, line: Line | None) -> None:
            if earlier := found.get(edge):
                addition = _Step("add", _ADDITION, (), (), (), line)
                ((_, cotangent),) = self._apply(addition, [earlier, cotangent], twice)
            found[edge] = cotangent

        for edge, place in zip(roots, self.recorder.places(seeds), strict=True):
            if edge in self._needed:
                accumulate(edge, (place, None), None)
        for step in self._steps[::-1]:
            given = [found.pop(edge, None) for edge in step.sources]
            for target, cotangent in self._apply(step, given, twice) if any(given) else ():
                if (edge := step.targets[target]) in self._needed:
                    accumulate(edge, cotangent, step.line)
        return [found.get(edge) for edge in self._leaves]

    def _apply(
        self, step: _Step, given: Sequence[Cotangent | None], twice: bool
    ) -> Iterator[tuple[int, Cotangent]]:
        """Writes the step's derivative. With `twice` that becomes a step too."""
        key = step.kind, twice, *[each and (_layout(each[0]), each[1] is None) for each in given]
        known = self._derivatives.get(key)
        if known is None or (known.only_for and known.only_for is not step):
            known = self._derivatives[key] = self._record(step, given, twice)
        # Only the engine can tell a convolution to skip the gradient of weights that stay fixed.
        joint = known.targets if known.stencil.has_joint_results else ()
        if any(step.targets[target] not in self._needed for target in joint):
            raise _NeedsEngine
        anchors = [*step.anchors, *[anchor_of(each[0]) for each in given if each]]
        places = known.stencil.write(self.recorder, anchors, step.line)
        if not twice:
            return zip(known.targets, zip(places, known.edges, strict=True), strict=True)
        edges = _edges_around(step, [each[1] for each in given if each])
        if graph := known.graph:
            sources = [next(self._new_edges) for _ in graph.sources]
            is_own = known.only_for is step
            self._steps.append(_Step(known, graph, sources, edges, anchors, step.line, is_own))
            self._needed.update(sources)
            edges = edges + sources
        own = [None if position is None else edges[position] for position in known.edges]
        return zip(known.targets, zip(places, own, strict=True), strict=True)

    def _record(self, step: _Step, given: Sequence[Cotangent | None], twice: bool) -> _Derivative:
        recorder, graph = self.recorder, step.graph
        # Each stencil leaves small objects among its freed tensors, which later ones cannot reuse.
        if next(self._recorded) % _STENCILS_PER_TRIM == 0:
            return_freed_memory()
        with recorder.apart(), torch.set_grad_enabled(twice):
            seeds = [each and self._seed(*each) for each in given]
            present = [seed for seed in seeds if seed is not None]
            reads, newest = recorder.reads, torch_private.newest_autograd_node()
            if graph is _ADDITION:
                targets, results = [0], [present[0] + present[1]]
            else:
                targets, results = self._run(graph, seeds)
            anchors = [*graph.anchors, *map(anchor_of, recorder.places(present))]
            stencil = Stencil(recorder.entries, recorder.numbers, anchors, recorder.places(results))
        edges = _edges_around(graph, [*map(edge_of, present)])
        ends = [edge_of(result) if twice else None for result in results]
        position_of, nodes = _positions(edges), []
        if sources := [end for end in dict.fromkeys(ends) if end and end not in position_of]:
            nodes = torch_private.nodes_in_order(sources, {edge[0] for edge in edges if edge})
            position_of |= {edge: len(edges) + i for i, edge in enumerate(sources)}
        if not all(node.next_functions for node in nodes):  # a leaf that the step does not lead to
            raise _NeedsEngine
        # An older node comes in where an op has written to a view, and has saved its result.
        is_particular = any(torch_private.number_of(node) <= newest for node in nodes)
        is_particular |= stencil.reads_others or recorder.reads > reads
        if is_particular and not step.has_own_graph:
            raise _NeedsEngine
        own = _Subgraph(nodes, sources, edges, stencil.anchors) if nodes else None
        positions = [end and position_of[end] for end in ends]
        return _Derivative(stencil, targets, positions, own, step if is_particular else None)

    def _seed(self, place: TensorPlace, edge: Hashable) -> Tensor:
        self.recorder.memory.allocate(seed := self._zeros.like(place), VARYING)
        return seed.requires_grad_(edge is not None)

    def _run(
        self, graph: _Subgraph, seeds: Sequence[Tensor | None]
    ) -> tuple[list[int], list[Tensor]]:
        """The positions of the targets that get a cotangent, and those cotangents."""
        found = {edge: x for edge, x in zip(graph.sources, seeds, strict=True) if x is not None}
        for node in graph.nodes:
            given = [found.pop(edge, None) for edge in self._edges_into(node)]
            if any(cotangent is not None for cotangent in given):
                for edge, cotangent in torch_private.run_node(node, given, self._results_of):
                    found[edge] = found[edge] + cotangent if edge in found else cotangent
        position_of = _positions(graph.targets)
        if any(e not in position_of or x.layout is not torch.strided for e, x in found.items()):
            raise _NeedsEngine
        return [position_of[edge] for edge in found], list(found.values())


_ADDITION = _Subgraph((), (), (), ())


def _edges_around(step: _Step | _Subgraph, of_cotangents: list[Any]) -> list[Any]:
    """All that a derivative may depend on: its op's results and operands, and the cotangents."""
    return [*step.sources, *step.targets, *of_cotangents]


def _layout(place: TensorPlace) -> Hashable:
    """All but its slot and its offset."""
    return place[1:3], place[4:]


def _positions(edges: Sequence[Edge | None]) -> dict[Edge | None, int]:
    return {edge: position for position, edge in enumerate(edges)}
