"""Lets torch's ambient modes reach the user's functions, and keeps them from the package's own.

TF32, bfloat16 and autocast round the factors of a product to three digits or two, which throws a
point off its manifold. They are lifted for the length of a call marked `in_full_precision`.

torch has one float32 precision for the whole process. So it is lifted only while some thread needs
that, and the products of other threads are then exact too. Autocast and the default device belong
to a thread. The driver sets them aside for a whole solve, and `in_users_modes` brings them back.
The default dtype is never changed: none of the package's own arithmetic depends on it.
"""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any, NamedTuple, ParamSpec, TypeVar

import torch
from torch.overrides import has_torch_function_unary

P = ParamSpec("P")
T = TypeVar("T")


class ThreadModes(NamedTuple):
    autocast: tuple[tuple[str, torch.dtype], ...] = ()  # for each type of device where it is on
    device: torch.device | None = None  # the default, unless that is the CPU


class Mode(NamedTuple):
    """All of torch's ambient state that can shape what a user's function computes."""

    products: tuple[str, ...]  # the precision of float32 products and convolutions
    dtype: torch.dtype  # the default
    thread: ThreadModes


class _SetAside(NamedTuple):
    modes: ThreadModes
    is_exact: bool  # then even the user's functions run without autocast


NO_MODES = ThreadModes()
_set_aside: ContextVar[_SetAside | None] = ContextVar("set_aside", default=None)
_ACCELERATOR = torch.accelerator.current_accelerator()
_DEVICE_TYPES = ("cpu",) if _ACCELERATOR is None else ("cpu", _ACCELERATOR.type)

_backends: Any = torch.backends
_CUBLAS, _ONEDNN = _backends.cuda.matmul, _backends.mkldnn.matmul
_CONVOLUTIONS = _backends.cudnn.conv, _backends.mkldnn.conv
# Each has an `fp32_precision`. One that is "none" inherits from a more general one, listed first.
_LEVELS = _backends, _backends.cudnn, _CUBLAS, _ONEDNN
_EXACT = "none", "ieee"


def _mode_now() -> tuple[str, ...]:
    found = [owner.fp32_precision for owner in (_CUBLAS, _ONEDNN, *_CONVOLUTIONS)]
    return tuple(["ieee" if value == "none" else value for value in found])


class _Switch:
    """Holds the user's settings while any thread has lifted them."""

    def __init__(self) -> None:
        self.threads: set[int] = set()
        self.lock = threading.RLock()
        self.mode: tuple[str, ...] = ()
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


def _is_autocasting() -> bool:
    is_on = torch.is_autocast_enabled
    return is_on("cpu") or (_ACCELERATOR is not None and is_on(_ACCELERATOR.type))


def modes_in_force() -> ThreadModes:
    # A default device is a function mode, and to ask for it takes far longer than this test.
    if not (has_torch_function_unary(None) or _is_autocasting()):
        return NO_MODES
    kinds, device = filter(torch.is_autocast_enabled, _DEVICE_TYPES), torch.get_default_device()
    autocast = tuple((kind, torch.get_autocast_dtype(kind)) for kind in kinds)
    return ThreadModes(autocast, None if device.type == "cpu" else device)


def users_thread_modes() -> ThreadModes:
    return aside.modes if (aside := _set_aside.get()) else modes_in_force()


def modes_set_aside() -> ThreadModes:
    """As `users_thread_modes`, and quicker, where it is known that no mode is in force."""
    return aside.modes if (aside := _set_aside.get()) else NO_MODES


def users_mode() -> Mode:
    with _switch.lock:
        products = _switch.mode if _switch.threads else _mode_now()
    return Mode(products, torch.get_default_dtype(), users_thread_modes())


@contextlib.contextmanager
def _changed_to(modes: ThreadModes, aside: _SetAside | None) -> Iterator[None]:
    now = modes_in_force()
    with contextlib.ExitStack() as stack:
        stack.callback(_set_aside.reset, _set_aside.set(aside))
        for kind, _ in now.autocast:
            stack.enter_context(torch.autocast(kind, enabled=False))
        for kind, dtype in modes.autocast:
            # A recording would take the cached cast of a weight for a tensor of its own.
            stack.enter_context(torch.autocast(kind, dtype, cache_enabled=False))
        if modes.device != now.device:
            stack.enter_context(modes.device or torch.device("cpu"))
        yield


def setting_aside(modes: ThreadModes) -> contextlib.AbstractContextManager[None]:
    """Turns off the modes in force, and keeps `modes` for `in_users_modes`."""
    return _changed_to(NO_MODES, _SetAside(modes, False))


def under(modes: ThreadModes) -> contextlib.AbstractContextManager[None]:
    return _changed_to(modes, None)


def with_autograd() -> contextlib.AbstractContextManager[object]:
    """Leaves `no_grad` and `inference_mode`. Most calls are in neither, and to leave takes time."""
    if torch.is_grad_enabled() and not torch.is_inference_mode_enabled():
        return contextlib.nullcontext()
    return torch.inference_mode(False)  # which also enables gradients


def in_users_modes(function: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
    """Call the user's code with the autocast and the default device that were set aside."""
    if (aside := _set_aside.get()) is None:
        return function(*args, **kwargs)
    if aside.is_exact and aside.modes.autocast:
        # It fails if it counts on autocast to bring its operands to one dtype.
        exact = aside.modes._replace(autocast=())
        with contextlib.suppress(RuntimeError), under(exact):
            return function(*args, **kwargs)
    with under(aside.modes):
        return function(*args, **kwargs)


def _rounds_products() -> bool:
    is_on = _CUBLAS.fp32_precision not in _EXACT or _ONEDNN.fp32_precision not in _EXACT
    # Another thread that has lifted the mode may put it back at any moment.
    return threading.get_ident() not in _switch.threads if _switch.threads else is_on


def _casts_products() -> bool:
    if aside := _set_aside.get():
        return bool(aside.modes.autocast) and not aside.is_exact
    return _is_autocasting()


def is_reduced() -> bool:
    """Whether this thread's float32 products may be rounded."""
    return _rounds_products() or _casts_products()


def in_full_precision(function: Callable[P, T]) -> Callable[P, T]:
    @functools.wraps(function)
    def exact(*args: P.args, **kwargs: P.kwargs) -> T:
        # torch.compile cannot trace a change of mode.
        if torch.compiler.is_dynamo_compiling() or not is_reduced():
            return function(*args, **kwargs)
        if _casts_products():
            without = modes_in_force()._replace(autocast=())
            with _changed_to(without, _SetAside(users_thread_modes(), True)):
                return exact(*args, **kwargs)
        try:
            _switch.lift()
            return function(*args, **kwargs)
        finally:
            _switch.restore()

    return exact


def in_users_precision(function: Callable[P, T]) -> Callable[P, T]:
    """For what calls the user's code, where that may be from inside `in_full_precision`."""

    @functools.wraps(function)
    def as_set(*args: P.args, **kwargs: P.kwargs) -> T:
        if (aside := _set_aside.get()) and aside.is_exact:
            with setting_aside(aside.modes):
                return as_set(*args, **kwargs)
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
