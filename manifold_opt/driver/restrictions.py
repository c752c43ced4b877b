"""`fixed=` and `bounds=`: from the options of a call to the tensors that its program takes.

solve.py passes the start, and gets one that lies within the bounds, with a `Restriction`.
"""

import torch
from torch import Tensor

from ..helpers.stacks import repeated
from ..helpers.trees import Tree, leaves, map_leaves
from ..manifolds.box import Box, bounds_of
from ..manifolds.real_view import real_view
from ..manifolds.restricted import Restriction, fixed_masks
from .options import Request


def restricted_start(request: Request, start: Tree) -> tuple[Tree, Restriction]:
    """In a batch each instance gets a copy of the restriction, as it has a start of its own."""
    M, options, like = real_view(request.manifold), request.options, leaves(start)[0]
    restriction = Restriction(is_fixed := fixed_masks(M, options.fixed, like.device))
    if options.bounds is not None:
        lower, upper = bounds_of(M, options.bounds, like.dtype, like.device)
        box = Box(M, lower, upper)
        box.map(_require_inside, start, is_fixed)
        # A start that is not finite stays so, and is refused as it is without bounds.
        start = map_leaves(lambda x, new: new.where(x.isfinite(), x), start, box.clipped(start))
        is_fixed = box.map(lambda low, high, mask: mask | (low == high), is_fixed)
        restriction = Restriction(is_fixed, lower, upper)
    if options.is_batch:
        restriction = map_leaves(Tensor.contiguous, repeated(restriction, len(like)))
    return start, restriction


def _require_inside(lower: Tensor, upper: Tensor, x: Tensor, is_fixed: Tensor) -> Tensor:
    if (is_outside := is_fixed & ((x < lower) | (x > upper))).any():
        index = tuple(torch.nonzero(is_outside)[0].tolist())
        raise ValueError(
            f"The entry of x0 at index {index} is fixed at {x[index]:g}, which is outside its "
            "bounds. Move it inside, or give that entry infinite bounds."
        )
    return x
