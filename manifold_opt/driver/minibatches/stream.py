"""The batches of a `DataLoader`, epoch after epoch."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...helpers.trees import map_leaves
from ..calls.arguments import Arguments
from ..checkpoints.random_state import random_state, set_random_state

_END = object()


class Place(NamedTuple):
    random: dict[str, Tensor]  # as the epoch began, which decides its order
    position: int  # how many of its batches have been taken


class Stream:
    def __init__(self, data: Iterable[Any], args: Sequence[Any], device: torch.device) -> None:
        self._data, self._args, self._device = data, args, device
        self._generator = data.generator if isinstance(data, torch.utils.data.DataLoader) else None
        self.place: Place
        self._begin_epoch()
        self.place_after_step = self.place
        """That of the last batch which a run has finished with."""

    def next(self) -> Arguments:
        """The entries of a batch come before `args`."""
        if (batch := next(self._epoch, _END)) is _END:
            self._begin_epoch()
            batch = next(self._epoch, _END)
        if batch is _END:
            raise ValueError(
                "data gave no batch. It is gone through once for each epoch, so pass a DataLoader "
                "or a list that is not empty."
            )
        self.place = Place(self.place.random, self.place.position + 1)
        entries = list(batch) if isinstance(batch, (list, tuple)) else [batch]
        moved = map_leaves(lambda x: x.to(self._device) if isinstance(x, Tensor) else x, entries)
        return Arguments([*moved, *self._args])

    def seek(self, place: Place) -> None:
        set_random_state(place.random, self._device, self._generator)
        self._begin_epoch()
        for _ in range(place.position):
            next(self._epoch, None)
        self.place = self.place_after_step = place

    def _begin_epoch(self) -> None:
        self.place = Place(random_state(self._device, self._generator), 0)
        self._epoch: Iterator[Any] = iter(self._data)
