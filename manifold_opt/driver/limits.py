"""When a solve ends, as the numbers that its program takes."""

import math
from collections.abc import Sized
from typing import Any, NamedTuple

import torch

from ..helpers.precision import PRECISION
from ..problem import Needs
from .options import Options
from .stop import Criterion, limits_of
from .task import Task
from .validation import MAX_COUNT, count

_DEFAULT_ITERATIONS = 1000
NEVER = -1.0
"""The tolerance on minibatches, where a small gradient may be luck."""


class Limits(NamedTuple):
    max_iterations: Any
    min_gradient_norm: Any
    uses_own_test: Any  # 1 if a method's own test of convergence counts, and else 0
    stop: Criterion | None
    seed: Any

    @classmethod
    def of(cls, task: Task, options: Options, dtype: torch.dtype) -> "Limits":
        has_gradient = Needs.GRADIENT in task.needs
        if list(limits_of(options.stop, "gradient_norm")) and (task.is_sampled or not has_gradient):
            raise ValueError(
                "stop tests the gradient's norm, which this solve never has on all the data. "
                "Use another criterion, such as mo.stop.iterations."
            )
        uses_own_test = options.stop is None and not (
            has_gradient and options.min_gradient_norm is not None
        )
        return cls(
            _max_iterations(task, options),
            NEVER if task.is_sampled else tolerance(task, options, dtype),
            int(uses_own_test),
            options.stop,
            _seed(options.generator) if task.is_random else 0,
        )


def tolerance(task: Task, options: Options, dtype: torch.dtype) -> float:
    if options.min_gradient_norm is not None:
        return float(options.min_gradient_norm)
    is_replaced = options.stop is not None or Needs.RESIDUALS in task.needs
    return 0.0 if is_replaced else PRECISION[dtype].min_gradient_norm


def _max_iterations(task: Task, options: Options) -> int:
    if options.max_iterations is not None:
        return count("max_iterations", options.max_iterations, least=0)
    if options.epochs is None:
        return _DEFAULT_ITERATIONS if options.stop is None else MAX_COUNT
    if options.data is None:
        total, size = task.minibatches or (1, 1)
    elif isinstance(options.data, Sized):
        total, size = len(options.data), 1
    else:
        raise TypeError("epochs needs data that has a length. Pass max_iterations instead.")
    return math.ceil(options.epochs * total / size)


def _seed(generator: torch.Generator | None) -> int:
    device = generator.device if generator else "cpu"
    return int(torch.randint(MAX_COUNT, (), generator=generator, device=device))
