"""Running a solve that is ready, and looking twice at the result."""

import contextlib
import dataclasses
import functools
import time

import torch

from ...compiler import Run
from ...helpers.matmul_precision import in_either_precision
from ...helpers.slow_path import warn_user
from ...problem.bound import bound_to
from ...problem.minibatches import take_samples
from ..building.build import build
from ..building.ready import Ready
from ..calls.call import Call, first_minibatch, live_oracle
from ..minibatches.all_data import on_all_data
from ..minibatches.loader_run import LoaderRun
from ..result import Result, Status
from ..safety.after_solve import second_look
from ..safety.comparisons import same_value
from ..safety.concessions import Concessions
from ..task import Task
from .begin import start_run
from .reporting import Reporter
from .supervisor import Supervisor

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
        if not task.options.check or task.share:  # one rank cannot evaluate the whole cost
            break
        own, suspect = _suspect(call, result) if call.many else (call, result)
        if (
            is_plain_call
            and call.options.callback is not None
            and _has_changed(task, own, ready, suspect)
        ):
            warn_user(_CHANGED, RuntimeWarning)
            break
        is_doubtful = suspect.status is Status.STALLED or ready.runs_python or ready.doubts_gradient
        if not (is_plain_call or is_doubtful):
            break
        try:
            live = live_oracle(task, own, ready.concessions)
            with bound_to(live, call.inputs.start), ready.undoing_writes:
                wanted = call.limits.min_gradient_norm
                outcome = second_look(
                    task, ready, live, suspect, wanted, is_plain_call=is_plain_call
                )
            if not isinstance(outcome, Concessions):
                if diagnosis := outcome.message.removeprefix(suspect.message):
                    result = dataclasses.replace(result, message=result.message + diagnosis)
                break
            began = time.perf_counter()
            ready = build(task, call, outcome, [*ready.said, *ready.notes])
            compile_time += time.perf_counter() - began
        except BaseException as error:
            unchecked = "Interrupted before the result could be checked."
            status = torch.full_like(result.status, Status.STOPPED) if call.many else Status.STOPPED
            stopped = dataclasses.replace(result, status=status, message=unchecked)
            vars(error).setdefault("result", stopped)
            raise
    if task.minibatches:
        result = on_all_data(task, call, ready, result)
    if compile_time:
        result = dataclasses.replace(result, compile_time=compile_time + result.compile_time)
    return call.presented(result), ready


def _run(task: Task, call: Call, ready: Ready) -> Result:
    reporter = Reporter(task, call, ready)
    with contextlib.ExitStack() as stack:
        run, earlier_rows = start_run(task, call, ready, stack)
        report = functools.partial(_report_step, task, call, run)
        supervisor = Supervisor(run, reporter, earlier_rows)
        result = supervisor.to_end(report if task.after_accepted_step else None)
    if isinstance(run, LoaderRun):
        seconds = run.compile_time
        return dataclasses.replace(result, time=result.time - seconds, compile_time=seconds)
    return result


def _suspect(call: Call, result: Result) -> tuple[Call, Result]:
    """The instance that stands for its batch: one that has stalled, or else a finite one."""
    doubt = 2 * (result.status == Status.STALLED) + (result.status != Status.NONFINITE)
    index = int(doubt.argmax())
    return call.at_instance(index), result.instance(index)


def _has_changed(task: Task, call: Call, ready: Ready, result: Result) -> bool:
    """Whether the cost at the start is no longer what it was."""
    is_known = len(result.history) and not call.saved
    if not (ready.is_cost_recorded and is_known) or task.after_accepted_step:
        return False
    live, start = live_oracle(task, call, ready.concessions), call.inputs.start
    if (batch := first_minibatch(task, call)) is not None:
        live = live.on_batch(batch)
    with bound_to(live, start), ready.undoing_writes:
        before = result.history.cost[0]
        if in_either_precision(lambda: same_value(before, live.cost(start), ready.magnitude)):
            return False
        return same_value(live.cost(start), live.cost(start), 0)  # or else it is random


def _report_step(task: Task, call: Call, run: Run) -> None:
    assert task.after_accepted_step is not None
    args = (run.call if isinstance(run, LoaderRun) else call).arguments.values
    if task.minibatches:
        args = take_samples(args, run.snapshot().state.state.batch.indices)
    task.after_accepted_step(run.outputs().point, args)
