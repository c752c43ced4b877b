"""Finds which blocks of its inputs each entry of a tape's result may depend on.

It follows the tape op by op, without any values, so the answer holds for all inputs. It may name
too many blocks. What a gather or a scatter reads is left open as a *union* of blocks, which
`Dependence.pattern` fills in from the indices of each solve. problem/sparsity.py asks it about
residuals.
"""

import functools
import math
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy
import torch
from torch import Tensor

from ..torch_private import unobserved
from ..windows import Shape, memory_order, whole
from .conditions import ops_behind, run_on
from .iteration import RecordedFunction
from .layers import (
    NOTHING,
    Layer,
    Layers,
    as_layers,
    by_matrix,
    distinct,
    key_of,
    seen_through,
    spread,
    strided,
    with_rank,
)
from .recorder import Recorder
from .tape import Entry, Invocation, Operation, PythonCode, Scan, Tape, TensorPlace, places_in
from .unions import (
    PUTS,
    Members,
    applied,
    gathered,
    indexed_axes,
    of_gather,
    of_scatter,
    of_sparse_product,
)

_MAX_LAYERS = 16  # more become one of unions
_MAX_TRIPS = 8  # of a scan, by when its carry must depend on nothing new

_ENTRYWISE = {"_to_copy", "clone", "copy", "complex", "_conj_physical", "fill"}
_ENTRYWISE |= {"huber_loss", "smooth_l1_loss", "mse_loss", "softplus", "leaky_relu"}
_CHOICES = {"where", "masked_fill"}  # whose masks have no derivative
# They only move entries, so the same op moves a layer.
_MOVES = {"cat", "stack", "flip", "roll", "repeat", "tril", "triu", "diag_embed", "block_diag"}
_MOVES |= {"constant_pad_nd", "unfold_copy", "select_backward", "slice_backward"}
_MOVES |= {"diagonal_backward"}
_GATHERS = {"index", "index_select", "gather", "embedding", "take", "masked_select"}
_SCATTERS = {"index_add", "index_reduce", "scatter", "scatter_add", "scatter_reduce"}
_REDUCTIONS = {"sum", "mean", "prod", "amax", "amin", "max", "min", "logsumexp", "var", "std"}
_REDUCTIONS |= {"any", "all", "argmax", "argmin"}
_ALONG_AN_AXIS = {"_softmax", "_log_softmax", "cumsum", "cumprod"}
# And where their first factor is.
_PRODUCTS = {"mm": 0, "bmm": 0, "mv": 0, "addmm": 1, "baddbmm": 1, "addmv": 1, "_sparse_addmm": 1}
_OF_MATRICES = {"linalg_inv_ex", "linalg_cholesky_ex", "linalg_matrix_exp", "_linalg_det"}
_OF_MATRICES |= {"_linalg_eigh", "_linalg_svd", "linalg_qr", "linalg_solve_triangular"}
_OF_MATRICES |= {"_linalg_solve_ex", "linalg_lu_solve", "cholesky_solve"}
_SHAPE_ONLY = {"zeros_like", "ones_like", "empty_like", "full_like", "new_zeros", "new_ones"}
_SHAPE_ONLY |= {"new_empty", "new_full", "new_empty_strided", "zero"}


class NotSparse(Exception):
    """The message says why, as a clause."""


class Pattern(NamedTuple):
    """Of a Jacobian. Numbers 1 to n stand for its blocks of columns, and higher ones for unions."""

    first_rows: Layer  # of each run of rows that depend on the same, and then the number of rows
    runs: Members
    unions: Members


