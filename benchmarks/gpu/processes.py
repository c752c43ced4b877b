"""Starts and stops the processes of stages and tests, so that none stays behind on the card."""

import ctypes
import os
import signal
import subprocess
import sys
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

ROOT = Path(__file__).parents[2]
_PR_SET_PDEATHSIG = 1


def die_with_parent() -> None:
    """A parent that is killed cannot stop its children, and they would spoil later timings."""
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, int(signal.SIGKILL))


def start(command: Sequence[str], log: Path, **environment: str) -> subprocess.Popen[bytes]:
    with open(log, "w", encoding="utf-8") as output:
        print("$", *command, file=output, flush=True)
        return subprocess.Popen(
            [sys.executable, "-I", "-S", __file__, *command],  # See the end of this file.
            cwd=ROOT,
            env=os.environ | {"PYTHONUNBUFFERED": "1"} | environment,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            process_group=0,
        )


def stop(process: subprocess.Popen[bytes]) -> None:
    """With its compilers. Nothing gentler stops a process that waits for a kernel."""
    with suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    process.wait()


if __name__ == "__main__":  # Popen's preexec_fn could deadlock in a parent that has threads.
    die_with_parent()
    os.execvp(sys.argv[1], sys.argv[1:])
