"""Results of large ops with only their shapes and dtypes right, in memory that is never touched.

Recording an op runs it. In the arm of a costly branch, which a solve may never take, that could
cost more than the whole solve. So there recorder.py asks for a placeholder first.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..torch_private import Operator
from ..windows import broadcast_shapes

_LARGE = 2**18  # entries


def is_large(arg: object) -> bool:
    if not isinstance(arg, Tensor) or arg.layout is not torch.strided:
        return False
    return arg.is_floating_point() and arg.numel() >= _LARGE


def placeholder(operator: Operator, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """None for an op that must run."""
    if operator.name == "mm":
        return args[0].new_empty(len(args[0]), args[1].shape[1])
    if operator.name == "linalg_cholesky_ex":
        return args[0].new_empty(args[0].shape), args[0].new_zeros(args[0].shape[:-2]).int()
    if operator.name == "linalg_solve_triangular" and args[0].ndim == 2:
        return args[1].new_empty(args[1].shape)
    if operator.name not in ("add", "sub", "mul", "div", "pow") or kwargs:
        return None
    corners = [x[(slice(1),) * x.ndim] if isinstance(x, Tensor) else x for x in args]
    shape = broadcast_shapes(*(tuple(x.shape) for x in args if isinstance(x, Tensor)))
    return operator.function(*corners).new_empty(shape)
