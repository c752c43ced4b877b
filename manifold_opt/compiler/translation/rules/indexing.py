"""Indexing that is a selection in disguise. Gathers and scatters are left to the back ends."""

from collections.abc import Sequence

import torch

from ...ir.term import Term
from .table import rule


@rule("index_put")
def fill_under_mask(
    out: Term, x: Term, indices: Sequence[Term | None], value: Term, accumulate: bool = False
) -> Term | None:
    """`x[mask] = number`, for which torch would count the mask."""
    *skipped, mask = indices
    if accumulate or any(skipped) or mask is None or mask.dtype != torch.bool:
        return None
    if value.count(None) != 1:
        return None
    trailing = len(x.shape) - len(skipped) - len(mask.shape)
    return out.coerce(value.reshape()).where(mask.reshape(*mask.shape, *[1] * trailing), x)
