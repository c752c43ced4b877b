"""A stochastic method on a model with sparse embeddings, or with buffers that its loss updates.

The outer loop wraps a method in `OnModel`. The method sees only the rows that its batch has looked
up, as if they were the whole table. So the others keep their values and their moments.
"""

import dataclasses
import itertools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..helpers.trees import Tree, select
from ..manifolds import Product
from ..problem import Iterate, Needs, Problem
from ..problem.functions import EVALUATE
from ..problem.training import NO_ROW, Pass, Training
from . import Method

_MODEL = "progress.state.model."


class Rows(NamedTuple):
    """The rows that a batch has looked up in one table. An empty slot repeats another's row."""

    indices: Tensor
    counts: Tensor  # true for one slot of each row that was looked up
    values: Tensor  # the table itself holds the last proposal for them, even a rejected one

    def taken_from(self, table: Tensor) -> Tensor:
        return table.index_select(0, self.indices)

    def put_into(self, table: Tensor, new: Tensor, old: Tensor) -> Tensor:
        return table.index_put((self.indices,), new.where(self.counts.any(), old))


class Model(NamedTuple):
    """A field of the method's state. Checkpoints store it by these names."""

    rows: list[Rows]
    buffers: list[Tensor]  # after the passes of all steps so far
    next_buffers: list[Tensor]  # after that of the iterate too, which counts with the next step


class OnModel:
    def __init__(self, method: Method, training: Training) -> None:
        self._method, self._training = method, training

    @property
    def needs(self) -> Needs:
        return self._method.needs

    def init(self, problem: Problem, start: Tree) -> Any:
        buffers = problem.given
        sampler = _Sampler(problem, start, [], buffers)
        state: Any = self._method.init(sampler.problem(), start)
        return state._replace(model=Model(sampler.rows, buffers, sampler.buffers))

    def step(self, problem: Problem, state: Any) -> Any:
        training, (rows, _, buffers) = self._training, state.model
        sampler = _Sampler(problem, state.iterate.point, rows, buffers)
        momentum, squares = self._taken(state.momentum, rows), self._taken(state.squares, rows)
        _, iterate = on_rows(problem, state)
        old = state._replace(iterate=iterate, momentum=momentum, squares=squares)
        new: Any = self._method.step(sampler.problem(), old)
        point = training.replaced(new.iterate.point, sampler.tables)
        rows, later = select(new.is_accepted, (sampler.rows, sampler.buffers), (rows, buffers))
        return new._replace(
            iterate=new.iterate._replace(point=point),
            momentum=self._put(state.momentum, state.model.rows, new.momentum, momentum),
            squares=self._put(state.squares, state.model.rows, new.squares, squares),
            model=Model(rows, buffers, later),
        )

    def _taken(self, moments: Tree, rows: Sequence[Rows]) -> Tree:
        if not (moments and rows):
            return moments
        tables = self._training.tables_in(moments)
        return self._training.replaced(moments, [*map(Rows.taken_from, rows, tables)])

    def _put(self, whole: Tree, rows: Sequence[Rows], new: Tree, old: Tree) -> Tree:
        if not (whole and rows):
            return new
        parts = map(self._training.tables_in, (whole, new, old))
        return self._training.replaced(new, [*map(Rows.put_into, rows, *parts)])


def on_rows(whole: Problem, state: Any) -> tuple[Problem, Iterate]:
    """The problem and the iterate as the method sees them."""
    training, rows = _training_of(whole), state.model.rows
    point = training.replaced(state.iterate.point, [each.values for each in rows])
    return _restricted(whole, rows), state.iterate._replace(point=point)


def evaluated_again(problem: Problem, state: Any, point: Tree) -> Any:
    """The state after a callback has changed the model. `problem` has the last step's data."""
    buffers = [buffer.clone() for buffer in _training_of(problem).buffers]
    sampler = _Sampler(problem, point, [], buffers)
    iterate, _ = sampler.sample(point)
    return state._replace(iterate=iterate, model=Model(sampler.rows, buffers, sampler.buffers))


def accepted_point(training: Training, point: Tree, model: Model) -> Tree:
    """The last accepted point. The tables in a state's own point may hold a rejected proposal."""
    pairs = zip(training.tables_in(point), model.rows, strict=True)
    return training.replaced(
        point, [x.index_put((rows.indices,), rows.values) for x, rows in pairs]
    )


