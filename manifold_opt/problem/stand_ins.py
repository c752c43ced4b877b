"""What the user's functions get in place of NumPy's and SciPy's data.

conversion.py makes them. Beside a tensor, a stand-in is a tensor (operands.py). Anywhere else it is
what it stands for, so `A.std()` and `A * x` keep the meaning that their library gives them. To
leave torch it reads its own tensor, and so a recording knows what it has assumed.

`Array` stands for a dense array, `Matrix` for a sparse matrix or an operator, and `Library` for a
module or function of NumPy's or SciPy's. `ArrayView` is the fallback where only a true array works.
"""

import functools
import numbers
import operator
from collections.abc import Callable
from typing import Any

import numpy
import torch
from torch import Tensor

from ..helpers.arrays import (
    array_as_tensor,
    is_array,
    is_foreign,
    is_linear_operator,
    is_numpy_code,
    is_scipy_sparse,
)
from ..helpers.sparse import as_coo, from_scipy
from ..helpers.trees import leaves, map_leaves
from .linear_maps import LinearMap
from .operands import BinaryOp, Operand, converting, current_mode, in_torch, is_inexact, originals

_BINARY = "add", "sub", "mul", "matmul", "truediv", "floordiv", "mod", "pow", "and", "or", "xor"
_COMPARISONS = "lt", "le", "gt", "ge", "eq", "ne"
_OF_SCALARS = "bool", "int", "float", "complex", "index", "round", "hash"
_ON_INTEGERS = {operator.add, operator.sub, operator.mul}
_ARITHMETIC = {*_ON_INTEGERS, operator.truediv, operator.pow, operator.matmul}
# NumPy's functions that torch computes alike on floats, and so need no read.
_UFUNCS: dict[Any, Callable[..., Tensor]] = {
    getattr(numpy, name): getattr(torch, name)
    for name in ("sqrt", "exp", "log", "log1p", "sin", "cos", "tanh", "square", "absolute")
}


def stand_in(value: Any, tensor: Tensor | None = None) -> Any:
    """The stand-in for `value`. With no `tensor`, it is converted whenever it meets torch."""
    if isinstance(value, StandIn):
        return value
    if is_array(value):
        view = MatrixView if type(value) is numpy.matrix else ArrayView
        return value.view(view) if tensor is None else Array(tensor, value.dtype)
    if not is_foreign(value):
        return Library(value) if is_numpy_code(value) else value
    if is_scipy_sparse(value):
        return Matrix.of_sparse(value, tensor)
    return value if tensor is None else Matrix.of_operator(value, tensor)


def _in_numpy(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    found = function(*map(originals, args), **originals(kwargs))
    if converting.get() is None or not any(map(is_foreign, leaves(found))):
        return found
    return map_leaves(stand_in, found)


class Library:
    """A module or a function of NumPy's or SciPy's, whose results are stand-ins too."""

    def __init__(self, code: Any) -> None:
        self.__wrapped__ = code

    def __getattr__(self, name: str) -> Any:
        found = getattr(self.__wrapped__, name)
        return Library(found) if is_numpy_code(found) and converting.get() else found

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return _in_numpy(self.__wrapped__, *args, **kwargs)


class StandIn(Operand):
    """Sends each of Python's operators to `combined`."""

    def combined(self, op: BinaryOp, other: Any, is_reflected: bool) -> Any:
        pair = (other, self) if is_reflected else (self, other)
        return in_torch(op, pair, {}) if isinstance(other, Tensor) else _in_numpy(op, *pair)

    def dot(self, other: Any) -> Any:
        if isinstance(other, Tensor) and other.ndim <= 2:
            is_product = other.ndim and getattr(self, "ndim", 0)
            return self.combined(operator.matmul if is_product else operator.mul, other, False)
        return _in_numpy(lambda a, b: a.dot(b), self, other)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.read().__reduce_ex__(protocol)


def _operator_method(name: str, is_reflected: bool) -> Callable[[StandIn, Any], Any]:
    op = getattr(operator, f"__{name}__")
    return lambda self, other: self.combined(op, other, is_reflected)


for _name in _BINARY + _COMPARISONS:
    setattr(StandIn, f"__{_name}__", _operator_method(_name, False))
for _name in _BINARY:
    setattr(StandIn, f"__r{_name}__", _operator_method(_name, True))


class _Dense(StandIn):
    def __array_ufunc__(self, ufunc: Any, method: str, *inputs: Any, **kwargs: Any) -> Any:
        return _in_numpy(getattr(ufunc, method), *inputs, **kwargs)

    def __array_function__(self, func: Any, types: Any, args: Any, kwargs: Any) -> Any:
        return _in_numpy(func, *args, **kwargs)


class ArrayView(_Dense, numpy.ndarray):  # type: ignore[misc]
    """A true array, as `torch.from_numpy` needs. A recording cannot tell when it is read."""

    _copy: Any = None

    def read(self) -> Any:
        return self.view(numpy.ndarray)

    def as_tensor(self) -> Tensor:
        """A copy as a tensor, since autograd would not notice a later write to the array."""
        if self._copy is None or not numpy.array_equal(self._copy, self.read()):
            self._copy = self.read().copy()
        return array_as_tensor(self._copy).to(current_mode().device)


class MatrixView(ArrayView, numpy.matrix):  # type: ignore[misc]
    """A `numpy.matrix`, as SciPy's `todense` and `sum` give."""

    def read(self) -> Any:
        return self.view(numpy.matrix)

    @property
    def A(self) -> Any:
        return self.view(ArrayView)

    @property
    def A1(self) -> Any:
        return self.A.ravel()

    def combined(self, op: BinaryOp, other: Any, is_reflected: bool) -> Any:
        if op is operator.mul and isinstance(other, Tensor) and other.ndim:
            op = operator.matmul
        return super().combined(op, other, is_reflected)


class _Opaque(StandIn):
    """A stand-in whose entries only `read` gives, though `isinstance` takes it for its original."""

    shape: tuple[int, ...]
    __array_priority__ = 100.0  # above that of SciPy's matrices

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        found = getattr(self.read(), name)
        return functools.partial(_in_numpy, found) if callable(found) else stand_in(found)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._to_change(), name, originals(value))

    def __setitem__(self, index: Any, value: Any) -> None:
        self._to_change()[originals(index)] = originals(value)

    def _to_change(self) -> Any:
        return self.read()

    def __neg__(self) -> Any:
        return self.combined(operator.mul, -1, False)

    def __deepcopy__(self, memo: Any = None) -> Any:
        return self.copy()

    __copy__ = __deepcopy__


