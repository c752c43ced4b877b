"""Which solver? Ours alone, each with its defaults, on the small workloads."""

from argparse import Namespace

import manifold_opt as mo

from ..workloads.thomson import thomson
from . import ours, problems
from .tables import counts, table
from .timing import Row, measure


def run(o: Namespace) -> list[Row]:
    names = ("trust_regions", "adaptive_cubic", "lbfgs", "conjugate_gradient", "gradient_descent")
    entrants = {name: ours.compiled(o, getattr(mo, name)) for name in names}
    entrants["gradient_descent barzilai_borwein"] = ours.compiled(
        o, mo.gradient_descent, step_rule="barzilai_borwein"
    )
    rows = []
    for w in (*problems.eigenproblems(o), thomson(5 if o.quick else 50, o.seed)):
        rows += measure(w, entrants, o.repeats)
    entrants["levenberg_marquardt"] = ours.least_squares(o)
    entrants["levenberg_marquardt dense"] = ours.least_squares(o, dense=True)
    return rows + measure(problems.swish_net(o), entrants, o.repeats)


def report(rows: list[Row]) -> str:
    title = "Our solvers, compiled: to gradient norm 1e-6, and on swish-net 1e-4"
    return table(title, rows, counts("iterations", "evaluations", "products"))