class Dependence:
    def __init__(self, tape: Tape, recorder: Recorder, blocks: Mapping[TensorPlace, Layer]) -> None:
        """`blocks` numbers the entries of some inputs from 1. Raises `NotSparse`."""
        tracker = _Tracker(recorder, max(int(each.max()) for each in blocks.values()))
        with unobserved():
            for place, own in blocks.items():
                tracker.write(place, as_layers([own]))
            tracker.follow(tape.entries)
        (result,) = tape.outputs
        found = distinct((tracker.read(result) or {}).values(), result.shape)
        rows = found.reshape(-1, found.shape[-1])
        if not rows.any():
            raise NotSparse("they do not depend on x")
        first = numpy.flatnonzero(numpy.r_[True, (rows[1:] != rows[:-1]).any(1)])
        self._first_rows, self._unions = numpy.r_[first, len(rows)], tracker.unions
        self._runs = numpy.full(len(first), rows.shape[1]), rows[first].ravel()
        ops, roots = ops_behind([*tracker.indices], tape.entries, math.inf) or ((), {-1})
        if not roots <= recorder.memory.captured_by_slot.keys():
            raise NotSparse("their indices are not computed from data by plain ops")
        self._indices, self._free_slot = (
            Tape((), ops, (*tracker.indices,)),
            recorder.memory.next_slot,
        )

    def indices_in(self, recorder: Recorder) -> list[Tensor]:
        """From the data that were recorded."""
        return run_on(self._indices, recorder.memory.captured_by_slot, recorder.numbers)

    def applying(
        self, function: Callable[..., Sequence[Tensor]], name: str, example: list[Tensor]
    ) -> RecordedFunction:
        """What computes the indices in a program, and hands them to a function in Python."""
        outputs = tuple(
            TensorPlace(slot, tuple(x.shape), whole(tuple(x.shape)).strides, 0, x.dtype, x.device)
            for slot, x in enumerate(example, self._free_slot)
        )
        call = Invocation(PythonCode(function, name), self._indices.outputs, outputs)
        return RecordedFunction(Tape((), (*self._indices.entries, call), outputs), example)

    def pattern(self, indices: Sequence[Tensor]) -> Pattern:
        values = dict(zip(self._indices.outputs, indices, strict=True))
        parts = [(NOTHING[None][:0],) * 2, *(members(values) for members in self._unions)]
        lengths, items = map(numpy.concatenate, zip(*parts, strict=True))
        return Pattern(self._first_rows, self._runs, (lengths, items))


class _Stored(NamedTuple):
    shape: Shape  # of all of a slot, in its own order
    layers: Layers
    dtype: torch.dtype


