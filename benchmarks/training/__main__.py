"""Time and memory of a training step through `mo.fit`, beside torch.optim with geoopt."""

import argparse
import json
import sys
import tempfile
from pathlib import Path
from statistics import median
from typing import Any

from .. import machine
from ..networks.__main__ import ChildFailed, Figures, in_child
from ..report import _digits, _megabytes, _spread, titled_table
from . import ROWS

SIDES = "ours", "peer"


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog=f"python -m {__package__}", description=__doc__)
    add = parser.add_argument
    add("--rows", nargs="+", choices=ROWS, default=list(ROWS))
    add("--repeats", type=int, default=5, help="turns of each side")
    add("--speed-only", action="store_true", help="leave out the first call and the memory")
    add("--clock", choices=("wall", "cpu"), default="wall", help="cpu suits a busy machine")
    add("--tiny", action="store_true", help="small models, to test the benchmark itself")
    add("--json", type=Path, help="write every figure to this file too")
    options = parser.parse_args()
    if options.repeats < 1:
        parser.error("--repeats must be at least 1")
    return options


def measure(row: str, options: argparse.Namespace) -> Figures:
    with tempfile.TemporaryDirectory() as folder:

        def call(function: str, **more: Any) -> Figures:
            job = {"row": row, "tiny": options.tiny, "clock": options.clock} | more
            return in_child(f".training.measure.{function}", Path(folder), {}, **job)

        alone = {} if options.speed_only else {side: call("alone", side=side) for side in SIDES}
        return {"alone": alone, "turns": call("in_turns", repeats=options.repeats)}


def speed_table(rows: dict[str, Figures]) -> str:
    lines = []
    for name, row in rows.items():
        ours, peer = (row["turns"][side] for side in SIDES)
        steps = median(ours["steps"]), median(peer["steps"])
        lines.append(
            [
                name,
                peer["backend"],
                *(_digits(1e3 * seconds) for seconds in steps),
                _spread(ours["steps"]),
                f"{steps[1] / steps[0]:.2f}×",
                f"{row['turns']['before']:.4g} → {ours['after']:.4g}, {peer['after']:.4g}",
                ours["backend"],
                row["turns"]["fault"] or "right",
            ]
        )
    headers = ["row", "peer", "ours, ms", "peer, ms", "our spread", "speed-up", "loss: ours, peer"]
    return titled_table("One more step: medians", [*headers, "back end", "answer"], lines)


def memory_table(rows: dict[str, Figures]) -> str:
    lines = []
    for name, row in rows.items():
        ours, peer = (row["alone"][side] for side in SIDES)
        lines.append(
            [
                name,
                *(_digits(side["first_call"]) for side in (ours, peer)),
                _digits(row["turns"]["ours"]["short_call"]),
                *(_megabytes(side["peak_bytes"]) for side in (ours, peer)),
                f"{ours['peak_bytes'] / peer['peak_bytes']:.2f}×" if peer["peak_bytes"] else None,
                _megabytes(ours["imported_bytes"]),
            ]
        )
    headers = ["row", "first call, s", "peer's, s", "later call, s", "peak MB", "peer's MB"]
    title = (
        "Calls of two steps, the first with an empty cache. The peak is that of a process of one "
        "side alone, with its imports and the C compiler."
    )
    return titled_table(title, [*headers, "÷ peer", "imports and data, MB"], lines)


def main() -> int:
    options = parse()
    machine.pin(1)  # Late for this process, but only its children are timed.
    rows, failures = dict[str, Figures](), dict[str, str]()
    for name in options.rows:
        print(name, file=sys.stderr)
        try:
            rows[name] = measure(name, options)
        except ChildFailed as failure:
            failures[name] = str(failure)
    print(speed_table(rows))
    if not options.speed_only:
        print(memory_table(rows))
    for name, message in failures.items():
        print(f"\n{name} failed: {message}")
    if options.json:
        everything = {"machine": machine.describe("cpu"), "rows": rows, "faults": failures}
        options.json.write_text(json.dumps(everything, indent=1))
    return 1 if failures or any(row["turns"]["fault"] for row in rows.values()) else 0


if __name__ == "__main__":
    raise SystemExit(main())
