"""`python -m benchmarks.least_squares`: sparse least squares beside GTSAM, on one core.

Both sides get the same cost and start, and run at their defaults. They take turns, and each time is
a median. Pose graphs start from the chordal initialisation, with the first pose fixed.
"""

import argparse
import json
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import geometric_mean
from typing import Any

from .. import machine
from ..files import write_whole

GRAPHS = ["smallGrid3D", "CSAIL", "intel", "sphere2500"]
SOLVES = [*GRAPHS, "w10000", "outliers", "kitti-26", "kitti-77"]
OTHERS = ["marginal-last", "marginal-all", "backward", "first-answer", "chain-10k", "chain-100k"]


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.least_squares", description=__doc__)
    add = parser.add_argument
    add("rows", nargs="*", help=f"g2o files, or any of {', '.join(SOLVES + OTHERS)} (default: all)")
    add("--graph", type=Path, help="in space, to replace sphere2500 in the rows that build on it")
    add("--isotropic", action="store_true", help="weigh edges as SE-Sync does, not as the file")
    add("--repeats", type=int, default=5)
    add("--clock", choices=machine.CLOCKS, default="wall", help="cpu suits a busy machine")
    add("--json", type=Path, help="where to write the figures")
    options = parser.parse_intermixed_args()
    for name in options.rows:
        if name not in SOLVES + OTHERS and not Path(name).is_file():
            parser.error(f"{name} is neither a row nor a file")
    if options.repeats < 1:
        parser.error("--repeats must be at least 1")
    return options


def measured(name: str, options: argparse.Namespace) -> dict[str, Any]:
    from ..workloads.base import data_file
    from . import measure, problems, with_gtsam

    timer = measure.Timer(machine.CLOCKS[options.clock], options.repeats)
    poses = partial(problems.poses, isotropic=options.isotropic)

    def base() -> problems.Problem:
        return poses(options.graph or data_file("g2o/sphere2500.g2o"))

    solving = partial(measure.solving, timer=timer)
    rows: dict[str, Callable[[], measure.Row]] = {
        **dict.fromkeys(GRAPHS, lambda: solving(poses(data_file(f"g2o/{name}.g2o")))),
        "w10000": lambda: solving(with_gtsam.w10000(options.isotropic)),
        "outliers": lambda: solving(problems.with_outliers(base())),
        "kitti-26": lambda: solving(with_gtsam.kitti("", "_large")),
        "kitti-77": lambda: solving(with_gtsam.kitti("00s", "00s")),
        "marginal-last": lambda: measure.marginals(base(), timer, only_last=True),
        "marginal-all": lambda: measure.marginals(base(), timer, only_last=False),
        "backward": lambda: measure.backward(base(), timer),
        "first-answer": lambda: measure.first_answer(base(), timer),
        "chain-10k": lambda: measure.scaling(10_000, timer),
        "chain-100k": lambda: measure.scaling(100_000, timer),
    }
    return rows[name]() if name in rows else solving(poses(Path(name)))


def main() -> None:
    options, figures, tables = parse(), {}, {}
    machine.pin(1)
    from tabulate import tabulate

    from ..workloads.base import MissingData

    for name in options.rows or SOLVES + OTHERS:
        try:
            figures[name] = row = measured(name, options)
        except MissingData as error:
            print(f"Skipped {name}: {error}")
            continue
        print(f"{name}: {row}", file=sys.stderr)
        tables.setdefault(tuple(row), []).append({"": Path(name).name, **row})
        if options.json:
            write_whole(options.json, json.dumps({"machine": machine.describe("cpu"), **figures}))
    for table in tables.values():
        print("\n" + tabulate(table, "keys", "github", floatfmt=".3g"))
    if solves := [row for row in figures.values() if "speed-up to it" in row]:
        default, early = (
            geometric_mean(row[key] for row in solves) for key in ("speed-up", "speed-up to it")
        )
        print(f"\nGeometric mean: {default:.2f}× at the defaults, {early:.2f}× to GTSAM's cost.")


if __name__ == "__main__":
    main()
