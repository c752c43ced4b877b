"""The least eigenpairs of a large Hessian, by runs of Lanczos's method with deflation.

spectrum.py passes a `HessianOperator`, and gets as many pairs as its `rows` says. A run sees only
one vector of each eigenspace. So each run starts anew at random, orthogonal to the pairs that are
known. The search ends with a run that finds nothing below them.

A run does not reorthogonalise (Paige, 1972). Roundoff then makes false copies of an eigenvalue,
some time after it has converged. So a run takes each pair as soon as it can, and skips the copies.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from ..helpers.stacks import with_row
from ..helpers.trees import Tree, leaves, map_leaves, scale
from ..method.lanczos import MAX_STEPS, add_outer, orthogonal_part
from .hessian import HessianOperator
from .tridiagonal import RitzPair, Tridiagonal

_GROWTH = 1.1  # of the number of steps, from one look at the Ritz pairs to the next
_PATIENCE = 1.5  # a run ends if its steps have grown by this factor since it found a pair
_FEW_STEPS = 32
_NO_SHARE = 1e-8  # times √dim, it is about the chance of missing an eigenvalue
_SLACK = 10  # tolerances, for the true residual of a pair whose estimate was within one
_SMALL_CHANCE = 1e-2  # of missing one that is just that much lower. It falls with the distance
_MAX_KEPT_BYTES = 2**31


class Eigenpairs(NamedTuple):
    values: list[float]  # ascending, in the units of the `HessianOperator`
    vectors: Tree  # a stack
    residual: float  # the largest ‖Hv − λv‖
    has_converged: bool


class _Pair(NamedTuple):
    value: float
    residual: float
    row: int  # of its vector, in the stack


class _Unrepeatable(Exception):
    """The same steps have been rounded differently, as a GPU's atomic sums are."""


