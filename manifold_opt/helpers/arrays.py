"""Tells NumPy's and SciPy's data from other values, without importing SciPy."""

import dis
import sys
from collections.abc import Callable, Container
from contextvars import ContextVar
from types import BuiltinFunctionType, FrameType, FunctionType, ModuleType
from typing import Any

import numpy
import torch
from torch import Tensor

_DENSE = numpy.ndarray, numpy.memmap, numpy.matrix  # a masked array would lose its mask
_FUNCTIONS: Any = FunctionType, BuiltinFunctionType, type(numpy.stack)
_WIDENED = {"u2": "i8", "u4": "i8", "u8": "i8"}  # torch has few ops for these
_DTYPES = {"b1", "u1", "i1", "i2", "i4", "i8", "f2", "f4", "f8", "c8", "c16", *_WIDENED}

on_meeting: ContextVar[Callable[[], None] | None] = ContextVar("on_meeting", default=None)
"""What a recorder calls when NumPy asks for a tensor as an array."""


def is_array(value: Any) -> bool:
    """Whether it is a NumPy array that a tensor can hold."""
    return type(value) in _DENSE and value.dtype.str[1:] in _DTYPES


def is_scipy_sparse(value: object) -> bool:
    sparse = sys.modules.get("scipy.sparse")
    return sparse is not None and sparse.issparse(value)


def is_linear_operator(value: object) -> bool:
    linalg = sys.modules.get("scipy.sparse.linalg")
    return linalg is not None and isinstance(value, linalg.LinearOperator)


def is_foreign(value: Any) -> bool:
    """Whether it is an array, a sparse matrix or a `LinearOperator` that can be converted."""
    if (kind := type(value)) in _DENSE:
        return is_array(value)
    if kind is Tensor or kind is not value.__class__:  # as for a stand-in
        return False
    return bool(value.ndim == 2) if is_scipy_sparse(value) else is_linear_operator(value)


def is_numpy_code(value: Any) -> bool:
    """Whether it is a module or a plain function of NumPy's or SciPy's that may make arrays."""
    if isinstance(value, ModuleType):
        home = value.__name__
    elif isinstance(value, _FUNCTIONS) and value.__name__ != "issparse":
        home = value.__module__
    else:
        return False
    return str(home).partition(".")[0] in ("numpy", "scipy")


def array_as_tensor(array: Any) -> Tensor:
    """The array as a contiguous tensor, which shares its memory if it can."""
    dtype = numpy.dtype(_WIDENED.get(code := array.dtype.str[1:], code))  # in the native order
    array = numpy.asarray(array, dtype, order="C")
    is_fit = array.flags.behaved and min(array.strides, default=0) >= 0
    return torch.from_numpy(array if is_fit else array.copy())


def is_at_operator(frame: FrameType) -> bool:
    """Whether the frame is running one of Python's operators, such as `@`."""
    return dis.opname[frame.f_code.co_code[frame.f_lasti]] in ("BINARY_OP", "COMPARE_OP")


def advice_for(frame: FrameType, converted: Container[int] = ()) -> str:
    """Advice for the expression in `frame` where an array has met a tensor.

    It names the variables in it that hold arrays, except those whose ids are in `converted`.
    """
    variables, found = frame.f_globals | frame.f_locals, dict[str, None]()
    steps = {step.offset: step for step in dis.get_instructions(frame.f_code)}
    running = steps[max(offset for offset in steps if offset <= frame.f_lasti)]
    for step in steps.values():
        is_variable = step.opname.startswith(("LOAD_FAST", "LOAD_DEREF", "LOAD_GLOBAL"))
        if is_variable and _is_inside(step, running):
            for name in step.argval if isinstance(step.argval, tuple) else [step.argval]:
                value = variables.get(name)
                is_data = isinstance(value, numpy.ndarray) or is_scipy_sparse(value)
                if (is_data or is_linear_operator(value)) and id(value) not in converted:
                    found[f"{name} (of type {type(value).__name__})"] = None
    return (
        f"On that line a tensor meets {' or '.join(found) or 'data of NumPy or SciPy'}, which the "
        "solver could not convert. Convert an array by torch.as_tensor(A), and a SciPy matrix by "
        "torch.sparse_csr_tensor(A.indptr, A.indices, A.data, A.shape), after A = A.tocsr()."
    )


def _is_inside(step: dis.Instruction, outer: dis.Instruction) -> bool:
    a: Any = step.positions
    b: Any = outer.positions
    if not (a and b) or None in (*a, *b):
        return False
    is_after = (a.lineno, a.col_offset) >= (b.lineno, b.col_offset)
    return bool(is_after and (a.end_lineno, a.end_col_offset) <= (b.end_lineno, b.end_col_offset))
