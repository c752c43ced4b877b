"""A random point near a given one, at which the checks compare a cost with its recording."""

import torch
from torch import Tensor

from ..helpers.trees import Tree, leaves, map_leaves, scale
from .layout import Layout
from .manifold import Manifold
from .product import Product

_MANY_ROWS, _SOME_ROWS = 2**15, 2**12


def point_near(M: Manifold, x: Tree, distance: float, generator: torch.Generator) -> Tree:
    """A random point at `distance` from x. Of a long table it moves and repeats the first rows.

    A retraction of all rows in eager torch would take many times the table's memory.
    """
    if isinstance(M, Product) and any(map(_is_long, leaves(x))):
        return map_leaves(lambda M, x: point_near(M, x, distance, generator), M.manifolds, x)
    if _is_long(x) and (some := Layout(M, x.shape, x.shape).of_rows(_SOME_ROWS)):
        moved = point_near(some.manifold, x[:_SOME_ROWS], distance, generator)
        return moved.index_select(0, torch.arange(len(x), device=x.device) % _SOME_ROWS)
    return M.retraction(x, scale(distance, M.random_tangent_vector(x, generator=generator)))


def _is_long(x: Tree) -> bool:
    return isinstance(x, Tensor) and x.ndim == 2 and len(x) >= _MANY_ROWS
