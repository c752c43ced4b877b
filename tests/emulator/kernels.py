"""Runs CUDA C on the CPU. Source comes in from driver.py, and kernels that can be called go out.

g++ builds the source after native/cuda_prelude.h, and native/scheduler.cpp runs its threads.
"""

import ctypes
import functools
import os
import re

from . import build
from .state import SANITIZER, RuleBroken, card, require

MAX_THREADS, MAX_BLOCKS = 1024, 2**31 - 1
MAX_PARAMETER_BYTES = 4096  # the limit that holds on every card and driver
# TSan sees races only between blocks of different slots. More slots cost speed.
SLOTS = 4 if SANITIZER == "thread" else 2

_COMMENT = re.compile(r"//[^\n]*|/\*.*?\*/", re.DOTALL)
_KERNEL = re.compile(
    r'extern\s+"C"\s+__global__\s+void\s+(?:__launch_bounds__\s*\(([^,)]*).*?\)\s*)?(\w+)\s*\('
)
_VARIABLE = re.compile(r"^[^\n;{}(#]*\b__device__\b[^;{}()=]*[;=]", re.MULTILINE)
_SHARED = re.compile(r"(?:\bstatic\s+)?\b__shared__\s+(?:static\s+)?([^;]*);")


class _Description(ctypes.Structure):
    _fields_ = (
        ("entry", ctypes.c_void_p),
        ("max_threads", ctypes.c_long),
        ("parameter_count", ctypes.c_long),
        ("parameter_sizes", ctypes.POINTER(ctypes.c_ubyte)),
    )


class _Outcome(ctypes.Structure):
    _fields_ = (
        ("error", ctypes.c_char * 256),
        ("handles", ctypes.c_ulonglong * 256),
        ("values", ctypes.c_ulonglong * 256),
    )


class Module:
    def __init__(self, source):
        _scheduler()  # a kernel's library needs its symbols
        path = build.library("kernels", _as_cpp(source), _flags())
        self.libraries = [ctypes.CDLL(build.numbered_copy(path, slot)) for slot in range(SLOTS)]
        self.is_loaded, self._kernels = True, {}

    def kernel(self, name):
        if name not in self._kernels:
            symbol = f"emulator_kernel_{name}"
            require(hasattr(self.libraries[0], symbol), f"the module has no kernel {name}")
            copies = [_Description.in_dll(library, symbol) for library in self.libraries]
            self._kernels[name] = Kernel(self, name, copies)
        return self._kernels[name]

    def unload(self):
        self.is_loaded = False
        self._kernels.clear()


class Kernel:
    def __init__(self, module, name, copies):
        self.module, self.name = module, name
        self.entries = (ctypes.c_void_p * SLOTS)(*(copy.entry for copy in copies))
        self.max_threads = min(copies[0].max_threads, MAX_THREADS)
        self.sizes = copies[0].parameter_sizes[: copies[0].parameter_count]
        self.parameter_bytes = 0
        for size in self.sizes:
            self.parameter_bytes += -self.parameter_bytes % size + size

    def bind(self, grid, block, shared_bytes, arguments):
        """Checks a launch with `arguments`, the bytes of each. Returns a function that runs it.

        That function returns the conditions that the kernel set, as (handle, value) pairs.
        """
        name, (blocks, *_), (threads, *_) = self.name, grid, block
        require((*grid[1:], *block[1:]) == (1, 1, 1, 1), "only 1-D launches are emulated")
        require(shared_bytes == 0, "dynamic shared memory is not emulated")
        require(1 <= blocks <= MAX_BLOCKS, f"{name} is launched with {blocks} blocks")
        require(
            1 <= threads <= self.max_threads,
            f"{name} is launched with {threads} threads, and allows 1 to {self.max_threads}",
        )
        require(
            self.parameter_bytes <= MAX_PARAMETER_BYTES,
            f"{name} has {self.parameter_bytes} bytes of parameters, over {MAX_PARAMETER_BYTES}",
        )
        given = [len(argument) for argument in arguments]
        if given != self.sizes:
            raise RuleBroken(f"{name} has parameters of {self.sizes} bytes, but is given {given}")
        buffer = b"".join(argument.ljust(8, b"\0") for argument in arguments)
        launch, outcome = _scheduler()

        def run():
            require(self.module.is_loaded, "the kernel's module was unloaded")
            card.kernels[name] += 1
            count = launch(self.entries, SLOTS, blocks, threads, buffer)
            if count < 0:
                raise RuleBroken(f"{name}: {outcome.error.decode()}")
            return list(zip(outcome.handles[:count], outcome.values[:count], strict=True))

        return run


@functools.cache
def _scheduler():
    flags = ["-std=c++17", "-O2", "-fvisibility=hidden", "-fcf-protection=none"]
    flags += ["-DTHREAD_SANITIZER"] if SANITIZER == "thread" else []
    path = build.library("scheduler", _native("interface.h", "scheduler.cpp"), flags)
    # PyDLL keeps the interpreter's lock, so launches from several threads take turns.
    library = ctypes.PyDLL(path, ctypes.RTLD_GLOBAL)
    library.emulator_start.restype = ctypes.POINTER(_Outcome)
    seed = ctypes.c_ulonglong(int(os.environ.get("EMULATOR_SEED", 0)))
    return library.emulator_launch, library.emulator_start(seed).contents


def _native(*names):
    return "".join((build.NATIVE / name).read_text() for name in names)


def _flags():
    flags = ["-std=c++17", os.environ.get("EMULATOR_OPTIMIZE", "-Og"), "-w", "-fwrapv"]
    flags += ["-fno-strict-aliasing", "-fno-math-errno", "-ffp-contract=off", "-fno-exceptions"]
    flags += ["-fvisibility=hidden", "-fno-gnu-unique", "-fno-plt", "-fcf-protection=none"]
    return flags + ([f"-fsanitize={SANITIZER}", "-g1"] if SANITIZER else [])


def _as_cpp(source):
    """Lines keep their numbers, for the messages of the scheduler and the sanitizers."""
    source = _COMMENT.sub(lambda comment: " " + "\n" * comment[0].count("\n"), source)
    for variable in _VARIABLE.findall(source):  # each slot would have its own
        is_harmless = re.search(r"\b(const|constexpr|operator|__shared__)\b", variable)
        require(is_harmless, f"variables on the device are not emulated: {variable}")
    descriptions = [
        f'extern "C" __attribute__((visibility("default"))) const emulator::Kernel '
        f"emulator_kernel_{name} = emulator::Entry<{name}>::describe({bounds or MAX_THREADS});"
        for name, bounds in {name: bounds for bounds, name in _KERNEL.findall(source)}.items()
    ]
    prelude = _native("interface.h", "cuda_prelude.h")
    return "\n".join([prelude, '#line 1 "kernels.cu"', _SHARED.sub(_shared, source), *descriptions])


def _shared(declaration):
    """A static variable, which the first thread of each block to meet it fills with garbage.

    The result is statements, so g++ refuses `__shared__` outside a function.
    """
    declarators = declaration[1]
    while (bare := re.sub(r"\[[^][]*\]|<[^<>]*>|\([^()]*\)", " ", declarators)) != declarators:
        declarators = bare
    text = f"static {declaration[1]};"
    for declarator in declarators.split(","):
        name = re.findall(r"\w+", declarator)[-1]
        text += f" {{ static unsigned long long user_of_{name};"
        text += f" emulator::declare_shared(&{name}, sizeof {name}, user_of_{name}); }}"
    return text
