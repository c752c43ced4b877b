"""What every network gives."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch import Tensor, nn


@dataclass(frozen=True)
class Network:
    """A model, with its loss on the training data and on data that a fit never sees."""

    module: nn.Module
    loss: Callable[[], Tensor]
    held_out_loss: Callable[[], Tensor]


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Seed torch's own generator, which `nn.Linear` draws from, and restore it afterwards."""
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        yield
