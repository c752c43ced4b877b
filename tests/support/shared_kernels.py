"""Compiles each distinct C kernel once in a run of the tests, and not once in each program.

A program's source comes in, in place of the toolchain's own `_compile`, and its library goes out.
The kernels that are new go into an object file, and so, once, does the code of machine.h. The real
`_compile` then builds the program's table of kernels, and links it with those objects. Each
function has the same text, prelude and flags either way.

conftest.py installs this. The processes that tests start compile whole programs, as users do.
"""

import functools
import re
import subprocess
import tempfile
import uuid
from pathlib import Path
from typing import NamedTuple

from manifold_opt.compiler.cpu import toolchain

_PARAMETERS = "(void **p, const int *sizes)"
_KERNEL = re.compile(rf"(?ms)^static void (kernel\d+){re.escape(_PARAMETERS)}( {{\n.*?\n}}\n)\n")
_TABLE = re.compile(r"(?s)static (const struct [^\n]* kernels\[\])( = {\n.*?\n};)(.*)")
_HIDDEN = '__attribute__((visibility("hidden")))'

compile_whole = toolchain._compile


class _Kernel(NamedTuple):
    symbol: str
    path: str


class SharedKernels:
    def __init__(self):
        self._folder = tempfile.TemporaryDirectory(prefix="manifold_opt_kernels_")
        self._built = {}  # by command and prelude, and then by body
        self._machine = functools.cache(self._object)

    def __call__(self, command, source):
        prelude, *pieces = _KERNEL.split(source)
        names, bodies, rest = pieces[::3], pieces[1::3], pieces[2::3]
        table = _TABLE.fullmatch(rest[-1]) if rest and not any(rest[:-1]) else None
        if command[0] != "cc" or not table:
            return compile_whole(command, source)
        declaration, entries, machine = table.groups()
        try:
            kernels = self._kernels(tuple(command), prelude, bodies)
            runner = f"{prelude}extern {_HIDDEN} {declaration};{machine}"
            objects = [self._machine(tuple(command), runner), *(k.path for k in kernels)]
        except (OSError, subprocess.CalledProcessError):
            return compile_whole(command, source)  # for its own account of the failure
        lines = [
            f"#define {name} {kernel.symbol}\n{_HIDDEN} void {name}{_PARAMETERS};"
            for name, kernel in zip(names, kernels, strict=True)
        ]
        linking = [*command, "-Wl,--gc-sections", *dict.fromkeys(objects)]
        return compile_whole(linking, "\n".join([*lines, f"{_HIDDEN} {declaration}{entries}"]))

    def _kernels(self, command, prelude, bodies):
        built = self._built.setdefault((command, prelude), {})
        if new := {body: f"k{uuid.uuid4().hex}" for body in bodies if body not in built}:
            functions = [f"{_HIDDEN} void {new[body]}{_PARAMETERS}{body}" for body in new]
            path = self._object(command, "".join([prelude, *functions]))
            built |= {body: _Kernel(symbol, path) for body, symbol in new.items()}
        return [built[body] for body in bodies]

    def _object(self, command, source):
        path = str(Path(self._folder.name, f"{uuid.uuid4().hex}.o"))  # threads and forks share it
        flags = ["-ffunction-sections", "-c", "-x", "c", "-", "-o", path]
        subprocess.run([*command, *flags], input=source.encode(), capture_output=True, check=True)
        return path
