"""Builds C source into a shared library, and keeps that on disk."""

import ctypes
import hashlib
import os
import platform
import shlex
import subprocess
import tempfile
from pathlib import Path

from ..cache import cache_folder, counters
from .target import host

# Never -ffast-math: it breaks tests for NaN, and flushes subnormals in the whole process.
# The kernels are vectorised and unrolled already, so -O1 runs as fast and builds sooner.
_FLAGS = (
    *("-O1", "-fexpensive-optimizations", "-ffp-contract=fast", "-fopenmp-simd"),
    *("-fno-math-errno", "-fno-trapping-math", "-fwrapv", "-fno-strict-aliasing"),
    *("-shared", "-fPIC", "-pipe", "-w"),
)


class ToolchainError(Exception):
    """The message is a sentence for the user."""


def load_library(source: str) -> ctypes.CDLL:
    command = [*shlex.split(os.environ.get("CC") or "cc"), *_FLAGS, *host().flags]
    identity = repr((platform.system(), platform.machine(), command, source))
    path = cache_folder() / f"{hashlib.sha256(identity.encode()).hexdigest()[:32]}.so"
    try:
        if path.exists():
            counters["disk_hits"] += 1
        else:
            _build(command, source, path)
        return ctypes.CDLL(str(path))
    except OSError as error:
        raise ToolchainError(
            f"The cache in {path.parent} cannot be used ({error}). "
            "Set MANIFOLD_OPT_CACHE to a folder that you can write to."
        ) from error


def _build(command: list[str], source: str, path: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
        built = Path(scratch) / path.name
        try:
            run = subprocess.run(
                [*command, "-x", "c", "-", "-o", str(built), "-lm"],
                input=source,
                capture_output=True,
                text=True,
                errors="replace",
            )
        except OSError as error:
            raise ToolchainError(
                f"The C compiler {command[0]!r} cannot be run ({error.strerror}). "
                "Install gcc or clang, or name one in the environment variable CC."
            ) from error
        counters["compilations"] += 1
        if run.returncode != 0:
            raise ToolchainError(
                f"The C compiler {command[0]!r} failed with status {run.returncode}: "
                f"{run.stderr.strip()[:500]!r}. Name a working gcc or clang in the environment "
                "variable CC."
            )
        built.replace(path)  # atomic, so that another process never loads half a file
