"""What may differ between two calls of one solve."""

import dataclasses
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy
import torch
from torch import Tensor

from ..helpers.trees import Tree, leaves, map_leaves
from ..manifolds.real_view import joined, real_view
from ..problem import Needs
from ..problem.conversions import as_solvers_call, to_numpy
from ..problem.differences import DifferencedOracle
from ..problem.live import LiveOracle
from ..problem.minibatches import take_samples
from .arguments import Arguments, batches
from .concessions import Concessions
from .limits import Limits
from .options import Options
from .outer_loop import Inputs
from .result import Result
from .settings import pack
from .start import starting_point
from .task import Task


class Call(NamedTuple):
    inputs: Inputs
    arguments: Arguments  # with a DataLoader, those of the current batch
    options: Options
    limits: Limits
    gives_numpy: bool
    later_batches: Iterator[Arguments] | None = None

    @property
    def like(self) -> Tensor:
        """A tensor with the solve's dtype and device."""
        return leaves(self.inputs.start)[0]

    def presented(self, result: Result) -> Result:
        """With a point of the kind that the user gave."""
        point = result.point if isinstance(result.point, Tensor) else joined(result.point)
        point = to_numpy(point) if self.gives_numpy else point
        return result if point is result.point else dataclasses.replace(result, point=point)

    def at_first_batch(self) -> "Call":
        if self.options.data is None:
            return self
        stream = batches(self.options.data, self.options.args, self.like.device)
        return self._replace(arguments=next(stream), later_batches=stream)


def first_call(task: Task, x0: Tree | None) -> tuple[Task, Call]:
    options, gives_numpy = task.options, is_numpy(x0)
    M, start = task.manifold, starting_point(task.manifold, x0, options)
    takes_numpy = gives_numpy and (task.functions.has_derivative or _needs_arrays(task, start))
    if (functions := as_solvers_call(task.functions, M, takes_numpy)) is not task.functions:
        task = dataclasses.replace(
            task, manifold=real_view(M), functions=functions, takes_numpy=takes_numpy
        )
    like = leaves(start)[0]
    limits = Limits.of(task, options, like.dtype)
    inputs = Inputs(start, pack((limits, task.method), like))
    call = Call(inputs, Arguments(options.args), options, limits, gives_numpy)
    return task, call.at_first_batch()


def _needs_arrays(task: Task, start: Tree) -> bool:
    """With no use for autodiff, a cost may as well be written for NumPy."""
    if Needs.GRADIENT in task.needs:
        return False
    try:
        task.functions.cost(map_leaves(torch.clone, joined(start)), *task.options.args)
    except (TypeError, AttributeError):
        return True
    return False


def is_numpy(x0: Tree | None) -> bool:
    return not isinstance(x0, Tensor) and isinstance(next(iter(leaves(x0)), None), numpy.ndarray)


def live_oracle(task: Task, call: Call, concessions: Concessions) -> LiveOracle:
    kind = DifferencedOracle if concessions.differenced_gradient else LiveOracle
    differenced = concessions.differenced_gradient or task.takes_numpy
    args = call.arguments.values
    return kind(task.manifold, task.functions, args, task.needs, differenced=differenced)


def first_minibatch(task: Task, call: Call) -> Tensor | None:
    if task.minibatches is None:
        return None
    return task.minibatches.first(torch.tensor(call.limits.seed, device=call.like.device)).indices


def example_args(task: Task, device: torch.device) -> tuple[Any, ...]:
    """Arguments such as the cost gets in one step."""
    options = task.options
    if options.data is not None:
        return next(batches(options.data, options.args, device)).values
    if task.minibatches is not None:
        return tuple(take_samples(options.args, torch.arange(task.minibatches.size)))
    return tuple(options.args)
