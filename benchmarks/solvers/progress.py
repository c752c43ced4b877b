"""What `progress=True` costs a compiled solve, with the bar on standard error."""

import math
from argparse import Namespace
from typing import Any

import manifold_opt as mo

from .. import workloads
from ..repeated import _seconds
from ..workloads import Workload
from . import ours, problems
from .tables import counts, ratios, table
from .timing import Row, measure

SECONDS = 1.5
TRIAL_STEPS = 10_000


def run(o: Namespace) -> list[Row]:
    """Many short steps, of which the bar must keep count, and then a few long ones."""

    def on_and_off(w: Workload, solver: ours.Solver, **choices: Any) -> list[Row]:
        entrants = {
            f"progress={shown}": ours.compiled(o, solver, progress=shown, **choices)
            for shown in (False, True)
        }
        off, on = measure(w, entrants, o.repeats)
        if not (on.fault or off.fault) and on.iterations != off.iterations:
            on.fault = "the bar changed the number of steps"
        return [off, on]

    w = problems.by_progress(problems.eigenproblems(o)[0], 1e-3)
    choices = {"learning_rate": 0.05 if o.quick else 0.01, "min_gradient_norm": 0.0}
    steps = o.max_iterations if o.quick else _steps_to_fill(o, w, choices)
    large = workloads.eigenspace(*((6, 2) if o.quick else (2000, 16)), seed=o.seed)
    return on_and_off(w, mo.adam, max_iterations=steps, **choices) + on_and_off(
        large, mo.trust_regions
    )


def report(rows: list[Row]) -> str:
    title = "The progress bar: adam on rayleigh, and trust_regions on eigenspace"
    ratio = ratios(rows, "progress=True", "progress=False")
    return "\n".join([table(title, rows, counts("iterations")), "", ratio])


def _steps_to_fill(o: Namespace, w: Workload, choices: dict[str, Any]) -> int:
    solve = ours.compiled(o, mo.adam, max_iterations=TRIAL_STEPS, **choices)(w)
    quickest = min(_seconds(w, lambda: solve(0), 1) for _ in range(5))
    return math.ceil(TRIAL_STEPS * SECONDS / quickest)
