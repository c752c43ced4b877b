"""What `scripts/gpu` runs: the GPU tests and the benchmark, against the clock, into a report.

Each stage is a process, since a fault on a card spoils all that its process does afterwards.
"""

import argparse
import json
import os
import re
import signal
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch

from . import machine, report
from .repeated import Timing

ROOT = Path(__file__).parent.parent


class Stage(NamedTuple):
    name: str
    deadline: float  # Seconds from the start of the first stage, so spare time is passed on.
    arguments: Sequence[str]  # For Python.
    summarise: Callable[[str], list[str]]  # From what it printed.


def plan(folder: Path, device: str) -> list[Stage]:
    threads = min(8, len(os.sched_getaffinity(0)))  # Inductor compiles on those cores too.

    def benchmark(name: str, deadline: float, repeats: int, *flags: str) -> Stage:
        figures = folder / f"{name}.json"
        figures.unlink(missing_ok=True)
        arguments = ["-m", "benchmarks", *flags, "--contestants", "mo", "mo-fused", "eager"]
        arguments += [f"--device={device}", f"--threads={threads}", f"--json={figures}"]
        arguments += [f"--repeats={repeats}", "--first-repeats=0"]
        return Stage(name, deadline, arguments, partial(_timings, figures))

    tests = ["-m", "pytest", "tests/test_gpu.py", "-k", "on_card", "-v", "--color=no"]
    eigenspace = ["--workloads=eigenspace", "--eigenspace-sizes"]
    small = ["rayleigh", "brockett", "swish-net"]  # As many as the stage has time for.
    return [
        Stage("tests", 140, [*tests, "--tb=short", "-p", "no:cacheprovider"], outcomes),
        Stage("counts", 165, ["-m", "benchmarks.census", device], _counts),
        benchmark("small", 280, 3, "--workloads", *small, "--starts=1"),
        benchmark("eigenspace-20000", 420, 2, *eigenspace, "20000"),
        benchmark("eigenspace-2000", 455, 3, *eigenspace, "2000"),
    ]


def outcomes(printed: str) -> list[str]:
    """From pytest's line for each test, since a run that crashes prints no summary."""
    tests = re.findall(r"^\S+\.py::(\S+) ?([A-Z]*)", printed, re.MULTILINE)
    tests = [(name, outcome.lower() or "unfinished") for name, outcome in tests]
    totals = Counter(outcome for _, outcome in tests)
    summary = ", ".join(f"{number} {outcome}" for outcome, number in totals.items())
    others = [f"{outcome}: {name}" for name, outcome in tests if outcome != "passed"]
    return [summary or "no test ran", *others]


def _counts(printed: str) -> list[str]:
    return [line for line in printed.splitlines() if "graph launches" in line]


def _timings(figures: Path, printed: str) -> list[str]:
    with suppress(OSError, json.JSONDecodeError):
        rows = [Timing(**row) for row in json.loads(figures.read_text())["repeated"]]
        return report.against_baseline(rows)
    return []


def run(stages: Sequence[Stage], folder: Path, device: str) -> bool:
    """Whether all stages succeeded. The report is whole after each, in case the next hangs."""
    began, description, endings = time.monotonic(), machine.describe(device), []
    folder.mkdir(parents=True, exist_ok=True)
    with (
        open(folder / "report.md", "w", encoding="utf-8") as page,
        open(folder / "log.txt", "w+", encoding="utf-8", errors="replace") as log,
    ):

        def write(heading: str, lines: list[str]) -> None:
            for file in (page, sys.stdout):
                print(heading, "", *(f"- {line}" for line in lines), "", sep="\n", file=file)
                file.flush()

        versions = ", ".join(f"{name} {number}" for name, number in description["versions"].items())
        write(
            "# GPU report", [description["card"] or "no card", description["processor"], versions]
        )
        for stage in stages:
            print(f"\n$ python {' '.join(stage.arguments)}", file=log, flush=True)
            position, started = log.tell(), time.monotonic()
            endings.append(
                _execute(stage.arguments, began + stage.deadline - started, log.fileno())
            )
            log.seek(position)
            heading = f"## {stage.name}: {endings[-1]}, after {time.monotonic() - started:.0f} s"
            write(heading, stage.summarise(log.read()))
    return set(endings) == {"succeeded"}


def _execute(arguments: Sequence[str], seconds: float, output: int) -> str:
    process = subprocess.Popen(
        [sys.executable, "-u", *arguments],
        cwd=ROOT,
        env=os.environ | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"},  # Whatever else is installed.
        stdin=subprocess.DEVNULL,
        stdout=output,
        stderr=output,
        process_group=0,
    )
    try:
        status = process.wait(seconds)
    except subprocess.TimeoutExpired:
        return "ran out of time"
    finally:
        # With its compilers. Nothing gentler stops a process that waits for a graph.
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
    return f"failed with status {status}" if status else "succeeded"


def main() -> int:
    parser = argparse.ArgumentParser(
        prog="scripts/gpu", description="Run the GPU tests and the benchmark in under 8 minutes."
    )
    parser.add_argument("folder", type=Path, help="where to write report.md, the log and figures")
    folder = parser.parse_args().folder.absolute()
    if not torch.cuda.is_available():
        raise SystemExit(f"No GPU: torch {torch.__version__} in {sys.executable} sees none.")
    return 0 if run(plan(folder, "cuda"), folder, "cuda") else 1


if __name__ == "__main__":
    raise SystemExit(main())
