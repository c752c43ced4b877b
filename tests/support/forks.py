"""New processes that start with torch imported, which spares each about three seconds.

A script comes in, and a running process goes out. It is forked from a server that has imported
torch and run nothing, so manifold_opt is imported anew, under the process's own environment.

All such processes share one hash seed, and end without finalising the interpreter. Where that
matters, or a variable must be set before torch loads, use `run_python` from problems.py.
"""

import multiprocessing
import os
import sys
import tempfile
import textwrap
from pathlib import Path

from .problems import ROOT

_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(["torch"])


class Fork:
    """Runs `script` as `python -c` would. Leaving the `with` block kills what is still running."""

    def __init__(self, script, **variables):
        environment = os.environ | {name: str(value) for name, value in variables.items()}
        self._folder = tempfile.TemporaryDirectory()
        arguments = textwrap.dedent(script), environment, self._folder.name
        self._process = _CONTEXT.Process(target=_run, args=arguments)
        self._process.start()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._process.kill()
        self._process.join()
        self._folder.cleanup()

    def wait(self):
        """Gives the exit status, what was printed, and the errors."""
        self._process.join(300)
        printed, errors = (Path(self._folder.name, name).read_text() for name in "12")
        assert self._process.exitcode is not None, f"It did not end.\n{errors}"
        return self._process.exitcode, printed.strip(), errors

    def output(self):
        status, printed, errors = self.wait()
        assert status == 0, errors
        return printed


def run_in_fork(script, **variables):
    """Run `script` in a new process, and give what it printed."""
    with Fork(script, **variables) as process:
        return process.output()


def _run(script, environment, folder):
    for descriptor in (1, 2):
        with open(f"{folder}/{descriptor}", "w") as file:
            os.dup2(file.fileno(), descriptor)
    os.chdir(ROOT)
    os.environ.clear()
    os.environ.update(environment)
    assert "manifold_opt" not in sys.modules
    exec(script, {"__name__": "__main__"})
