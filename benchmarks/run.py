"""One whole run of the benchmark."""

import json
import sys
from argparse import Namespace
from dataclasses import asdict

from . import first_answer, machine, repeated, report
from .contestants import CONTESTANTS
from .selection import select_contestants, select_workloads


def run(options: Namespace) -> int:
    """Print the tables. The exit status is 1 if anyone raised, or an answer of ours was wrong."""
    skipped: list[str] = []
    names = select_contestants(options, skipped)
    selected = select_workloads(options, skipped)
    for reason in skipped:
        print(f"Skipped {reason}")

    timings: list[repeated.Timing] = []
    firsts: list[first_answer.FirstAnswer] = []
    limit = options.max_iterations
    for recipe, w in selected:
        print(f"Timing {w.label}", file=sys.stderr)
        if options.repeats:
            timings += repeated.measure(w, names, options.repeats, limit)
        if options.first_repeats:
            firsts += first_answer.measure(recipe, w, names, options.first_repeats, limit)

    description, speed_ups = machine.describe(), report.speed_ups(timings)
    print(f"\n{description['processor']}, threads: {options.threads}, seed: {options.seed}")
    print(", ".join(f"{name} {version}" for name, version in description["versions"].items()))
    if timings:
        print(report.repeated_table(timings))
    if speed_ups:
        print(report.speed_up_table(speed_ups))
    if firsts:
        print(report.first_answer_table(firsts))

    if options.json:
        figures = {
            "machine": description,
            "options": vars(options),
            "skipped": skipped,
            "repeated": [asdict(row) for row in timings],
            "speed_ups": speed_ups,
            "first_answers": [asdict(row) for row in firsts],
        }
        options.json.parent.mkdir(parents=True, exist_ok=True)
        options.json.write_text(json.dumps(figures, indent=2, default=str) + "\n")

    faults = [(r.contestant, r.fault) for rows in (timings, firsts) for r in rows if r.fault]
    return int(any(CONTESTANTS[name].ours or why.startswith("raised") for name, why in faults))
