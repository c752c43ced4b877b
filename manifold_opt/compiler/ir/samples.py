"""The whole Jacobian for the price of a few products Jᵀw, if its rows belong to separate samples.

The gradient of a model's parameter is a sum over the samples. If each entry of w reaches only one
term of such a sum, then at w = 1 that term is a row of J, and the sum is simply left out.

`translation/translate.py` passes in the block of a linear function of w. Each entry of its values
gets as its *owner* the one entry of w that it depends on. That follows from the shapes and the
ops alone, so it holds for all data. Where two owners meet in anything but a sum over samples, as
the outputs of one sample do, one of them waits for a later pass.
"""

import math
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from ..windows import Window, whole
from .builder import Builder, constant_of
from .copying import Copier
from .evaluate import evaluator
from .program import Block, Node, Placement, Value
from .vectorize import can_map, map_nodes

_NOBODY = torch.iinfo(torch.int32).max  # the owner of an entry that is 0
_MAX_PASSES = 32
_MAX_RUNS = 64
_MAX_NODES = 20_000  # in all passes together, since each is compiled
_ELEMENTWISE = "add", "sub", "neg", "mul", "div", "where", "cast"


class _Coupled(Exception):
    """The rows cannot be told apart, or only in too many passes."""


class _Run(NamedTuple):
    """From position `start` on, each of `rows` in turn owns `repeat` neighbouring positions."""

    start: int
    repeat: int
    rows: range


