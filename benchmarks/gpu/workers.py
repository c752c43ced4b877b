"""Runs test files in many processes side by side, and replaces each that crashes or hangs.

Tests begin in the order of the files. pytest-xdist would do less: it may be absent, and it goes on
using a process whose device is spoiled.
"""

import argparse
import itertools
import shlex
import subprocess
import sys
import time
from pathlib import Path

from . import processes
from .outcomes import PASSED, UNCHECKED, UNFINISHED, WAITING, Entry, Outcomes

_SECONDS_BETWEEN_LOOKS = 0.1
# Whatever plugins are installed stay out, and the workers do not fight over cores.
_ENVIRONMENT = {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "OMP_NUM_THREADS": "1"}


def _run(options: argparse.Namespace, running: dict[str, subprocess.Popen[bytes]]) -> bool:
    """Whether all tests passed. `running` holds the workers of the moment, by name."""
    outcomes, numbers = Outcomes(options.folder), itertools.count(1)

    def start() -> None:
        name = f"worker-{next(numbers)}.txt"
        command = _command(options, name)
        running[name] = processes.start(command, options.folder / name, **_ENVIRONMENT)

    for _ in range(options.workers):
        start()
    while running:
        time.sleep(_SECONDS_BETWEEN_LOOKS)
        # In this order, so that the entries hold all that an ended worker has written.
        statuses = {name: process.poll() for name, process in running.items()}
        entries = outcomes.latest()
        for name, status in statuses.items():
            own = [e for e in entries if e.worker == name and "::" in e.test]
            current = next((e for e in own if e.outcome in (UNFINISHED, UNCHECKED)), None)
            if status is None and not (current and time.time() - current.time > options.patience):
                continue
            processes.stop(running.pop(name))
            if current:
                outcomes.record(current.test, *_verdict(current, status), name)
            # One that took no test could not even begin, and nor would the next.
            if own and any(entry.outcome == WAITING for entry in entries):
                start()
            elif status and not own:
                outcomes.record("pytest itself", "failed", f"Its status was {status}.", name)
    return outcomes.succeeded()


def _command(options: argparse.Namespace, name: str) -> list[str]:
    flags = ["-p", f"{__package__}.worker", "-p", "no:cacheprovider", "-v", "--tb=short"]
    flags += [f"--outcomes={options.folder}", f"--worker-name={name}", f"--sample={options.sample}"]
    flags += ["--color=no", *["--sanitized"] * bool(options.under)]
    return [*options.under, sys.executable, "-m", "pytest", *map(str, options.files), *flags]


def _verdict(entry: Entry, status: int | None) -> tuple[str, str]:
    """On the test that a worker had in hand when it ended, or was stopped."""
    if status is None:
        return "hung", f"It was stopped after {time.time() - entry.time:.0f} s."
    if entry.outcome == UNFINISHED:
        return "crashed", f"Its process ended with status {status}."
    return ("failed", f"The sanitizer ended with status {status}.") if status else (PASSED, "")


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu.workers", description=__doc__)
    parser.add_argument("folder", type=Path, help="a new one, for the outcomes and the logs")
    parser.add_argument("files", type=Path, nargs="+")
    parser.add_argument("--workers", type=int, default=1)
    parser.add_argument("--patience", type=float, default=120, help="seconds for any one test")
    parser.add_argument("--sample", type=int, default=0, help="run only so many, evenly spread")
    parser.add_argument(
        "--under",
        type=shlex.split,
        default=[],
        help="a sanitizer's command. Its exit status judges a test, so each gets its own process",
    )
    options = parser.parse_args()
    options.folder = options.folder.absolute()
    options.folder.mkdir(parents=True, exist_ok=True)
    running: dict[str, subprocess.Popen[bytes]] = {}
    processes.exit_on_sigterm()
    try:
        succeeded = _run(options, running)
    finally:
        for process in running.values():  # A sanitizer's child would not die with us.
            processes.kill(process)
    print(*Outcomes(options.folder).summary(), sep="\n")
    return 0 if succeeded else 1


if __name__ == "__main__":
    raise SystemExit(main())
