"""The point at which `covariance` and `hessian_spectrum` look: a user's x, checked and copied."""

import torch

from ..driver.call import starting_point
from ..driver.options import Options
from ..helpers.trees import Tree, map_leaves, to_vector
from ..manifolds import Manifold
from ..manifolds.internal import conform_point
from ..manifolds.real_view import real_view


def checked_point(M: Manifold, x: Tree) -> Tree:
    """A copy of `x` in real tensors, as a solver would hold it. Raises if it is not on `M`."""
    if hasattr(x, "point"):
        raise TypeError("x must be a point, but is a result. Pass result.point.")
    conform_point(M, x, "x")
    point = map_leaves(torch.clone, starting_point(M, x, Options()))
    if not to_vector(point).isfinite().all():
        raise ValueError("x has entries that are NaN or infinite. Pass the point of a solve.")
    if not real_view(M).contains(point):
        raise ValueError(f"x is not on {M}. Pass M.project_point(x), the nearest point that is.")
    return point
