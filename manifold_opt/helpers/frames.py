"""Finding the user's line on the call stack."""

import os
import sys
from types import FrameType
from typing import NamedTuple

import numpy
import torch

_OUR_FOLDER = os.path.dirname(os.path.dirname(__file__)) + os.sep
_LIBRARY_FOLDERS = tuple(os.path.dirname(m.__file__ or "") + os.sep for m in (torch, numpy))


class Line(NamedTuple):
    file: str
    number: int

    def __str__(self) -> str:
        return f"{self.file}:{self.number}"


def _is_ours(frame: FrameType) -> bool:
    # By module name, since the solvers' files may lie outside the package's folder.
    return frame.f_code.co_filename.startswith(_OUR_FOLDER) or (
        frame.f_globals.get("__package__") == "manifold_opt.solvers"
    )


def user_frame(stop: FrameType | None = None) -> tuple[FrameType | None, int]:
    """The innermost frame of the user's code, if it lies inside `stop`, and its stack level."""
    frame: FrameType | None = sys._getframe(1)
    level = 1
    while frame is not None and frame is not stop:
        if not (frame.f_code.co_filename.startswith(_LIBRARY_FOLDERS) or _is_ours(frame)):
            return frame, level
        frame, level = frame.f_back, level + 1
    return None, level
