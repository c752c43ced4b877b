"""Adds to an exception that passes through a solve what the user needs to act on it."""

import re
import traceback
from collections.abc import Iterator
from types import FrameType
from typing import Any

import torch
from torch import Tensor

from ..helpers.frames import is_users
from .calls.call import Call
from .result import Result

_ABOUT_TYPES = re.compile("dtype|scalar type|device|Double|Float|double|float")
_DEPTH = 3


class Explaining:
    """Lets exceptions pass as themselves, with what they lack added."""

    def __init__(self, call: Call) -> None:
        self._call = call

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if error is None:
            return
        if isinstance(error, RuntimeError):
            _name_mismatched_tensors(error, self._call.like)
        if isinstance(error, TypeError) and "positional argument" in str(error):
            error.add_note(
                "A solver calls cost(x, *args), grad(x, *args) and hess(x, v, *args). The parts of "
                "a Product's point arrive together, in x."
            )
        if isinstance(error, TypeError) and self._call.gives_numpy:
            error.add_note("Unless grad is given too, the cost is handed tensors, for autodiff.")
        if isinstance(error, torch.linalg.LinAlgError):  # type: ignore[attr-defined]
            error.add_note(
                "If this is at a trial point, use the function's _ex form, and make the cost NaN "
                "where its info is not 0. The solver then steps back."
            )
        if isinstance(error, KeyboardInterrupt):
            vars(error).setdefault("result", None)
        if isinstance(result := getattr(error, "result", None), Result):
            vars(error)["result"] = self._call.presented(result)


def _name_mismatched_tensors(error: RuntimeError, like: Tensor) -> None:
    """torch says that dtypes or devices differ, but not whose."""
    if not (error.args and isinstance(error.args[0], str) and _ABOUT_TYPES.search(error.args[0])):
        return
    for frame, _ in traceback.walk_tb(error.__traceback__):
        if not is_users(frame):
            continue
        for name, tensor in _tensors_in(frame):
            other_dtype = tensor.is_floating_point() and tensor.dtype != like.dtype
            if tensor.ndim and (other_dtype or tensor.device != like.device):
                error.args = (
                    f"{error.args[0]}\nx0 is {like.dtype} on {like.device}, but {name} in "
                    f"{frame.f_code.co_name} is {tensor.dtype} on {tensor.device}. Convert one of "
                    "them with .to(), or without x0 pass dtype= and device=.",
                    *error.args[1:],
                )
                return


def _tensors_in(frame: FrameType) -> Iterator[tuple[str, Tensor]]:
    used = {
        name: frame.f_globals[name] for name in frame.f_code.co_names if name in frame.f_globals
    }
    for name, value in (used | frame.f_locals).items():
        yield from _tensors_under(name, value, _DEPTH)


def _tensors_under(name: str, value: Any, depth: int) -> Iterator[tuple[str, Tensor]]:
    if isinstance(value, Tensor):
        yield name, value
    elif isinstance(value, torch.nn.Module):
        yield from value.state_dict(prefix=f"{name}.").items()
    elif depth and isinstance(value, (dict, list, tuple)):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _tensors_under(f"{name}[{key!r}]", item, depth - 1)
    elif depth and not (callable(value) or isinstance(value, type(torch))):
        for key, item in getattr(value, "__dict__", {}).items():
            yield from _tensors_under(f"{name}.{key}", item, depth - 1)
