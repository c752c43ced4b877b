"""The body of scripts/emulate: sets the environment up, and becomes the Python that runs in it."""

import ctypes
import os
import sys
from pathlib import Path

from . import build

USAGE = "usage: scripts/emulate [--sanitize thread|address] (SCRIPT.py | -m MODULE | -c CODE) ..."
UNAVAILABLE, SANITIZER_REPORT = 77, 66  # exit statuses; the first is automake's for a skip
ADDR_NO_RANDOMIZE = 0x40000

# Only kernels are instrumented, so what the sanitizers think of Python and torch is noise.
SANITIZER_OPTIONS = {
    "thread": "halt_on_error=1 ignore_interceptors_accesses=1 report_mutex_bugs=0 "
    "detect_deadlocks=0 report_thread_leaks=0 report_signal_unsafe=0 die_after_fork=0",
    "address": "detect_leaks=0 alloc_dealloc_mismatch=0 new_delete_type_mismatch=0 "
    "detect_odr_violation=0 detect_stack_use_after_return=0 allocator_may_return_null=1",
}


def main(arguments):
    sanitizer = None
    if arguments and arguments[0].startswith("--sanitize="):
        arguments = [*arguments[0].split("=", 1), *arguments[1:]]
    if arguments[:1] == ["--sanitize"] and len(arguments) > 1:
        _, sanitizer, *arguments = arguments
    if not arguments or arguments[0] in ("-h", "--help", "--sanitize"):
        sys.exit(USAGE)
    if sanitizer not in (None, *SANITIZER_OPTIONS):
        sys.exit(USAGE)
    if reason := build.why_unavailable():
        _give_up(reason)
    build.torch_library()  # here, once, and not in each child or under a sanitizer
    if sanitizer:
        _preload(sanitizer)
    os.environ["EMULATOR_ACTIVE"] = "1"
    os.environ.setdefault("PYTHONFAULTHANDLER", "" if sanitizer else "1")
    _prepend("PYTHONPATH", str(Path(__file__).with_name("startup")))
    os.execv(sys.executable, [sys.executable, *arguments])


def _preload(sanitizer):
    library = build.sanitizer_library(sanitizer)
    if library is None:
        _give_up(f"g++ lacks the library for -fsanitize={sanitizer}")
    os.environ["EMULATOR_SANITIZE"] = sanitizer
    # The sanitizer looks for the C++ runtime when it starts, before Python has loaded one.
    _prepend("LD_PRELOAD", f"{library}:{build.compiler_file('libstdc++.so')}")
    options = f"exitcode={SANITIZER_REPORT} {SANITIZER_OPTIONS[sanitizer]}"
    _prepend(f"{sanitizer[0].upper()}SAN_OPTIONS", options)
    # Newer kernels randomise addresses more widely than older sanitizers can map.
    ctypes.CDLL(None).personality(ADDR_NO_RANDOMIZE)


def _prepend(variable, value):
    os.environ[variable] = ":".join(filter(None, [value, os.environ.get(variable)]))


def _give_up(reason):
    print(f"scripts/emulate: {reason}", file=sys.stderr)
    sys.exit(UNAVAILABLE)


main(sys.argv[1:])
