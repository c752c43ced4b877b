"""Starts scripts/emulate in a new process."""

import os
import subprocess
import sys

import pytest

from ..emulator import EMULATE, why_unavailable
from .problems import ROOT

pytest.importorskip("cuda.bindings")
needs_emulator = pytest.mark.skipif(bool(why_unavailable()), reason=str(why_unavailable()))


def emulate(*arguments, cwd=ROOT, **variables):
    environment = os.environ | {"PYTHON": sys.executable, "EMULATOR_SKIP_NVRTC": "0"} | variables
    command = [EMULATE, *arguments]
    return subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True)


def assert_checks_pass(*arguments, **variables):
    done = emulate("-m", "pytest", "-q", "-p", "no:cacheprovider", *arguments, **variables)
    assert done.returncode == 0, done.stdout + done.stderr
