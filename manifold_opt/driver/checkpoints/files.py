"""Checkpoint files. docs/checkpoints.md gives their format."""

import contextlib
import math
import os
import time
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
import torch
from torch import Tensor

from ...helpers.slow_path import warn_user
from ..saved import Saved

FORMAT, VERSION = "manifold_opt checkpoint", 1

_LEAST_SECONDS = 1.0  # between two writes, by default
_WRITING_SHARE = 0.02  # of a solve's time, at most, by default


def as_path(path: str | os.PathLike[str]) -> Path:
    return Path(path).expanduser().resolve()


def read(path: Path) -> Saved:
    if not path.is_file():
        raise FileNotFoundError(
            f"There is no checkpoint at {path}. To start afresh whenever there is none yet, pass "
            "the same path as checkpoint= and as resume=."
        )
    with _opened(path, "Pass another, or leave out resume= to start afresh.") as file:
        description = dict(file.metadata())
        tensors = {name: file.get_tensor(name).clone() for name in sorted(file.keys())}
    if description.pop("crc32", None) != _checksum(description, tensors):
        raise ValueError(
            f"The checkpoint {path} is damaged: its checksum is wrong. Restore it from a copy, or "
            "leave out resume= to start afresh."
        )
    return Saved(description, tensors, f"The checkpoint {path}")


def write(path: Path, saved: Saved) -> None:
    """Whenever this is cut short, `path` holds what it held before."""
    # The library refuses tensors that share memory, as the leaves of a state may.
    tensors = {
        name: tensor.to("cpu", copy=True, memory_format=torch.contiguous_format)
        for name, tensor in saved.tensors.items()
    }
    description = saved.description | {"format": FORMAT, "version": str(VERSION)}
    description["crc32"] = _checksum(description, tensors)
    partial = path.with_name(f"{path.name}.partial")
    try:
        with partial.open("wb") as file:
            file.write(safetensors.torch.save(tensors, description))
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


@contextlib.contextmanager
def _opened(path: Path, remedy: str) -> Iterator[Any]:
    try:
        file: Any = safetensors.safe_open(path, "pt")
    except safetensors.SafetensorError as error:
        raise ValueError(f"{path} is truncated, or is no checkpoint ({error}). {remedy}") from None
    with file:
        description = file.metadata() or {}
        if description.get("format") != FORMAT:
            raise ValueError(f"{path} is no checkpoint of manifold_opt. {remedy}")
        if (version := description.get("version")) != str(VERSION):
            raise ValueError(
                f"The checkpoint {path} has the newer format version {version}, and this release "
                f"reads up to {VERSION}. Upgrade manifold_opt."
            )
        yield file


def _checksum(description: dict[str, str], tensors: dict[str, Tensor]) -> str:
    crc = zlib.crc32("".join(f"{k}={description[k]}\n" for k in sorted(description)).encode())
    for name in sorted(tensors):
        crc = zlib.crc32(tensors[name].numpy().tobytes(), zlib.crc32(name.encode(), crc))
    return str(crc)


class Checkpoints:
    """Those of one solve."""

    def __init__(self, path: str | os.PathLike[str], interval: float | None) -> None:
        self._path, self._interval = as_path(path), interval
        self._due, self._has_warned = -math.inf, False

    @property
    def seconds_left(self) -> float:
        return self._due - time.perf_counter()

    def begin(self, saved: Callable[[], Saved]) -> None:
        """A path that cannot be written is an error now, and not after hours of work."""
        path, remedy = self._path, "A checkpoint would replace it. Move it, or pass another path."
        if path.is_dir():
            raise IsADirectoryError(f"checkpoint must name a file, but {path} is a folder.")
        if path.exists() and not path.is_file():  # a rename would replace even /dev/null
            raise ValueError(
                f"checkpoint must name a file, but {path} is a device, a pipe or a socket. For no "
                "checkpoint, pass None."
            )
        if path.exists() and path.stat().st_size:
            with _opened(path, remedy):
                pass
        try:
            self._write(saved)
        except OSError as error:
            cause = f"The checkpoint cannot be written ({error.strerror}). Pass another path"
            raise OSError(error.errno, cause, str(path)) from None

    def update(self, saved: Callable[[], Saved], *, is_last: bool = False) -> None:
        try:
            self._write(saved)
        except OSError as error:
            if is_last or not self._has_warned:
                remedy = "pass the result as resume=" if is_last else "the solve will try again"
                warn_user(
                    f"The checkpoint {self._path} cannot be written ({error.strerror}), so it is "
                    f"out of date. Make room or mend its folder, and {remedy}.",
                    RuntimeWarning,
                )
            self._has_warned = True

    def _write(self, saved: Callable[[], Saved]) -> None:
        began = time.perf_counter()
        try:
            with contextlib.suppress(FileExistsError):  # the write tells better what is wrong
                self._path.parent.mkdir(parents=True)
            write(self._path, saved())
        finally:
            now = time.perf_counter()
            default = max(_LEAST_SECONDS, (now - began) / _WRITING_SHARE)
            self._due = now + (default if self._interval is None else self._interval)
