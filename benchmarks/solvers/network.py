"""L-BFGS and Levenberg-Marquardt on swish-net, against SciPy and optimistix."""

from argparse import Namespace
from statistics import median

import manifold_opt as mo

from . import ours, problems, with_optimistix, with_scipy
from .tables import counts, ratios, table
from .timing import Row, measure


def run(o: Namespace) -> list[Row]:
    entrants = {
        "mo lbfgs": ours.compiled(o, mo.lbfgs),
        "mo lbfgs memory=50": ours.compiled(o, mo.lbfgs, memory=50),
        "mo levenberg_marquardt": ours.least_squares(o),
        "mo levenberg_marquardt dense": ours.least_squares(o, dense=True),
        "mo trust_regions": ours.compiled(o, mo.trust_regions),
        **with_scipy.entrants(o.max_iterations),
        **with_optimistix.entrants(o.max_iterations),
    }
    return measure(problems.swish_net(o), entrants, o.repeats)


def report(rows: list[Row]) -> str:
    title = "A small network: means over the starts, each to the same gradient norm"
    columns = counts("iterations", "evaluations", "products")
    lines = [table(title, rows, columns | {"cost": lambda row: f"{row.excess:.1e}"})]
    for peer in ("scipy", "optimistix"):
        right = [row for row in rows if row.contestant.startswith(peer) and not row.fault]
        if right:
            best = min(right, key=lambda row: median(row.seconds)).contestant
            lines += ["", f"The best of {peer} is {best.removeprefix(peer).strip()}"]
            lines += [ratios(rows, best, r.contestant) for r in rows if r.contestant[:3] == "mo "]
    return "\n".join(lines)
