"""Finds which blocks of its inputs each entry of a function's result may depend on.

It follows one run of the function op by op, so the answer holds for any values of the inputs. It
may name too many blocks. It misses only what the ops do not show, such as a custom backward or
another thread. problem/sparsity.py asks it about residuals.
"""

import math
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ...helpers.trees import leaves, map_leaves
from ..torch_private import Interceptor, Operator, memory_of
from ..windows import Shape, Window, compose, memory_order, whole
from .reads import READS_VALUES

Blocks: TypeAlias = NDArray[numpy.int32]
"""For each entry of a tensor, to whose shape it broadcasts: a block counted from 1, or 0."""
Layers: TypeAlias = dict[Hashable, Blocks]
"""An entry depends on the block that each layer gives it. Equal layers have equal keys."""

MAX_BLOCKS = 64
"""That one entry may depend on."""

_NONE: Blocks = numpy.zeros((), numpy.int32)
_ENTRYWISE = {"_to_copy", "clone", "copy", "where", "masked_fill", "complex", "_conj_physical"}
_ENTRYWISE |= {"huber_loss", "smooth_l1_loss", "mse_loss", "softplus", "leaky_relu", "fill"}
# They only move entries, so the same op moves a layer.
_MOVES = {"index", "index_select", "gather", "embedding", "take", "masked_select", "index_put"}
_MOVES |= {"cat", "stack", "flip", "roll", "repeat", "tril", "triu", "diag_embed", "block_diag"}
_MOVES |= {"constant_pad_nd", "index_copy", "_index_put_impl", "unfold_copy"}
_REDUCTIONS = {"sum", "mean", "prod", "amax", "amin", "max", "min", "logsumexp", "var", "std"}
_ALONG_AN_AXIS = {"_softmax", "_log_softmax", "cumsum", "cumprod"}
_PRODUCTS = {"mm": 0, "bmm": 0, "addmm": 1, "baddbmm": 1}  # and where their first factor is
_OF_MATRICES = {"linalg_inv_ex", "linalg_cholesky_ex", "linalg_matrix_exp", "_linalg_det"}
_OF_MATRICES |= {"_linalg_eigh", "_linalg_svd", "linalg_qr", "linalg_solve_triangular"}
_OF_MATRICES |= {"_linalg_solve_ex"}
_SHAPE_ONLY = {"zeros_like", "ones_like", "empty_like", "full_like", "new_zeros", "new_ones"}
_SHAPE_ONLY |= {"new_empty", "new_full", "new_empty_strided", "zero", "_linalg_check_errors"}


class NotSparse(Exception):
    """The message says why, as a clause."""


def dependence(
    function: Callable[[list[Tensor]], Tensor], inputs: Sequence[Tensor], blocks: Sequence[Blocks]
) -> Blocks:
    """A row for each entry of the result, which holds its blocks once, after any zeros."""
    tracker, copies = _Tracker(), [x.detach().clone().contiguous() for x in inputs]
    for copy, own in zip(copies, blocks, strict=True):
        tracker.write(copy, _layers([own]))
    with _Reads(tracker), Interceptor(tracker):
        result = function(copies)
    if tracker.refusal:  # which the function has caught
        raise tracker.refusal
    found = tracker.read(result) or {}
    return _distinct(found.values(), tuple(result.shape)).reshape(result.numel(), -1)


class _Stored(NamedTuple):
    shape: Shape  # of all the memory, in its own order
    layers: Layers
    tensor: Tensor  # which keeps the address from being used again


