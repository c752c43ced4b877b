"""Finds the variables from which the user's functions read NumPy's and SciPy's data and code.

conversion.py passes the functions and their `args`, and gets the variables with a way to set each.
The search follows closures, defaults, containers, and the globals and attributes that code names.
"""

import argparse
import collections
import contextlib
import functools
import operator
import os
import sys
import threading
import types
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import torch

from ..helpers.arrays import is_scipy_sparse
from ..helpers.trees import sequence_like

_MAX_OBJECTS, _MAX_ENTRIES = 5000, 1000
_LIBRARIES = {"manifold_opt", "torch", "numpy", "scipy", "_pytest", *sys.stdlib_module_names}
_ATOMS = {bool, int, float, complex, str, bytes, type(None), torch.Tensor, torch.nn.Parameter}
_RECORDS = torch.nn.Module, types.SimpleNamespace, argparse.Namespace
_CALLED_UNNAMED = {"forward", "__call__", "__getitem__", "__matmul__", "__rmatmul__", "_modules"}
IS_GONE = LookupError, AttributeError, ValueError  # of a deleted variable, an empty slot or cell

replacing = threading.RLock()
"""Held while a variable of the user's holds a stand-in, and by whoever must not see that."""
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=replacing.acquire,
        after_in_parent=replacing.release,
        after_in_child=replacing.release,
    )


class Variable(NamedTuple):
    name: str
    value: Any  # one that is wanted, or a tuple that holds some
    get: Callable[[], Any]
    put: Callable[[Any], object]


def parts_of(value: Any) -> list[Any]:
    """The items of nested tuples, or else the value itself.

    A tuple must be replaced whole. Any other container must stay the same object, and is not
    opened.
    """
    is_tuple = isinstance(value, tuple)
    return [part for item in value for part in parts_of(item)] if is_tuple else [value]


def with_parts(value: Any, parts: Iterator[Any]) -> Any:
    if not isinstance(value, tuple):
        return next(parts)
    items = [with_parts(item, parts) for item in value]
    return sequence_like(value, items)


class CapturedArrays:
    def __init__(self, roots: Iterable[Any], is_wanted: Callable[[Any], bool]) -> None:
        self._is_wanted = is_wanted
        self.variables: list[Variable] = []
        self.codes: list[types.CodeType] = []  # of the user's functions that were reached
        self._names = set(_CALLED_UNNAMED)
        self._seen: dict[object, Any] = {}
        self._queue = collections.deque(root for root in roots if not is_wanted(root))
        self._owners: list[tuple[Any, set[str]]] = []  # with their attributes not yet followed
        with replacing:
            while self._queue:
                if type(value := self._queue.popleft()) not in _ATOMS and self._is_new(value):
                    self._visit(value)
                if not self._queue:
                    self._follow_named_attributes()

    def _is_new(self, owner: Any, *key: object) -> bool:
        if (id(owner), *key) in self._seen or len(self._seen) > _MAX_OBJECTS:
            return False
        self._seen[id(owner), *key] = owner  # so that no id is used twice
        return True

    def _follow(self, owner: Any, key: Any, get: Any = getattr, put: Any = setattr) -> None:
        try:
            value = get(owner, key)
        except IS_GONE:
            return
        if type(value) in _ATOMS or not self._is_new(owner, key):
            return
        if any(map(self._is_wanted, parts := parts_of(value))):
            access = functools.partial(get, owner, key), functools.partial(put, owner, key)
            self.variables.append(Variable(str(key), value, *access))
            self._queue += [part for part in parts if not self._is_wanted(part)]
        else:
            self._queue.append(value)

    def _follow_entries(self, table: Any, keys: Iterable[Any]) -> None:
        for key in keys:
            self._follow(table, key, operator.getitem, operator.setitem)

    def _visit(self, value: Any) -> None:
        if isinstance(value, types.FunctionType):
            self._visit_function(value)
        elif isinstance(value, (types.MethodType, staticmethod, classmethod)):
            self._queue += getattr(value, "__self__", None), value.__func__
        elif isinstance(value, property):
            self._queue.append(value.fget)
        elif isinstance(value, functools.partial):
            self._queue += value.func, value.keywords
            self._follow(value, "args", put=_set_partial_args)
        elif isinstance(value, (dict, list, tuple)) and len(value) <= _MAX_ENTRIES:
            if isinstance(value, tuple):
                self._queue += value
            elif not is_scipy_sparse(value):  # whose DOK format is a dict
                self._follow_entries(
                    value, [*value] if isinstance(value, dict) else range(len(value))
                )
        elif isinstance(value, (type, types.ModuleType)):
            if _is_users(value.__module__ if isinstance(value, type) else value.__name__):
                self._owners.append((value, set(vars(value))))
                self._queue += getattr(value, "__bases__", ())
        elif isinstance(value, _RECORDS) or _is_users(type(value).__module__):
            self._queue.append(type(value))
            self._owners.append((value, {*_attributes(value), *_slots(type(value))}))

    def _visit_function(self, function: types.FunctionType) -> None:
        for cell in function.__closure__ or ():
            self._follow(cell, "cell_contents")
        if not _is_users(function.__globals__.get("__name__")):
            return  # a wrapper, whose closure holds the user's function
        self.codes.append(function.__code__)
        self._names.update(names := _names_in(function.__code__))
        self._follow_entries(function.__globals__, filter(function.__globals__.__contains__, names))
        self._follow(function, "__defaults__")
        self._queue.append(function.__kwdefaults__)

    def _follow_named_attributes(self) -> None:
        for owner, left in self._owners:
            named = sorted(left & self._names)
            left.difference_update(named)
            for name in named:
                if isinstance(owner, type):
                    self._follow(owner, name, lambda kind, key: vars(kind)[key])
                elif name in (table := _attributes(owner)):
                    self._follow_entries(table, [name])
                else:
                    self._follow(owner, name, put=object.__setattr__)


@functools.lru_cache(maxsize=1024)
def _names_in(code: types.CodeType) -> tuple[str, ...]:
    """The globals and attributes that it mentions, with its lambdas and inner functions."""
    inner = [each for each in code.co_consts if isinstance(each, types.CodeType)]
    return tuple(sorted(set(code.co_names).union(*map(_names_in, inner))))


def _is_users(module: object) -> bool:
    return str(module).partition(".")[0] not in _LIBRARIES


def _attributes(owner: object) -> dict[str, Any]:
    with contextlib.suppress(TypeError):  # it has only slots
        return vars(owner)
    return {}


def _slots(kind: type) -> list[str]:
    members = (member for base in kind.__mro__ for member in vars(base).items())
    return [name for name, member in members if isinstance(member, types.MemberDescriptorType)]


def _set_partial_args(partial: Any, _name: str, args: tuple[Any, ...]) -> None:
    partial.__setstate__((partial.func, args, partial.keywords, vars(partial)))
