"""The run loop of the back ends whose steps Python drives: eager, replay and inductor.

A subclass holds the state and takes one step. This class takes many, and keeps their log.
"""

import abc

import torch
from torch import Tensor


class HostRun(abc.ABC):
    def __init__(self) -> None:
        """Call this once the first state exists."""
        self._rows = [self._log_row()]

    @abc.abstractmethod
    def running(self) -> bool: ...

    @abc.abstractmethod
    def _step(self) -> None: ...

    @abc.abstractmethod
    def _log_row(self) -> Tensor: ...

    def advance(self, steps: int) -> Tensor:
        for _ in range(steps):
            if not self.running():
                break
            self._step()
            self._rows.append(self._log_row())
        rows, self._rows = self._rows, []
        return torch.stack(rows) if rows else self._log_row()[None][:0]

    def undelivered_rows(self) -> list[Tensor]:
        return [row[None] for row in self._rows]
