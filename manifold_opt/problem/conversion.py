"""NumPy's and SciPy's data in functions that are written for torch.

The driver makes a `trial` of a conversion once the functions have failed on the data as given. From
then on each call turns the data into tensors, which a program takes as its inputs, and the
functions get stand-ins (stand_ins.py). Data that they capture are replaced only while they run.
"""

import contextlib
import enum
import functools
from collections.abc import Hashable, Sequence
from dataclasses import replace
from typing import Any

import numpy
import torch
from torch import Tensor

from ..compiler import Recorder, RecordingTooLong, SameDraws, default_generators
from ..helpers.arrays import (
    array_as_tensor,
    is_foreign,
    is_linear_operator,
    is_numpy_code,
    is_scipy_sparse,
)
from ..helpers.matmul_precision import in_users_modes
from ..helpers.sparse import as_coo
from ..helpers.trees import Tree, leaves, map_leaves, unflatten, variable
from ..manifolds import Manifold
from .captured_arrays import IS_GONE, CapturedArrays, Variable, parts_of, replacing, with_parts
from .functions import ARITY, Function, Functions, Hidden
from .linear_operators import handle_of
from .operands import Converting, converting, copied, originals
from .preconditioners import SparseInverse
from .stand_ins import StandIn, sparse_as_tensor, stand_in

_DIFFERENTIATED = "cost", "equality", "inequality"


class Conversion(enum.Enum):
    """What becomes of dense arrays. Sparse matrices and operators always become tensors."""

    TENSORS = enum.auto()
    VIEWS = enum.auto()  # as `torch.from_numpy` needs. Then each call is recorded anew


class ForeignData:
    """The NumPy and SciPy data that the functions of one call capture, or get in `args`."""

    def __init__(self, functions: Functions, args: Sequence[Any]) -> None:
        self.args = args
        self.roots = [*(getattr(functions, name) for name in ARITY), *leaves(args)]
        self.captured = CapturedArrays(self.roots, _gets_stand_in)

    def __bool__(self) -> bool:
        return bool(self.captured.variables) or any(map(is_foreign, leaves(self.args)))

    @property
    def key(self) -> Hashable:
        """Equal for calls that run the same code on the same kinds of data."""
        values = [self.args, *(each.value for each in self.captured.variables)]
        return *self.captured.codes, *map(type, leaves(values))


def _gets_stand_in(value: Any) -> bool:
    return is_foreign(value) or is_numpy_code(value)


class Converted(Hidden):
    """The data as tensors. `args` ends with this object, which `with_stand_ins` takes off."""

    def __init__(
        self,
        data: ForeignData,
        conversion: Conversion,
        like: Tensor,
        samples: int | None = None,
    ) -> None:
        """`samples` is the number of samples in `args`, if minibatches are taken of them."""
        super().__init__()
        self.given, self.conversion, self.mode = data.args, conversion, Converting(like)
        self._variables, self._samples = data.captured.variables, samples
        self.others += [each.name for each in self._variables]
        self._apart: dict[tuple[int, int], Tensor | None] = {}
        self._made: list[tuple[Any, Tensor]] = []
        self._roots, self._has_run = data.roots, False
        # Autograd would refuse the tensors of inference mode.
        is_inference = torch.is_inference_mode_enabled()
        with torch.inference_mode(False) if is_inference else contextlib.nullcontext():
            self._captured = [[*map(self._kept, parts_of(each.value))] for each in self._variables]
            self._args = [self._in_args(arg, position) for position, arg in enumerate(data.args)]

    @property
    def args(self) -> tuple[Any, ...]:
        return *self._args, self

    def _tensor(self, value: Any) -> Tensor | None:
        if not is_foreign(value):
            return None
        self.others += type(value).__name__, numpy.dtype(value.dtype).str
        if is_linear_operator(value):
            self.others += map(int, value.shape)
            return handle_of(value, self.mode.device)
        is_viewed = self.conversion is Conversion.VIEWS or type(value) is numpy.matrix
        if is_viewed and isinstance(value, numpy.ndarray):
            self.others.append(value)  # which counts as changed on each call
            return None
        self._made.append((value, tensor := self._as_tensor(value)))
        return tensor

    def _as_tensor(self, value: Any) -> Tensor:
        if isinstance(value, numpy.ndarray):
            return array_as_tensor(value).to(self.mode.device)
        return sparse_as_tensor(value, self.mode.dtype, self.mode.device)

    def is_stale(self) -> bool:
        """Whether any data have changed whose tensor is a copy."""
        return not all(_have_same_values(old, self._as_tensor(value)) for value, old in self._made)

    def _kept(self, value: Any) -> Tensor | None:
        if (tensor := self._tensor(value)) is not None:
            self.tensors.append(tensor)
        return tensor

    def _in_args(self, arg: Any, position: int) -> Any:
        """`arg` with tensors for the data that batches may slice. Other data go into `_apart`."""
        if not any(map(is_foreign, found := leaves(arg))):
            return arg
        for index, leaf in enumerate(found):
            if not is_foreign(leaf):
                continue
            is_whole = is_scipy_sparse(leaf) and leaf.shape[0] != self._samples
            if is_whole or is_linear_operator(leaf):
                self._apart[position, index], found[index] = self._kept(leaf), None
            elif (tensor := self._tensor(leaf)) is not None:
                # torch can select the rows of no other sparse layout.
                found[index] = as_coo(tensor) if is_scipy_sparse(leaf) else tensor
        return unflatten(arg, found)

    @property
    def ids(self) -> set[int]:
        """The ids of the arrays and matrices that it has converted."""
        values = leaves([self.given, *(each.value for each in self._variables)])
        return {id(value) for value in values if is_foreign(value)}

    def stand_ins(self, args: Sequence[Any]) -> list[Any]:
        """`args` with stand-ins, for one call. A DataLoader's batch comes before the user's own."""
        first = len(args) - len(self.given)
        return [
            self._stand_ins(arg, position) if position >= 0 else _viewed(arg)
            for position, arg in enumerate(args, -first)
        ]

    def _stand_ins(self, arg: Any, position: int) -> Any:
        if not any(map(is_foreign, given := leaves(self.given[position]))):
            return arg
        found = leaves(arg)
        for index, (old, new) in enumerate(zip(given, found, strict=True)):
            tensor = self._apart.get((position, index), new)
            if is_foreign(old):
                is_tensor = isinstance(tensor, Tensor)
                found[index] = stand_in(old, tensor) if is_tensor else stand_in(new)
        return unflatten(arg, found)

    def run(self, function: Function, *args: Any) -> Any:
        """Call `function` with stand-ins in the captured variables, and always restore those."""
        replaced: list[tuple[Variable, Any, Any]] = []
        self._has_run = True
        with replacing if self._variables else contextlib.nullcontext():
            token = converting.set(self.mode)
            try:
                for each, tensors in zip(self._variables, self._captured, strict=True):
                    with contextlib.suppress(*IS_GONE):
                        parts = parts_of(now := each.get())
                        # A callback may have bound it anew, and then there are no tensors for it.
                        own = tensors if now is each.value else [None] * len(parts)
                        replaced.append((each, now, with_parts(now, map(stand_in, parts, own))))
                        each.put(replaced[-1][-1])
                with self.mode:
                    return _plain(function(*args))
            finally:
                try:
                    converting.reset(token)
                    _put_back(replaced)
                finally:  # in case Ctrl-C has come just now
                    _put_back(replaced)

    def release(self) -> None:
        """Replace each stand-in that the functions have stored, as in a cache, by its original."""
        if self._has_run and not converting.get():  # or else an outer solve is still using them
            with replacing:
                for each in CapturedArrays(self._roots, _is_stand_in).variables:
                    each.put(_without_stand_ins(each.value))


