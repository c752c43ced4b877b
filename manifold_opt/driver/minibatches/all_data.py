"""After a solve on minibatches: the cost and gradient of all the data, where they can be had."""

import contextlib
import dataclasses
import functools
import math
from collections.abc import Callable
from typing import TypeAlias

import torch
from torch import Tensor

from ...manifolds.real_view import joined
from ...problem.bound import bound_to
from ..building.build import build
from ..building.ready import Ready
from ..calls.call import Call, live_oracle
from ..calls.preparation import new_call
from ..limits import tolerance
from ..options import Options
from ..result import Result, Status
from ..running.begin import start_run
from ..running.reporting import summary
from ..safety.comparisons import Nets
from ..task import Task
from ..verdict import convergence

MAX_ENTRIES_AT_ONCE = 2**22
"""Of data in minibatches. A cost on any more might not fit in memory."""

MAX_LOOPED = 100
"""Instances. An evaluation in Python takes about a millisecond, so for more it pays to record."""

_Figures: TypeAlias = tuple[Tensor, Tensor]  # the cost and the gradient's norm


def on_all_data(task: Task, call: Call, ready: Ready, result: Result) -> Result:
    if task.share or sum(x.numel() for x in call.arguments.tensors) > MAX_ENTRIES_AT_ONCE:
        return result
    is_finite = torch.as_tensor(result.status != Status.NONFINITE, device=result.cost.device)
    if not is_finite.any():
        return result
    try:
        cost, norm = (_of_batch if call.many else _of_one)(task, call, ready, result)
    except (RuntimeError, ValueError, IndexError):  # the cost may count on the batch's size
        return result
    cost, norm = cost.where(is_finite, result.cost), norm.where(is_finite, result.gradient_norm)
    result = dataclasses.replace(result, cost=cost, gradient_norm=norm)
    wanted = tolerance(task, call.options, cost.dtype)
    has_arrived = (norm.double() <= wanted) & (result.status == Status.MAX_ITERATIONS)
    if call.many is None:
        status = Status.CONVERGED if has_arrived else result.status
        message = _message(result.message, result.status, float(cost), float(norm), wanted)
        return dataclasses.replace(result, status=status, message=message)
    assert result._message_of is not None
    statuses = result.status.where(~has_arrived, Status.CONVERGED.value)
    figures = result.status, cost, norm
    message_of = functools.partial(_message_of, result._message_of, figures, wanted)
    message = summary(statuses, message_of)
    return dataclasses.replace(result, status=statuses, message=message, _message_of=message_of)


def _of_one(task: Task, call: Call, ready: Ready, result: Result) -> _Figures:
    if result.status is Status.NONFINITE:
        return result.cost, result.gradient_norm
    live = live_oracle(task, call, ready.concessions)
    with bound_to(live, result.point), ready.undoing_writes:
        end = Nets(task.manifold, live, task.hessian).evaluate(result.point)
    return end.cost, end.gradient_norm


def _of_batch(task: Task, call: Call, ready: Ready, result: Result) -> _Figures:
    size = len(result.cost)
    if ready.batched and size > MAX_LOOPED:
        with contextlib.suppress(RuntimeError, ValueError):  # one at a time takes less memory
            return _of_all_at_once(task, call, ready, result)
    each = [_of_one(task, call.at_instance(i), ready, result.instance(i)) for i in range(size)]
    costs, norms = zip(*each, strict=True)
    return torch.stack(costs), torch.stack(norms)


def _of_all_at_once(task: Task, call: Call, ready: Ready, result: Result) -> _Figures:
    """By a solve without minibatches that takes no step."""
    kept = {name: getattr(call.options, name) for name in ("args", "batch", "backend")}
    task = dataclasses.replace(task, options=Options(max_iterations=0, check=False, **kept))
    call = new_call(task, joined(result.point), task.options)
    call = call.at_instance(int((result.status != Status.NONFINITE).nonzero()[0]))
    with contextlib.ExitStack() as stack:
        stack.enter_context(ready.undoing_writes)
        built = build(task, call, ready.concessions, [*ready.said, *ready.notes])
        run, _ = start_run(task, call, built, stack)
        run.advance(0)
        outputs = run.outputs()
    return outputs.cost, outputs.gradient_norm


def _message_of(
    earlier: Callable[[int], str], figures: tuple[Tensor, ...], wanted: float, index: int
) -> str:
    status, cost, norm = (column[index].item() for column in figures)
    return _message(earlier(index), Status(int(status)), cost, norm, wanted)


def _message(earlier: str, status: Status, cost: float, norm: float, wanted: float) -> str:
    """`earlier` and `status` are those of the solve on minibatches."""
    if status is Status.NONFINITE:
        return earlier
    if status is Status.MAX_ITERATIONS and norm <= wanted:
        return convergence(norm, wanted)
    message = f"{earlier} On all the data the cost is {cost:.6g}, and that norm {norm:.3g}."
    if not (math.isfinite(cost) and math.isfinite(norm)):
        message += " Steps onto batches where they are not finite were rejected: check the data."
    return message
