"""Reads the call stack, to find the user's line, or the function of torch's that is running.

Our own code never needs to be found this way: it declares what it does (hints.py).
"""

import sys
from collections.abc import Callable
from types import FrameType
from typing import NamedTuple

_LIBRARIES = {"manifold_opt", "torch", "numpy", "scipy", "contextlib", "functools"}
_is_users_file: dict[str, bool] = {}


class Line(NamedTuple):
    file: str
    number: int

    def __str__(self) -> str:
        return f"{self.file}:{self.number}"


def is_users(frame: FrameType) -> bool:
    file = frame.f_code.co_filename
    if (known := _is_users_file.get(file)) is None:
        # By package, since the solvers' files may lie outside the package's folder.
        package = str(frame.f_globals.get("__name__")).partition(".")[0]
        known = _is_users_file[file] = package not in _LIBRARIES
    return known


def is_inside(function: Callable[..., object]) -> bool:
    """Whether the user's innermost line is waiting for `function`, which is one of torch's."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and not is_users(frame) and frame.f_code is not function.__code__:
        frame = frame.f_back
    return frame is not None and frame.f_code is function.__code__


def torch_caller() -> str | None:
    """The full name of the innermost running function of `torch.distributions` or `functional`.

    None if code of the user's lies further in.
    """
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and not is_users(frame):
        module = frame.f_globals.get("__name__", "")
        if module.startswith(("torch.distributions", "torch.nn.functional")):
            return f"{module}.{frame.f_code.co_qualname}"
        frame = frame.f_back
    return None


def user_frame(stop: FrameType | None = None) -> tuple[FrameType | None, int]:
    """The innermost frame of the user's code, if it lies inside `stop`, and its stack level."""
    frame: FrameType | None = sys._getframe(1)
    level = 1
    while frame is not None and frame is not stop:
        if is_users(frame):
            return frame, level
        frame, level = frame.f_back, level + 1
    return None, level
