"""A function as the list of its calls of torch, which can be run again under autograd.

Running its Python again would not do: by then a name that it captures may mean another tensor.
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ..helpers.trees import Tree, leaves, map_leaves
from .torch_private import inside_a_transform


class _Name(int):
    """Stands for a tensor among the arguments of a call."""


class _Call(NamedTuple):
    function: Callable[..., Any]
    arguments: Tree
    results: list[_Name | None]


class CallList(TorchFunctionMode):
    """Runs `function(*inputs)` once. Call it with new inputs, followed by its `captured`."""

    def __init__(self, function: Callable[..., Sequence[Tensor]], inputs: Sequence[Tensor]) -> None:
        super().__init__()
        self.captured: list[Tensor] = []
        self.leaves_autograd = False
        """Whether it differentiates, or disables grad as an `autograd.Function` does."""
        self._alive: list[Tensor] = []  # so that no id is used twice
        self._names: dict[int, _Name] = {}
        self._parameters = list(map(self._new_name, inputs))
        self._calls: list[_Call] = []
        self._is_paused = False
        token = listing.set(self)
        try:
            with torch.enable_grad(), self:
                results = function(*inputs)
        finally:
            listing.reset(token)
        self._results = list(map(self._encode, results))

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if self._is_paused:
            return func(*args, **(kwargs or {}))
        differentiates = func is torch.autograd.grad or inside_a_transform()
        self.leaves_autograd |= differentiates or not torch.is_grad_enabled()
        result = func(*args, **(kwargs or {}))
        self.add(func, args, kwargs or {}, result)
        return result

    def add(self, function: Any, args: Sequence[Any], kwargs: dict[str, Any], result: Any) -> None:
        arguments = map_leaves(self._encode, (args, kwargs))
        names = [self._new_name(x) if isinstance(x, Tensor) else None for x in leaves(result)]
        self._calls.append(_Call(function, arguments, names))

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        self._is_paused = True
        try:
            yield
        finally:
            self._is_paused = False

    def __call__(self, *inputs: Tensor) -> list[Tensor]:
        values = dict(zip(self._parameters, inputs, strict=True))
        for function, arguments, names in self._calls:
            args, kwargs = map_leaves(lambda a: values[a] if type(a) is _Name else a, arguments)
            results = zip(names, leaves(function(*args, **kwargs)), strict=True)
            values.update((name, result) for name, result in results if name is not None)
        return [values[name] for name in self._results]

    def _new_name(self, tensor: Tensor) -> _Name:
        self._alive.append(tensor)
        name = self._names[id(tensor)] = _Name(len(self._alive))
        return name

    def _encode(self, arg: Any) -> Any:
        if not isinstance(arg, Tensor):
            return arg
        if id(arg) not in self._names:
            self.captured.append(arg)
            self._parameters.append(self._new_name(arg))
        return self._names[id(arg)]


listing: ContextVar[CallList | None] = ContextVar("listing", default=None)
"""The innermost list that is being made."""
