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
_SECONDS_TO_CLEAN_UP = 2


def _die_with_parent() -> None:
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


def kill(process: subprocess.Popen[bytes]) -> None:
    """With all that it has started, such as compilers."""
    with suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)


def exit_on_sigterm() -> None:
    """So that `finally` clauses run."""
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))


def stop(process: subprocess.Popen[bytes]) -> None:
    """Only a kill is sure to stop a process that waits for a kernel."""
    process.terminate()  # First, so that one which has workers can stop them.
    with suppress(subprocess.TimeoutExpired):
        process.wait(_SECONDS_TO_CLEAN_UP)
    kill(process)
    process.wait()


if __name__ == "__main__":  # Popen's preexec_fn could deadlock in a parent that has threads.
    _die_with_parent()
    os.execvp(sys.argv[1], sys.argv[1:])