def least_eigenpairs(hessian: HessianOperator, max_steps: int) -> Eigenpairs:
    """`max_steps` is the limit of each run."""
    try:
        return _by_runs(hessian, _Run, max_steps)
    except _Unrepeatable:
        size = sum(leaf[0].nbytes for leaf in leaves(hessian.no_vectors))
        return _by_runs(hessian, _StoringRun, min(max_steps, max(_MAX_KEPT_BYTES // size, 8)))


def _by_runs(hessian: HessianOperator, kind: type["_Run"], max_steps: int) -> Eigenpairs:
    found, has_converged = _Found(hessian), True
    least = -math.inf  # of the last run. No eigenvalue that is still unknown lies below it
    while len(found.pairs) < hessian.manifold.dim and least < found.threshold():
        if found.is_full and not has_converged:
            break
        run = kind(hessian, found)
        if not (ritz := run.ritz_pairs(max_steps if has_converged else min(max_steps, 100))):
            break
        first, *later = run.vectors(ritz)
        least, residual = found.add(first, math.inf)
        has_converged &= hessian.is_accurate(residual, found.size) and not run.is_cut_short
        for vector in later:  # which a copy may have spoilt. The next run then finds it
            found.add(vector, _SLACK * found.tolerance if has_converged else math.inf)
    values, residuals, order = map(list, zip(*found.pairs, strict=True))
    vectors = map_leaves(lambda leaf: leaf[order], found.vectors)
    return Eigenpairs(values, vectors, max(residuals), has_converged)


class _Found:
    """The least pairs so far, whose vectors are orthonormal and fill the stack from its start."""

    def __init__(self, hessian: HessianOperator) -> None:
        self._hessian, self.vectors = hessian, hessian.no_vectors
        self.pairs: list[_Pair] = []
        self.size = 0.0  # of the Hessian, as far as the runs have seen it

    @property
    def is_full(self) -> bool:
        return len(self.pairs) == self._hessian.rows

    @property
    def tolerance(self) -> float:
        return self._hessian.tolerance(self.size)

    def threshold(self, *others: float) -> float:
        """What a further eigenvalue must be below to count, given these pairs and the `others`."""
        values, k = sorted([*(pair.value for pair in self.pairs), *others]), self._hessian.rows
        return values[k - 1] - self.tolerance if len(values) >= k else math.inf

    def orthonormalised(self, vector: Tree) -> Tree:
        """`vector`, made tangent, orthogonal to the known vectors, and of unit length."""
        M, x = self._hessian.manifold, self._hessian.point
        count = self._hessian.like.new_tensor(len(self.pairs)).long()
        for _ in range(2):  # the second pass removes the first's roundoff
            vector = M.to_tangent_space(x, orthogonal_part(M, x, vector, self.vectors, count))
            vector = scale(1 / M.norm(x, vector), vector)
        return vector

    def add(self, vector: Tree, max_residual: float) -> tuple[float, float]:
        """Keep `vector` if it is accurate and among the least. Gives its value and residual."""
        vector = self.orthonormalised(vector)
        value, residual = self._hessian.rayleigh(vector)
        if residual <= max_residual and (not self.is_full or value < self.pairs[-1].value):
            row = self.pairs.pop().row if self.is_full else len(self.pairs)
            self.vectors = with_row(self.vectors, self._hessian.like.new_tensor(row), vector)
            self.pairs = sorted([*self.pairs, _Pair(value, residual, row)])
        return value, residual


class _Run:
    def __init__(self, hessian: HessianOperator, found: _Found) -> None:
        self._hessian, self._found, self._known = hessian, found, (found.vectors, len(found.pairs))
        self._start = self._end = hessian.starting_at(
            found.orthonormalised(hessian.random_direction())
        )
        self._alphas: list[float] = []
        self._betas: list[float] = []
        self._stretches: list[int] = []
        self._guess = 0.0  # the last Ritz value
        self.is_cut_short = False

    def ritz_pairs(self, max_steps: int) -> list[RitzPair]:
        """Step until the least Ritz pairs converge. Gives those that count, in ascending order."""
        found, steps, pairs = self._found, 0, list[RitzPair]()
        while steps < max_steps:
            steps = min(math.ceil(_GROWTH * steps) or 1, max_steps)
            while (missing := steps - len(self._alphas)) > 0:
                self._advance(min(max(missing, min(steps, _FEW_STEPS)), MAX_STEPS))
            T = Tridiagonal(self._alphas[:steps], self._betas[:steps])
            found.size = max(found.size, T.size / 2)
            if self._collect(T, pairs) or (pairs and steps > _PATIENCE * len(pairs[-1].weights)):
                return pairs
        self.is_cut_short = not pairs
        return pairs or [T.pair(i, found.tolerance) for i in range(min(self._hessian.rows, steps))]

    def _collect(self, T: Tridiagonal, pairs: list[RitzPair]) -> bool:
        """Append the Ritz pairs that have now converged, and say whether the run is over."""
        found, tolerance = self._found, self._found.tolerance
        if not pairs and found.is_full and T.share_below(found.threshold()) <= _NO_SHARE:
            return True
        last = pairs[-1].value + tolerance if pairs else -math.inf
        while (index := T.count_below(last) if pairs else 0) < len(T):
            pair = T.pair(index, tolerance, self._guess)
            self._guess = pair.value
            if not (pair.residual <= tolerance and pair.value > last):
                break
            if not pairs and self._may_hide_a_lower(T, pair):
                break
            if pair.value >= found.threshold(*(each.value for each in pairs)):
                return True
            pairs.append(pair)
            if found.threshold(*(each.value for each in pairs)) <= pair.value:
                return True
            last = pair.value + tolerance
        has_broken_down = self._betas[len(T) - 1] <= tolerance  # further vectors are roundoff
        return bool(pairs) and has_broken_down

    def _may_hide_a_lower(self, T: Tridiagonal, pair: RitzPair) -> bool:
        """Whether a lower eigenvalue may be hidden.

        Beside a large eigenspace, one vector has too small a share to show in the residual.
        """
        share = T.share_below(pair.value - _SLACK * self._found.tolerance)
        return share * math.sqrt(self._hessian.manifold.dim) > _SMALL_CHANCE

    def _advance(self, count: int) -> None:
        new = self._hessian.stretch(self._end, count, *self._known, None)
        self._end = new.end
        self._stretches.append(count)
        self._alphas += new.alphas[:count].tolist()
        self._betas += new.betas[:count].tolist()

    def vectors(self, pairs: list[RitzPair]) -> list[Tree]:
        steps = max(len(pair.weights) for pair in pairs)
        weights = torch.zeros(steps, self._hessian.rows, dtype=torch.float64)
        for column, pair in enumerate(pairs):
            weights[: len(pair.weights), column] = torch.from_numpy(pair.weights.copy())
        sums = self._sums(weights.to(self._hessian.like))
        return [map_leaves(lambda leaf, i=i: leaf[i], sums) for i in range(len(pairs))]

    def _sums(self, weights: Tensor) -> Tree:
        """Weighted sums of the Lanczos vectors, which are not stored but computed again.

        The steps are taken in the same stretches, since any other roundoff would soon grow.
        """
        end, sums, first = self._start, self._hessian.no_vectors, 0
        for count in self._stretches:
            if not len(own := weights[first : first + count]):
                break
            new = self._hessian.stretch(end, len(own), *self._known, own)
            if new.alphas[: len(own)].tolist() != self._alphas[first : first + len(own)]:
                raise _Unrepeatable
            end, sums, first = new.end, map_leaves(torch.add, sums, new.sums), first + count
        return sums


class _StoringRun(_Run):
    """Keeps its Lanczos vectors, for a Hessian whose products cannot be repeated exactly."""

    def __init__(self, hessian: HessianOperator, found: _Found) -> None:
        super().__init__(hessian, found)
        self._kept: list[Tree] = []

    def _advance(self, count: int) -> None:
        self._kept.append(self._end.vector)
        super()._advance(1)

    def _sums(self, weights: Tensor) -> Tree:
        sums = self._hessian.no_vectors
        for row, vector in zip(weights, self._kept, strict=False):
            sums = add_outer(sums, row, vector)
        return sums
