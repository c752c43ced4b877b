"""Tangent vectors that have several parts, with the arithmetic of a vector space.

`Product` and `FixedRankEmbedded` return them, so that `2 * v` scales v, and does not repeat a list.
"""

import operator
from typing import Any, TypeVar

from ..helpers.trees import Tree, map_leaves

K = TypeVar("K", bound=type)

_OPERATORS = {
    "__add__": lambda u, v: map_leaves(operator.add, u, v),
    "__radd__": lambda u, v: u if type(v) is int and v == 0 else u + v,  # `sum` starts from 0
    "__sub__": lambda u, v: map_leaves(operator.sub, u, v),
    "__rsub__": lambda u, v: -u + v,
    "__mul__": lambda u, factor: map_leaves(lambda leaf: leaf * factor, u),
    "__rmul__": lambda u, factor: u * factor,
    "__truediv__": lambda u, divisor: map_leaves(lambda leaf: leaf / divisor, u),
    "__neg__": lambda u: map_leaves(operator.neg, u),
    # A list's own would extend and repeat it.
    "__iadd__": lambda u, v: u + v,
    "__imul__": lambda u, factor: u * factor,
    "__array_ufunc__": None,  # so that a NumPy scalar leaves the product to __rmul__
}


def with_arithmetic(kind: K) -> K:
    """Give a class the arithmetic of vectors. A named tuple could not inherit it."""
    for name, method in _OPERATORS.items():
        setattr(kind, name, method)
    return kind


class _AsItsBase(type):
    """A class that tables of types take for its base.

    torch.func wants a tangent vector in the very containers of the point. It looks them up by
    type, and compares their names.
    """

    def __eq__(cls, other: object) -> bool:
        return other is cls or other is cls.__base__

    def __hash__(cls) -> int:
        return hash(cls.__base__)

    def __repr__(cls) -> str:
        return repr(cls.__base__)


@with_arithmetic
class TangentList(list[Any], metaclass=_AsItsBase):
    pass


@with_arithmetic
class TangentTuple(tuple[Any, ...], metaclass=_AsItsBase):
    pass


def as_tangent(parts: Tree) -> Tree:
    """`parts` with the arithmetic of vectors, if it is a plain list or tuple."""
    if type(parts) is list:
        return TangentList(parts)
    return TangentTuple(parts) if type(parts) is tuple else parts
