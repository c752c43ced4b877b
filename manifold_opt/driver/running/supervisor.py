"""The host's loop around one run of a back end."""

import contextlib
import math
import time
from collections.abc import Callable

import numpy
import torch
from torch import Tensor

from ...compiler import MAX_STEPS, Run
from ..checkpoints.files import Checkpoints
from ..checkpoints.resuming import saver
from ..history import History
from ..outer_loop import Outcome, judge
from ..result import Result
from ..saved import Saved
from ..stop import limits_of
from .displays import Display, displays_for, summarised
from .ranks import Ranks
from .reporting import Reporter


class Supervisor:
    """Advances a run, and between advances does all that the user wants of the host."""

    def __init__(self, run: Run, reporter: Reporter, earlier_rows: list[Tensor]) -> None:
        self._run, self._reporter = run, reporter
        self._options, self._limits = reporter.call.options, reporter.call.limits
        self._displays: list[Display] = []
        self._checkpoints: Checkpoints | None = None
        self._ranks: Ranks | None = None
        self._iteration = -1  # of the last row
        self._rows: list[Tensor] = []
        for rows in earlier_rows:
            self._keep(rows)

    def to_end(self, after_accepted_step: Callable[[], None] | None = None) -> Result:
        run, result = self._run, None
        try:
            if self._options.is_watched or after_accepted_step:
                self._begin_watching()
                result = self._result(self._watch(after_accepted_step))
                self._save_last()
                return result
            self._rows.append(run.advance(MAX_STEPS))
            while run.running():
                self._rows.append(run.advance(MAX_STEPS))
            return self._result()
        except BaseException as error:
            with contextlib.suppress(Exception):  # a broken device must not hide the first error
                for rows in run.undelivered_rows():
                    self._keep(rows)
                if self._rows:
                    self._complete_log()
                    vars(error).setdefault("result", self._result(Outcome.INTERRUPTED))
            result = None
            with contextlib.suppress(Exception):
                self._save_last()
            raise
        finally:
            for display in self._displays:
                display.close(result)

    def _begin_watching(self) -> None:
        options = self._options
        self._keep(rows := self._run.advance(0))
        self._iteration = sum(map(len, self._rows)) - 1
        if options.group is None:
            return self._begin_output(rows)
        self._ranks = Ranks(options.group, self._reporter.call.like.device)
        self._ranks.from_first(lambda: self._begin_output(rows))

    def _begin_output(self, rows: Tensor) -> None:
        options = self._options
        if options.checkpoint is not None:
            self._result()  # which refuses a bad start, before it can replace a good checkpoint
            checkpoints = Checkpoints(options.checkpoint, options.checkpoint_interval)
            checkpoints.begin(self._saved)
            self._checkpoints = checkpoints
        self._displays = displays_for(options, self._limits)
        for display in self._displays:
            display.show(self._iteration + 1 - len(rows), summarised(rows))

    def _watch(self, after_accepted_step: Callable[[], None] | None) -> Outcome | Tensor:
        run, callback = self._run, self._options.callback
        interval, is_called_off = int(self._options.callback_interval), False
        steps = 1 if self._next_pause() < math.inf else MAX_STEPS
        while True:
            if callback is not None:
                steps = min(steps, interval - self._iteration % interval)
            outcome = Outcome.CALLED_OFF if is_called_off else self._timed_out()
            steps, outcome = self._agreed(1 if after_accepted_step else steps, outcome)
            if not run.running() or self._has_ended(outcome):
                return outcome
            if self._checkpoints and self._checkpoints.seconds_left <= 0:
                self._checkpoints.update(self._saved)
            began = time.perf_counter()
            rows = self._advance(steps)
            # Later steps may be slower, so advances grow by doubling.
            affordable = self._next_pause() * len(rows) / max(time.perf_counter() - began, 1e-9)
            steps = math.ceil(max(1, min(affordable, 2 * steps, MAX_STEPS)))
            if after_accepted_step and History([rows]).step_size.item() > 0:
                after_accepted_step()
            if callback is not None and (self._iteration % interval == 0 or not run.running()):
                is_called_off = _is_true(callback(self._reporter.call.presented(self._result())))

    def _advance(self, steps: int) -> Tensor:
        self._keep(rows := self._run.advance(steps))
        # A device may take fewer steps than it is asked to, and ranks must pause together.
        while self._ranks and len(rows) < steps and self._run.running():
            self._keep(more := self._run.advance(steps - len(rows)))
            rows = torch.cat([rows, more])
        for display in self._displays:
            display.show(self._iteration + 1, summarised(rows))
        self._iteration += len(rows)
        return rows

    def _keep(self, rows: Tensor) -> None:
        is_unwanted = rows.ndim == 3 and not self._options.keep_history
        self._rows.append(rows.new_empty(len(rows), 0, 3) if is_unwanted else rows)

    def _complete_log(self) -> None:
        """Ctrl-C may come just as rows are handed over. The state still holds the last of them."""
        progress = self._run.snapshot().state
        if (lost := int(progress.iterations.max()) + 1 - sum(map(len, self._rows))) > 0:
            rows = progress.log_row.new_full((lost, *progress.log_row.shape), torch.nan)
            rows[-1] = progress.log_row
            self._keep(rows)

    def _agreed(self, steps: int, outcome: Outcome | Tensor) -> tuple[int, Outcome | Tensor]:
        """The fewest steps that any rank wants, and an end if any wants one."""
        if self._ranks is None:
            return steps, outcome
        steps, negated = self._ranks.least([steps, -int(outcome)], self._run.outputs().point)
        return steps, Outcome(-negated)

    def _timed_out(self) -> Outcome | Tensor:
        seconds, stop = self._reporter.seconds, self._limits.stop
        if self._options.max_time is not None and seconds >= self._options.max_time:
            return Outcome.MAX_TIME
        if stop is not None and any(seconds >= limit for limit in limits_of(stop, "time")):
            return judge(stop, self._run.snapshot().state, seconds)
        return Outcome.RUNNING

    def _has_ended(self, outcome: Outcome | Tensor) -> bool:
        """A criterion may hold for some instances of a batch before it does for all."""
        if isinstance(outcome, Outcome):
            return outcome is not Outcome.RUNNING
        return bool((outcome + self._run.outputs().outcome).all())

    def _next_pause(self) -> float:
        """In seconds. A tenth of the time that is left leaves room for steps that take longer."""
        seconds = self._reporter.seconds
        limits = [*limits_of(self._limits.stop, "time"), self._options.max_time]
        left = [0.1 * (limit - seconds) for limit in limits if limit is not None]
        left += [self._checkpoints.seconds_left] if self._checkpoints else []
        return min([math.inf, *left, *(display.seconds for display in self._displays)])

    def _result(self, on_host: Outcome | Tensor = Outcome.RUNNING) -> Result:
        return self._reporter.result(self._run, self._rows, on_host)

    def _saved(self) -> Saved:
        reporter, run = self._reporter, self._run
        history = reporter.history(self._rows, run.outputs().iterations)
        return saver(reporter.task, reporter.call, run, history)()

    def _save_last(self) -> None:
        if self._checkpoints:
            self._checkpoints.update(self._saved, is_last=True)


def _is_true(answer: object) -> bool:
    """A callback that ends in a call such as `file.write` gives a number, and means nothing."""
    is_flag = isinstance(answer, Tensor) and answer.dtype == torch.bool
    if isinstance(answer, Tensor) and is_flag and answer.numel() != 1:
        raise ValueError(
            f"callback gave {answer.numel()} flags, but can only stop the whole solve. Reduce them "
            "with .all() or .any(). To end instances one by one, use stop=."
        )
    return (is_flag or isinstance(answer, (bool, numpy.bool_))) and bool(answer)
