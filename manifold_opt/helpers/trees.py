"""Trees of tensors: nested lists, tuples and dicts. Anything else is a leaf."""

import copy
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeAlias, TypeVar

import torch
from torch import Tensor

Tree: TypeAlias = Any
T = TypeVar("T")
_BRANCHES = dict, list, tuple


def leaves(tree: Tree) -> list[Any]:
    if type(tree) is Tensor:  # the usual point, and a call's overhead is mostly such walks
        return [tree]
    if isinstance(tree, dict):
        tree = list(tree.values())
    if isinstance(tree, (list, tuple)):
        return [leaf for branch in tree for leaf in leaves(branch)]
    return [tree]


def map_leaves(function: Callable[..., Any], tree: Tree, *others: Tree) -> Tree:
    """Apply `function` leaf by leaf. The result has the containers of the first tree."""
    if isinstance(tree, dict):
        result = copy.copy(tree)
        for key, branch in tree.items():
            result[key] = map_leaves(function, branch, *(other[key] for other in others))
        return result
    if isinstance(tree, (list, tuple)):
        mapped = [map_leaves(function, *branches) for branches in zip(tree, *others, strict=True)]
        return type(tree)(*mapped) if hasattr(tree, "_fields") else type(tree)(mapped)
    return function(tree, *others)


def unflatten(like: T, new_leaves: Iterable[Any]) -> T:
    return _refilled(like, iter(new_leaves))


def _refilled(tree: Tree, remaining: Iterator[Any]) -> Tree:
    if not isinstance(tree, (list, tuple)):
        return map_leaves(lambda _: next(remaining), tree)
    new = [_refilled(b, remaining) if isinstance(b, _BRANCHES) else next(remaining) for b in tree]
    return type(tree)(*new) if hasattr(tree, "_fields") else type(tree)(new)


def scale(factor: Tensor | float, u: Tree) -> Tree:
    return map_leaves(lambda leaf: factor * leaf, u)


def add_scaled(u: Tree, factor: Tensor | float, v: Tree) -> Tree:
    """u + factor·v"""
    return map_leaves(lambda a, b: a + factor * b, u, v)


def select(condition: Tensor, if_true: T, if_false: T) -> T:
    """Choose between two trees without reading `condition` on the host."""
    return map_leaves(lambda a, b: torch.where(condition, a, b), if_true, if_false)


def dot(u: Tree, v: Tree) -> Tensor:
    """The Euclidean inner product over all leaves."""
    first, *rest = leaves(map_leaves(lambda a, b: (a * b).sum(), u, v))
    return sum(rest, first)


def largest_entry(tree: Tree) -> Tensor:
    return torch.stack([leaf.abs().amax() for leaf in leaves(tree)]).amax()


def to_vector(tree: Tree) -> Tensor:
    return torch.cat([leaf.reshape(-1) for leaf in leaves(tree)])


def from_vector(like: T, vector: Tensor) -> T:
    """The inverse of `to_vector`. Leading axes of `vector` stay in front."""
    parts = vector.split([leaf.numel() for leaf in leaves(like)], -1)
    shapes = [vector.shape[:-1] + leaf.shape for leaf in leaves(like)]
    return unflatten(like, map(Tensor.reshape, parts, shapes))


def variable(tree: T) -> T:
    """A copy for autograd to differentiate by."""
    return map_leaves(lambda leaf: leaf.detach().clone().requires_grad_(), tree)
