"""The host's loop around one run of a back end."""

import contextlib
import math
import time
from collections.abc import Callable

import torch
from torch import Tensor

from ..compiler.backends.interface import MAX_STEPS, Run
from ..helpers.trees import Tree
from .outer_loop import Outcome
from .result import History, Result, Status
from .verdict import verdict


def run_to_end(
    run: Run,
    backend: str,
    tolerance: float,
    max_time: float | None,
    began: float,
    after_accepted_step: Callable[[Tree], None] | None,
) -> Result:
    rows: list[Tensor] = []

    def result(interrupted: bool = False) -> Result:
        outputs = run.outputs()
        status, message = verdict(Outcome(outputs.outcome.item()), outputs, tolerance)
        if interrupted and status is Status.MAX_TIME:
            status, message = Status.STOPPED, "Interrupted. Go on from result.point."
        return Result(
            point=outputs.point,
            cost=outputs.cost,
            gradient_norm=outputs.gradient_norm,
            iterations=outputs.iterations,
            status=status,
            message=message,
            history=History(rows[0] if len(rows) == 1 else torch.cat(rows)),
            evaluations=outputs.evaluations,
            backend=backend,
            time=time.perf_counter() - began,
            compile_time=0.0,
        )

    try:
        if after_accepted_step:
            deadline = math.inf if max_time is None else began + max_time
            _advance_singly(run, deadline, rows, after_accepted_step)
        elif max_time is None:
            rows.append(run.advance(MAX_STEPS))
            while run.running():
                rows.append(run.advance(MAX_STEPS))
        else:
            _advance_until(run, began + max_time, rows)
        return result()
    except BaseException as error:
        with contextlib.suppress(Exception):  # a broken device must not hide the first error
            rows += run.undelivered_rows()
            if rows:
                vars(error).setdefault("result", result(interrupted=True))
        raise


def _advance_singly(
    run: Run, deadline: float, rows: list[Tensor], after_accepted_step: Callable[[Tree], None]
) -> None:
    rows.append(run.advance(0))
    while run.running() and time.perf_counter() < deadline:
        rows.append(run.advance(1))
        if History(rows[-1]).step_size.item() > 0:
            after_accepted_step(run.outputs().point)


def _advance_until(run: Run, deadline: float, rows: list[Tensor]) -> None:
    """Each advance is sized to a tenth of the time left, since later steps may be slower."""
    rows.append(run.advance(0))
    steps = 1
    while run.running() and (began := time.perf_counter()) < deadline:
        rows.append(run.advance(steps))
        now = time.perf_counter()
        affordable = 0.1 * (deadline - now) * len(rows[-1]) / max(now - began, 1e-9)
        steps = math.ceil(max(1, min(affordable, 2 * steps, MAX_STEPS)))
