"""From residuals to the analysis of their Jacobian's pattern, for linear_solvers.py.

An oracle offers two functions of it. `COLOURS` says which coordinates may share a product with J.
`FACTOR` also gives the handle of a sparse factorisation. A compiled solve calls either once, with
the indices that it has computed from its data.
"""

import contextlib
import functools
from collections.abc import Iterator, Sequence
from contextvars import ContextVar
from typing import Any, NamedTuple

import numpy
import torch
from torch import Tensor

from ..compiler import (
    SPARSE_ANALYSIS,
    Dependence,
    Elimination,
    Factor,
    Graph,
    NotSparse,
    Pattern,
    RecordedFunction,
    Recorder,
    Tape,
    TooMuchFill,
    cliques_of,
    split_at_gathers,
)
from ..helpers.recent import Key, Recent
from ..helpers.trees import Tree, leaves, to_vector, unflatten
from ..manifolds import Manifold
from ..manifolds.blocks import Blocks
from .functions import COLOURS
from .vector_functions import VectorFunction

# Operations of a factorisation for each entry of J, beyond which conjugate gradients cost less.
_WORTH_FACTORISING = 10**5


class Analysis:
    """The colours and the elimination order of one pattern. Threads and solves share it."""

    def __init__(self, pattern: Pattern, sizes: Any, copies: int) -> None:
        self.graph = Graph(
            cliques_of(pattern, copies * len(sizes)), pattern.first_rows, sizes, copies
        )
        self.colours = torch.from_numpy(self.graph.colours)

    @functools.cached_property
    def elimination(self) -> Elimination:
        return Elimination(self.graph)

    def require_little_fill(self, *, takes_any: bool) -> None:
        """Raise if factorising costs too much. With `takes_any`, the factor need only fit."""
        is_costly = self.elimination.operations > _WORTH_FACTORISING * self.graph.jacobian_entries
        if is_costly and not takes_any:
            raise TooMuchFill("the factor of JᵀJ would cost more than it saves")

    def handle(self) -> Tensor:
        return Factor(self.graph, self.elimination).handle()


analyses: Recent[Analysis] = Recent(2**20, lambda a: max(2**18, len(a.graph.cliques.items)))
"""The latest analyses, so that a solve on the same indices, or its backward pass, reuses one."""


_new_factors: ContextVar[list[list[Tensor]] | None] = ContextVar("new factors", default=None)


@contextlib.contextmanager
def collecting_factors() -> Iterator[list[list[Tensor]]]:
    """Gives a list that gains each result of `FACTOR` that a compiled program asks for.

    A factor is no part of a solver's state, so this is the only way for a caller to reach it.
    """
    factors: list[list[Tensor]] = []
    token = _new_factors.set(factors)
    try:
        yield factors
    finally:
        _new_factors.reset(token)


def analysis_of(pattern: Pattern, blocks: Blocks, copies: int = 1) -> Analysis:
    sizes = blocks.sizes.numpy()
    key = Key(copies, *(array.tobytes() for array in leaves([pattern, sizes])))
    if (known := analyses.get(key)) is None:
        analyses.put(key, known := Analysis(pattern, sizes, copies))
    return known


def blocks_of(M: Manifold, x: Tree) -> Blocks:
    if (blocks := Blocks.of(M, x)) is None:
        raise NotSparse(f"{M} is not made of vectors, rotations or other small blocks")
    return blocks


