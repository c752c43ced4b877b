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

from ...helpers.trees import Tree, leaves, map_leaves
from ..torch_private import count_of_writes, inside_a_transform


class _Name(int):
    """Stands for a tensor among the arguments of a call."""


class _ListedCall(NamedTuple):
    function: Callable[..., Any]
    arguments: Tree
    results: list[_Name | None]


_BASIC_INDICES = (int, slice, type(None), type(...))


def _is_position(item: Any) -> bool:
    return isinstance(item, Tensor) and not item.ndim and item.dtype in (torch.int32, torch.int64)


def _gather(source: Tensor, index: Any) -> Tensor:
    """`source[index]` as a copy, since to make a view torch reads each position in Python."""
    items = list(index) if isinstance(index, tuple) else [index]
    axes_taken, axis = sum(item is not None and item is not ... for item in items), 0
    for place, item in enumerate(items):
        if isinstance(item, Tensor):
            before: list[Any] = [slice(None)] * axis
            source, items[place] = source[(*before, item[None])], 0
        axis += source.ndim - axes_taken if item is ... else item is not None
    return source[tuple(items)]


class CallList(TorchFunctionMode):
    """Runs `function(*inputs)` once. Call it with new inputs, followed by its `captured`."""

    def __init__(self, function: Callable[..., Sequence[Tensor]], inputs: Sequence[Tensor]) -> None:
        super().__init__()
        self.captured: list[Tensor] = []
        self.is_faithful = True
        """Not if it differentiates, disables grad as an `autograd.Function` does, or writes to a
        view that `_gather` has made a copy."""
        self._would_share_memory: list[tuple[Tensor, int]] = []
        self._alive: list[Tensor] = []  # so that no id is used twice
        self._names: dict[int, _Name] = {}
        self._parameters = list(map(self._new_name, inputs))
        self._calls: list[_ListedCall] = []
        self._is_paused = False
        token = listing.set(self)
        try:
            with torch.enable_grad(), self:
                results = function(*inputs)
        finally:
            listing.reset(token)
        self._results = list(map(self._encode, results))
        self.is_faithful &= all(count_of_writes(t) == n for t, n in self._would_share_memory)

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if self._is_paused:
            return func(*args, **(kwargs or {}))
        differentiates = func is torch.autograd.grad or inside_a_transform()
        self.is_faithful &= torch.is_grad_enabled() and not differentiates
        if func is Tensor.__getitem__ and self._selects_by_own_tensor(args[1]):
            func, result = _gather, _gather(*args)
            self._would_share_memory += [(t, count_of_writes(t)) for t in (args[0], result)]
        else:
            result = func(*args, **(kwargs or {}))
        self.add(func, args, kwargs or {}, result)
        return result

    def add(self, function: Any, args: Sequence[Any], kwargs: dict[str, Any], result: Any) -> None:
        arguments = map_leaves(self._encode, (args, kwargs))
        names = [self._new_name(x) if isinstance(x, Tensor) else None for x in leaves(result)]
        self._calls.append(_ListedCall(function, arguments, names))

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

    def _selects_by_own_tensor(self, index: Any) -> bool:
        items = index if isinstance(index, tuple) else (index,)
        positions = [item for item in items if type(item) not in _BASIC_INDICES]
        return all(map(_is_position, positions)) and any(map(self._is_own, positions))

    def _is_own(self, tensor: Tensor) -> bool:
        return id(tensor) in self._names and all(tensor is not other for other in self.captured)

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
