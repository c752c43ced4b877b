"""A cheap summary of what some torch code does, to tell that it need not be recorded again.

It lists the code's calls of torch, above autograd. Those decide the derivatives too, unless the
code brings derivatives of its own, and then there is no fingerprint.
"""

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ...helpers.trees import Tree, leaves

_PLAIN = {int, str, type(None), type(...), torch.dtype, torch.device, torch.layout}
_PLAIN |= {torch.memory_format, torch.Size}


_ASKS_AUTOGRAD = {
    getattr(Tensor, name).__get__
    for name in ("grad", "grad_fn", "is_leaf", "requires_grad", "_base")
}
_NOT_IN_PLACE = {"__invert__", "__int__", "__index__", "__iter__"}


class Fingerprint(NamedTuple):
    key: Hashable
    captured: list[Tensor]  # in the order of their first use


def fingerprint(
    function: Callable[[], Tree], copies: Sequence[Tensor], arguments: Sequence[Tensor]
) -> Fingerprint | None:
    """Runs `function`, but ends it before it writes to `arguments` or to what it captures."""
    inputs = [*copies, *arguments]
    tracer = _Tracer(inputs, arguments)
    try:
        with tracer:
            result = leaves(function())
    except _WouldWrite:
        return None
    outputs = tracer.encode(result)
    if not tracer.is_complete:
        return None
    layouts = tuple(map(layout_of, (*inputs, *tracer.captured)))
    modes = torch.get_default_dtype(), torch.is_autocast_enabled(inputs[0].device.type)
    return Fingerprint((tuple(tracer.calls), outputs, layouts, modes), tracer.captured)


def layout_of(tensor: Tensor) -> Hashable:
    """All of a tensor that a recording depends on, but for its values."""
    common = type(tensor), tensor.shape, tensor.dtype, tensor.device
    if tensor.layout is not torch.strided:
        return *common, tensor.layout
    return *common, tensor.stride(), tensor.is_conj(), tensor.is_neg()


class _WouldWrite(BaseException):
    """No Exception, which the user's code might catch."""


@functools.lru_cache(maxsize=1024)
def _may_write(func: Any) -> bool:
    name = getattr(func, "__name__", "")
    if name.startswith("__"):
        return name.startswith("__set") or (name.startswith("__i") and name not in _NOT_IN_PLACE)
    return name.endswith(("_", "batch_norm", "instance_norm"))


class _Tracer(TorchFunctionMode):
    def __init__(self, inputs: Sequence[Tensor], arguments: Sequence[Tensor]) -> None:
        super().__init__()
        self._arguments = arguments
        self.calls: list[Hashable] = []
        self.captured: list[Tensor] = []
        self.is_complete = True
        self._alive = list(inputs)  # so that no id is used twice
        self._names: dict[int, Hashable] = {id(t): ("input", i) for i, t in enumerate(inputs)}

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        # The forward of an autograd.Function runs with grad disabled, even one that does nothing.
        if func in _ASKS_AUTOGRAD or not torch.is_grad_enabled():
            self.is_complete = False
        names = self._names
        # Most arguments are known tensors, and this is the time that a plain call adds.
        self.calls.append((func, *[names.get(id(arg)) or self.encode(arg) for arg in args]))
        if kwargs:
            self.calls.append(self.encode([*kwargs.items()]))
        if _may_write(func) or (kwargs and (kwargs.get("inplace") or "out" in kwargs)):
            self._protect(func, args, kwargs or {})
        result = func(*args, **kwargs) if kwargs else func(*args)
        for item in result if isinstance(result, (tuple, list)) else (result,):
            if isinstance(item, Tensor) and id(item) not in names:
                names[id(item)] = "result", len(names)
                self._alive.append(item)
        return result

    def _protect(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        if func.__name__.endswith("_norm"):
            targets = args[1:3] if kwargs.get("training", True) else ()
        else:
            targets = [kwargs.get("out") if "out" in kwargs else args[0]]
        foreign = [t for t in (*self._arguments, *self.captured) if t.layout is torch.strided]
        for target in leaves(targets):
            if isinstance(target, Tensor) and any(
                target.untyped_storage() is tensor.untyped_storage() for tensor in foreign
            ):
                raise _WouldWrite

    def encode(self, arg: Any) -> Any:
        if isinstance(arg, Tensor):
            if (name := self._names.get(id(arg))) is None:
                name = self._names[id(arg)] = "captured", len(self.captured)
                self.captured.append(arg)
            return name
        kind = type(arg)
        if kind in _PLAIN:
            return arg
        if kind is tuple or kind is list:
            return kind, *[self.encode(item) for item in arg]
        if kind is slice:
            return kind, self.encode(arg.start), self.encode(arg.stop), self.encode(arg.step)
        if isinstance(arg, (bool, float, complex)):
            return kind, repr(arg)
        self.is_complete = False
        return None
