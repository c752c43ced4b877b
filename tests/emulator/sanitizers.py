"""Starts ThreadSanitizer or AddressSanitizer in a Python that was built with neither."""

import ctypes
import os

from . import build
from .state import SANITIZER

EXIT_STATUS = 66  # of a process with a report
_ADDR_NO_RANDOMIZE = 0x40000

# Only kernels are instrumented, so what the sanitizers think of Python and torch is noise.
OPTIONS = {
    "thread": "halt_on_error=1 ignore_interceptors_accesses=1 report_mutex_bugs=0 "
    "detect_deadlocks=0 report_thread_leaks=0 report_signal_unsafe=0 die_after_fork=0",
    "address": "detect_leaks=0 alloc_dealloc_mismatch=0 new_delete_type_mismatch=0 "
    "detect_odr_violation=0 detect_stack_use_after_return=0 allocator_may_return_null=1 "
    "print_legend=0",
}


def search_paths(sanitizer):
    """What must come first in some variables of the environment, for the next process."""
    # The sanitizer looks for the C++ runtime when it starts, before Python has loaded one.
    libraries = [build.sanitizer_library(sanitizer), build.compiler_file("libstdc++.so")]
    return {
        "LD_PRELOAD": ":".join(libraries),
        f"{sanitizer[0].upper()}SAN_OPTIONS": f"exitcode={EXIT_STATUS} {OPTIONS[sanitizer]}",
    }


def fix_addresses():
    """Newer kernels of Linux randomise addresses more widely than older sanitizers can map."""
    ctypes.CDLL(None).personality(_ADDR_NO_RANDOMIZE)


def keep_reports_visible():
    """A report ends the process, so one that went into pytest's capture would never be shown."""
    if send_reports_to := SANITIZER and getattr(ctypes.CDLL(None), "__sanitizer_set_report_fd", 0):
        send_reports_to(ctypes.c_void_p(os.dup(2)))
        os.register_at_fork(after_in_child=lambda: send_reports_to(ctypes.c_void_p(2)))
