"""A solve's whole state as named tensors, which mean the same on every back end and device.

A `Checkpoint` is held by every result, and is read from and written to a file here.
docs/checkpoints.md gives the format, and checkpoints.py decides what goes into one.
"""

import contextlib
import os
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import quote

import safetensors
import safetensors.torch
import torch
from torch import Tensor

from ..helpers.trees import Tree, unflatten

FORMAT, VERSION = "manifold_opt checkpoint", 1


class Checkpoint(NamedTuple):
    description: dict[str, str]  # of the problem, to tell it from others
    tensors: dict[str, Tensor]
    source: str = "The result"  # as the subject of a sentence

    def another_problem(self, difference: str) -> ValueError:
        return ValueError(
            f"{self.source} is from another problem: {difference}. Resume with the solver, the "
            "options and the data that made it, or leave out resume= to start afresh."
        )

    def require_described_by(self, description: dict[str, str]) -> None:
        for name, now in description.items():
            if (then := self.description.get(name, now)) != now:
                raise self.another_problem(f"its {name} is {then}, and not {now}")

    def entries(self, root: str) -> dict[str, Tensor]:
        """The dict named `root`, whichever keys it had."""
        prefix = f"{root}."
        return {n.removeprefix(prefix): x for n, x in self.tensors.items() if n.startswith(prefix)}

    def read(self, root: str, like: Tree) -> Tree:
        """The tree named `root`, in the containers of `like`."""
        names = named(root, like)
        if missing := [name for name in names if name not in self.tensors]:
            raise self.another_problem(f"it has no {missing[0]}")
        return unflatten(like, [self.tensors[name] for name in names])

    def read_as(self, root: str, like: Tree) -> Tree:
        """Copies, with the shapes, dtypes and devices of the leaves of `like` too."""
        found, copies = named(root, self.read(root, like)), []
        for name, wanted in named(root, like).items():
            if (leaf := found[name]).shape != wanted.shape or leaf.dtype != wanted.dtype:
                then, now = (f"{x.dtype} of shape {tuple(x.shape)}" for x in (leaf, wanted))
                raise self.another_problem(f"its {name} is {then}, and not {now}")
            copies.append(leaf.to(wanted.device, copy=True))
        return unflatten(like, copies)


def named(root: str, tree: Tree) -> dict[str, Any]:
    """The leaves, by the fields, keys and positions that lead to them."""
    if isinstance(tree, (list, tuple)):
        tree = dict(zip(getattr(tree, "_fields", range(len(tree))), tree, strict=True))
    if not isinstance(tree, dict):
        return {root: tree}
    # Keys may hold dots, as the names of a module's parameters do.
    paths = {f"{root}.{quote(str(key), safe='').replace('.', '%2E')}": tree[key] for key in tree}
    return {name: leaf for path in paths for name, leaf in named(path, paths[path]).items()}


def as_path(path: str | os.PathLike[str]) -> Path:
    return Path(path).expanduser().resolve()


def read(path: Path) -> Checkpoint:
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
    return Checkpoint(description, tensors, f"The checkpoint {path}")


def write(path: Path, checkpoint: Checkpoint) -> None:
    """Whenever this is cut short, `path` holds what it held before."""
    # The library refuses tensors that share memory, as the leaves of a state may.
    tensors = {
        name: tensor.to("cpu", copy=True, memory_format=torch.contiguous_format)
        for name, tensor in checkpoint.tensors.items()
    }
    description = checkpoint.description | {"format": FORMAT, "version": str(VERSION)}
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


def require_replaceable(path: Path) -> None:
    if path.is_dir():
        raise IsADirectoryError(f"checkpoint must name a file, but {path} is a folder.")
    if path.exists() and not path.is_file():  # a rename would replace even /dev/null
        raise ValueError(
            f"checkpoint must name a file, but {path} is a device, a pipe or a socket. For no "
            "checkpoint, pass None."
        )
    if path.exists() and path.stat().st_size:
        with _opened(path, "A checkpoint would replace it. Move it, or pass another path."):
            pass
