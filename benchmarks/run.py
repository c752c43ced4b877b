"""One whole run of the benchmark."""

import json
import sys
from argparse import Namespace
from collections.abc import Sequence
from dataclasses import asdict

import torch

from . import first_answer, machine, repeated, report
from .contestants import CONTESTANTS
from .files import write_whole
from .selection import select_contestants, select_workloads


def run(options: Namespace) -> int:
    """Print the tables. The exit status is 1 if anyone raised, or we were wrong or stepped down."""
    device = torch.device(options.device)
    if device.type == "cuda" and (device.index or 0) >= torch.cuda.device_count():
        raise SystemExit(f"--device {device}: torch {torch.__version__} sees no such GPU")
    skipped: list[str] = []
    names = select_contestants(options, skipped)
    selected = select_workloads(options, skipped)
    for reason in skipped:
        print(f"Skipped {reason}")

    timings: list[repeated.Timing] = []
    firsts: list[first_answer.FirstAnswer] = []
    description, limit = machine.describe(options.device), options.max_iterations

    def save(unfinished: Sequence[repeated.Timing] = ()) -> None:
        if not options.json:
            return
        figures = {
            "machine": description,
            "options": vars(options),
            "skipped": skipped,
            "repeated": [asdict(row) for row in (*timings, *unfinished)],
            "speed_ups": report.speed_ups(timings),
            "first_answers": [asdict(row) for row in firsts],
        }
        options.json.parent.mkdir(parents=True, exist_ok=True)
        write_whole(options.json, json.dumps(figures, indent=2, default=str) + "\n")

    save()
    for recipe, w in selected:
        print(f"Timing {w.label}", file=sys.stderr)
        if options.repeats:
            timings += repeated.measure(w, names, options.repeats, limit, save)
        if options.first_repeats:
            firsts += first_answer.measure(recipe, w, names, options.first_repeats, limit)
        save()  # A run that is cut short keeps what it has measured.

    hardware = "; ".join(filter(None, (description["card"], description["processor"])))
    print(f"\n{hardware}, threads: {options.threads}, seed: {options.seed}")
    print(", ".join(f"{name} {version}" for name, version in description["versions"].items()))
    if timings:
        print(report.repeated_table(timings))
    for line in report.kernel_against_graph(timings):
        print(line)
    if speed_ups := report.speed_ups(timings):
        print(report.speed_up_table(speed_ups))
    if firsts:
        print(report.first_answer_table(firsts))

    faults = [(r.contestant, r.fault) for rows in (timings, firsts) for r in rows if r.fault]
    failed = any(CONTESTANTS[name].ours or why.startswith("raised") for name, why in faults)
    return int(failed or any(row.slow_paths for row in timings))