def stack_by_samples(builder: Builder, linear: Block, out: Value) -> Value | None:
    """Row i of `out` is what `linear` gives for the unit vector i. None if it cannot be had so."""
    count, width = out.shape
    most = min(_MAX_PASSES, width // 4, _MAX_NODES // max(len(linear.nodes), 1))
    waiting, passes = torch.ones(count, dtype=torch.bool, device="cpu"), list[_Pass]()
    try:
        while waiting.any():
            if len(passes) == most:
                return None
            passes.append(_Pass(linear, waiting))
            waiting = waiting & ~passes[-1].members
    except _Coupled:
        return None
    pieces = [piece for each in passes for piece in each.emit(builder)]
    return builder.assemble(builder.full(out, 0), pieces)


class _Pass:
    """One evaluation of the block, with w = 1 at as many of the waiting rows as can share it.

    Its head has owners. Its tail, which follows the sums over samples, is mapped over the rows.
    """

    def __init__(self, block: Block, waiting: Tensor) -> None:
        self._block, self.members = block, waiting.clone()
        self._find_owners()
        while self._has_shrunk:  # the owners that were found before a row left may be stale
            self._find_owners()
        self._seeds = [run.rows for run in _runs(self.members.nonzero()[:, 0])]
        self._runs = {value: _runs(owners) for value, owners in self._terms.items()}
        for value in {*block.results}.union(*(node.uses() for node in self._tail)):
            if value in self._owners:  # as the residuals of weight decay are
                self._runs[value] = _runs(self._owners[value].reshape(-1))
        made = [v for node in self._tail if node.op != "view" for v in node.outputs]
        # A sum that is spread over the samples again, as a mean is, would square their number.
        largest = max((value.size for value in [*made, *self._runs]), default=0)
        if largest > 2 * block.results[0].size or not all(map(can_map, self._tail)):
            raise _Coupled
        del self._owners

    def _find_owners(self) -> None:
        rows = torch.arange(len(self.members), dtype=torch.int32, device="cpu")
        self._owners = {self._block.parameters[0]: rows.where(self.members, _NOBODY)}
        self._terms: dict[Value, Tensor] = {}  # of each sum over samples, the owners of its terms
        self._tail: list[Node] = []
        self._has_shrunk, stacked = False, set[Value]()
        for node in self._block.nodes:
            if not stacked.isdisjoint(node.uses()):
                self._tail.append(node)
                stacked.update(node.outputs)
            elif not self._owners.keys().isdisjoint(node.uses()):
                if (owners := self._owners_of(node)) is None:
                    stacked.update(node.outputs)
                else:
                    self._owners[node.outputs[0]] = owners.expand(node.outputs[0].shape)

    def _owners_of(self, node: Node) -> Tensor | None:
        """None for a sum over samples."""
        op, owned = node.op, [value for value in node.inputs if value in self._owners]
        if not _is_linear(node, [value in self._owners for value in node.inputs]):
            raise _Coupled
        first = self._owners[owned[0]]
        if op == "view":
            owners: Tensor = evaluator(node)(first)
            return owners
        if op == "assemble":
            return self._assembled(node)
        if op in _ELEMENTWISE:
            return self._merged(first, self._owners[owned[-1]])
        if op == "sum":
            return self._summed(node, first, node.attribute)
        return self._summed(node, first, (first.ndim - (1 if owned[0] is node.inputs[0] else 2),))

    def _assembled(self, node: Node) -> Tensor:
        nobody = self.members.new_full((), _NOBODY, dtype=torch.int32)
        base, *pieces = (self._owners.get(value, nobody) for value in node.inputs)
        result = base.expand(node.outputs[0].shape).clone(memory_format=torch.contiguous_format)
        for piece, (window, accumulate) in zip(pieces, node.attribute, strict=True):
            if window.without_repeats() != window:
                raise _Coupled
            target = result.as_strided(*window)
            target.copy_(self._merged(target, piece) if accumulate else piece)
        return result

    def _merged(self, a: Tensor, b: Tensor) -> Tensor:
        if a is b or torch.equal(a, b):
            return a
        a, b = self._still_in(a), self._still_in(b)
        self._dismiss(torch.maximum(a, b)[a != b])
        return torch.minimum(a, b)

    def _summed(self, node: Node, owners: Tensor, axes: tuple[int, ...]) -> Tensor | None:
        """Either each sum keeps one owner, or each term does: whichever keeps more rows."""
        owners = self._still_in(owners)
        others = [axis for axis in range(owners.ndim) if axis not in axes]
        of_sums = owners.amin(axes, keepdim=True)
        of_terms = owners.amin(others, keepdim=True) if others else owners
        leaving = [owners[(owners != kept) & (owners != _NOBODY)] for kept in (of_sums, of_terms)]
        if not len(leaving[0]) or len(leaving[0].unique()) <= len(leaving[1].unique()):
            self._dismiss(leaving[0])
            return of_sums
        self._dismiss(leaving[1])
        self._terms[node.outputs[0]] = of_terms.reshape(-1)
        return None

    def _still_in(self, owners: Tensor) -> Tensor:
        if not self._has_shrunk:
            return owners
        return owners.where(self.members[owners.clamp(max=len(self.members) - 1)], _NOBODY)

    def _dismiss(self, rows: Tensor) -> None:
        if len(rows := rows[rows != _NOBODY]):
            self.members[rows], self._has_shrunk = False, True

    def emit(self, builder: Builder) -> Iterator[tuple[Value, Placement]]:
        """Stacks of rows of the result, and their places in it."""
        (weights,), (result,) = self._block.parameters, self._block.results
        places = [Window((len(rows),), (rows.step,), rows.start) for rows in self._seeds]
        ones = [(builder.full(weights.like(at.shape), 1), Placement(at, False)) for at in places]
        seed = builder.assemble(builder.full(weights, 0), ones)
        tail = set(self._tail)
        head = [node for node in self._block.nodes if node not in tail]
        wanted = [*{v: None for node in head for v in node.outputs}, weights]
        copies = Copier().inline(Block([weights], head, wanted), [seed], builder.block.nodes)
        new = dict(zip(wanted, copies, strict=True))

        stacks = defaultdict[range, dict[Value, Value]](dict)
        for value, runs in self._runs.items():
            for run in runs:
                if value in self._terms and (node := new[value].node):
                    stack = _unsummed(builder, node, run)
                else:
                    stack = _apart(builder, new[value], run)
                if earlier := stacks[run.rows].get(value):
                    stack = builder.pointwise("add", earlier, stack)
                stacks[run.rows][value] = stack
        zeros = {value: builder.full(value, 0) for value in self._runs}
        for rows, given in stacks.items():
            stack = map_nodes(builder, self._tail, len(rows), given, new | zeros, result)
            place = whole((weights.size, result.size)).narrow(0, rows.start, len(rows), rows.step)
            yield stack, Placement(place, True)


def _is_linear(node: Node, is_owned: list[bool]) -> bool:
    """In its owned inputs. A constant NaN marks a point at which the function fails."""
    if node.op in ("mul", "matmul"):
        return not all(is_owned)
    if node.op == "div":
        return not is_owned[1]
    if node.op not in (*_ELEMENTWISE, "view", "assemble", "sum"):
        return False
    pairs = list(zip(node.inputs, is_owned, strict=True))[node.op == "where" :]
    constants = [constant_of(value) for value, has_owners in pairs if not has_owners]
    is_real = node.outputs[0].dtype.is_floating_point
    return is_real and all(c is not None and (c == 0 or math.isnan(c)) for c in constants)


def _runs(owners: Tensor) -> list[_Run]:
    values, counts = owners.unique_consecutive(return_counts=True)
    starts, is_owned = counts.cumsum(0) - counts, values != _NOBODY
    values, counts, starts = values[is_owned], counts[is_owned], starts[is_owned]
    steps = values.diff()
    goes_on = (steps > 0) & (counts.diff() == 0) & (starts.diff() == counts[:-1])
    runs, first = list[_Run](), 0
    while first < len(values):
        if len(runs) == _MAX_RUNS:
            raise _Coupled
        ends = (~goes_on[first:] | (steps[first:] != steps[first : first + 1])).nonzero()
        last = first + int(ends[0]) if len(ends) else len(values) - 1
        step = int(steps[first]) if last > first else 1
        rows = range(int(values[first]), int(values[last]) + 1, step)
        runs.append(_Run(int(starts[first]), int(counts[first]), rows))
        first = last + 1
    return runs


def _unsummed(builder: Builder, node: Node, run: _Run) -> Value:
    """For each row of the run, its share of a sum or of a matrix product."""

    def terms(value: Value, axes: tuple[int, ...]) -> Value:
        """The rows, the axes that are not summed, and each row's terms."""
        others = [axis for axis in range(len(value.shape)) if axis not in axes]
        shape = tuple(value.shape[axis] for axis in others)
        turned = builder.permute(value, [*others, *axes])
        *strides, _ = whole((*shape, value.size // math.prod(shape))).strides
        window = Window((len(run.rows), *shape, run.repeat), (run.repeat, *strides, 1), run.start)
        return builder.view(turned, window)

    builder.site, rank = node.site, len(node.outputs[0].shape)
    if node.op == "sum":
        own = terms(node.inputs[0], node.attribute)
        shares = builder.reduce("sum", own, [len(own.shape) - 1])
    else:
        a, b = terms(node.inputs[0], (rank - 1,)), terms(node.inputs[1], (rank - 2,))
        shares = builder.matmul(a, builder.permute(b, [*range(rank - 1), rank, rank - 1]))
    return builder.reshape(shares, (len(run.rows), *node.outputs[0].shape))


def _apart(builder: Builder, value: Value, run: _Run) -> Value:
    """For each row of the run, the entries of `value` that it owns, among zeros."""
    shape = len(run.rows), run.repeat
    entries = builder.view(value, Window(shape, (run.repeat, 1), run.start))
    place = Placement(Window(shape, (value.size + run.repeat, 1), run.start), False)
    zeros = builder.full(value.like((len(run.rows), *value.shape)), 0)
    return builder.assemble(zeros, [(entries, place)])