class _Tracker:
    """It holds every tensor that varies with the inputs. One with no derivative has no layers."""

    def __init__(self) -> None:
        self._memory: dict[int | None, _Stored] = {}
        self.refusal: NotSparse | None = None

    def varies(self, tensor: object) -> bool:
        return memory_of(tensor) in self._memory

    def read(self, tensor: Any) -> Layers | None:
        if (stored := self._memory.get(memory_of(tensor))) is None:
            return None
        if stored.tensor.is_complex() and tensor.dtype == stored.tensor.dtype.to_real():
            stored = _Stored(
                (*stored.shape, 2), _layers(x[..., None] for x in stored.layers.values()), tensor
            )
        _require_same_dtype(stored, tensor)
        if (window := _window(tensor)) == whole(stored.shape):
            return stored.layers
        return _layers(_seen(x, stored.shape, window) for x in stored.layers.values())

    def write(self, tensor: Tensor, layers: Layers) -> None:
        if (memory := memory_of(tensor)) is None or not tensor.numel():
            return
        window, size = _window(tensor), tensor.untyped_storage().nbytes() // tensor.itemsize
        if len(layers) > MAX_BLOCKS / 4:
            layers = _layers(numpy.moveaxis(_distinct(layers.values(), window.shape), -1, 0))
        if window.size == size and (order := memory_order(window)) is not None:
            if order != tuple(range(len(order))):
                layers = _layers(_full(x, window.shape).transpose(order) for x in layers.values())
            self._memory[memory] = _Stored(window.permute(order).shape, layers, tensor)
            return
        old = self._memory.get(memory) or _Stored((size,), {}, tensor)
        _require_same_dtype(old, tensor)
        flat = [_full(x, old.shape).flatten() for x in old.layers.values()]
        flat += [numpy.zeros(size, numpy.int32) for _ in range(len(layers) - len(flat))]
        for layer, new in zip(flat, [*layers.values(), *[_NONE] * len(flat)], strict=False):
            _strided(layer, window)[...] = new
        self._memory[memory] = old._replace(layers=_layers(x.reshape(old.shape) for x in flat))

    def __call__(self, operator: Operator, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        try:
            return self._followed(operator, args, kwargs)
        except NotSparse as refusal:
            self.refusal = refusal
            raise

    def _followed(self, operator: Operator, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        result = operator.function(*args, **kwargs)
        name, inputs = operator.name.removesuffix("_"), leaves([args, kwargs])
        if operator.is_view or name in _SHAPE_ONLY or not any(map(self.varies, inputs)):
            return result
        outputs = [x for x in leaves(result) if isinstance(x, Tensor)]
        if not outputs or any(x.layout is not torch.strided for x in outputs):
            raise NotSparse(f"they depend on x through {name}")
        for output in outputs:
            if output.is_floating_point() or output.is_complex():
                self.write(output, self._layers_of(output, name, operator, args, kwargs))
            else:
                self.write(output, {})
        return result

    def _layers_of(
        self,
        out: Tensor,
        name: str,
        operator: Operator,
        args: Sequence[Any],
        kwargs: dict[str, Any],
    ) -> Layers:
        def of(*tensors: Any) -> Layers:
            return {key: x for tensor in tensors for key, x in (self.read(tensor) or {}).items()}

        def merged(tensor: Any, axes: Iterable[int]) -> Layers:
            return _merged(of(tensor), tuple(tensor.shape), axes)

        tensors = [x for x in leaves([args, kwargs]) if isinstance(x, Tensor)]
        fits = all(x.layout is torch.strided for x in tensors) and not operator.out_names
        if fits and name in _MOVES and not (name.startswith(("index_put", "_")) and any(args[3:4])):
            return self._moved(operator, args, kwargs, tensors)
        if fits and name.endswith("loss") and out.shape != args[0].shape:
            fits = False
        if fits and (operator.is_pointwise or name in _ENTRYWISE):
            return of(*tensors[name == "copy" :])
        if fits and (name in _REDUCTIONS or name == "linalg_vector_norm"):
            position, shape = 1 + (name == "linalg_vector_norm"), args[0].shape
            axes = leaves(args[position] if len(args) > position else kwargs.get("dim"))
            axes = [axis % max(len(shape), 1) for axis in axes if type(axis) is int]
            axes = axes or [*range(len(shape))]
            kept = tuple(1 if axis in axes else length for axis, length in enumerate(shape))
            found = merged(args[0], axes).values()
            return _layers(_full(x, kept).reshape(out.shape) for x in found)
        if fits and name in _ALONG_AN_AXIS:
            return merged(args[0], [args[1]])
        if fits and name == "linalg_cross":
            return merged(args[0], axis := [kwargs.get("dim", -1)]) | merged(args[1], axis)
        if fits and (first := _PRODUCTS.get(name)) is not None:
            return of(*args[:first]) | merged(args[first], [-1]) | merged(args[first + 1], [-2])
        if fits and name == "mv":
            rows = (_full(x, (len(out), 1))[:, 0] for x in merged(args[0], [1]).values())
            return _layers(rows) | merged(args[1], [0])
        if fits and name == "_linalg_solve_ex" and args[0].shape[:-1] == args[1].shape:
            batch = tuple(args[0].shape[:-2])  # with a vector for each matrix
            layers = _by_matrix(merged(args[0], [-2, -1]), batch, 2, out.ndim)
            return layers | _by_matrix(merged(args[1], [-1]), batch, 1, out.ndim)
        if fits and name in _OF_MATRICES and len({(x.ndim, x.shape[:-2]) for x in tensors}) == 1:
            layers = {key: x for t in tensors for key, x in merged(t, [-2, -1]).items()}
            return _by_matrix(layers, tuple(tensors[0].shape[:-2]), 2, out.ndim)
        # Of any other op, each result may depend on all that goes in.
        return {key: x for t in tensors for key, x in merged(t, range(t.ndim)).items()}

    def _moved(
        self, operator: Operator, args: Sequence[Any], kwargs: dict[str, Any], tensors: list[Tensor]
    ) -> Layers:
        found = {id(x): [*(self.read(x) or {}).values()] for x in tensors}
        is_joined = operator.name in ("cat", "stack", "block_diag")

        def is_data(arg: Any) -> bool:
            return isinstance(arg, Tensor) and (
                is_joined or arg.is_floating_point() or arg.is_complex()
            )

        if any(self.varies(x) and not is_data(x) for x in tensors):
            raise NotSparse("they use indices that depend on x")

        def moved(position: int) -> Blocks:
            def layer(arg: Any) -> Any:
                if not is_data(arg):
                    return arg
                own = found[id(arg)][position : position + 1] or [_NONE]
                return torch.from_numpy(_full(own[0], tuple(arg.shape)).copy())

            given = args[:2] if operator.name == "constant_pad_nd" else args  # which pads with 0
            result: Blocks = operator.function(*map_leaves(layer, given), **kwargs).numpy()
            return result

        return _layers(map(moved, range(max(map(len, found.values())))))


class _Reads(TorchFunctionMode):
    def __init__(self, tracker: _Tracker) -> None:
        super().__init__()
        self._tracker = tracker

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        name = getattr(func, "__name__", "")
        is_converted = name in ("tensor", "as_tensor") and isinstance(
            args and args[0], (list, tuple)
        )
        if (name in READS_VALUES or is_converted) and any(map(self._tracker.varies, leaves(args))):
            self._tracker.refusal = NotSparse("Python reads a value that depends on x")
            raise self._tracker.refusal
        return func(*args, **(kwargs or {}))


def _require_same_dtype(stored: _Stored, tensor: Tensor) -> None:
    if tensor.dtype != stored.tensor.dtype:
        raise NotSparse(f"they view memory of {stored.tensor.dtype} as {tensor.dtype}")


def _layers(arrays: Iterable[Any]) -> Layers:
    """Each is cut to length 1 along the axes on which it is constant, so later ops are cheap."""
    found: Layers = {}
    for array in map(numpy.asarray, arrays):
        for axis in reversed(range(array.ndim)):
            first = array[(*[slice(None)] * axis, slice(1))]
            if array.shape[axis] > 1 and (not array.strides[axis] or (array == first).all()):
                array = first
        if array.any():
            shape = array.shape[next((a for a, n in enumerate(array.shape) if n > 1), array.ndim) :]
            array = numpy.ascontiguousarray(array, numpy.int32).reshape(shape)
            found[shape, array.tobytes()] = array
    return found


def _full(layer: Any, shape: Shape) -> Blocks:
    return numpy.broadcast_to(layer, shape)


def _window(tensor: Tensor) -> Window:
    return Window(tuple(tensor.shape), tensor.stride(), int(tensor.storage_offset())).canonical()


def _strided(flat: Blocks, window: Window) -> Blocks:
    strides = [stride * flat.itemsize for stride in window.strides]
    return numpy.lib.stride_tricks.as_strided(flat[window.offset :], window.shape, strides)


def _seen(layer: Blocks, shape: Shape, window: Window) -> Blocks:
    """Through a window on the memory of that shape."""
    full = _full(layer, shape)
    own = Window(shape, tuple(stride // layer.itemsize for stride in full.strides)).canonical()
    placed = compose(window, own)
    return _strided(layer.reshape(-1), placed) if placed else _strided(full.flatten(), window)


def _merged(layers: Layers, shape: Shape, axes: Iterable[int]) -> Layers:
    """Each entry takes on the blocks of all those along `axes`."""
    axes, parts = sorted({axis % len(shape) for axis in axes} if shape else ()), list[Blocks]()
    for layer in layers.values():
        layer = layer.reshape((1,) * (len(shape) - layer.ndim) + layer.shape)
        kept = [1 if axis in axes else length for axis, length in enumerate(layer.shape)]
        count = math.prod(layer.shape[axis] for axis in axes)
        stack = numpy.moveaxis(layer, axes, range(len(axes))).reshape(count, *kept)
        parts += [*stack] if count <= MAX_BLOCKS else [*numpy.moveaxis(_packed(stack), -1, 0)]
    return _layers(parts)


def _by_matrix(layers: Layers, batch: Shape, old: int, rank: int) -> Layers:
    """Layers that are constant along `old` axes after those of the batch, for another rank."""
    shape = *batch, *[1] * (rank - len(batch))
    return _layers(_full(x, (*batch, *[1] * old)).reshape(shape) for x in layers.values())


def _distinct(layers: Iterable[Blocks], shape: Shape) -> Blocks:
    arrays = numpy.broadcast_arrays(numpy.zeros((1,) * len(shape), numpy.int32), *layers)
    packed = _packed(numpy.stack(arrays[1:] or arrays))
    return _full(packed, (*shape, packed.shape[-1]))


def _packed(stack: Blocks) -> Blocks:
    """The distinct blocks along the first axis, in order along a last one, after any zeros."""
    blocks = numpy.sort(numpy.moveaxis(stack, 0, -1), -1)
    if (repeats := blocks[..., 1:] == blocks[..., :-1]).any():
        blocks[..., 1:][repeats] = 0
        blocks.sort(-1)
    count = int(blocks.reshape(-1, blocks.shape[-1]).any(0).sum())
    if count > MAX_BLOCKS:
        raise NotSparse(f"one of them depends on more than {MAX_BLOCKS} blocks of x")
    return blocks[..., blocks.shape[-1] - max(count, 1) :]
