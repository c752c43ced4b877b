"""Trees of tensors: nested lists, tuples and dicts, in which anything else is a leaf.

Points, tangent vectors and states are such trees. Every layer walks and combines them by these
functions.
"""

import copy
import numbers
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeAlias, TypeVar

import numpy
import torch
from torch import Tensor

from .arrays import is_scipy_sparse

Tree: TypeAlias = Any
T = TypeVar("T")
_BRANCHES = tuple, list, dict
_USUAL_LEAVES = {Tensor, float, int, type(None)}  # `isinstance` is slow to say no


def _is_branch(table: dict[Any, Any]) -> bool:
    """Whether a dict is a container. SciPy's DOK matrix is a dict too, but is a leaf."""
    return type(table) is dict or not is_scipy_sparse(table)


def leaves(tree: Tree) -> list[Any]:
    if type(tree) is Tensor:  # the usual point, and a call's overhead is mostly such walks
        return [tree]
    if not isinstance(tree, (tuple, list)):
        if not (isinstance(tree, dict) and _is_branch(tree)):
            return [tree]
        tree = tree.values()
    found = []
    for branch in tree:
        if type(branch) in _USUAL_LEAVES or not isinstance(branch, _BRANCHES):
            found.append(branch)
        elif type(branch) is not tuple or branch:  # () stands for many a part that is absent
            found += leaves(branch)
    return found


def map_leaves(function: Callable[..., Any], tree: Tree, *others: Tree) -> Tree:
    """Apply `function` leaf by leaf. The result has the containers of the first tree."""
    if type(tree) in _USUAL_LEAVES:
        return function(tree, *others)
    if isinstance(tree, dict) and _is_branch(tree):
        result = {} if type(tree) is dict else copy.copy(tree)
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


def sequence_like(like: Any, items: list[Any]) -> Tree:
    """A list, tuple or named tuple of the same type as `like`."""
    return type(like)(*items) if hasattr(like, "_fields") else type(like)(items)


def map_branches(function: Callable[[Tree], Tree], tree: Tree) -> Tree:
    """Apply `function` to each item of the outermost container. A leaf is returned as it is."""
    if isinstance(tree, dict):
        return {key: function(branch) for key, branch in tree.items()}
    return sequence_like(tree, [*map(function, tree)]) if isinstance(tree, (list, tuple)) else tree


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


def as_tensor(value: object) -> Tensor | None:
    """`value` if it is a tensor, else a copy as one, or None if it holds anything but numbers."""
    if isinstance(value, Tensor):
        return value
    if isinstance(value, (list, tuple)) and any(isinstance(x, Tensor) for x in leaves(value)):
        # Stacking, unlike torch.tensor, keeps autograd's graph.
        parts = [part for item in value if (part := as_tensor(item)) is not None]
        fits = len(parts) == len(value) and len({part.shape for part in parts}) == 1
        return torch.stack(parts) if fits else None
    if not isinstance(value, (numbers.Number, numpy.ndarray, numpy.generic, list, tuple)):
        return None
    try:
        array = numpy.array(value, order="C")
        return torch.from_numpy(array.astype(array.dtype.newbyteorder("="), copy=False))
    except (TypeError, ValueError):
        return None


def to_numpy(tree: Tree) -> Tree:
    return map_leaves(lambda leaf: leaf.numpy(force=True), tree)
