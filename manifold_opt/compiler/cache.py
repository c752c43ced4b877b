"""The cache of libraries on disk, and the counts of this process."""

import contextlib
import hashlib
import os
import re
import stat
import tempfile
from collections import Counter
from pathlib import Path
from typing import NamedTuple

import platformdirs

from ..helpers.diagnostics import Diagnostic

MAX_BYTES = 256 * 2**20
_DIGEST_BYTES = 32
# The folder may hold the user's own files too, so only these names are ever deleted.
_OUR_NAMES = re.compile(r"[0-9a-f]{32}-[0-9a-f]{16}\.(library|\w+\.partial)")

counters: Counter[str] = Counter()


class CacheError(Exception):
    """The message is a sentence for the user."""


def unusable(cause: str) -> Diagnostic:
    return Diagnostic("cache_unusable", cause, consequence="the solve is compiled anew")


class CacheInfo(NamedTuple):
    """The counts are of this process."""

    compilations: int
    """Runs of the C compiler or of NVRTC."""
    memory_hits: int
    """Solves that found their program ready."""
    disk_hits: int
    """Programs whose library was found in `folder`."""
    folder: Path
    """Where libraries are kept on disk."""


def cache_folder() -> Path:
    chosen = os.environ.get("MANIFOLD_OPT_CACHE")
    return Path(chosen or platformdirs.user_cache_dir("manifold_opt")).expanduser().absolute()


def cache_info() -> CacheInfo:
    """How the compile cache has served this process, and where it lies on disk."""
    counts = counters["compilations"], counters["memory_hits"], counters["disk_hits"]
    return CacheInfo(*counts, cache_folder())


def fetch(program: str, compiler: str | None) -> bytes | None:
    """The library of `program`, as built by `compiler`, or by any if that is None."""
    try:
        folder = _private_folder()
        name = f"{_key(program, 32)}-{_key(compiler, 16) if compiler else '*'}.library"
        # A search would read the whole folder, which may hold thousands of libraries.
        if (path := folder / name if compiler else next(folder.glob(name), None)) is None:
            return None
        _require_private(path)
        content = path.read_bytes()
    except FileNotFoundError:  # it was never built, or another process has just pruned it
        return None
    except OSError as error:
        raise _unusable(error) from error
    digest, library = content[:_DIGEST_BYTES], content[_DIGEST_BYTES:]
    if digest != _digest(path.name, library):
        raise CacheError(f"The cached file {path} is damaged. If that recurs, check the disk.")
    with contextlib.suppress(OSError):  # a read-only cache still serves
        path.touch()
    counters["disk_hits"] += 1
    return library


def store(program: str, compiler: str, library: bytes) -> None:
    stem = f"{_key(program, 32)}-{_key(compiler, 16)}"
    try:
        folder = _private_folder()
        descriptor, partial = tempfile.mkstemp(".partial", f"{stem}.", folder)
        try:
            with open(descriptor, "wb") as file:
                file.write(_digest(f"{stem}.library", library) + library)
            os.replace(partial, folder / f"{stem}.library")  # so that nobody reads half of it
        finally:
            Path(partial).unlink(missing_ok=True)
        prune(MAX_BYTES)
    except OSError as error:
        raise _unusable(error) from error


def prune(max_bytes: int) -> None:
    """Delete the libraries that were used longest ago, until the rest fit."""
    files = []
    try:  # each compilation comes here, and `glob` takes several times as long
        entries = list(os.scandir(cache_folder()))
    except (FileNotFoundError, NotADirectoryError, PermissionError):
        return
    for entry in entries:
        if _OUR_NAMES.fullmatch(entry.name):
            try:
                status = entry.stat()
            except FileNotFoundError:
                continue
            files.append((status.st_mtime_ns, max(status.st_size, 1), entry.path))
    total = 0
    for _, size, path in sorted(files, reverse=True):
        if (total := total + size) > max_bytes:
            Path(path).unlink(missing_ok=True)


def _private_folder() -> Path:
    folder = cache_folder()
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    _require_private(folder)
    return folder


def _require_private(path: Path) -> None:
    """Whoever can write here can run code as the user."""
    if os.name != "posix":  # elsewhere a user's cache folder is private by its access lists
        return
    status, user = path.stat(), os.geteuid()
    has_own_group = status.st_gid == os.getegid() == user
    open_to = stat.S_IWOTH | (0 if has_own_group else stat.S_IWGRP)
    if status.st_uid != user or status.st_mode & open_to:
        raise CacheError(
            f"Others can write to {path}, so no code is loaded from it. Make it yours alone, as "
            "with chmod go-w, or set MANIFOLD_OPT_CACHE to a folder that is."
        )


def _unusable(error: OSError) -> CacheError:
    return CacheError(
        f"The cache in {cache_folder()} cannot be used ({error.strerror}). Make room, or set "
        "MANIFOLD_OPT_CACHE to a folder that you can write to."
    )


def _key(text: str, length: int) -> str:
    return hashlib.sha256(text.encode(errors="surrogateescape")).hexdigest()[:length]


def _digest(name: str, library: bytes) -> bytes:
    return hashlib.sha256(name.encode() + library).digest()