class _Tracker:
    """It holds every slot that varies with the inputs."""

    def __init__(self, recorder: Recorder, blocks: int) -> None:
        self._numbers, self._memory = recorder.numbers, dict[int, _Stored]()
        self._whole = {place.slot: place for place in recorder.memory.captured_places}
        self._count, self._known = blocks, dict[Hashable, Layer]()
        self.unions: list[Callable[[dict[TensorPlace, Tensor]], Members]] = []
        self.indices: dict[TensorPlace, None] = {}

    def varies(self, place: TensorPlace) -> bool:
        return place.slot in self._memory

    def read(self, place: TensorPlace) -> Layers | None:
        if (stored := self._memory.get(place.slot)) is None:
            return None
        if stored.dtype.is_complex and place.dtype == stored.dtype.to_real():
            parts = as_layers(x[..., None] for x in stored.layers.values())
            stored = _Stored((*stored.shape, 2), parts, place.dtype)
        _require_same_dtype(stored, place)
        if (window := place.window) == whole(stored.shape):
            return stored.layers
        return as_layers(seen_through(x, stored.shape, window) for x in stored.layers.values())

    def write(self, place: TensorPlace, layers: Layers) -> None:
        window, entire = place.window, self._whole.setdefault(place.slot, place)
        if not window.size:
            return
        if len(layers) > _MAX_LAYERS:
            layers = self._split(distinct(layers.values(), window.shape))
        size = entire.window.span * entire.dtype.itemsize // place.dtype.itemsize
        if window.size == size and (order := memory_order(window)) is not None:
            if order != tuple(range(len(order))):
                layers = as_layers(
                    spread(x, window.shape).transpose(order) for x in layers.values()
                )
            self._memory[place.slot] = _Stored(window.permute(order).shape, layers, place.dtype)
            return
        old = self._memory.get(place.slot) or _Stored((size,), {}, place.dtype)
        _require_same_dtype(old, place)
        flat = [spread(x, old.shape).flatten() for x in old.layers.values()]
        flat += [numpy.zeros(size, numpy.int64) for _ in range(len(layers) - len(flat))]
        for layer, new in zip(flat, [*layers.values(), *[NOTHING] * len(flat)], strict=False):
            strided(layer, window)[...] = new
        self._memory[place.slot] = old._replace(
            layers=as_layers(x.reshape(old.shape) for x in flat)
        )

    def follow(self, entries: Sequence[Entry]) -> None:
        for entry in entries:
            self._whole |= {place.slot: place for place in entry.outputs if place}
            if not any(map(self.varies, _inputs(entry))):
                written = entry.written if isinstance(entry, Operation) else ()
                if any(a.slot == b.slot for a in written for b in self.indices):
                    raise NotSparse("they change indices in place")
            elif isinstance(entry, Scan):
                self._scan(entry)
            elif isinstance(entry, Operation) and entry.operator.name not in _SHAPE_ONLY:
                for out in (*entry.written, *filter(None, entry.outputs)):
                    if out.layout is not torch.strided:
                        raise NotSparse(f"they depend on x through a sparse {entry.operator.name}")
                    self._apply(entry, out)

    def _apply(self, op: Operation, out: TensorPlace) -> None:
        try:
            self.write(out, self._layers_of(out, op))
        except (ValueError, IndexError, RuntimeError) as error:  # another solver needs no pattern
            raise NotSparse(f"this form of {op.operator.name} cannot be followed") from error

    def _scan(self, scan: Scan) -> None:
        """Each trip counts as depending on what any does."""
        count, body = scan.carried, scan.body
        for row, stack in zip(body.inputs[count:], scan.inputs[count:], strict=True):
            if self.varies(stack):
                found = self._merged(stack, [0]).values()
                self.write(row, as_layers(spread(x, (1, *row.shape))[0] for x in found))
        carry = [self._of(place) for place in scan.inputs[:count]]
        for _ in range(_MAX_TRIPS):
            for place, layers in zip(body.inputs, carry, strict=False):
                self.write(place, layers)
            self.follow(body.entries)
            results = [self._of(place) for place in body.outputs]
            if all(new.keys() <= old.keys() for old, new in zip(carry, results, strict=False)):
                for place, layers in zip(scan.outputs, results, strict=True):
                    self.write(place, layers)
                return
            carry = [old | new for old, new in zip(carry, results, strict=False)]
        raise NotSparse("the steps of a scan mix ever more of x")

    def _of(self, *places: TensorPlace) -> Layers:
        return {key: x for place in places for key, x in (self.read(place) or {}).items()}

    def _layers_of(self, out: TensorPlace, op: Operation) -> Layers:
        name, args, kwargs = op.operator.name.removesuffix("_"), op.args, dict(op.kwargs)
        places, of, merged = _inputs(op), self._of, self._merged
        if op.operator.out_names or (name.endswith("loss") and out.shape != args[0].shape):
            name = ""
        if (first := _PRODUCTS.get(name)) is not None:
            return of(*args[:first]) | self._product(out, *args[first : first + 2])
        if any(x.layout is not torch.strided for x in places):
            name = ""
        if name in _CHOICES:
            return of(*(x for x in places if x.dtype != torch.bool))
        if name and (op.operator.is_pointwise or name in _ENTRYWISE):
            return of(*places[name == "copy" :])
        if name in ("cat", "stack") and (shared := self._same_in_all(name, places, *args[1:])):
            return shared
        if name in _MOVES:
            return self._moved(op, places)
        if name in _SCATTERS or (name in PUTS and args[3:4] == (True,)):
            return of(args[0]) | self._scattered(name, op)
        if name in _GATHERS or name in PUTS:
            return self._gathered(name, op)
        if name in _REDUCTIONS or name == "linalg_vector_norm":
            position, shape = 1 + (name == "linalg_vector_norm"), args[0].shape
            given = args[position] if len(args) > position else kwargs.get("dim")
            given = given if type(given) is tuple else [given]
            axes = [axis % max(len(shape), 1) for axis in given if type(axis) is int]
            axes = axes or [*range(len(shape))]
            kept = tuple(1 if axis in axes else length for axis, length in enumerate(shape))
            found = merged(args[0], axes).values()
            return as_layers(spread(x, kept).reshape(out.shape) for x in found)
        if name in _ALONG_AN_AXIS:
            return merged(args[0], [args[1]])
        if name.endswith("softmax_backward_data"):
            return merged(args[0], [args[2]]) | merged(args[1], [args[2]])
        if name == "linalg_cross":
            return merged(args[0], axis := [kwargs.get("dim", -1)]) | merged(args[1], axis)
        if name == "_linalg_solve_ex" and args[0].shape[:-1] == args[1].shape:
            batch = args[0].shape[:-2]  # with a vector for each matrix
            layers = by_matrix(merged(args[0], [-2, -1]), batch, 2, len(out.shape))
            return layers | by_matrix(merged(args[1], [-1]), batch, 1, len(out.shape))
        matrices = [x for x in places if x.dtype != torch.int32]  # and not pivots
        if name in _OF_MATRICES and len({(len(x.shape), x.shape[:-2]) for x in matrices}) == 1:
            layers = {key: x for t in matrices for key, x in merged(t, [-2, -1]).items()}
            return by_matrix(layers, places[0].shape[:-2], 2, len(out.shape))
        # Of any other op, each result may depend on all that goes in.
        return {key: x for t in places for key, x in merged(t, range(len(t.shape))).items()}

    def _merged(self, place: TensorPlace, axes: Iterable[int]) -> Layers:
        """Each entry takes on the blocks of all those along `axes`."""
        rank, found = len(place.shape), dict[Hashable, Layer]()
        axes = sorted({axis % rank for axis in axes} if rank else ())
        for layer in self._of(place).values():
            layer = with_rank(layer, rank)
            kept = [1 if axis in axes else length for axis, length in enumerate(layer.shape)]
            last = range(rank - len(axes), rank)
            found |= self._split(numpy.moveaxis(layer, axes, last).reshape(*kept, -1))
        return found

    def _split(self, stack: Layer) -> Layers:
        """Those along the last axis."""
        if (width := stack.shape[-1]) <= _MAX_LAYERS:
            return as_layers(numpy.moveaxis(stack, -1, 0))
        members = numpy.full(stack.size // width, width), stack.ravel()
        key = stack.shape, stack.tobytes()
        return as_layers([self._new_unions(key, stack.shape[:-1], lambda _: members)])

    def _new_unions(self, key: Hashable, shape: Shape, members: Callable[..., Members]) -> Layer:
        if key not in self._known:
            self._known[key] = self._count + 1 + numpy.arange(math.prod(shape)).reshape(shape)
            self._count += math.prod(shape)
            self.unions.append(members)
        return self._known[key]

    def _use(self, indices: Iterable[TensorPlace]) -> None:
        for place in indices:
            if self.varies(place):
                raise NotSparse("they use indices that depend on x")
            self.indices[place] = None

    def _by_position(self, data: list[TensorPlace]) -> Iterable[dict[TensorPlace, Layer]]:
        found = {x: [*self._of(x).values()] for x in data}
        for position in range(max(map(len, found.values()))):
            yield {x: (own[position:] or [NOTHING])[0] for x, own in found.items()}

    def _same_in_all(self, name: str, parts: list[TensorPlace], axis: int = 0) -> Layers | None:
        """Entries that are joined often depend on the same, which spares moving each layer."""
        first, *others = map(self._of, parts)
        if any(x.keys() != first.keys() for x in others) or len({len(x.shape) for x in parts}) > 1:
            return None
        layers = [with_rank(x, len(parts[0].shape)) for x in first.values()]
        if name == "stack":
            return as_layers(numpy.expand_dims(x, axis) for x in layers)
        return first if all(x.shape[axis] == 1 for x in layers) else None

    def _moved(self, op: Operation, data: list[TensorPlace]) -> Layers:
        args = op.args[:2] if op.operator.name == "constant_pad_nd" else op.args  # it pads with 0

        def moved(layers: dict[TensorPlace, Layer]) -> Layer:
            tensors = {x: torch.tensor(spread(layer, x.shape)) for x, layer in layers.items()}
            return applied(op._replace(args=args), self._numbers, tensors)

        return as_layers(map(moved, self._by_position(data)))

    def _gathered(self, name: str, op: Operation) -> Layers:
        source, numbers, found = op.args[0], self._numbers, []
        data = [source, *([op.args[2 + (name == "index_copy")]] if name in PUTS else [])]
        self._use(indices := [x for x in _inputs(op) if x not in data])
        for layers in self._by_position(data):
            # A layer that is constant along an axis stays so, if no index runs along that.
            short = with_rank(layers[source], len(source.shape)).shape
            indexed = indexed_axes(name, op)
            shapes = {x: x.shape for x in (*data, *indices)}
            shapes[source] = tuple(
                n if a in indexed else short[a] for a, n in enumerate(source.shape)
            )
            if name == "gather":
                axes = zip(indices[0].shape, short, indices[0].window.strides, strict=True)
                kept = tuple(n if stride or own > 1 else 1 for n, own, stride in axes)
                shapes[indices[0]] = kept
                pairs = enumerate(zip(shapes[source], kept, strict=True))
                shapes[source] = tuple(n if a in indexed else max(n, k) for a, (n, k) in pairs)
            given = {x: torch.tensor(spread(layers[x], shapes[x])) for x in data}
            gather = functools.partial(
                gathered, op, numbers, given, {x: shapes[x] for x in indices}
            )
            example = gather({x: torch.zeros(x.shape, dtype=x.dtype) for x in indices})
            if name == "masked_select":  # which has picked nothing
                example = numpy.zeros(op.outputs[0].shape if op.outputs[0] else (), numpy.int64)
            elif name in _GATHERS and all(short[axis] == 1 for axis in indexed):
                found.append(example)
                continue
            key = name, op.args[1:], *(key_of(layers[x]) for x in data), shapes[source]
            found.append(self._new_unions(key, example.shape, functools.partial(of_gather, gather)))
        return as_layers(found)

    def _scattered(self, name: str, op: Operation) -> Layers:
        base, found = op.args[0], []
        index, values = op.args[1:3] if name in PUTS else op.args[2:4]
        self._use(places_in(index))
        for layer in self._of(*places_in(values)).values():
            members = functools.partial(of_scatter, name, op, spread(layer, values.shape))
            found.append(self._new_unions((op, key_of(layer)), base.shape, members))
        return as_layers(found)

    def _product(self, out: TensorPlace, a: TensorPlace, b: TensorPlace) -> Layers:
        is_vector = len(b.shape) == 1
        if a.layout is torch.strided:
            rows = self._merged(a, [-1])
            if is_vector:
                rows = as_layers(spread(x, (*out.shape, 1))[:, 0] for x in rows.values())
            return rows | self._merged(b, [0 if is_vector else -2])
        self._use([a])
        found = []
        for layer in self._of(b).values():
            layer = spread(layer, (b.shape[0], *with_rank(layer, len(b.shape)).shape[1:]))
            members = functools.partial(of_sparse_product, a, layer)
            found.append(
                self._new_unions((a, key_of(layer)), (a.shape[0], *layer.shape[1:]), members)
            )
        return as_layers(found)


def _inputs(entry: Entry) -> list[TensorPlace]:
    if isinstance(entry, Operation):
        return places_in((entry.args, entry.kwargs))
    assert isinstance(entry, Scan)
    return [*entry.inputs, *(place for inner in entry.body.entries for place in _inputs(inner))]


def _require_same_dtype(stored: _Stored, place: TensorPlace) -> None:
    if place.dtype != stored.dtype:
        raise NotSparse(f"they view memory of {stored.dtype} as {place.dtype}")
