"""What the package may assume about a manifold that a user has written.

Given such a manifold, this finds its part of the cache key, for `internal.manifold_key`, and checks
that it has declared its complex points, for the base classes.

A user's method may read anything: an attribute, a global, a tensor that changes in place. Neither
its code nor one trace of it shows all of that. So a key covers a user's method only where the
user has vouched for it, by giving `geometry_key`.
"""

import enum
import hashlib
import inspect
import numbers
from collections.abc import Callable, Hashable
from typing import Any

import numpy
import torch
from torch import Tensor

from ..helpers.trees import Tree, leaves

BUILT_IN = f"{__package__}."
"""How the module's name begins for each of our own classes."""

# A subclass may set these freely: the key holds the values of all but the last, which is abc's.
_HARMLESS = {
    "dim",
    "has_complex_points",
    "has_euclidean_metric",
    "has_finite_diameter",
    "_abc_impl",
}

KeyOf = Callable[[Any], Hashable | None]


class _NoKey(Exception):
    """A manifold inside a `geometry_key` has no key of its own."""


def is_built_in(kind: type) -> bool:
    return kind.__module__.startswith(BUILT_IN)


def require_declared_if_complex(manifold: Any, tree: Tree, name: str) -> None:
    """Refuse a complex tensor on a user's manifold that has not set `has_complex_points`."""
    if manifold.has_complex_points or is_built_in(type(manifold)):
        return
    if any(leaf.is_complex() for leaf in leaves(tree)):
        raise TypeError(
            f"{name} is complex, but {manifold} has not declared complex points. Set "
            f"has_complex_points = True in the class {type(manifold).__name__}. If its points "
            "are meant to be real, take .real."
        )


def key_of_subclass(manifold: Any, key_of: KeyOf) -> Hashable | None:
    """A key for what the user's classes add to ours, or None if they may read unknown state.

    A `geometry_key` covers the class that defines it, and that class's bases. Any other class may
    add members, but must override none. `key_of` gives the key of a manifold inside a key.
    """
    classes = type(manifold).__mro__
    author = next(kind for kind in classes if "geometry_key" in vars(kind))
    covered = [kind for kind in classes if is_built_in(kind) or kind in author.__mro__]
    for kind in classes:
        if kind not in covered and _overrides(kind, covered):
            return None
    if (stated := manifold.geometry_key()) is None:
        return None
    # So that a method which is assigned to the class later makes a new key.
    methods = tuple(
        member
        for kind in covered
        if not is_built_in(kind)
        for member in vars(kind).values()
        if inspect.isfunction(member) or isinstance(member, (property, staticmethod, classmethod))
    )
    try:
        return methods, _snapshot(stated, manifold, key_of)
    except _NoKey:
        return None


def _overrides(kind: type, covered: list[type]) -> bool:
    """Whether `kind` can change what the methods of the covered classes compute."""
    members = vars(kind)
    names = {name for name in members if not name.startswith("__")} - _HARMLESS
    # A property with a setter can stand in for an attribute that a constructor assigns.
    if "__getattribute__" in members or any(getattr(members[n], "fset", None) for n in names):
        return True
    return bool(names) and any(not names.isdisjoint(vars(base)) for base in covered)


def _snapshot(value: Any, owner: Any, key_of: KeyOf) -> Hashable:
    """A hashable copy of `value`, which no later change in place can reach."""
    if isinstance(value, (numbers.Number, numpy.bool_)):
        return type(value).__name__, repr(value)  # 1 equals 1.0, and 0.0 equals -0.0
    if value is None or isinstance(value, (str, bytes, enum.Enum, torch.dtype, torch.device)):
        return value
    if isinstance(value, (tuple, list, dict)):
        items = value.items() if isinstance(value, dict) else value
        return type(value), *[_snapshot(item, owner, key_of) for item in items]
    # Addresses count too: a program reads the memory of the tensor that it was recorded with, which
    # may have changed by the time that another tensor comes with the old entries.
    if isinstance(value, Tensor) and value.layout is torch.strided:
        place = value.device, value.data_ptr(), value.stride()
        return place, value.dtype, value.shape, _digest(value.numpy(force=True))
    if isinstance(value, numpy.ndarray) and not value.dtype.hasobject:
        return (value.ctypes.data, value.strides), value.dtype.str, value.shape, _digest(value)
    if hasattr(value, "_constructor_key"):  # a manifold
        if (key := key_of(value)) is None:
            raise _NoKey
        return key
    raise TypeError(
        f"The geometry_key of {owner} holds a value of type {type(value).__name__}, whose changes "
        "cannot be seen. Return numbers, strings, dense tensors, arrays and manifolds, in tuples, "
        "lists or dicts."
    )


def _digest(entries: numpy.ndarray) -> bytes:
    """A hash of the entries. A copy would take memory in each key of the cache."""
    return hashlib.sha256(entries.tobytes()).digest()
