"""Keeps the package's own float32 products exact when the user has turned on TF32 or bfloat16.

Those modes round the factors to three digits or two, which throws a point off its manifold. The
user's mode stays on, and is lifted only for the length of a call marked `in_full_precision`.

torch has one mode for the whole process. So it is lifted while any thread needs that, and the
products of other threads are then exact too.
"""

import functools
import threading
from collections.abc import Callable
from typing import Any, ParamSpec, TypeAlias, TypeVar

import torch

P = ParamSpec("P")
T = TypeVar("T")
Mode: TypeAlias = tuple[str, ...]

_backends: Any = torch.backends
_CUBLAS, _ONEDNN = _backends.cuda.matmul, _backends.mkldnn.matmul
_CONVOLUTIONS = _backends.cudnn.conv, _backends.mkldnn.conv
# Each has an `fp32_precision`. One that is "none" inherits from a more general one, listed first.
_LEVELS = _backends, _backends.cudnn, _CUBLAS, _ONEDNN
_EXACT = "none", "ieee"


def _mode_now() -> Mode:
    found = [owner.fp32_precision for owner in (_CUBLAS, _ONEDNN, *_CONVOLUTIONS)]
    return tuple(["ieee" if value == "none" else value for value in found])


class _Switch:
    """Holds the user's settings while any thread has lifted them."""

    def __init__(self) -> None:
        self.threads: set[int] = set()
        self.lock = threading.RLock()
        self.mode: Mode = ()
        self._levels: list[tuple[Any, str]] = []
        self._legacy: str | None = None

    def lift(self) -> None:
        with self.lock:
            is_first = not self.threads
            self.threads.add(threading.get_ident())
            if not is_first:
                return
            self.mode = _mode_now()
            for level in _LEVELS:
                self._levels.append((level, value := level.fp32_precision))
                level.fp32_precision = "none"
                if level.fp32_precision == value:  # it was inherited, and must be so again
                    self._levels[-1] = level, "none"
            _CUBLAS.fp32_precision = _ONEDNN.fp32_precision = "ieee"
            # The older setting must agree, or torch raises where it reads that one.
            self._legacy = torch.get_float32_matmul_precision()
            torch.set_float32_matmul_precision("highest")

    def restore(self) -> None:
        with self.lock:
            if self.threads == {threading.get_ident()}:
                if self._legacy is not None:
                    torch.set_float32_matmul_precision(self._legacy)
                for level, value in self._levels:
                    level.fp32_precision = value
                self._levels, self._legacy = [], None
            self.threads.discard(threading.get_ident())


_switch = _Switch()


def users_mode() -> Mode:
    """The precision of float32 products and convolutions, on CUDA and on the CPU."""
    with _switch.lock:
        return _switch.mode if _switch.threads else _mode_now()


def is_reduced() -> bool:
    """Whether this thread's float32 products may be rounded."""
    is_on = _CUBLAS.fp32_precision not in _EXACT or _ONEDNN.fp32_precision not in _EXACT
    # Another thread that has lifted the mode may put it back at any moment.
    return threading.get_ident() not in _switch.threads if _switch.threads else is_on


def in_full_precision(function: Callable[P, T]) -> Callable[P, T]:
    @functools.wraps(function)
    def exact(*args: P.args, **kwargs: P.kwargs) -> T:
        # torch.compile cannot trace a change of mode.
        if torch.compiler.is_dynamo_compiling() or not is_reduced():
            return function(*args, **kwargs)
        try:
            _switch.lift()
            return function(*args, **kwargs)
        finally:
            _switch.restore()

    return exact


def in_users_precision(function: Callable[P, T]) -> Callable[P, T]:
    """For the user's code, where it may be called from inside `in_full_precision`."""

    @functools.wraps(function)
    def as_set(*args: P.args, **kwargs: P.kwargs) -> T:
        if threading.get_ident() not in _switch.threads:
            return function(*args, **kwargs)
        try:
            _switch.restore()
            return function(*args, **kwargs)
        finally:
            _switch.lift()

    return as_set


def in_either_precision(test: Callable[[], object]) -> bool:
    """Whether `test` passes in the user's mode, or else in full precision.

    Generated code never rounds its factors, so it may differ from eager torch in the user's mode.
    """
    return bool(test() or (is_reduced() and in_full_precision(test)()))