def _forwarded(name: str) -> Callable[..., Any]:
    return lambda self, *args: _in_numpy(getattr(self.read(), name), *args)


for _name in "getitem", "abs", "pos", "invert", "contains", "repr", "str", "format", *_OF_SCALARS:
    setattr(_Opaque, f"__{_name}__", _forwarded(f"__{_name}__"))


class Array(_Dense, _Opaque):
    """A dense array held in a tensor. Common operations stay in torch, and so suit new data too."""

    _tensor: Tensor
    dtype: Any

    def __init__(self, tensor: Tensor, dtype: Any = None) -> None:
        """`dtype` is the array's own, which the tensor may hold in wider integers."""
        dtype = numpy.dtype(dtype or str(tensor.dtype).removeprefix("torch."))
        vars(self).update(_tensor=tensor, shape=tuple(tensor.shape), dtype=dtype)

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        return numpy.ndarray if self.shape else self.dtype.type

    def read(self) -> Any:
        array = self._tensor.numpy(force=True).astype(self.dtype, copy=False)
        array.flags.writeable = False  # a write might not reach the user's array
        return array if self.shape else array[()]

    def _to_change(self, *_: Any) -> Any:
        raise TypeError("A converted array cannot be changed in place.")  # so views are tried next

    def as_tensor(self) -> Tensor:
        return self._tensor

    @property
    def size(self) -> int:
        return self._tensor.numel()

    @property
    def T(self) -> "Array":
        return Array(self._tensor.permute(tuple(reversed(range(self.ndim)))), self.dtype)

    def conj(self) -> "Array":
        return Array(self._tensor.conj(), self.dtype)

    def reshape(self, *shape: Any, **options: Any) -> Any:
        if options:
            return _in_numpy(self.read().reshape, *shape, **options)
        return Array(self._tensor.reshape(*shape), self.dtype)

    def combined(self, op: BinaryOp, other: Any, is_reflected: bool) -> Any:
        if isinstance(other, Matrix):
            return other.combined(op, self, not is_reflected)
        is_data = isinstance(other, Array)
        if (is_data or isinstance(other, numbers.Real)) and op in _ARITHMETIC and converting.get():
            kind = numpy.result_type(self.dtype, other.dtype if is_data else other)
            if kind.kind in "fc" or (kind == numpy.int64 and op in _ON_INTEGERS):
                dtype = getattr(torch, kind.name)
                a, b = self._tensor.to(dtype), other._tensor.to(dtype) if is_data else other
                return Array(op(b, a) if is_reflected else op(a, b))
        return super().combined(op, other, is_reflected)

    def __array_ufunc__(self, ufunc: Any, method: str, *inputs: Any, **kwargs: Any) -> Any:
        if method == "__call__" and self.dtype.kind == "f" and converting.get() and not kwargs:
            if ufunc in _UFUNCS:
                return Array(_UFUNCS[ufunc](self._tensor))
            if ufunc is numpy.multiply and isinstance(inputs[0], numbers.Real):  # np.sqrt(2) * A
                return inputs[1] * inputs[0]
        return super().__array_ufunc__(ufunc, method, *inputs, **kwargs)

    def __getitem__(self, index: Any) -> Any:
        parts = index if isinstance(index, tuple) else (index,)
        if any(isinstance(part, Tensor) for part in parts):
            return in_torch(Tensor.__getitem__, (self, index), {})
        if isinstance(index, Array) and index.dtype.kind in "biu":
            index = index._tensor if index.dtype.kind == "b" else index._tensor.long()
        elif not all(map(_is_basic, parts)):
            return _in_numpy(operator.getitem, self, index)
        return Array(self._tensor[index], self.dtype)

    def __len__(self) -> int:
        return len(self._tensor)

    def __iter__(self) -> Any:
        return iter(self.read()) if self.ndim == 1 else (self[i] for i in range(len(self)))

    def __neg__(self) -> Any:
        return super().__neg__() if self.dtype.kind in "fc" else _in_numpy(operator.neg, self)

    def __abs__(self) -> Any:
        return numpy.absolute(self)

    def __invert__(self) -> Any:
        return Array(~self._tensor) if self.dtype.kind == "b" else _in_numpy(operator.invert, self)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Any:
        return numpy.array(self.read(), dtype) if copy else numpy.asarray(self.read(), dtype)

    def _in_place(self, other: Any) -> Any:
        """`+=` and its kin. With a tensor, or on a scalar, Python then makes a new value."""
        return NotImplemented if isinstance(other, Tensor) or not self.shape else self._to_change()