class _Sampler:
    """Stands in for `Problem.sample` during one step, and keeps what that gives besides."""

    def __init__(self, whole: Problem, point: Tree, rows: list[Rows], buffers: Tree) -> None:
        self._whole, self._training = whole, _training_of(whole)
        self.tables, self.rows, self.buffers = self._training.tables_in(point), rows, buffers

    def problem(self) -> Problem:
        seen = _restricted(self._whole, self.rows)
        return dataclasses.replace(seen, sampler=self.sample)

    def sample(self, point: Tree, last_batch: Tree = None) -> tuple[Iterate, Tree]:
        """Evaluate on the next batch. The point has the old rows, and the gradient the new ones."""
        whole, training = self._whole, self._training
        if self.rows:
            proposed, old = training.tables_in(point), (rows.values for rows in self.rows)
            self.tables = [*map(Rows.put_into, self.rows, self.tables, proposed, old)]
        batch = whole.next_batch(last_batch)
        given = training.replaced(point, self.tables), Pass(batch and batch.indices, self.buffers)
        cost, gradient, (looked_up, self.buffers) = whole.oracle.call(EVALUATE, *given)
        found = [*map(_summed, self.tables, looked_up, training.tables_in(gradient))]
        self.rows = [rows for rows, _, _ in found]
        iterate = _restricted(whole, self.rows).iterate(
            training.replaced(point, [rows.values for rows in self.rows]),
            cost,
            training.replaced(gradient, [repeated for _, _, repeated in found]),
        )
        euclidean = training.replaced(gradient, [once for _, once, _ in found])
        return iterate._replace(point=point, euclidean_gradient=euclidean), batch


def _summed(table: Tensor, indices: Tensor, gradients: Tensor) -> tuple[Rows, Tensor, Tensor]:
    """The rows, and the whole gradient of each: in only one of its slots, and in all of them."""
    is_used = indices != NO_ROW
    indices = indices.where(is_used, indices.amax().clamp(min=0))
    slots = torch.arange(len(indices), dtype=torch.int32, device=table.device)
    # Whichever slot is written last speaks for its row. That needs no sorting.
    chosen = slots.new_empty(len(table)).index_put((indices,), slots).index_select(0, indices)
    once = torch.zeros_like(gradients).index_add(0, chosen, gradients.where(is_used[:, None], 0))
    rows = Rows(indices, (chosen == slots) & is_used.any(), table.index_select(0, indices))
    return rows, once, once.index_select(0, chosen)


class _OfRows(Product):
    """A product over the rows of a batch, whose norm counts a row once however often it is used."""

    counts: dict[int, Tensor]  # by factor

    def norm(self, point: Tree, tangent_vector: Tree) -> Tensor:
        parts = list(tangent_vector)
        for factor, counts in self.counts.items():
            parts[factor] = parts[factor].where(counts[:, None], 0)
        return super().norm(point, parts)


def _training_of(problem: Problem) -> Training:
    assert problem.training is not None
    return problem.training


def _restricted(whole: Problem, rows: Sequence[Rows]) -> Problem:
    if not rows:
        return whole
    training = _training_of(whole)
    assert isinstance(whole.manifold, Product)
    M = _OfRows(training.replaced(whole.manifold.manifolds, [x.manifold for x in training.tables]))
    M.counts = {x.factor: own.counts for x, own in zip(training.tables, rows, strict=True)}
    return dataclasses.replace(whole, manifold=M)


def has_buffers(tensors: Mapping[str, Tensor]) -> bool:
    """Whether a checkpoint is of a program that updates the model's buffers."""
    return f"{_MODEL}buffers.0" in tensors


def slots_in(tensors: Mapping[str, Tensor]) -> list[int]:
    """The number of slots of each table in a checkpoint."""
    names = (f"{_MODEL}rows.{position}.indices" for position in itertools.count())
    return [len(tensors[name]) for name in itertools.takewhile(tensors.__contains__, names)]


def with_all_slots(tensors: Mapping[str, Tensor], training: Training) -> dict[str, Tensor]:
    """A checkpoint's tensors, with empty slots added for a program that has more."""
    found = dict(tensors)
    for position, table in enumerate(training.tables):
        rows, iterate = f"{_MODEL}rows.{position}.", "progress.state.iterate."
        repeated = f"{rows}indices", f"{rows}values", f"{iterate}gradient.{table.factor}"
        for name in (*repeated, f"{rows}counts", f"{iterate}euclidean_gradient.{table.factor}"):
            if name in found and (missing := table.slots - len(old := found[name])) > 0:
                filling = old[:1] if name in repeated else torch.zeros_like(old[:1])
                found[name] = torch.cat([old, filling.expand(missing, *old.shape[1:])])
    return found
