"""The solvers without derivatives, which stop by their own tests."""

import math
from argparse import Namespace
from dataclasses import replace

import manifold_opt as mo

from .. import workloads
from . import ours
from .tables import counts, table
from .timing import Row, measure


def run(o: Namespace) -> list[Row]:
    entrants = {
        "nelder_mead": ours.compiled(o, mo.nelder_mead, min_gradient_norm=None),
        "particle_swarm": ours.swarm(o, min_gradient_norm=None, **_few_particles(o)),
    }
    rows = []
    for size in (2,) if o.quick else (5, 20):
        w = replace(workloads.rayleigh(size, o.seed), tolerance=math.inf)
        rows += measure(w, entrants, o.repeats)
    return rows


def report(rows: list[Row]) -> str:
    title = "Without derivatives, compiled: an answer is right if its cost has nine digits"
    columns = counts("iterations", "evaluations")
    return table(title, rows, columns | {"cost − optimum": lambda row: f"{row.excess:.1e}"})


def _few_particles(o: Namespace) -> dict[str, int]:
    return {"population_size": 4} if o.quick else {}
