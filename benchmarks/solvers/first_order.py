"""Conjugate gradients and gradient descent against pymanopt's."""

from argparse import Namespace
from dataclasses import replace

from pymanopt.optimizers import ConjugateGradient, SteepestDescent

import manifold_opt as mo

from . import ours, problems, with_pymanopt
from .tables import counts, ratios, table
from .timing import Entrant, Row, measure

PAIRS = {"conjugate_gradient": ConjugateGradient, "gradient_descent": SteepestDescent}
# The first is for ratios. At the second a line search on the cost alone meets roundoff.
LOOSE, TIGHT = 1e-4, 1e-6


def run(o: Namespace) -> list[Row]:
    entrants: dict[str, Entrant] = {}
    for name, peer in PAIRS.items():
        entrants[f"mo {name}"] = ours.compiled(o, getattr(mo, name))
        entrants[f"mo-plain {name}"] = ours.plain(o, getattr(mo, name))
        entrants[f"pymanopt {peer.__name__}"] = with_pymanopt.autodiff(peer, o.max_iterations)
    rows = []
    for tolerance in (LOOSE, TIGHT):
        for w in problems.eigenproblems(o):
            label, slack = f"{w.label} to {tolerance:.0e}", w.slack * tolerance / w.tolerance
            rows += measure(
                replace(w, label=label, tolerance=tolerance, slack=slack), entrants, o.repeats
            )
    return rows


def report(rows: list[Row]) -> str:
    loose = [row for row in rows if row.label.endswith(f"{LOOSE:.0e}")]
    lines = [
        ratios(loose, f"pymanopt {peer.__name__}", f"{call} {name}")
        for name, peer in PAIRS.items()
        for call in ("mo", "mo-plain")
    ]
    title = "First-order solvers: mo is a mo.compile'd call, and mo-plain a repeated plain one"
    return "\n".join([table(title, rows, counts("iterations", "evaluations")), "", *lines])
