"""After a solve on minibatches: the cost and gradient of all the data, where they can be had."""

import dataclasses

import torch

from ..problem.bound import bound_to
from .call import Call, live_oracle
from .limits import tolerance
from .nets import Nets
from .ready import Ready
from .reporting import summary
from .result import Result, Status
from .task import Task
from .verdict import convergence

MAX_ENTRIES_AT_ONCE = 2**22
"""Of data in minibatches. A cost on any more might not fit in memory."""


def on_all_data(task: Task, call: Call, ready: Ready, result: Result) -> Result:
    if task.share or sum(x.numel() for x in call.arguments.tensors) > MAX_ENTRIES_AT_ONCE:
        return result
    if call.many is None:
        return _of_one(task, call, ready, result)
    each = [
        _of_one(task, call.at_instance(index), ready, result.instance(index))
        for index in range(call.many.size)
    ]
    status = result.status.new_tensor([own.status for own in each])
    message_of = [own.message for own in each].__getitem__
    return dataclasses.replace(
        result,
        cost=torch.stack([own.cost for own in each]),
        gradient_norm=torch.stack([own.gradient_norm for own in each]),
        status=status,
        message=summary(status, message_of),
        _message_of=message_of,
    )


def _of_one(task: Task, call: Call, ready: Ready, result: Result) -> Result:
    if result.status is Status.NONFINITE:
        return result
    live = live_oracle(task, call, ready.concessions)
    try:
        with bound_to(live, result.point), ready.undoing_writes:
            end = Nets(task.manifold, live, task.hessian).evaluate(result.point)
    except (RuntimeError, ValueError, IndexError):  # the cost may count on the batch's size
        return result
    cost, norm, status = end.cost.item(), end.gradient_norm.item(), result.status
    message = f"{result.message} On all the data the cost is {cost:.6g}, and that norm {norm:.3g}."
    if not end.is_finite:
        message += " Steps onto batches where they are not finite were rejected: check the data."
    wanted = tolerance(task, call.options, end.cost.dtype)
    if status is Status.MAX_ITERATIONS and norm <= wanted:
        status, message = Status.CONVERGED, convergence(norm, wanted)
    return dataclasses.replace(
        result, cost=end.cost, gradient_norm=end.gradient_norm, status=status, message=message
    )
