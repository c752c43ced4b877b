"""NVRTC for the emulated card: the real one judges the source, but the image holds the source.

`install` patches cuda.bindings.nvrtc, and driver.py reads images with `source_of`.
"""

import ctypes
import functools
import os
from pathlib import Path

import cuda.bindings

from .state import SANITIZER, card, require

MAGIC = b"emulated cubin\n"
SKIPS_REAL = os.environ.get("EMULATOR_SKIP_NVRTC", "0") != "0"
# Caches of machine code are keyed by NVRTC's version. No real one has such a minor version, so
# they keep emulated images apart, and those that NVRTC never saw apart again.
MINOR_OFFSET = 2000 if SKIPS_REAL else 1000


def source_of(image):
    require(image.startswith(MAGIC), "the image does not come from the emulator's NVRTC")
    source, terminator, _ = image.removeprefix(MAGIC).partition(b"\0")
    require(terminator, "the image is cut short")
    return source.decode()


def install(module):
    # cuda-bindings 12 in a folder of its own would overlook the NVRTC beside it, and use 13.
    for library in Path(module.__file__).parents[2].glob("nvidia/cuda_nvrtc/lib/libnvrtc.so.12"):
        if cuda.bindings.__version__.startswith("12"):
            ctypes.CDLL(library, ctypes.RTLD_GLOBAL)
    emulated = _Nvrtc(module)
    for name in dir(emulated):
        if name.startswith("nvrtc"):
            setattr(module, name, getattr(emulated, name))


@functools.cache
def _load_builtins():
    """A sanitizer's dlopen forgets its caller's search path, so NVRTC would not find these."""
    lines = Path("/proc/self/maps").read_text().splitlines()
    for folder in {Path(line.split(maxsplit=5)[5]).parent for line in lines if "libnvrtc" in line}:
        for library in folder.glob("libnvrtc-builtins.so.*"):
            ctypes.CDLL(library)


class _Nvrtc:
    def __init__(self, module):
        self._real, self._results = dict(vars(module)), module.nvrtcResult
        self._ok = self._results.NVRTC_SUCCESS
        self._sources, self._images = {}, {}

    def nvrtcVersion(self):
        status, major, minor = self._real["nvrtcVersion"]()
        return status, major, minor + MINOR_OFFSET

    def nvrtcCreateProgram(self, source, *rest):
        status, program = self._real["nvrtcCreateProgram"](source, *rest)
        self._sources[int(program)] = bytes(source)
        return status, program

    def nvrtcCompileProgram(self, program, count, options):
        card.compilations += 1
        if card.nvrtc_fails:
            return (self._results.NVRTC_ERROR_COMPILATION,)
        if not SKIPS_REAL:
            if SANITIZER:
                _load_builtins()
            (status,) = self._real["nvrtcCompileProgram"](program, count, options)
            if status != self._ok:
                return (status,)
        # As with the real one, a virtual architecture gives no machine code.
        is_real = any(b"=sm_" in option for option in options[:count])
        self._images[int(program)] = MAGIC + self._sources[int(program)] + b"\0" if is_real else b""
        return (self._ok,)

    def nvrtcGetCUBINSize(self, program):
        return self._ok, len(self._images.get(int(program), b""))

    def nvrtcGetCUBIN(self, program, buffer):
        image = self._images.get(int(program), b"")
        require(len(buffer) >= len(image), "the buffer is too small for the image")
        if isinstance(buffer, bytes):  # cuda-bindings writes into these too
            ctypes.memmove(buffer, image, len(image))
        else:
            memoryview(buffer)[: len(image)] = image
        return (self._ok,)

    def nvrtcDestroyProgram(self, program):
        self._sources.pop(int(program), None)
        self._images.pop(int(program), None)
        return self._real["nvrtcDestroyProgram"](program)
