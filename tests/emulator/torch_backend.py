"""Loads native/torch_ops.cpp into torch, and answers what it reports of each op on cuda:0."""

import ctypes
import functools
import weakref

import torch

from . import build, fused_cells
from .state import RuleBroken, card
from .streams import streams


class _Memory(ctypes.Structure):
    _fields_ = tuple((name, ctypes.c_int64) for name in ("allocated", "peak", "limit"))


native = ctypes.CDLL(build.torch_library())
for _name, _result, _arguments in [
    ("install", ctypes.POINTER(_Memory), []),
    ("get_stream", ctypes.c_int64, []),
    ("set_stream", None, [ctypes.c_int64]),
    ("new_pool", ctypes.c_void_p, []),
    ("free_pool", None, [ctypes.c_void_p]),
    ("allocate_to", None, [ctypes.c_void_p]),
    ("free_op", None, [ctypes.c_void_p]),
    ("run_op", ctypes.c_char_p, [ctypes.c_void_p]),
]:
    _function = getattr(native, f"emulator_{_name}")
    _function.restype, _function.argtypes = _result, _arguments

_library = torch.library.Library("emulator", "FRAGMENT")
_aten = torch.library.Library("aten", "IMPL")


def install():
    _library.define("report(str event, str text, int number) -> bool")
    _library.impl("report", _report, "CompositeExplicitAutograd")
    for name, kernel in fused_cells.KERNELS.items():
        _aten.impl(name, kernel, "CPU")
    card.memory = native.emulator_install().contents
    card.memory_limit = card.memory_limit


class Pool:
    """Keeps the memory that captures allocate, for as long as a torch graph keeps this."""

    def __init__(self):
        self.address = native.emulator_new_pool()
        weakref.finalize(self, native.emulator_free_pool, self.address).atexit = False


class _CapturedOp:
    def __init__(self, name, address):
        self._name, self._address = name, address
        weakref.finalize(self, native.emulator_free_op, address).atexit = False

    def __call__(self):
        card.ops[self._name] += 1
        if error := native.emulator_run_op(self._address):
            raise RuleBroken(f"{self._name} failed in a graph: {error.decode()}")


def _report(event, text, number):
    return bool(_HANDLERS[event](native.emulator_get_stream(), text, number))


def _is_among(name, names):
    """An op in place goes by either name."""
    return name in names or name.removesuffix("_") in names


def _launch(stream, name, _):
    if _is_among(name, card.syncing):
        streams.synchronize(stream)
        if name == "_local_scalar_dense":
            card.copies["to_host"] += 1
    if _is_among(name, card.uncapturable):
        streams.forbid_in_capture(stream)
    if streams.capture_of(stream):
        return True
    card.eager_ops[name] += 1
    return False


def _captured(stream, name, address):
    graph = streams.capture.graph
    if _is_among(name, card.allocating):
        graph.add("MEM_ALLOC", lambda: None)
    graph.add("KERNEL", _CapturedOp(name, address))


def _copy(direction, stream, name, is_non_blocking):
    if is_non_blocking:
        streams.forbid_in_capture(stream)  # that would need pinned memory
    else:
        streams.synchronize(stream)
    card.copies[direction] += 1


def _broken(stream, rule, _):
    raise RuleBroken(rule)


_HANDLERS = {
    "launch": _launch,
    "captured": _captured,
    "sync": lambda stream, name, _: streams.synchronize(stream),
    "to_host": functools.partial(_copy, "to_host"),
    "to_device": functools.partial(_copy, "to_device"),
    "broken": _broken,
}
