"""The host's loop around one run of a back end."""

import contextlib
import math
import time
from collections.abc import Callable

import numpy
import torch
from torch import Tensor

from ..compiler.backends.interface import MAX_STEPS, Run
from .displays import Display, displays_for
from .history import History
from .limits import Limits
from .options import Options
from .outer_loop import Outcome, judge
from .result import Result
from .stop import limits_of
from .verdict import verdict


class Supervisor:
    """Advances a run, and between advances does all that the user wants of the host."""

    def __init__(
        self, run: Run, backend: str, options: Options, limits: Limits, began: float
    ) -> None:
        self._run, self._backend, self._began = run, backend, began
        self._options, self._limits = options, limits
        self._rows: list[Tensor] = []
        self._displays: list[Display] = []
        self._iteration = -1  # of the last row

    def to_end(self, after_accepted_step: Callable[[], None] | None = None) -> Result:
        run, options, result = self._run, self._options, None
        try:
            if options.is_watched or after_accepted_step:
                self._displays = displays_for(options, self._limits)
                return (result := self._result(self._watch(after_accepted_step)))
            self._rows.append(run.advance(MAX_STEPS))
            while run.running():
                self._rows.append(run.advance(MAX_STEPS))
            return self._result()
        except BaseException as error:
            with contextlib.suppress(Exception):  # a broken device must not hide the first error
                self._rows += run.undelivered_rows()
                if self._rows:
                    vars(error).setdefault("result", self._result(Outcome.INTERRUPTED))
            raise
        finally:
            for display in self._displays:
                display.close(result)

    def _watch(self, after_accepted_step: Callable[[], None] | None) -> Outcome:
        run, callback = self._run, self._options.callback
        interval = int(self._options.callback_interval)
        self._rows.append(run.advance(0))
        self._iteration = int(run.outputs().iterations)
        for display in self._displays:
            display.show(self._iteration, self._rows[0])
        steps = 1 if self._next_pause() < math.inf else MAX_STEPS
        while run.running():
            if outcome := self._timed_out():
                return outcome
            if callback is not None:
                steps = min(steps, interval - self._iteration % interval)
            began = time.perf_counter()
            rows = self._advance(1 if after_accepted_step else steps)
            # Later steps may be slower, so advances grow by doubling.
            affordable = self._next_pause() * len(rows) / max(time.perf_counter() - began, 1e-9)
            steps = math.ceil(max(1, min(affordable, 2 * steps, MAX_STEPS)))
            if after_accepted_step and History([rows]).step_size.item() > 0:
                after_accepted_step()
            is_due = self._iteration % interval == 0 or not run.running()
            if callback is not None and is_due and _is_true(callback(self._result())):
                return Outcome.CALLED_OFF
        return Outcome.RUNNING

    def _advance(self, steps: int) -> Tensor:
        self._rows.append(rows := self._run.advance(steps))
        for display in self._displays:
            display.show(self._iteration + 1, rows)
        self._iteration += len(rows)
        return rows

    def _timed_out(self) -> Outcome:
        seconds, stop = time.perf_counter() - self._began, self._limits.stop
        if self._options.max_time is not None and seconds >= self._options.max_time:
            return Outcome.MAX_TIME
        if stop is not None and any(seconds >= limit for limit in limits_of(stop, "time")):
            return Outcome(int(judge(stop, self._run.snapshot().state, seconds)))
        return Outcome.RUNNING

    def _next_pause(self) -> float:
        """In seconds. A tenth of the time that is left leaves room for steps that take longer."""
        seconds = time.perf_counter() - self._began
        limits = [*limits_of(self._limits.stop, "time"), self._options.max_time]
        left = [0.1 * (limit - seconds) for limit in limits if limit is not None]
        return min([math.inf, *left, *(display.seconds for display in self._displays)])

    def _result(self, host_outcome: Outcome = Outcome.RUNNING) -> Result:
        outputs = self._run.outputs()
        outcome = Outcome(outputs.outcome.item()) or host_outcome
        status, message = verdict(outcome, outputs, self._limits, self._options)
        return Result(
            point=outputs.point,
            cost=outputs.cost,
            gradient_norm=outputs.gradient_norm,
            iterations=outputs.iterations,
            status=status,
            message=message,
            history=History(self._rows),
            evaluations=outputs.evaluations,
            multipliers=outputs.report.get("multipliers"),
            violation=outputs.report.get("violation"),
            backend=self._backend,
            time=time.perf_counter() - self._began,
            compile_time=0.0,
        )


def _is_true(answer: object) -> bool:
    """A callback that ends in a call such as `file.write` gives a number, and means nothing."""
    is_flag = isinstance(answer, Tensor) and answer.dtype == torch.bool
    return (is_flag or isinstance(answer, (bool, numpy.bool_))) and bool(answer)