def _is_stand_in(value: Any) -> bool:
    return issubclass(type(value), StandIn)


def _without_stand_ins(value: Any) -> Any:
    parts = parts_of(value)
    return with_parts(value, map(copied, parts)) if any(map(_is_stand_in, parts)) else value


def _have_same_values(a: Tensor, b: Tensor) -> bool:
    a, b = (each if each.layout is torch.strided else each.values() for each in (a, b))
    return a.shape == b.shape and torch.allclose(a, b, rtol=0, atol=0, equal_nan=True)


def _viewed(tree: Tree) -> Tree:
    return map_leaves(stand_in, tree) if any(map(is_foreign, leaves(tree))) else tree


def _put_back(replaced: list[tuple[Variable, Any, Any]]) -> None:
    """Restore the variables. What the function has itself assigned stays, without stand-ins."""
    while replaced:
        captured, old, new = replaced[-1]
        with contextlib.suppress(*IS_GONE):
            now = captured.get()
            captured.put(old if now is new else _without_stand_ins(now))
        replaced.pop()


def with_stand_ins(functions: Functions) -> Functions:
    """Wrap the functions, so that they take a `Converted` off `args` and run with stand-ins."""

    def wrap(function: Function, count: int) -> Function:
        @functools.wraps(function)
        def converted(*args: Any) -> Any:
            data = args[-1]
            return data.run(function, *args[:count], *data.stand_ins(args[count:-1]))

        return converted

    given = {name: getattr(functions, name) for name in ARITY}
    return replace(functions, **{n: wrap(f, ARITY[n]) for n, f in given.items() if _is_users(f)})


def _is_users(function: object) -> bool:
    return callable(function) and not isinstance(function, SparseInverse)


def _plain(result: Any) -> Any:
    if not any(map(_is_stand_in, leaves(result))):
        return result
    return map_leaves(_as_result, result)


def _as_result(leaf: Any) -> Any:
    """A dense stand-in becomes a tensor. A sparse one, as a Jacobian is, goes back to SciPy."""
    return leaf.as_tensor() if isinstance(leaf, StandIn) and leaf.is_dense else originals(leaf)


def trial(functions: Functions, M: Manifold, x: Tree, args: Sequence[Any]) -> bool:
    """Whether the functions run. A recording undoes what they write to captured tensors."""
    draws = SameDraws(default_generators(leaves(x)[0].device))
    with torch.inference_mode(False), torch.enable_grad(), draws, Recorder().recording():
        try:
            for name, count in ARITY.items():
                if _is_users(function := getattr(functions, name)):
                    point = variable(x) if name in _DIFFERENTIATED else x
                    vectors = [x if name == "hess" else M.point_as_tangent(x)] * (count - 1)
                    in_users_modes(function, *map_leaves(torch.clone, [point, *vectors]), *args)
        except RecordingTooLong:
            pass
        except Exception:
            return False
    return True


def converted_if_needed(
    functions: Functions, M: Manifold, x: Tree, args: Sequence[Any]
) -> tuple[Functions, Sequence[Any]]:
    """The functions and `args`, converted if they fail as they are. The checks call this."""
    if ForeignData(functions, args) and not trial(functions, M, x, args):
        wrapped = with_stand_ins(functions)
        for conversion in Conversion:
            data = Converted(ForeignData(functions, args), conversion, leaves(x)[0])
            if trial(wrapped, M, x, data.args) and data.mode.is_needed:
                return wrapped, data.args
            data.release()
    return functions, args
