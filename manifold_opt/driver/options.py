"""The options that solvers share."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from ..compiler.choose import NAMES
from .checking import count, not_negative, one_of, positive
from .stop import Criterion


@dataclass(frozen=True, kw_only=True)
class Options:
    args: Sequence[Any] = ()
    max_iterations: int | None = None
    min_gradient_norm: float | None = None
    max_time: float | None = None
    stop: Criterion | None = None
    verbose: bool | int = False
    progress: bool | float = False
    callback: Callable[[Any], Any] | None = None
    callback_interval: int = 1
    backend: str = "auto"
    strict: bool = False
    fuse: bool = False
    check: bool = True
    generator: torch.Generator | None = None
    dtype: torch.dtype | None = None
    device: torch.device | str | None = None
    # Only stochastic solvers take these.
    batch_size: int | None = None
    data: Iterable[Any] | None = None
    epochs: float | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.args, (tuple, list)):
            is_loader = isinstance(self.args, torch.utils.data.DataLoader)
            remedy = "Pass it as data=." if is_loader else "For one argument A, write args=(A,)."
            raise TypeError(
                f"args must be a tuple, but is of type {type(self.args).__name__}. {remedy}"
            )
        if self.max_iterations is not None:
            count("max_iterations", self.max_iterations, least=0)
        for name in ("min_gradient_norm", "max_time"):
            if getattr(self, name) is not None:
                not_negative(name, getattr(self, name))
        one_of("backend", self.backend, NAMES)
        if self.stop is not None and not isinstance(self.stop, Criterion):
            raise TypeError(
                "stop must be made of the criteria in mo.stop, as in mo.stop.gradient_norm(1e-8) | "
                f"mo.stop.time(60), but is {self.stop!r}. For a test of your own, use callback=."
            )
        if self.is_watched:
            self._check_watching()
        if self.batch_size is not None or self.data is not None or self.epochs is not None:
            self._check_data()

    @property
    def is_watched(self) -> bool:
        """Whether the host has work between steps."""
        has_limit = self.max_time is not None or self.stop is not None
        return bool(self.verbose or self.progress) or self.callback is not None or has_limit

    def _check_watching(self) -> None:
        count("verbose", self.verbose or 0, least=0)
        not_negative("progress", self.progress or 0)
        count("callback_interval", self.callback_interval)
        if not (self.callback is None or callable(self.callback)):
            raise TypeError(f"callback must be a function of the result, but is {self.callback!r}.")

    def _check_data(self) -> None:
        if self.batch_size is not None:
            count("batch_size", self.batch_size)
            if self.data is not None:
                raise TypeError("data brings its own batches. Set batch_size on the DataLoader.")
        is_collection = isinstance(self.data, Iterable) and not isinstance(
            self.data, (Iterator, torch.Tensor, torch.utils.data.Dataset)
        )
        if not (self.data is None or is_collection):
            raise TypeError(
                "data must give batches anew in each epoch, as a DataLoader or a list of them "
                f"does, but is of type {type(self.data).__name__}. For tensors, use args= and "
                "batch_size=."
            )
        if self.epochs is not None:
            positive("epochs", self.epochs)
            if self.max_iterations is not None:
                raise TypeError("epochs and max_iterations say the same thing. Pass only one.")
