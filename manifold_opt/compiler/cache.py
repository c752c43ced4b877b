"""Where compiled code is kept, and how often it was of use."""

import os
from collections import Counter
from pathlib import Path
from typing import NamedTuple

import platformdirs

counters: Counter[str] = Counter()


class CacheInfo(NamedTuple):
    """The counts are of this process."""

    compilations: int
    """Runs of the C compiler."""
    memory_hits: int
    """Solves that found their program ready."""
    disk_hits: int
    """Programs whose library was found in `folder`."""
    folder: Path


def cache_folder() -> Path:
    chosen = os.environ.get("MANIFOLD_OPT_CACHE")
    return Path(chosen or platformdirs.user_cache_dir("manifold_opt")).expanduser().absolute()


def cache_info() -> CacheInfo:
    """How the compile cache has served this process, and where it lies on disk."""
    counts = (counters[name] for name in ("compilations", "memory_hits", "disk_hits"))
    compilations, memory_hits, disk_hits = counts
    return CacheInfo(compilations, memory_hits, disk_hits, cache_folder())
