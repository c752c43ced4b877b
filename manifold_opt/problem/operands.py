"""Hands NumPy's and SciPy's data to torch's functions, as tensors of a fitting dtype.

conversion.py runs the user's functions under `Converting`, and stand_ins.py supplies the operands.
"""

import functools
import operator
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ..helpers.trees import Tree, leaves, map_leaves

BinaryOp = Callable[[Any, Any], Any]

_MATMULS = {"matmul", "__matmul__", "__rmatmul__", "mm", "mv", "_sparse_mm", "spmm"}
_OPERATORS: dict[str, BinaryOp] = {
    **dict.fromkeys(_MATMULS, operator.matmul),
    **{name: getattr(operator, name) for name in ("add", "sub", "mul")},
    "__rsub__": operator.sub,
}
# These refuse operands of different dtypes.
_PRODUCTS = _MATMULS | {"dot", "vdot", "inner", "bmm", "einsum", "tensordot", "linear", "addmm"}
_PRODUCTS |= {"addmv", "linalg_matmul", "linalg_solve", "linalg_vecdot", "linalg_multi_dot"}
_PRODUCTS |= {"mse_loss", "binary_cross_entropy", "binary_cross_entropy_with_logits"}
_TAKE_ARRAYS = {"tensor", "as_tensor", "asarray", "new_tensor", "sparse_coo_tensor"}
_TAKE_ARRAYS |= {"sparse_csr_tensor", "sparse_csc_tensor"}
_PLAIN = {Tensor, int, float, bool, torch.dtype}


class Operand:
    """Data that torch's functions take in place of a tensor."""

    is_dense = True

    def read(self) -> Any:
        """The array or the matrix that it stands for."""
        raise NotImplementedError

    def as_tensor(self) -> Tensor:
        raise NotImplementedError

    def combined(self, op: BinaryOp, other: Any, is_reflected: bool) -> Any:
        """`op(self, other)`, or the other way round."""
        raise NotImplementedError

    @classmethod
    def __torch_function__(
        cls, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        """Take part in torch's functions. Else torch would refuse an operand before any mode."""
        return in_torch(func, args, kwargs or {})


class Converting(TorchFunctionMode):
    """Gives torch the tensors of operands, in the precision and on the device of `like`."""

    def __init__(self, like: Tensor) -> None:
        super().__init__()
        self.dtype, self.device = like.dtype.to_real(), like.device
        self.is_needed = False  # whether torch would have refused the data as they were

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if not kwargs and _PLAIN.issuperset(map(type, args)):  # as for most calls
            return func(*args)
        return in_torch(func, args, kwargs or {})


converting: ContextVar[Converting | None] = ContextVar("converting", default=None)
"""The mode in force. Where there is none, as on another thread, an operand acts as its original."""


def current_mode() -> Converting:
    mode = converting.get()
    assert mode is not None, "only a converted function turns its data into tensors"
    return mode


def originals(tree: Tree) -> Tree:
    """`tree` with each operand replaced by what it stands for. A tree with none is not copied."""
    if not any(isinstance(leaf, Operand) for leaf in leaves(tree)):
        return tree
    return map_leaves(lambda leaf: leaf.read() if isinstance(leaf, Operand) else leaf, tree)


def in_torch(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    given = leaves([args, kwargs])
    if not (operands := [each for each in given if isinstance(each, Operand)]):
        return func(*args, **kwargs)
    name, mode = getattr(func, "__name__", ""), converting.get()
    if mode is None or name in _TAKE_ARRAYS:
        args, kwargs = map_leaves(copied, (args, kwargs))
        return func(*args, **kwargs)
    is_index = name in ("__getitem__", "__setitem__") and isinstance(args[0], Tensor)
    mode.is_needed |= not is_index or any(isinstance(value, Operand) for value in args[2:])
    is_operator = len(given) == 2 and name in _OPERATORS and func is not torch.mul
    if is_operator and not all(each.is_dense for each in operands):
        (a, b), op = given[::-1] if name.startswith("__r") else given, _OPERATORS[name]
        return a.combined(op, b, False) if isinstance(a, Operand) else b.combined(op, a, True)
    return _with_tensors(func, name, (args, kwargs), mode.dtype)


def copied(leaf: Any) -> Any:
    """What an operand stands for, in memory that may be written to."""
    if not isinstance(leaf, Operand):
        return leaf
    return leaf.read().copy() if leaf.is_dense else leaf.read()


def _with_tensors(func: Any, name: str, arguments: Tree, least: torch.dtype) -> Any:
    """Call `func` on the operands' tensors, in a precision of at least `least`."""
    floats = [x.dtype.to_real() for x in leaves(arguments) if is_inexact(x)]
    real = functools.reduce(torch.promote_types, floats, least)

    def converted(leaf: Any) -> Any:
        if not isinstance(leaf, Operand):
            return leaf
        if is_inexact(tensor := leaf.as_tensor()):
            return tensor.to(real.to_complex() if tensor.is_complex() else real)
        return tensor if tensor.dtype is torch.bool else tensor.long()  # uint8 would be a mask

    def all_as(dtype: torch.dtype) -> Any:
        return map_leaves(lambda x: x.to(dtype) if isinstance(x, Tensor) else x, args)

    args, kwargs = map_leaves(converted, arguments)
    if name in _PRODUCTS:
        is_complex = any(isinstance(x, Tensor) and x.is_complex() for x in leaves(args))
        return func(*all_as(real.to_complex() if is_complex else real), **kwargs)
    result = func(*args, **kwargs)
    # Of integers alone, as in torch.log(counts), torch computes in its default dtype.
    is_coarse = is_inexact(result) and result.dtype.itemsize < real.itemsize
    if is_coarse and not (kwargs or any(map(is_inexact, leaves(args)))):
        return func(*all_as(real))
    return result


def is_inexact(value: Any) -> bool:
    return isinstance(value, Tensor) and (value.is_floating_point() or value.is_complex())
