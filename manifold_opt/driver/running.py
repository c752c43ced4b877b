"""The host's loop around one run of a back end."""

import math
import time

import torch
from torch import Tensor

from ..compiler.backends.interface import MAX_STEPS, Run
from .outer_loop import Outcome
from .result import History, Result, Status
from .verdict import verdict


def run_to_end(
    run: Run, backend: str, tolerance: float, max_time: float | None, began: float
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
        if max_time is None:
            rows.append(run.advance(MAX_STEPS))
            while run.running():
                rows.append(run.advance(MAX_STEPS))
        else:
            _advance_until(run, began + max_time, rows)
        return result()
    except KeyboardInterrupt as interrupt:
        rows += run.undelivered_rows()
        if rows:
            vars(interrupt)["result"] = result(interrupted=True)
        raise


def _advance_until(run: Run, deadline: float, rows: list[Tensor]) -> None:
    """Each advance is sized to a tenth of the time left, since later steps may be slower."""
    rows.append(run.advance(0))
    steps = 1
    while run.running() and (began := time.perf_counter()) < deadline:
        rows.append(run.advance(steps))
        now = time.perf_counter()
        affordable = 0.1 * (deadline - now) * len(rows[-1]) / max(now - began, 1e-9)
        steps = math.ceil(max(1, min(affordable, 2 * steps, MAX_STEPS)))
