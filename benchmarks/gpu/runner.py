"""Runs stages one after another, and keeps report.md up to date while they run.

Each stage is a process, since a fault on a card spoils all that its process does afterwards. It
has a folder of its own, so several commands can add their stages to one report.
"""

import shutil
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

from .. import machine
from ..files import write_whole
from . import processes
from .stages import Stage

_SECONDS_BETWEEN_REPORTS = 1.0


def run(stages: Sequence[Stage], folder: Path, device: str, order: Sequence[str]) -> bool:
    """Whether no stage failed. The report holds each stage in `order` that has ever run there."""
    description = machine.describe(device)
    versions = ", ".join(f"{name} {number}" for name, number in description["versions"].items())
    hardware = f"{description['card'] or 'no card'}; {description['processor']}"
    print(hardware, versions, "", sep="\n", flush=True)

    def publish(stage: Stage, state: str) -> str:
        # Each stage names its card, since the next command may get another.
        lines = [f"## {stage.name}: {state}", "", f"On {hardware}; {versions}.", ""]
        section = "\n".join([*lines, *(f"- {line}" for line in stage.summarise()), ""])
        write_whole(folder / stage.name / "section.md", section)
        paths = (folder / name / "section.md" for name in order)
        sections = [path.read_text(encoding="utf-8") for path in paths if path.exists()]
        write_whole(folder / "report.md", "\n".join(["# GPU report\n", *sections]))
        return section

    deadline, failed = time.monotonic(), False
    for stage in stages:
        _clear(folder / stage.name)
        # Spare time is passed on, but a stage that was slow to die takes none from the next.
        deadline = max(deadline, time.monotonic()) + stage.seconds
        failed |= not _run_stage(stage, folder / stage.name / "log.txt", deadline, publish)
    return not failed


def _clear(own: Path) -> None:
    """Of an earlier run's results, which must not pass for this one's."""
    if (own / "section.md").exists():
        shutil.rmtree(own)
    own.mkdir(parents=True, exist_ok=True)


def _run_stage(
    stage: Stage, log: Path, deadline: float, publish: Callable[[Stage, str], str]
) -> bool:
    if stage.program and not shutil.which(stage.program):
        skipped = stage._replace(summarise=lambda: [f"{stage.program} is not on the PATH"])
        print(publish(skipped, "skipped"), flush=True)
        return True
    began, state = time.monotonic(), "unfinished"
    publish(stage, state)
    process = processes.start([sys.executable, *stage.arguments], log)
    try:
        while process.poll() is None and (left := deadline - time.monotonic()) > 0:
            with suppress(subprocess.TimeoutExpired):
                process.wait(min(left, _SECONDS_BETWEEN_REPORTS))
            publish(stage, state)
        endings = {None: "ran out of time", 0: "succeeded"}
        state = endings.get(process.returncode, f"failed with status {process.returncode}")
    finally:
        processes.stop(process)
        print(publish(stage, f"{state}, after {time.monotonic() - began:.0f} s"), flush=True)
    return state == "succeeded"
