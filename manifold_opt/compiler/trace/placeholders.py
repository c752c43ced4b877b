"""Results of large ops with only their shapes and dtypes right, in memory that is never touched.

Recording an op runs it. For a solver on long vectors that would take more time and memory than its
steps do, and so would the arm of a costly branch, which a solve may never take. A tape holds no
values, so there recorder.py asks for a placeholder first.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy
import torch
from torch import Tensor

from ...helpers.trees import map_leaves
from ..torch_private import Operator, with_sign_flags, without_dispatch_modes
from .tape import PADDING, TensorPlace

_LARGE = 2**18  # entries

# As for pointwise ops, each axis of their results has length 1, or that of an argument's axis.
_KEEP_LENGTHS = {
    *("clone", "_to_copy", "zeros_like", "index_select", "tril", "triu"),
    *("sum", "mean", "amax", "amin", "linalg_vector_norm", "mm", "bmm", "mv", "dot"),
    *("linalg_qr", "linalg_cholesky_ex", "linalg_solve_triangular"),
}


class NeedsValues(BaseException):
    """Code is about to read a placeholder. No Exception, which that code might catch."""


def is_large(arg: object) -> bool:
    if not isinstance(arg, Tensor) or arg.layout is not torch.strided:
        return False
    return arg.is_floating_point() and arg.numel() >= _LARGE


def handles_large(operator: Operator, args: Sequence[Any]) -> bool:
    """Whether an argument is large, or else the result, as that of padding may be."""
    return math.prod(args[1]) >= _LARGE if operator.name in PADDING else any(map(is_large, args))


def placeholder(operator: Operator, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """None for an op that must run. Any other runs on a small corner of each argument."""
    if operator.name in PADDING:
        return untouched_zeros(args[0], args[1], range(len(args[1])))
    is_known = operator.is_pointwise or operator.name in _KEEP_LENGTHS
    tensors = [arg for arg in (*args, *kwargs.values()) if isinstance(arg, Tensor)]
    if not is_known or operator.namespace != "aten" or operator.name == "equal":
        return None
    if any(tensor.layout is not torch.strided for tensor in tensors):
        return None
    # Distinct lengths stay distinct and in order, so that torch still checks and tells them.
    lengths = sorted({0, 1, *(length for tensor in tensors for length in tensor.shape)})

    def corner(arg: Any) -> Any:
        if not isinstance(arg, Tensor):
            return arg
        part = arg.as_strided([*map(lengths.index, arg.shape)], arg.stride())
        return torch.zeros_like(part) if operator.name == "index_select" else part

    def enlarged(small: Tensor) -> Tensor:
        order = sorted(range(small.ndim), key=lambda axis: -small.stride()[axis])
        return untouched_zeros(small, [lengths[length] for length in small.shape], order)

    corners = {name: corner(arg) for name, arg in kwargs.items()}
    return map_leaves(enlarged, operator.function(*map(corner, args), **corners))


def untouched_zeros(like: Tensor, shape: Sequence[int], order: Sequence[int]) -> Tensor:
    """`order` gives the axes from slowest to fastest."""
    strides = [0] * len(shape)
    for position, axis in enumerate(order):
        strides[axis] = math.prod(shape[faster] for faster in order[position + 1 :])
    if not like.is_cpu or 0 in shape:
        return like.new_empty_strided(shape, strides).zero_()
    # NumPy leaves the zeros to the system, which gives no page before it is written.
    memory = torch.from_numpy(numpy.zeros(math.prod(shape) * like.itemsize, numpy.uint8))
    empty = torch.empty(0, dtype=like.dtype, device=like.device)
    return empty.set_(memory.untyped_storage(), 0, shape, strides)


class SharedZeros:
    """Gives tensors that nothing will write to. Each has its own storage, but all share memory."""

    def __init__(self) -> None:
        self._bytes = numpy.zeros(0, numpy.uint8)

    def like(self, place: TensorPlace) -> Tensor:
        size = max(place.window.span, 1) * place.dtype.itemsize
        if size > len(self._bytes):
            self._bytes = numpy.zeros(2 * size, numpy.uint8)
        with without_dispatch_modes():
            memory = torch.from_numpy(self._bytes[:size]).view(place.dtype).to(place.device)
            tensor = memory.as_strided(place.shape, place.strides)
            return with_sign_flags(tensor, place.conjugated, place.negated).detach()
