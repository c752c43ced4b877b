"""The lookups that a loss makes in embeddings with `sparse=True`.

fit.py runs the loss once under `Lookups` to find those tables. During the solve the same mode notes
the rows that each step reads, and gives each lookup a gradient of its own.
"""

import inspect
from collections.abc import Callable, Container, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ..problem.training import NO_ROW

_SIGNATURES = {function: inspect.signature(function) for function in (F.embedding, F.embedding_bag)}


class TooFewSlots(Exception):
    """A batch makes more lookups in a table than the program has room for."""

    def __init__(self, table: int, needed: int) -> None:
        self.table, self.needed = table, needed


def with_dense_lookups(function: Callable[..., Any]) -> Callable[..., Any]:
    def dense(*args: Any) -> Any:
        with Lookups():
            return function(*args)

    vars(dense)["__wrapped__"] = function  # so that messages name the user's function
    return dense


class Lookups(TorchFunctionMode):
    """A sparse lookup in one of `stand_ins` reads its entry of `tables`. Others become dense."""

    def __init__(
        self,
        stand_ins: Sequence[Tensor] = (),
        tables: Sequence[Tensor] = (),
        offsets: Sequence[Tensor] | None = None,
    ) -> None:
        """`offsets` have a row for each slot. Without them there is no limit to the slots."""
        super().__init__()
        self._positions = {id(stand_in): position for position, stand_in in enumerate(stand_ins)}
        self._tables, self._offsets = tables, offsets
        self._rows: list[list[tuple[Tensor, Tensor]]] = [[] for _ in tables]
        self.counts = [0] * len(tables)
        self.has_seen_any = False

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if func is not F.embedding and func is not F.embedding_bag:
            return func(*args, **(kwargs or {}))
        given = _SIGNATURES[func].bind(*args, **(kwargs or {})).arguments
        if not given.get("sparse"):
            return func(**given)
        given["sparse"], self.has_seen_any = False, True
        table = self._positions.get(id(given["weight"]))
        if table is None or given.get("max_norm") is not None or given.get("scale_grad_by_freq"):
            return func(**given)
        indices, padding = given["input"], given.get("padding_idx")
        if padding is not None:
            padding %= len(self._tables[table])
        rows = self._looked_up(table, indices.reshape(-1).long(), padding)
        if func is F.embedding:
            return rows.view(*indices.shape, rows.shape[1])
        given["input"] = torch.arange(len(rows), device=rows.device).view(indices.shape).to(indices)
        if padding is not None:  # which a bag leaves out, of its mean too
            given["input"] = given["input"].where(indices != padding, len(rows))
            given["padding_idx"], rows = len(rows), F.pad(rows, (0, 0, 0, 1))
        given["weight"] = rows
        return func(**given)

    def _looked_up(self, table: int, indices: Tensor, padding: int | None) -> Tensor:
        rows, first = self._tables[table].index_select(0, indices), self.counts[table]
        if not torch.is_grad_enabled():
            return rows
        self.counts[table] = last = first + indices.numel()
        if padding is not None:
            indices = indices.where(indices != padding, NO_ROW)
        # The loss may write to its own indices. Autograd's graph will tell if it has detached this.
        mark = rows.new_zeros((), requires_grad=True)
        self._rows[table].append((indices.clone(), mark))
        if self._offsets is None:
            return rows + mark
        if last > len(self._offsets[table]):
            raise TooFewSlots(table, last)
        return rows + (self._offsets[table][first:last] + mark)

    def rows(self, leaves: Container[Tensor]) -> list[Tensor]:
        """For each table, the row of each slot. `leaves` are those of the loss's graph."""
        assert self._offsets is not None
        found = []
        for lookups, count, offsets in zip(self._rows, self.counts, self._offsets, strict=True):
            parts = [x if mark in leaves else torch.full_like(x, NO_ROW) for x, mark in lookups]
            empty = torch.full((len(offsets) - count,), NO_ROW, device=offsets.device)
            found.append(torch.cat([*parts, empty]))
        return found
