"""Adam against geoopt's, over a fixed number of steps."""

from argparse import Namespace
from statistics import median

import manifold_opt as mo

from ..report import _digits
from . import ours, problems, with_geoopt
from .tables import Column, counts, ratios, table
from .timing import Row, measure

SHARE_LEFT = 1e-2


def run(o: Namespace) -> list[Row]:
    steps, rate = (100, 0.05) if o.quick else (1000, 0.05)
    choices = {"learning_rate": rate, "max_iterations": steps, "min_gradient_norm": 0.0}
    entrants = {
        "mo": ours.compiled(o, mo.adam, **choices),
        "mo-plain": ours.plain(o, mo.adam, **choices),
        "geoopt": with_geoopt.adam(steps, rate),
    }
    rows = []
    for w in problems.eigenproblems(o):
        rows += measure(problems.by_progress(w, SHARE_LEFT), entrants, o.repeats)
    for row in rows:
        if row.fault is None and row.iterations != steps:
            row.fault = f"took {row.iterations:.0f} steps of {steps}"
    return rows


def report(rows: list[Row]) -> str:
    columns: dict[str, Column] = {
        **counts("iterations"),
        "µs/step": lambda row: _digits(1e6 * median(row.seconds) / (row.iterations or 1)),
        "cost − optimum": lambda row: f"{row.excess:.3e}",
    }
    title = f"Adam: an answer is right if it is {1 - SHARE_LEFT:.0%} of the way to the least cost"
    lines = [ratios(rows, "geoopt", call) for call in ("mo", "mo-plain")]
    return "\n".join([table(title, rows, columns), "", *lines])
