"""One batch of a DataLoader as the arguments of a cost.

minibatches.py makes a `LoadedBatch` of each. Besides lists, tuples and dicts it looks into any
`UserDict`, such as the `BatchEncoding` of Hugging Face, and the cost gets one of the same class.
"""

import copy
import functools
from collections import UserDict
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..helpers.trees import Tree, map_leaves
from ..problem.functions import Arguments, Function


class LoadedBatch(Arguments):
    """Its entries, on the device, and then `args`."""

    def __init__(self, batch: Any, args: Sequence[Any], device: torch.device) -> None:
        entries = list(batch) if isinstance(batch, (list, tuple)) else [batch]
        super().__init__([*_opened(entries, device), *args])
        self._attributes_read: set[str] = set()
        own, others = self.values[: len(entries)], self.values[len(entries) :]
        self.values = (*_closed(entries, own, self._attributes_read.add), *others)

    def differs_only_in_tensors_from(self, other: Arguments) -> bool:
        """A recording would freeze what else the cost has read, such as `batch.word_ids()`."""
        has_read_more = isinstance(other, LoadedBatch) and other._attributes_read
        return not has_read_more and super().differs_only_in_tensors_from(other)


def with_own_containers(loss: Function) -> Function:
    """A batch may be evaluated more than once, and a loss may well do `batch.pop("labels")`."""

    def own(leaf: Any) -> Any:
        return copy.copy(leaf) if isinstance(leaf, UserDict) else leaf

    def function(*args: Any) -> Any:
        return loss(*(copy.copy(arg) if isinstance(arg, dict) else own(arg) for arg in args))

    vars(function)["__wrapped__"] = loss  # so that messages name the user's function
    return function


def _opened(tree: Tree, device: torch.device) -> Tree:
    def opened(leaf: Any) -> Any:
        if isinstance(leaf, Tensor):
            return leaf.to(device)
        return _opened(leaf.data, device) if isinstance(leaf, UserDict) else leaf

    return map_leaves(opened, tree)


def _closed(like: Tree, tree: Tree, note_read: Callable[[str], None]) -> Tree:
    def closed(old: Any, new: Any) -> Any:
        if isinstance(old, Tensor) or not isinstance(old, UserDict):
            return new
        mapping: Any = object.__new__(_watched(type(old)))
        data = _closed(old.data, new, note_read)
        vars(mapping).update(data=data, _hidden=(vars(old), note_read))
        return mapping

    return map_leaves(closed, like, tree)


@functools.cache
def _watched(kind: type) -> type:
    """A subclass that tells when an attribute besides `data` is read."""

    def attribute(self: Any, name: str) -> Any:
        attributes, note_read = vars(self).get("_hidden", ({}, None))
        if name in attributes:
            note_read(name)
            return attributes[name]
        if hasattr(kind, "__getattr__"):
            return kind.__getattr__(self, name)
        raise AttributeError(f"{kind.__name__!r} object has no attribute {name!r}")

    return type(kind.__name__, (kind,), {"__getattr__": attribute})
