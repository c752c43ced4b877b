"""The table of `verbose=` and the bar of `progress=`.

Both are observers of the host's loop (run.py). Rows of the log go in, and text comes out.
"""

import math
import time

from torch import Tensor

from ..method.outer_loop import Limits
from ..method.stop import limits_of
from .options import Options
from .result import Result
from .run import Observer

REFRESH_SECONDS = 0.1
_LONGEST_BAR = 10**12


def displays_for(options: Options, limits: Limits) -> list[Observer]:
    displays: list[Observer] = [_Table(int(options.verbose))] if options.verbose else []
    if options.progress:
        total = min([limits.max_iterations, *limits_of(limits.stop, "iterations")])
        seconds = REFRESH_SECONDS if options.progress is True else options.progress
        displays.append(_Bar(total if total < _LONGEST_BAR else None, seconds))
    return displays


class _Table(Observer):
    def __init__(self, interval: int) -> None:
        self._interval = interval
        print(f"{'iteration':>9} {'cost':>17} {'gradient norm':>14} {'step size':>10}")

    def seconds_left(self) -> float:
        return REFRESH_SECONDS

    def show(self, first_iteration: int, rows: Tensor) -> None:
        skipped = -first_iteration % self._interval
        for i, row in enumerate(rows[skipped :: self._interval].tolist()):
            iteration, (cost, norm, step) = first_iteration + skipped + i * self._interval, row
            print(f"{iteration:9d} {cost:17.9e} {norm:14.3e} {step:10.3e}", flush=True)

    def close(self, result: Result | None) -> None:
        if result:
            print(result)


class _Bar(Observer):
    def __init__(self, total: int | None, seconds: float) -> None:
        from tqdm.auto import tqdm  # here, since it takes time to import

        self._seconds = seconds
        self._bar = tqdm(total=total, unit=" steps", mininterval=seconds, miniters=1)
        self._news: tuple[int, Tensor] | None = None

    def seconds_left(self) -> float:
        return self._seconds

    def show(self, first_iteration: int, rows: Tensor) -> None:
        if rows.shape[0]:
            self._news = first_iteration, rows
        # Short steps bring news far more often than the bar is drawn.
        if time.time() - self._bar.last_print_t >= self._seconds:
            self._update()

    def _update(self) -> None:
        if self._news:
            first_iteration, rows = self._news
            cost, norm, _ = rows[-1].tolist()
            gradient = "" if math.isnan(norm) else f", gradient norm {norm:.2e}"
            self._bar.set_postfix_str(f"cost {cost:.6g}{gradient}", refresh=False)
            self._bar.update(first_iteration + len(rows) - 1 - self._bar.n)

    def close(self, result: Result | None) -> None:
        self._update()
        if result:
            self._bar.total = self._bar.n  # a solve that ends early is still complete
            self._bar.set_description_str(result.status.name, refresh=False)
        self._bar.close()
