"""Pausing Python's collector of reference cycles, and returning freed memory to the system."""

import contextlib
import ctypes
import gc
import sys
from collections.abc import Iterator

_MANY_OBJECTS = 500_000


@contextlib.contextmanager
def without_collection() -> Iterator[None]:
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if gc.get_count()[0] > _MANY_OBJECTS and not gc.get_freeze_count():
            # This makes them old at once, which spares a walk over them for each generation.
            gc.freeze()
            gc.unfreeze()
        if was_enabled:
            gc.enable()


def return_freed_memory() -> None:
    """Hand freed memory back to the system.

    glibc keeps what eager torch has freed, and large tensors of other sizes cannot reuse it.
    """
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)
