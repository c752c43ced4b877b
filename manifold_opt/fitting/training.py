"""Makes the `Training` of a stochastic fit: its sparse embeddings, and the buffers that it updates.

fit.py has a `Trainer` look for tables if the model seems to have any, and complete each request.
"""

import contextlib
import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from torch import Tensor, nn

from ..compiler import count_of_writes, graph_leaves
from ..driver.checkpoints import opened
from ..driver.options import Request
from ..helpers.diagnostics import Diagnostic, warn_of_doubt
from ..helpers.trees import Tree
from ..method.training import has_buffers, slots_in
from ..problem import Needs
from ..problem.functions import Function
from ..problem.training import Effects, Table, Training
from .in_place import InPlace, tensors_in
from .lookups import Lookups, TooFewSlots, with_dense_lookups
from .parameters import Parameters
from .standing_in import NeedsPlainBackward, call_with, entries_of


class UnforeseenWrite(Exception):
    """On this batch the loss changes a buffer that it left alone on the first."""


class UsedWhole(Exception):
    """The recording, or a later batch, uses a table in another way than by sparse lookups."""

    def __init__(self, table: Tensor) -> None:
        self.table = table


class Trainer:
    """Decides which tables move row by row, and which buffers the program itself updates."""

    def __init__(self, request: Request) -> None:
        self._is_stochastic = Needs.NOISE in request.method.needs
        self._is_alone = request.options.group is None
        self._holds_buffers = self._is_stochastic and self._is_alone
        self._has_looked = self._has_lookups = False
        self.slots: dict[Tensor, int] = {}
        self.doubts: list[Diagnostic] = []

    def finds_lookups(self, model: InPlace, closure: Callable[[], Any]) -> bool:
        """It looks only once."""
        found = None if self._has_looked else _find_tables(model, closure)
        self._has_looked, trained = True, model.trained
        if found is None:
            return False
        self._has_lookups, self.slots = True, found if self._is_stochastic else {}
        bound = [table for table in self.slots if not trained.has_free_rows(table)]
        self.make_dense(trained, "its rows cannot move one by one", bound)
        if not self._is_alone:
            self.make_dense(trained, "the ranks of a group look up different rows")
        return True

    def make_dense(
        self, trained: Parameters, cause: str, tables: Iterable[Tensor] | None = None
    ) -> None:
        for table in list(self.slots) if tables is None else tables:
            del self.slots[table]
            reason = (
                f"Each step moves all rows of {trained.name_of(table)} in spite of sparse=True, "
                f"since {cause}."
            )
            self.doubts.append(Diagnostic("dense_embedding", reason, "Pass sparse=False."))
            warn_of_doubt(self.doubts[-1])

    def adapt_to(
        self,
        change: TooFewSlots | UnforeseenWrite | UsedWhole,
        trained: Parameters,
        *,
        has_begun: bool,
    ) -> None:
        if isinstance(change, UnforeseenWrite):
            self._holds_buffers = False
        elif isinstance(change, UsedWhole) and has_begun:
            error = ValueError(
                f"The loss uses {trained.name_of(change.table)} by sparse lookups alone on its "
                "first batch, but in another way on a later one. Pass sparse=False."
            )
            vars(error)["result"] = vars(change)["result"]
            raise error from None
        elif isinstance(change, UsedWhole):
            self.make_dense(trained, "mo.scan or a branch of the loss uses it", [change.table])
        else:
            table = list(self.slots)[change.table]
            self.slots[table] = max(change.needed, 2 * self.slots[table])

    def completed(self, request: Request, model: InPlace, loss: Function) -> Request:
        """Call it after the examination, which tells what buffers change."""
        slots, changed = self.slots, model.changed
        fits = all(x.is_contiguous() and not is_read for x, is_read in changed.items())
        buffers = list(changed) if request.buffers and fits and self._holds_buffers else []
        if (slots or buffers) and (saved := opened(request)):  # it goes on as it has begun
            if not (saved_slots := slots_in(saved.tensors)):
                self.make_dense(model.trained, "the solve that is resumed did so")
            slots |= {x: max(slots[x], n) for x, n in zip(slots, saved_slots, strict=False)}
            buffers = buffers if has_buffers(saved.tensors) else []
        if not (slots or buffers):
            return request
        loss = with_dense_lookups(loss) if self._has_lookups and not slots else loss
        tables = {table: model.trained.table(table, count) for table, count in slots.items()}
        forward = functools.partial(_forward, model, loss, tables, buffers)
        training = Training(forward, [*tables.values()], [buffer.detach() for buffer in buffers])
        request = request._replace(training=training, given=training.buffers)
        return request._replace(update_buffers=None) if buffers else request


