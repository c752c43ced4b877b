"""What a model keeps beside its point while it is trained: sparse embeddings, and buffers.

`mo.fit` describes them as a `Training`. The oracle then answers a `Pass` with the gradient of each
lookup and with the new buffers, and method/training.py takes steps with those.
"""

from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

from torch import Tensor

from ..helpers.trees import Tree
from ..manifolds import Manifold
from ..manifolds.internal import manifold_key

NO_ROW = -1


class Table(NamedTuple):
    """A sparse embedding. Each lookup of a step has a slot, even if it repeats a row."""

    factor: int  # of the product manifold
    slots: int
    manifold: Manifold  # of as many rows


class Pass(NamedTuple):
    """What an evaluation of a model with buffers or tables gets in place of batch indices."""

    indices: Tree  # or (), for all the data
    buffers: list[Tensor]


class Effects(NamedTuple):
    """What a pass gives besides the cost and its gradient."""

    rows: list[Tensor]  # for each table, the row of each slot, or `NO_ROW`
    buffers: list[Tensor]


class Training(NamedTuple):
    forward: Callable[..., tuple[Tensor, Effects]]
    """Takes the point, the tables, the buffers and `args`.

    In that point a table's factor holds zeros, which are added to what each slot looks up. So their
    gradient is that of the lookups, and the table itself needs none.
    """
    tables: Sequence[Table]
    buffers: list[Tensor]  # at the start

    @property
    def key(self) -> Hashable:
        tables = [(x.factor, x.slots, manifold_key(x.manifold)) for x in self.tables]
        return *tables, *((x.shape, x.dtype) for x in self.buffers)

    def tables_in(self, point: Tree) -> list[Tensor]:
        return [point[table.factor] for table in self.tables]

    def replaced(self, point: Tree, parts: Sequence[Tree]) -> Tree:
        """`point`, with one of `parts` as the factor of each table."""
        new = {table.factor: part for table, part in zip(self.tables, parts, strict=True)}
        return [new.get(factor, old) for factor, old in enumerate(point)]

    def with_offsets(self, point: Tree) -> Tree:
        """`point` with zeros for each table, as `forward` takes it. Its gradient has this shape."""
        pairs = zip(self.tables, self.tables_in(point), strict=True)
        return self.replaced(point, [x.new_zeros(table.slots, *x.shape[1:]) for table, x in pairs])

    def example_effects(self, like: Tensor) -> Effects:
        return Effects([like.new_zeros(table.slots).long() for table in self.tables], self.buffers)
