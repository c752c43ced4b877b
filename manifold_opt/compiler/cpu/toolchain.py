"""Builds C source into a shared library, or takes that from the cache, and loads it."""

import _ctypes
import contextlib
import ctypes
import functools
import os
import platform
import shlex
import shutil
import signal
import subprocess
import tempfile
import weakref
from pathlib import Path
from typing import Any

from .. import cache
from ..loops.target import Target

# Never -ffast-math: it breaks tests for NaN, and flushes subnormals in the whole process.
# The kernels are vectorised and unrolled already, so -O1 runs as fast and builds sooner.
_FLAGS = (
    *("-O1", "-fexpensive-optimizations", "-fopenmp-simd"),
    *("-fno-math-errno", "-fno-trapping-math", "-fwrapv", "-fno-strict-aliasing"),
    *("-shared", "-fPIC", "-pipe", "-w"),
)
_NAME_ONE = "Install gcc or clang, or name one in the environment variable CC."


class ToolchainError(Exception):
    """The message is a sentence for the user."""


@functools.cache
def header(name: str) -> str:
    return Path(__file__).with_name(name).read_text(encoding="ascii")


class Library:
    """The functions of `source`, such as those of machine.h. They are unloaded with this object."""

    def __init__(self, source: str, target: Target) -> None:
        self._flags = (
            *_FLAGS,
            f"-ffp-contract={'on' if target.fixes_rounding else 'fast'}",
            *target.flags,
        )
        self.cache_trouble: str | None = None
        self.was_compiled = False
        if os.name != "posix":
            raise ToolchainError("The native back end needs Linux or macOS. On Windows, use WSL.")
        try:
            loaded = self._fetch_or_build(source)
        except (OSError, ValueError) as error:
            raise ToolchainError(
                f"No library could be built and loaded ({error}). Check CC, and that TMPDIR names "
                "a folder with room, in which programs may run."
            ) from error
        weakref.finalize(self, _ctypes.dlclose, loaded._handle).atexit = False
        self._loaded = loaded

    def function(self, name: str, *argument_types: type) -> Any:
        """One that returns an int64. It releases the GIL, so threads solve side by side."""
        function = self._loaded[name]  # indexing makes no reference cycle
        function.restype = ctypes.c_int64
        if argument_types:
            function.argtypes = argument_types
        return function

    @functools.cached_property
    def advance(self) -> Any:
        return self.function("advance", ctypes.c_void_p, ctypes.c_int64)

    @functools.cached_property
    def advance_batch(self) -> Any:
        return self.function("advance_batch", ctypes.c_void_p, ctypes.c_void_p)

    def _fetch_or_build(self, source: str) -> ctypes.CDLL:
        cc = shlex.split(os.environ.get("CC", "").strip() or "cc")
        command = [*cc, *self._flags]
        # The source holds all that this package and torch contribute, and the flags name the CPU.
        system = platform.system(), platform.machine(), platform.libc_ver()
        program, compiler = repr((system, command[1:], source)), _identity(command[0])
        try:
            if binary := cache.fetch(program, compiler):
                return _load(binary)
        except cache.CacheError as error:
            self.cache_trouble = str(error)
        binary, self.was_compiled = _compile(command, source), True
        loaded = _load(binary)  # first, so that the cache holds only what loads
        try:
            cache.store(program, compiler or command[0], binary)
        except cache.CacheError as error:
            self.cache_trouble = str(error)
        return loaded


def _identity(compiler: str) -> str | None:
    """Changes when the compiler is replaced, and is found without running it."""
    if (found := shutil.which(compiler)) is None:
        return None
    path = Path(found).resolve()
    return repr((path, path.stat().st_size, path.stat().st_mtime_ns))


def _compile(command: list[str], source: str) -> bytes:
    if shutil.which(command[0]) is None:
        raise ToolchainError(f"The C compiler {command[0]!r} cannot be found. {_NAME_ONE}")
    with tempfile.TemporaryDirectory() as scratch:
        built = Path(scratch) / "library.so"
        with subprocess.Popen(
            [*command, "-x", "c", "-", "-o", str(built), "-lm"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            process_group=0,
        ) as process:
            try:
                output, _ = process.communicate(source.encode())
            except BaseException:
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)  # the compiler has children of its own
                raise
        cache.counters["compilations"] += 1
        if process.returncode != 0 or not built.exists():
            raise ToolchainError(
                f"The C compiler {command[0]!r} failed with status {process.returncode}: "
                f"{output.decode(errors='replace').strip()[:500]!r}. {_NAME_ONE}"
            )
        return built.read_bytes()


def _load(binary: bytes) -> ctypes.CDLL:
    """From a private copy, which nobody can change or cut short while it is mapped."""
    with tempfile.NamedTemporaryFile(prefix="manifold_opt_", suffix=".so") as file:
        file.write(binary)
        file.flush()
        return ctypes.CDLL(file.name)
