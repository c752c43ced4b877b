"""Times any contestants on one workload, interleaved, and checks every answer."""

import math
import sys
import traceback
from collections.abc import Callable
from dataclasses import dataclass, field
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np
import torch

from ..repeated import SAMPLE_SECONDS, _seconds
from ..workloads import Workload


class Answer(NamedTuple):
    """A finished solve, in the contestant's own types. What it does not count is None."""

    point: Any
    iterations: Any = None
    evaluations: Any = None
    products: Any = None  # With a Hessian or a Jacobian.
    ending: Any = None  # Its own word on why it stopped.


Solve = Callable[[int], Answer]  # Takes the number of a start.
Entrant = Callable[[Workload], Solve]


@dataclass
class Row:
    """One contestant on one workload. Every figure is for one solve: the mean over the starts."""

    label: str
    contestant: str
    seconds: list[float] = field(default_factory=list)  # One entry a round.
    iterations: float | None = None
    evaluations: float | None = None
    products: float | None = None
    excess: float | None = None  # Of the cost over the optimum.
    fault: str | None = None  # Why the row does not count.


def measure(w: Workload, entrants: dict[str, Entrant], repeats: int) -> list[Row]:
    print(f"Timing {w.label}", file=sys.stderr)
    rows = [Row(w.label, name) for name in entrants]
    running: list[tuple[Row, Solve, int]] = []
    for row in rows:
        try:
            solve = entrants[row.contestant](w)
            solve(0)  # Compiles.
            _sample(w, row, solve, 1)
            running.append((row, solve, math.ceil(SAMPLE_SECONDS / len(w.starts) / row.seconds[0])))
        except Exception as error:  # One broken contestant should not cost the whole run.
            traceback.print_exc()
            row.fault = f"raised {error!r}"
        if row.fault is None:
            row.seconds.clear()  # A wrong row keeps this one time, to show what it spent.

    for _ in range(repeats):
        for row, solve, loops in running:
            if row.fault is None:
                _sample(w, row, solve, loops)
    return rows


def _sample(w: Workload, row: Row, solve: Solve, loops: int) -> None:
    answers: list[Answer] = []

    def solve_all() -> None:
        answers[:] = map(solve, range(len(w.starts)))

    row.seconds.append(_seconds(w, solve_all, loops) / len(answers))
    for name in ("iterations", "evaluations", "products"):
        if getattr(answers[0], name) is not None:
            setattr(row, name, fmean(int(getattr(answer, name)) for answer in answers))
    points = [torch.tensor(np.asarray(answer.point)) for answer in answers]
    row.excess = fmean(w.cost(point, *w.args).item() - w.optimum for point in points)
    faults = [(w.fault(x), answer.ending) for x, answer in zip(points, answers, strict=True)]
    if wrong := [f"{fault} ({ending})" if ending else fault for fault, ending in faults if fault]:
        share = f"{len(wrong)} of {len(answers)} starts: " if len(answers) > 1 else ""
        row.fault = share + wrong[0]