for _name in _BINARY:
    setattr(Array, f"__i{_name}__", Array._in_place)


def _is_basic(index: Any) -> bool:
    if isinstance(index, slice):
        return index.step is None or index.step > 0
    return index is None or index is Ellipsis or type(index) is int


class Matrix(_Opaque):
    """A sparse matrix or an operator. SciPy forms a derived one only when the function reads it."""

    is_dense = False
    _kind: type
    _unformed: LinearMap | None
    _form: Callable[[], Any]
    _formed: Any = None
    _tensor: Tensor | None = None
    dtype: Any

    def __init__(
        self, kind: type, dtype: Any, unformed: LinearMap | None, form: Callable[[], Any]
    ) -> None:
        shape = unformed.shape if unformed else form().shape
        vars(self).update(_kind=kind, dtype=dtype, _unformed=unformed, _form=form, shape=shape)

    @staticmethod
    def of_sparse(value: Any, tensor: Tensor | None) -> "Matrix":
        """For a SciPy matrix. A `tensor` in COO form holds only the rows of a minibatch."""
        if tensor is None:
            return Matrix(type(value), value.dtype, None, lambda: value)

        def form() -> Any:
            if tensor.layout is torch.sparse_csr:
                tensor.values()  # so that a recording knows of the read
                return value
            coo = as_coo(tensor)
            entries = coo.values().numpy(force=True), tuple(coo.indices().numpy(force=True))
            return type(value.tocsr())(entries, tuple(coo.shape), value.dtype)

        matrix = Matrix(type(value), value.dtype, LinearMap.of_tensor(tensor), form)
        vars(matrix)["_tensor"] = tensor
        return matrix

    @staticmethod
    def of_operator(value: Any, handle: Tensor) -> "Matrix":
        def form() -> Any:
            handle.tolist()  # so that a recording knows of the read
            return value

        dtype = numpy.dtype(value.dtype)
        unformed = LinearMap.of_operator(handle, value.shape, dtype.kind == "c")
        return Matrix(type(value), dtype, unformed, form)

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        return self._kind

    def read(self) -> Any:
        if self._formed is None:
            vars(self)["_formed"] = self._form()
            if is_scipy_sparse(self._formed):  # which the function may now change, as by setdiag
                vars(self).update(_unformed=None, _tensor=None)
        return self._formed

    def as_tensor(self) -> Tensor:
        if self._tensor is not None:
            return self._tensor
        if is_linear_operator(value := self.read()):
            raise TypeError(f"{value!r} can only multiply a tensor, as in A @ x and x @ A.")
        mode = current_mode()
        return sparse_as_tensor(value.copy(), mode.dtype, mode.device)

    @property
    def _map(self) -> LinearMap:
        return self._unformed or LinearMap.of_tensor(self.as_tensor())

    def _derived(self, unformed: LinearMap, dtype: Any, how: Any, *others: Any) -> "Matrix":
        return Matrix(self._kind, dtype, unformed, lambda: how(self.read(), *originals(others)))

    @property
    def T(self) -> Any:
        if not self._unformed:
            return stand_in(self.read().T)
        return self._derived(self._map.transposed(), self.dtype, lambda A: A.T)

    @property
    def H(self) -> Any:
        return self.conj().T

    def transpose(self, *args: Any, **options: Any) -> Any:
        return _in_numpy(self.read().transpose, *args, **options) if args or options else self.T

    def conj(self) -> "Matrix":
        how = (lambda A: A.H.T) if is_linear_operator(self) else operator.methodcaller("conj")
        return self._derived(self._map.conjugated(), self.dtype, how)

    def adjoint(self) -> Any:
        return self.H

    def rmatvec(self, other: Any) -> Any:
        return self.H.dot(other)

    __call__ = matvec = matmat = StandIn.dot
    rmatmat = rmatvec

    def multiply(self, other: Any) -> Any:
        if isinstance(other, Tensor) and converting.get():
            return self._with_tensor(operator.mul, other, False)
        return _in_numpy(lambda a, b: a.multiply(b), self, other)

    def combined(self, op: BinaryOp, other: Any, is_reflected: bool) -> Any:
        if converting.get() is None:
            return super().combined(op, other, is_reflected)
        if not isinstance(other, Tensor) and is_scipy_sparse(other):
            other = stand_in(other)
        is_number = isinstance(other, numbers.Number) or getattr(other, "ndim", None) == 0
        left = other if is_reflected and isinstance(other, Matrix) else self
        if op is operator.mul and not (is_number or left._kind.__name__.endswith("_array")):
            op = operator.matmul  # as for a csr_matrix and a LinearOperator
        found = None  # unless torch can compute it as SciPy does
        if is_number and (op is operator.mul or (op is operator.truediv and not is_reflected)):
            found = self._scaled(op, other)
        elif isinstance(other, Tensor):
            found = self._with_tensor(op, other, is_reflected)
        elif isinstance(other, _Opaque) and not is_number:
            found = self._with_data(op, other, is_reflected)
        return super().combined(op, other, is_reflected) if found is None else found

    def _scaled(self, op: BinaryOp, number: Any) -> "Matrix | None":
        if isinstance(number, Tensor):
            current_mode().is_needed = True
            dtype = numpy.result_type(self.dtype, 1j if number.is_complex() else 1.0)
        else:
            dtype = numpy.result_type(self.dtype, getattr(number, "dtype", number))
            dtype = numpy.result_type(dtype, 1.0) if op is operator.truediv else dtype
        is_alike = dtype.kind in "fc" or dtype == numpy.int64  # narrow integers wrap around
        return self._derived(self._map.scaled(op, number), dtype, op, number) if is_alike else None

    def _with_tensor(self, op: BinaryOp, x: Tensor, is_reflected: bool) -> Any:
        (mode := current_mode()).is_needed = True
        if op is not operator.matmul:
            return self._entrywise(op, x, is_reflected)
        return self._map.times(x if is_inexact(x) else x.to(mode.dtype), is_reflected)

    def _with_data(self, op: BinaryOp, other: Any, is_reflected: bool) -> Any:
        dtype = numpy.result_type(self.dtype, other.dtype)
        if dtype.kind not in "fc":  # SciPy's sum of booleans is their union
            return None
        a, b = (other, self) if is_reflected else (self, other)
        if isinstance(other, Matrix) and op is operator.matmul:
            return a._derived(a._map.after(b._map), dtype, op, b)
        if isinstance(other, Matrix) and op in (operator.add, operator.sub):
            return a._derived(a._map.summed(op, b._map), dtype, op, b)
        wanted, real = getattr(torch, dtype.name), current_mode().dtype
        if op is operator.matmul and wanted.to_real().itemsize <= real.itemsize:
            x = other.as_tensor().to(real.to_complex() if wanted.is_complex else real)
            return Array(self._map.times(x, is_reflected).to(wanted))
        return None

    def _entrywise(self, op: BinaryOp, x: Tensor, is_reflected: bool) -> Any:
        if tuple(x.shape[-2:]) != self.shape:
            raise TypeError(
                f"Entry by entry, a sparse matrix of shape {self.shape} combines only with a "
                f"tensor of that shape, and not with {tuple(x.shape)}. For a product, write A @ x."
            )
        return StandIn.combined(Array(self.as_tensor().to_dense()), op, x, is_reflected)


def sparse_as_tensor(value: Any, dtype: torch.dtype, device: torch.device) -> Tensor:
    return from_scipy(value).to(device, dtype.to_complex() if value.dtype.kind == "c" else dtype)
