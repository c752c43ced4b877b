"""Builds the emulator's C++ with g++. Source comes in, and a cached library's path goes out."""

import fcntl
import functools
import hashlib
import importlib.metadata
import importlib.util
import os
import platform
import shutil
import subprocess
from pathlib import Path

from .state import RuleBroken

NATIVE = Path(__file__).with_name("native")


def why_unavailable(sanitizer=None):
    """Why the emulator cannot run with this interpreter, or None if it can."""
    if (platform.system(), platform.machine()) != ("Linux", "x86_64"):
        return "the emulated card needs Linux on x86-64"
    if shutil.which("g++") is None:
        return "the emulated card needs g++"
    if importlib.util.find_spec("torch") is None:
        return "the emulated card needs torch"
    if any((_torch_folder() / f"lib/libtorch_{gpu}.so").exists() for gpu in ("cuda", "hip")):
        return "the emulated card needs a CPU build of torch, and this one is built for GPUs"
    if sanitizer and sanitizer_library(sanitizer) is None:
        return f"g++ lacks the library for -fsanitize={sanitizer}"
    return None


def sanitizer_library(sanitizer):
    """The path of libtsan or libasan, or None if g++ lacks it."""
    return compiler_file(f"lib{sanitizer[0]}san.so")


def compiler_file(name):
    path = _compiler_says(f"-print-file-name={name}")
    return path if os.path.isabs(path) else None


def library(name, source, flags, depends_on=""):
    """`depends_on` is whatever else the result depends on, such as the text of headers."""
    key = "\0".join([source, *flags, depends_on, _compiler_says("--version")])
    path = _cache_folder() / f"{name}-{hashlib.sha256(key.encode()).hexdigest()[:24]}.so"
    if path.exists():
        return path
    with path.with_suffix(".cpp").open("a") as text:  # kept, for sanitizers' line numbers
        fcntl.flock(text, fcntl.LOCK_EX)  # others wait, and then find the library
        if not path.exists():
            text.truncate(0)
            text.write(source)
            text.flush()
            _compile(text.name, flags, path)
    return path


def numbered_copy(path, number):
    """The loader gives each file its own static variables."""
    copy = path.with_suffix(f".{number}.so")
    if not copy.exists():
        partial = copy.with_suffix(f".{os.getpid()}.partial")
        shutil.copy(path, partial)
        partial.replace(copy)
    return copy


def torch_library():
    torch = _torch_folder()
    flags = ["-std=c++20", "-O0", "-w", f"-I{torch}/include", f"-L{torch}/lib"]
    flags += ["-lc10", "-ltorch_cpu"]
    # The headers are pasted in, so that the key has their text and not the checkout's path.
    names = ["torch_device.h", "torch_tensors.h", "torch_ops.cpp"]
    source = "".join((NATIVE / name).read_text() for name in names)
    for name in names:
        source = source.replace(f'#include "{name}"', "")
    return library("torch", source, flags, importlib.metadata.version("torch"))


def _compile(source, flags, path):
    partial = path.with_suffix(".partial")
    done = _run_compiler("-shared", "-fPIC", "-pipe", source, *flags, "-o", partial)
    if done.returncode:
        raise RuleBroken(f"g++ cannot build {source}:\n{done.stderr[:4000]}")
    partial.replace(path)


def _run_compiler(*arguments):
    unsanitized = {name: value for name, value in os.environ.items() if name != "LD_PRELOAD"}
    return subprocess.run(["g++", *arguments], env=unsanitized, capture_output=True, text=True)


@functools.cache
def _compiler_says(flag):
    return _run_compiler(flag).stdout.strip()


def _torch_folder():
    return Path(importlib.util.find_spec("torch").origin).parent


def _cache_folder():
    caches = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    folder = Path(os.environ.get("EMULATOR_CACHE") or caches / "manifold_opt_emulator")
    folder.mkdir(parents=True, exist_ok=True)
    return folder