class Sparsity(NamedTuple):
    """Which blocks of x the residuals depend on, as their tape shows it."""

    dependence: Dependence
    blocks: Blocks
    copies: int = 1  # of a tangent vector, that a product with J takes
    split_push: RecordedFunction | None = None  # that product, if they are more than one
    takes_any_fill: bool = False

    @classmethod
    def of_values(cls, tape: Tape, recorder: Recorder, blocks: Blocks) -> "Sparsity":
        numbers = zip(tape.inputs, map(Tensor.numpy, blocks.numbers()), strict=True)
        return cls(Dependence(tape, recorder, dict(numbers)), blocks)

    @classmethod
    def of_push(cls, push: RecordedFunction, recorder: Recorder, blocks: Blocks) -> "Sparsity":
        """From the tape of Jv, with a copy of v for each set of indices, to save colours."""
        tape, numbers = push.tape, [each.numpy() for each in blocks.numbers()]
        assert isinstance(tape, Tape)
        vector = tape.inputs[len(numbers) : 2 * len(numbers)]
        if (split := split_at_gathers(tape, vector, recorder.memory.next_slot)) is None:
            raise NotSparse
        places, count = (*vector, *split.inputs[len(tape.inputs) :]), len(blocks.sizes)
        copies = len(places) // len(vector)
        shifted = (each + copy * count for copy in range(copies) for each in numbers)
        dependence = Dependence(split, recorder, dict(zip(places, shifted, strict=True)))
        return cls(dependence, blocks, copies, push._replace(tape=split))

    def analysis(self, indices: Sequence[Tensor]) -> Analysis:
        return analysis_of(self.dependence.pattern(indices), self.blocks, self.copies)

    def recorded(self, name: str, example: list[Tensor]) -> RecordedFunction:
        """`COLOURS` or `FACTOR`, as a program calls it."""
        function = functools.partial(self._analyse, name, example[0].device)
        return self.dependence.applying(function, SPARSE_ANALYSIS, example)

    def _analyse(self, name: str, device: torch.device, *indices: Tensor) -> Sequence[Tensor]:
        analysis = self.analysis(indices)
        if name == COLOURS:
            return [analysis.colours.to(device)]
        analysis.require_little_fill(takes_any=self.takes_any_fill)
        factor = [analysis.handle(), analysis.colours]
        if (found := _new_factors.get()) is not None:
            found.append(factor)
        return factor


def pattern_at(residuals: VectorFunction, x: Tree, blocks: Blocks) -> Pattern:
    """J's pattern where there is no tape yet: from the user's sparse Jacobian, or by recording."""
    if (matrix := residuals.sparse_jacobian(x)) is not None:
        owners = [n.expand(part.shape) for n, part in zip(blocks.numbers(), leaves(x), strict=True)]
        rows, columns = matrix.indices().cpu()
        runs = rows.bincount(minlength=len(matrix)).numpy(), to_vector(owners)[columns].numpy()
        none = numpy.zeros(0, numpy.int64)
        return Pattern(numpy.arange(len(matrix) + 1), runs, (none, none))
    recorder = Recorder()
    with recorder.recording():
        copies, places = recorder.fresh(leaves(x))
        tape = recorder.tape(places, [residuals.value(unflatten(x, copies))])
    if recorder.diagnostic:
        raise NotSparse(f"their function {recorder.diagnostic.reason}")
    dependence = Sparsity.of_values(tape, recorder, blocks).dependence
    return dependence.pattern(dependence.indices_in(recorder))


class LiveSparsity:
    """`COLOURS` and `FACTOR`, for the oracle that runs in Python."""

    def __init__(self, M: Manifold, residuals: VectorFunction) -> None:
        self._M, self._residuals = M, residuals
        self._analysis: Analysis | None = None
        self._handle: Tensor | None = None

    def analysis(self, x: Tree) -> Analysis:
        # A hand-written Jacobian may leave out the entries that happen to be 0.
        if self._analysis is None or self._residuals.sparse_jacobian(x) is not None:
            blocks = blocks_of(self._M, x)
            new = analysis_of(pattern_at(self._residuals, x, blocks), blocks)
            self._analysis, self._handle = new, self._handle if new is self._analysis else None
        return self._analysis

    def colours(self, x: Tree) -> list[Tensor]:
        return [self.analysis(x).colours.to(leaves(x)[0].device)]

    def factor(self, x: Tree) -> list[Tensor]:
        analysis = self.analysis(x)
        self._handle = analysis.handle() if self._handle is None else self._handle
        return [self._handle, analysis.colours]
