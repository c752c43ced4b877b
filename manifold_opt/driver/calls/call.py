"""What may differ between two calls of one solve."""

import dataclasses
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...helpers.trees import leaves, map_leaves
from ...manifolds.real_view import joined
from ...problem.conversions import to_numpy
from ...problem.differences import DifferencedOracle
from ...problem.live import LiveOracle
from ...problem.minibatches import take_samples
from ..batches.axes import BatchedArgs
from ..limits import Limits
from ..minibatches.stream import Stream
from ..options import Options
from ..outer_loop import Inputs
from ..result import Result
from ..safety.concessions import Concessions
from ..saved import Saved
from ..task import Task
from .arguments import Arguments


class Many(NamedTuple):
    """All instances of a batch."""

    size: int
    inputs: Inputs  # all but its settings have an axis for them
    arguments: Arguments
    args: BatchedArgs  # the values of `arguments`


class Call(NamedTuple):
    """In a batch, `inputs` and `arguments` are those of one instance, which is what is recorded."""

    inputs: Inputs
    arguments: Arguments  # with a DataLoader, those of the current batch
    options: Options
    limits: Limits
    gives_numpy: bool
    stream: Stream | None = None
    many: Many | None = None
    saved: Saved | None = None  # to resume from

    @property
    def like(self) -> Tensor:
        """A tensor with the solve's dtype and device."""
        return leaves(self.inputs.start)[0]

    @property
    def whole(self) -> "Call | Many":
        """What has the inputs and the arguments of the run."""
        return self.many or self

    def presented(self, result: Result) -> Result:
        """With a point of the kind that the user gave."""
        point = result.point if isinstance(result.point, Tensor) else joined(result.point)
        point = to_numpy(point) if self.gives_numpy else point
        return result if point is result.point else dataclasses.replace(result, point=point)

    def at_instance(self, index: int) -> "Call":
        assert self.many is not None
        whole = self.many.inputs
        start, given = map_leaves(lambda leaf: leaf[index].clone(), (whole.start, whole.given))
        inputs = whole._replace(start=start, given=given)
        return self._replace(inputs=inputs, arguments=Arguments(self.many.args.at(index)))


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
        return Stream(options.data, options.args, device).next().values
    if task.minibatches is not None:
        return tuple(take_samples(options.args, torch.arange(task.minibatches.size)))
    return tuple(options.args)
