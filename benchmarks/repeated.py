"""Times repeated solves, with the contestants interleaved so that drift hits all alike."""

import math
import time
import timeit
import traceback
from dataclasses import dataclass, field
from statistics import fmean
from typing import Any

from .contestants import CONTESTANTS
from .contestants.base import Solve
from .workloads import Workload

# A quick solve is looped for this long. Timed alone, it would measure its rival's use of the cache.
SAMPLE_SECONDS = 0.05


@dataclass
class Timing:
    """One contestant on one workload. Every figure is for one solve: the mean over the starts."""

    name: str
    label: str
    contestant: str
    seconds: list[float] = field(default_factory=list)  # One entry a round.
    iterations: float | None = None
    hessian_products: float | None = None
    fault: str | None = None  # Why the row does not count.


def measure(w: Workload, names: list[str], repeats: int, max_iterations: int) -> list[Timing]:
    rows = [Timing(w.name, w.label, name) for name in names if CONTESTANTS[name].accepts(w)]
    running: list[tuple[Timing, Solve, int]] = []
    for row in rows:
        try:
            solve = CONTESTANTS[row.contestant].load()(w, max_iterations)
            solve(0)  # Compiles.
            began = time.perf_counter()
            solve(0)
            loops = math.ceil(SAMPLE_SECONDS / (time.perf_counter() - began) / len(w.starts))
            running.append((row, solve, loops))
        except Exception as error:  # One broken contestant should not cost the whole run.
            traceback.print_exc()
            row.fault = f"raised {error!r}"

    for _ in range(repeats):
        for row, solve, loops in running:
            if row.fault is None:
                _sample(w, row, solve, loops)
    return rows


def _sample(w: Workload, row: Timing, solve: Solve, loops: int) -> None:
    answers: list[Any] = []

    def solve_all() -> None:
        answers[:] = map(solve, range(len(w.starts)))

    row.seconds.append(timeit.timeit(solve_all, number=loops) / loops / len(answers))
    row.iterations = fmean(int(answer.iterations) for answer in answers)
    row.hessian_products = fmean(int(answer.hessian_products) for answer in answers)
    row.fault = next(filter(None, (w.fault(answer.point) for answer in answers)), None)
