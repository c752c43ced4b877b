"""Walks the factors of a manifold, through products, powers and the real view of a complex one.

restricted.py and box.py pass a value with a part for each factor, and get a tree like a point.
"""

from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

from ..helpers.trees import Tree, map_leaves
from .manifold import Manifold
from .power import Power
from .product import Product, mismatch
from .real_view import RealView

OfFactor: TypeAlias = Callable[[Any, tuple[int, ...], Any, str], Any]
"""Takes a factor, the counts of the powers around it, its part of a value, and that part's name."""


def factors_of(M: Manifold) -> Tree:
    """The factors that are no product or power, in the containers of a point."""
    if isinstance(M, Product):
        return map_leaves(factors_of, M.manifolds)
    if isinstance(M, (Power, RealView)):
        return factors_of(M.manifold if isinstance(M, Power) else M.complex)
    return M


def for_each_factor(
    function: OfFactor,
    M: Manifold,
    value: Tree,
    name: str = "",
    is_for_all: OfFactor = lambda *_: False,
) -> Tree:
    """Call `function` on each factor and its part of `value`. Gives a tree of the results.

    `is_for_all` says whether a value that a product is given goes to each of its factors.

    A key that a dict leaves out stands for None.
    """

    def walk(M: Tree, counts: tuple[int, ...], value: Any, name: str, owner: Any = None) -> Tree:
        if isinstance(M, RealView):
            return walk(M.complex, counts, value, name)
        if isinstance(M, Power):
            return walk(M.manifold, (*counts, M.n), value, name)
        if isinstance(M, Product):
            return walk(M.manifolds, counts, value, name, M)
        if isinstance(M, Manifold):
            return function(M, counts, value, name)
        if value is None or is_for_all(owner, counts, value, name):
            return map_leaves(lambda factor: walk(factor, counts, value, name), M)
        if isinstance(M, dict):
            if not isinstance(value, Mapping) or not value.keys() <= M.keys():
                raise mismatch(name, f"a dict with some of the keys {list(M)}", M, value)
            return {k: walk(M[k], counts, value.get(k), f"{name}[{k!r}]", owner) for k in M}
        if not isinstance(value, (list, tuple)) or len(value) != len(M):
            raise mismatch(name, f"a list or tuple of {len(M)} parts", M, value)
        return [walk(M[i], counts, value[i], f"{name}[{i}]", owner) for i in range(len(M))]

    return walk(M, (), value, name)
