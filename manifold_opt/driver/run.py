"""The host's loop around one run of a back end.

solve.py gives a `HostLoop` a run that has begun. It advances the run, calls the user's callback and
its observers in between, and gives the `Result`. If it is interrupted, the exception holds that.
"""

import contextlib
import math
import time
from collections.abc import Callable

import numpy
import torch
from torch import Tensor

from ..compiler import MAX_STEPS, Run
from ..helpers.matmul_precision import in_users_modes
from ..method.outer_loop import Outcome, judge
from ..method.stop import limits_of
from .call import Call
from .checkpoint_format import Checkpoint
from .result import History, Log, Result


class Observer:
    """Watches a run from the first process: a display, or the writer of checkpoints."""

    def show(self, first_iteration: int, rows: Tensor) -> None:
        """New rows of the log."""

    def seconds_left(self) -> float:
        """Until it next wants a pause."""
        return math.inf

    def pause(self) -> None:
        """Before more steps are taken."""

    def finish(self) -> None:
        """After the last step. It is called again if an exception cuts it short."""

    def close(self, result: Result | None) -> None:
        """`result` is None after an exception."""


class HostLoop:
    def __init__(
        self,
        call: Call,
        run: Run,
        backend: str,
        began: float,
        saver: Callable[[History], Callable[[], Checkpoint]],
    ) -> None:
        """`began` is when the run did. `saver` copies its state, for a result to be resumed."""
        self._call, self._run, self._backend, self._saver = call, run, backend, saver
        self._options, self._stop = call.options, call.options.stop
        self._began, self._earlier_compile_time = began, call.compile_time
        self._observers: list[Observer] = []
        self._iteration = -1  # of the last row
        self._rows: list[Tensor] = [] if self._options.callback is None else Log()

    @property
    def iteration(self) -> int:
        """The steps taken so far, for an observer."""
        return self._iteration

    def add(self, observer: Observer) -> None:
        """One that needs the loop to pause, whatever the options are."""
        self._observers.append(observer)

    def keep(self, rows: Tensor) -> None:
        self._rows.append(self._call.kept(rows))

    def to_end(
        self,
        observers: Callable[["HostLoop"], list[Observer]],
        after_callback: Callable[[], None] | None,
    ) -> Result:
        run, result = self._run, None
        try:
            if self._options.is_watched or self._observers:
                self._begin_watching(observers)
                outcome = self._watch(after_callback)
                self._rows = list(self._rows)  # so that it shares no memory with the callback's
                result = self.result(outcome)
                self._finish()
                return result
            self._rows.append(run.advance(MAX_STEPS))
            while run.running():
                self._rows.append(run.advance(MAX_STEPS))
            return self.result()
        except BaseException as error:
            with contextlib.suppress(Exception):  # a broken device must not hide the first error
                for rows in run.undelivered_rows():
                    self.keep(rows)
                if self._rows:
                    self._complete_log()
                    vars(error).setdefault("result", self.result(Outcome.INTERRUPTED))
            result = None
            with contextlib.suppress(Exception):
                self._finish()
            raise
        finally:
            # An observer may hold this loop, and the cycle would keep the user's data alive.
            watching, self._observers = self._observers, []
            for observer in watching:
                observer.close(result)

    def result(self, on_host: Outcome | Tensor = Outcome.RUNNING) -> Result:
        """As the run stands. `on_host` is why the host has ended it, if the program has not."""
        call, outputs = self._call, self._run.outputs()
        history = call.history(self._rows, outputs.iterations)
        status, message, message_of = call.verdict(outputs, on_host)
        return Result(
            point=outputs.point,
            cost=outputs.cost,
            gradient_norm=outputs.gradient_norm,
            iterations=outputs.iterations,
            status=status,
            message=message,
            history=history,
            evaluations=outputs.evaluations,
            multipliers=outputs.constraints.get("multipliers"),
            violation=outputs.constraints.get("violation"),
            backend=self._backend,
            time=self._seconds - (call.compile_time - self._earlier_compile_time),
            compile_time=call.compile_time,
            diagnostics=tuple(call.diagnostics),
            _saved=self._saver(history),
            _message_of=message_of,
        )

    @property
    def _seconds(self) -> float:
        return time.perf_counter() - self._began

    def _begin_watching(self, observers: Callable[["HostLoop"], list[Observer]]) -> None:
        self.keep(rows := self._run.advance(0))
        self._iteration = sum(map(len, self._rows)) - 1

        def begin_output() -> None:
            self._observers += observers(self)
            self._show(self._iteration + 1 - len(rows), rows)

        self._call.processes.from_first(begin_output)

    def _show(self, first_iteration: int, rows: Tensor) -> None:
        if self._options.is_displayed:
            for observer in self._observers:
                observer.show(first_iteration, self._call.displayed(rows))

    def _finish(self) -> None:
        for observer in self._observers:
            observer.finish()

    def _watch(self, after_callback: Callable[[], None] | None) -> Outcome | Tensor:
        run, callback = self._run, self._options.callback
        interval, is_called_off = int(self._options.callback_interval), False
        steps = 1 if self._next_pause() < math.inf else MAX_STEPS
        while True:
            if callback is not None:
                steps = min(steps, interval - self._iteration % interval)
            outcome = Outcome.CALLED_OFF if is_called_off else self._timed_out()
            steps, outcome = self._call.processes.agree(steps, outcome, run)
            if not run.running() or self._has_ended(outcome):
                return outcome
            for observer in self._observers:
                observer.pause()
            began = time.perf_counter()
            rows = self._advance(steps)
            # Later steps may be slower, so advances grow by doubling.
            affordable = self._next_pause() * len(rows) / max(time.perf_counter() - began, 1e-9)
            steps = math.ceil(max(1, min(affordable, 2 * steps, MAX_STEPS)))
            if callback is not None and (self._iteration % interval == 0 or not run.running()):
                so_far = self._call.presented(self.result())
                is_called_off = _is_true(in_users_modes(callback, so_far))
                if after_callback:
                    after_callback()

    def _advance(self, steps: int) -> Tensor:
        self.keep(rows := self._run.advance(steps))
        # A device may take fewer steps than it is asked to, and ranks must pause together.
        while self._call.processes.are_many and len(rows) < steps and self._run.running():
            self.keep(more := self._run.advance(steps - len(rows)))
            rows = torch.cat([rows, more])
        self._show(self._iteration + 1, rows)
        self._iteration += len(rows)
        return rows

    def _complete_log(self) -> None:
        """Ctrl-C may come just as rows are handed over. The state still holds the last of them."""
        progress = self._run.snapshot().state
        if (lost := int(progress.iterations.max()) + 1 - sum(map(len, self._rows))) > 0:
            rows = progress.log_row.new_full((lost, *progress.log_row.shape), torch.nan)
            rows[-1] = progress.log_row
            self.keep(rows)

    def _timed_out(self) -> Outcome | Tensor:
        seconds, stop = self._seconds, self._stop
        if self._options.max_time is not None and seconds >= self._options.max_time:
            return Outcome.MAX_TIME
        if stop is not None and any(seconds >= limit for limit in limits_of(stop, "time")):
            return judge(stop, self._run.snapshot().state, self._call.task.needs, seconds)
        return Outcome.RUNNING

    def _has_ended(self, outcome: Outcome | Tensor) -> bool:
        """A criterion may hold for some instances of a batch before it does for all."""
        if isinstance(outcome, Outcome):
            return outcome is not Outcome.RUNNING
        return bool((outcome + self._run.outputs().outcome).all())

    def _next_pause(self) -> float:
        """In seconds. A tenth of the time that is left leaves room for steps that take longer."""
        seconds = self._seconds
        limits = [*limits_of(self._stop, "time"), self._options.max_time]
        left = [0.1 * (limit - seconds) for limit in limits if limit is not None]
        return min([math.inf, *left, *(observer.seconds_left() for observer in self._observers)])


def _is_true(answer: object) -> bool:
    """A callback that ends in a call such as `file.write` gives a number, and means nothing."""
    is_flag = isinstance(answer, Tensor) and answer.dtype == torch.bool
    if isinstance(answer, Tensor) and is_flag and answer.numel() != 1:
        raise ValueError(
            f"callback gave {answer.numel()} flags, but can only stop the whole solve. Reduce them "
            "with .all() or .any(). To end instances one by one, use stop=."
        )
    return (is_flag or isinstance(answer, (bool, numpy.bool_))) and bool(answer)