def sparse_weights(module: nn.Module) -> list[Tensor]:
    kinds = nn.Embedding, nn.EmbeddingBag
    return [x.weight for x in module.modules() if isinstance(x, kinds) and x.sparse]


def _find_tables(model: InPlace, closure: Callable[[], Any]) -> dict[Tensor, int] | None:
    """The parameters to which torch would give a sparse gradient, and their numbers of lookups.

    None if there is no sparse lookup at all.
    """
    tensors, declared = model.trained.tensors, set(sparse_weights(model.module))
    stand_ins = [tensor.detach().requires_grad_() for tensor in tensors]
    dense = set(stand_ins)
    with model.kept():
        values = [stand_in.clone() for stand_in in stand_ins + model.buffers]
        lookups = Lookups(values[: len(tensors)], [tensor.detach() for tensor in tensors])
        with lookups, contextlib.suppress(NeedsPlainBackward):
            result = call_with(closure, model.module, tensors + model.buffers, values)
            dense = {leaf for output in tensors_in(result) for leaf in graph_leaves(output)}
    if not (lookups.has_seen_any or declared):
        return None
    return {
        tensor: max(count, 1)
        for tensor, stand_in, count in zip(tensors, stand_ins, lookups.counts, strict=True)
        if (count or tensor in declared) and stand_in not in dense
    }


def _forward(
    model: InPlace,
    loss: Function,
    tables: Mapping[Tensor, Table],
    carried: Sequence[Tensor],
    point: Tree,
    contents: Sequence[Tensor],
    buffers: Sequence[Tensor],
    *args: Any,
) -> tuple[Any, Effects]:
    trained, offsets = model.trained, [point[table.factor] for table in tables.values()]
    values = dict(zip(trained.tensors, trained.values(point), strict=True))
    stand_ins = [content.view_as(content).requires_grad_() for content in contents]
    values |= zip(tables, stand_ins, strict=True)
    old = dict(zip(carried, buffers, strict=True))
    values |= {buffer: old.get(buffer, buffer).clone() for buffer in model.buffers}
    places = {tensor: (table, name) for table, name, tensor in entries_of(model.module)}

    def closure() -> tuple[Any, list[Tensor]]:
        return loss(*args), [table[name] for table, name in map(places.__getitem__, model.buffers)]

    lookups = Lookups(stand_ins, contents, offsets)
    with lookups if tables else contextlib.nullcontext():
        cost, after = call_with(closure, model.module, [*values], [*values.values()])
    used = {leaf for y in tensors_in(cost) for leaf in graph_leaves(y)} if tables else set()
    for tensor, stand_in in zip(tables, stand_ins, strict=True):
        if stand_in in used:
            raise UsedWhole(tensor)
    new = dict(zip(model.buffers, after, strict=True))
    for buffer in new.keys() - old.keys() if carried else ():
        if new[buffer] is not values[buffer] or count_of_writes(values[buffer]):
            raise UnforeseenWrite
    return cost, Effects(lookups.rows(used), [new[buffer].to(buffer.dtype) for buffer in carried])
