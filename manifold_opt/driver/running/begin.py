"""Beginning the run of a call, in whichever form it takes."""

import contextlib

import torch
from torch import Tensor

from ...compiler import Run, host
from ...problem.bound import bound_to
from ...problem.shared import summing_over
from ..batches.one_by_one import LoopedRun
from ..building.ready import Ready
from ..calls.call import Call, live_oracle
from ..calls.starting_point import require_on_manifold
from ..checkpoints.random_state import random_state
from ..checkpoints.resuming import resume
from ..minibatches.loader_run import LoaderRun
from ..task import Task
from .ranks import Ranks


def start_run(
    task: Task, call: Call, ready: Ready, stack: contextlib.ExitStack
) -> tuple[Run, list[Tensor]]:
    """Also gives the log of a run that is resumed. `stack` holds all that the run needs."""
    if ready.runs_python:
        stack.enter_context(bound_to(live_oracle(task, call, ready.concessions), call.inputs.start))
    if ready.compiled is None and not call.many:
        # Its first evaluation would come before the program's own test.
        require_on_manifold(task.manifold, call.inputs.start)
    if (group := call.options.group) is not None:
        ready.start(call.inputs, call.arguments).close()  # so that no rank warms up in company
        Ranks(group, call.like.device).require_same(_what_decides_roundoff(task, call, ready))
        stack.enter_context(summing_over(group))
    before = random_state(call.like.device) if call.saved else {}
    run: Run
    if call.stream:
        run = LoaderRun(task, call, ready)
    elif call.many and not ready.batched:
        run = LoopedRun(task, call, ready)
    else:
        run = ready.start(call.whole.inputs, call.whole.arguments)
    stack.callback(run.close)
    ready.report_step_downs(task.options.strict)

    def has_drawn() -> bool:
        now = random_state(call.like.device)
        return not all(torch.equal(before[name], now[name]) for name in now)

    return run, [resume(task, call, run, has_drawn)] if call.saved else []


def _what_decides_roundoff(task: Task, call: Call, ready: Ready) -> dict[str, object]:
    """Ranks take the same branches only while they agree to the last bit."""
    return {
        "configuration": task.method,
        "option check": call.saved and call.options.check,  # resuming checks in company
        "list of functions": task.function_names,
        "source of Hessian products (hess='differences' evens it)": ready.hessian.is_exact,
        "back end": ready.executable.name,
        "vector width": host().vector_bytes if call.like.is_cpu else None,
    }
