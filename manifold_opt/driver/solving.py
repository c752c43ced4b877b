"""Running a solve that is ready, and looking twice at the result."""

import contextlib
import dataclasses
import functools
import time

from ..compiler.backends.interface import Run
from ..helpers.slow_path import warn_user
from ..problem.bound import bound_to
from ..problem.minibatches import take_samples
from .build import build
from .call import Call, first_minibatch, live_oracle
from .concessions import Concessions
from .limits import tolerance
from .loading import LoaderRun
from .nets import Nets, same_value
from .ready import Ready
from .result import Result, Status
from .running import Supervisor
from .second_look import second_look
from .task import Task
from .verdict import OffManifold, convergence, require_on_manifold

MAX_ENTRIES_AT_ONCE = 2**22
"""Of data in minibatches. A cost on any more might not fit in memory."""

_CHANGED = (
    "The cost has changed since the solve began, as by the callback. A compiled solve may not see "
    "such a change. Stop the solve and call it again, or pass backend='eager'."
)


def solve(
    task: Task, call: Call, ready: Ready, compile_time: float, *, is_plain_call: bool
) -> tuple[Result, Ready]:
    """Each concession can be made only once, so this ends."""
    while True:
        result = _run(task, call, ready)
        is_doubtful = result.status is Status.STALLED or ready.runs_python or ready.doubts_gradient
        if (
            is_plain_call
            and call.options.callback is not None
            and _has_changed(task, call, ready, result)
        ):
            warn_user(_CHANGED, RuntimeWarning)
            break
        if not (task.options.check and (is_plain_call or is_doubtful)):
            break
        try:
            live = live_oracle(task, call, ready.concessions)
            with bound_to(live, call.inputs.start), ready.undoing_writes:
                wanted = call.limits.min_gradient_norm
                outcome = second_look(
                    task, ready, live, result, wanted, is_plain_call=is_plain_call
                )
            if not isinstance(outcome, Concessions):
                result = outcome
                break
            began = time.perf_counter()
            ready = build(task, call, outcome, [*ready.said, *ready.notes])
            compile_time += time.perf_counter() - began
        except BaseException as error:
            unchecked = "Interrupted before the result could be checked."
            stopped = dataclasses.replace(result, status=Status.STOPPED, message=unchecked)
            vars(error).setdefault("result", stopped)
            raise
    if task.minibatches:
        result = _on_all_data(task, call, ready, result)
    if compile_time:
        result = dataclasses.replace(result, compile_time=compile_time + result.compile_time)
    return call.presented(result), ready


def _run(task: Task, call: Call, ready: Ready) -> Result:
    began, start, options = time.perf_counter(), call.inputs.start, call.options
    if (callback := options.callback) is not None:
        options = dataclasses.replace(options, callback=lambda r: callback(call.presented(r)))
    with contextlib.ExitStack() as stack:
        if ready.runs_python:
            stack.enter_context(bound_to(live_oracle(task, call, ready.concessions), start))
        if ready.compiled is None:  # its first evaluation would come before the program's own test
            require_on_manifold(task.manifold, start)
        loader = LoaderRun(task, call, ready) if call.later_batches else None
        run = loader or ready.start(call.inputs, call.arguments)
        stack.callback(run.close)
        ready.report_step_downs(task.options.strict)
        supervisor = Supervisor(run, ready.executable.name, options, call.limits, began)
        report = functools.partial(_report_step, task, loader or call, run)
        try:
            result = supervisor.to_end(report if task.after_accepted_step else None)
        except OffManifold:
            require_on_manifold(task.manifold, start, is_off=True)
            raise
    if loader:
        seconds = loader.compile_time
        return dataclasses.replace(result, time=result.time - seconds, compile_time=seconds)
    return result


def _has_changed(task: Task, call: Call, ready: Ready, result: Result) -> bool:
    """Whether the cost at the start is no longer what it was."""
    if not (task.options.check and ready.is_cost_recorded) or task.after_accepted_step:
        return False
    live, start = live_oracle(task, call, ready.concessions), call.inputs.start
    if (batch := first_minibatch(task, call)) is not None:
        live = live.on_batch(batch)
    with bound_to(live, start), ready.undoing_writes:
        before, now = result.history.cost[0], live.cost(start)
        if same_value(before, now, ready.magnitude):
            return False
        return same_value(now, live.cost(start), 0)  # or else it is random


def _report_step(task: Task, source: Call | LoaderRun, run: Run) -> None:
    assert task.after_accepted_step is not None
    args = (source.call if isinstance(source, LoaderRun) else source).arguments.values
    if task.minibatches:
        args = take_samples(args, run.snapshot().state.state.batch.indices)
    task.after_accepted_step(run.outputs().point, args)


def _on_all_data(task: Task, call: Call, ready: Ready, result: Result) -> Result:
    """With the cost and gradient of all the data, where they can be had."""
    entries = sum(tensor.numel() for tensor in call.arguments.tensors)
    if entries > MAX_ENTRIES_AT_ONCE or result.status is Status.NONFINITE:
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
