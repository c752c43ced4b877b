"""Prints a loop nest as CUDA C, for a team of threads or for a grid of such teams.

The parallel axes are flattened into outputs, and the reduced axes into terms. Each output gets a
few neighbouring threads, its lanes, which share its terms and combine their parts by shuffles.
"""

import math
import struct
from collections.abc import Hashable, Sequence
from typing import NamedTuple

import torch

from ..ir.program import REAL_FUNCTIONS
from ..loops.arrays import Array, Buffer, Literal, Pointer, Position, round_up
from ..loops.nests import COMBINE, Axis, Compute, Input, Load, Nest, Reduce, Store
from ..loops.target import Target
from ..loops.text import TYPES, address, formula, indent, libm_name
from ..windows import Window, whole
from .phases import Phase, is_uniform

WARP = 32
SMALL = 2**11
"""The most entries that one block works through sooner than another kernel could be launched."""
READS_PER_ENTRY = 16
"""That many terms of a product take about as long as one entry of a pointwise op."""
_MAX_PARTIALS = 2**13  # of a reduction that is split over blocks, for the last block to finish
_ENOUGH_THREADS = 2**14  # to fill a GPU, so that splitting would gain nothing
_FEW_TRIPS, _FEW_OPERATIONS = 16, 5
_SHORT_FUNCTIONS = {"sqrt", "abs", "floor", "ceil", "round", "trunc", "copysign"}
_WRAPPING = {"add", "sub", "mul", "neg", "abs"}  # as in torch, where C++ leaves overflow undefined
# These never fuse with an addition. All threads must get the same bits of a scalar, or they would
# part at a branch, and the compiler may fuse differently in each copy that it makes of some code.
_ROUNDED_PRODUCTS = {torch.float64: "__dmul_rn", torch.float32: "__fmul_rn"}


class _Sharing(NamedTuple):
    lanes: int = 1  # for each output
    splits: int = 1  # groups of lanes for each output, whose totals a second phase combines
    teams: int = 0  # as in `Phase`


def print_nest(nest: Nest, target: Target) -> list[Phase]:
    if not nest.writes:
        return []
    sharing = _sharing(nest, target)
    if sharing.splits == 1:
        return [_Printer(nest, target, sharing).phase()]
    printer = _Printer(nest, target, sharing)
    phase, last = printer.phase(), _combining(nest, printer.partials, sharing.splits)
    return [phase, _Printer(last, target, _in_one_team(last, target)).phase()]


def combiners() -> list[str]:
    """The definitions that `reduce` in kernels.cuh takes as its Op."""
    return [
        f"struct op_{op} {{ template <class T> INLINE T of(T a, T b) {{ return {text}; }} }};"
        for op in COMBINE.values()
        for text in [str(formula(op, torch.float64)).format("a", "b", t="T", choose="CHOOSE")]
    ]


def strided_loop(
    index: str, first: str, count: int, step: int, body: Sequence[str], unroll: int = 1
) -> list[str]:
    """`first` is below `step`."""
    kind = "u32" if count < 2**31 else "i64"
    if count <= step:
        return [f"if ({kind} {index} = {first}; {index} < {count}) {{", *indent(body), "}"]
    header = f"for ({kind} {index} = {first}; {index} < {count}; {index} += {step}) {{"
    return [f"#pragma unroll {unroll}", header, *indent(body), "}"]


def digits(flat: str, lengths: Sequence[int]) -> list[str]:
    """The indices of the entry that is number `flat` in row-major order."""
    indices = []
    for axis, length in enumerate(lengths):
        below = math.prod(lengths[axis + 1 :])
        indices.append(flat + f" / {below}" * (below > 1) + f" % {length}" * (axis > 0))
    return indices


def _counts(nest: Nest) -> tuple[int, int]:
    """Of its outputs, and of the terms of each."""
    terms = math.prod(axis.length for axis in nest.axes if axis.is_reduced)
    return math.prod(nest.shape) // terms, terms


def _sharing(nest: Nest, target: Target) -> _Sharing:
    outputs, terms = _counts(nest)
    reads = max((pointer.reads for pointer in nest.pointers), default=0)
    if terms > 1 and target.fixes_rounding:
        reads = 0  # so that the axes alone decide the order of a sum
    if target.teams == 1 or outputs * terms * max(1, reads // READS_PER_ENTRY) <= SMALL:
        return _in_one_team(nest, target)
    if outputs == 1:  # each block gives one partial total
        blocks = min(target.teams, -(-terms // target.threads))
        return _Sharing(target.threads, blocks, blocks)
    # Neighbouring threads should read neighbouring entries.
    lanes = min(WARP, _power_of_two(terms // 2)) if nest.axes[-1].is_reduced else 1
    splits = 1
    if terms > WARP * lanes and outputs * lanes < _ENOUGH_THREADS:
        lanes = max(lanes, 8)
        splits = max(1, min(terms // lanes, _MAX_PARTIALS // outputs))
    return _Sharing(
        lanes, splits, min(target.teams, -(-outputs * splits * lanes // target.threads))
    )


def _in_one_team(nest: Nest, target: Target) -> _Sharing:
    outputs, terms = _counts(nest)
    if outputs == 1:
        return _Sharing(target.threads)
    return _Sharing(min(WARP, _power_of_two(target.threads // outputs), _power_of_two(terms)))


def _power_of_two(limit: int) -> int:
    return 1 << max(limit.bit_length() - 1, 0)


def _combining(nest: Nest, partials: dict[Store, Array], splits: int) -> Nest:
    """The nest that combines the partial totals of `nest`."""
    kept = [axis for axis in range(len(nest.axes)) if axis not in nest.reduced_axes]
    shape = (splits, *(nest.shape[axis] for axis in kept))
    body: list[Load | Reduce | Store] = []
    for store, partial in partials.items():
        reduction = nest.body[store.value]
        assert isinstance(reduction, Reduce)
        total = store.array.seen_as(store.array.window.permute(kept).expand(shape))
        body += [Load(partial.seen_as(whole(shape))), reduction._replace(term=len(body))]
        body.append(Store(total, len(body) - 1))
    return Nest(tuple(Axis(n, axis == 0) for axis, n in enumerate(shape)), tuple(body))


class _Printer:
    def __init__(self, nest: Nest, target: Target, sharing: _Sharing) -> None:
        self._nest, self._target, self._sharing = nest, target, sharing
        self._threads = target.threads * max(sharing.teams, 1)
        self._outputs, self._terms = _counts(nest)
        self._names: dict[Array, str] = {}
        self.partials: dict[Store, Array] = {}
        self._windows = [array.window for array in nest.reads + nest.writes]
        for step in nest.body:
            inputs = step.inputs if isinstance(step, Compute) else ()
            self._windows += [source.window for source in inputs if isinstance(source, Position)]
        self._runs = [self._merged(is_reduced) for is_reduced in (False, True)]
        self._once: list[str] = []  # before all loops
        self._before: list[str] = []  # before the terms of one output
        self._body: list[str] = []
        self._totals: list[str] = []
        self._stores: list[tuple[Array, str]] = []  # of totals, or of a nest with no axes
        for position, operation in enumerate(nest.body):
            self._print(f"t{position}", operation)

    def phase(self) -> Phase:
        nest, (lanes, _, teams) = self._nest, self._sharing
        if not nest.axes:
            lines = self._scalars()
        elif not nest.reduced_axes:
            lines = self._loop("o", "rank", self._outputs, self._threads, self._body)
        elif self._outputs == 1 and not teams:
            terms = self._loop("r", "rank", self._terms, lanes, self._body)
            lines = [*self._before, *terms, *self._totals, *self._stored_once()]
        else:
            lines = self._reduction()
        reads = nest.reads
        writes = [self.partials.get(step, step.array) for step in nest.body if type(step) is Store]
        return Phase(
            [*self._once, *lines],
            [*self._names],
            reads,
            writes,
            math.prod(nest.shape),
            teams=teams,
            owners=[
                *(self._owners(a, False) for a in reads),
                *(self._owners(a, True) for a in writes),
            ],
            is_scalar=not nest.axes,
            ends_with_barrier=bool(self._totals) and lanes > WARP,
        )

    def _merged(self, is_reduced: bool) -> dict[int, int]:
        """Runs of axes that every array steps through evenly: their lengths, by their last axis."""
        runs: dict[int, int] = {}
        for axis, (length, kind) in enumerate(self._nest.axes):
            if kind != is_reduced:
                continue
            last = next(reversed(runs), None)
            if last is not None and all(
                window.strides[last] == window.strides[axis] * length for window in self._windows
            ):
                length *= runs.pop(last)
            runs[axis] = length
        return runs

    def _owners(self, array: Array, is_write: bool) -> Hashable | None:
        nest = self._nest
        if not nest.axes:
            return "the first thread" if is_write else None
        if 0 in array.strides or any(array == pointer.array for pointer in nest.pointers):
            return None
        is_flat = self._outputs == 1 or not nest.reduced_axes
        return array.window, None if is_flat else (nest.reduced_axes, self._sharing.lanes)

    def _scalars(self) -> list[str]:
        """Every thread computes them, so none may store what another has yet to load."""
        shared = {a.buffer for a in self._nest.writes if not is_uniform(a.buffer, self._target)}
        must_wait = any(array.buffer in shared for array in self._nest.reads)
        barrier = [f"BARRIER({self._threads});"] * must_wait
        return [*self._body, *barrier, *self._stored_once()]

    def _stored_once(self) -> list[str]:
        own = [line for array, line in self._stores if is_uniform(array.buffer, self._target)]
        shared = [
            line for array, line in self._stores if not is_uniform(array.buffer, self._target)
        ]
        return own + (["if (rank == 0) {", *indent(shared), "}"] if shared else [])

    def _reduction(self) -> list[str]:
        (lanes, splits, _), outputs = self._sharing, self._outputs
        groups = outputs * splits
        first = f"group / {outputs} * {lanes} + rank % {lanes}" if splits > 1 else f"rank % {lanes}"
        terms = self._loop("r", first, self._terms, lanes * splits, self._body)
        body = [
            f"auto o = group % {outputs};",
            *self._indices("o"),
            *self._before,
            *(f"if (group < {groups}) {{", *indent(terms), "}"),
            *self._totals,
            f"if (group < {groups} && rank % {lanes} == 0) {{",
            *indent([line for _, line in self._stores]),
            "}",
        ]
        # A shuffle needs its whole warp, so the last warp's spare lanes go round too.
        count = round_up(groups, WARP // lanes) if 1 < lanes < WARP else groups
        return strided_loop("group", f"rank / {lanes}", count, self._threads // lanes, body)

    def _loop(self, flat: str, first: str, count: int, step: int, body: list[str]) -> list[str]:
        unroll = 1  # as a rule, since the compiler's time follows the length of the code
        if self._threads == 1 and count <= _FEW_TRIPS:
            unroll = count  # which puts a single thread's arrays in registers
        elif flat == "r" and len(self._nest.body) <= _FEW_OPERATIONS and count >= 8 * step:
            unroll = 4  # or each trip of a bare sum would wait for its own loads
        return strided_loop(flat, first, count, step, [*self._indices(flat), *body], unroll)

    def _indices(self, flat: str) -> list[str]:
        runs = self._runs[flat == "r"]
        kind = "u32" if max(window.span for window in self._windows) < 2**31 else "i64"
        pairs = zip(runs, digits(flat, [*runs.values()]), strict=True)
        return [f"{kind} i{axis} = {digit};" for axis, digit in pairs]

    def _print(self, name: str, operation: Load | Compute | Reduce | Store) -> None:
        if isinstance(operation, Load):
            array = operation.array
            lines = self._body if any(array.strides) else self._once
            lines.append(f"{TYPES[array.dtype]} {name} = *({self._address(array)});")
        elif isinstance(operation, Compute):
            op, inputs, dtype = operation
            value = _expression(op, list(map(self._input, inputs)), dtype)
            if op == "mul" and dtype in _ROUNDED_PRODUCTS and not self._nest.axes:
                value = f"{_ROUNDED_PRODUCTS[dtype]}({', '.join(map(self._input, inputs))})"
            self._body.append(f"{TYPES[dtype]} {name} = {value};")
        elif isinstance(operation, Reduce):
            op, dtype, lanes = COMBINE[operation.op], operation.dtype, self._sharing.lanes
            self._before.append(f"{TYPES[dtype]} {name} = {_literal(operation.neutral)};")
            term = self._input(operation.term)
            self._body.append(f"{name} = {_expression(op, [name, term], dtype)};")
            function = "reduce_team" if lanes >= WARP else "reduce"
            self._totals += [f"{name} = {function}<{lanes}, op_{op}>({name});"] * (lanes > 1)
        else:
            self._store(operation)

    def _store(self, store: Store) -> None:
        array, value = store.array, f"t{store.value}"
        is_total = isinstance(self._nest.body[store.value], Reduce)
        if is_total and self._sharing.splits > 1:
            size = self._outputs * self._sharing.splits
            array = self.partials[store] = Array(Buffer(size, array.dtype), whole((size,)))
            line = f"{self._name(array)}[group] = {value};"
        else:
            line = f"*({self._address(array)}) = {value};"
        if is_total or not self._nest.axes:
            self._stores.append((array, line))
        else:
            self._body.append(line)

    def _input(self, source: Input) -> str:
        if isinstance(source, Literal):
            return _literal(source)
        if isinstance(source, Pointer):
            return self._address(source.array)
        if isinstance(source, Position):
            return f"(i64)({self._offset(str(source.window.offset), source.window)})"
        return f"t{source}"

    def _name(self, array: Array) -> str:
        return self._names.setdefault(array, f"a{len(self._names)}")

    def _address(self, array: Array) -> str:
        return self._offset(self._name(array), array.window)

    def _offset(self, start: str, window: Window) -> str:
        axes = [*self._runs[0], *self._runs[1]]
        return address(start, [f"i{a}" for a in axes], [window.strides[a] for a in axes])


def _expression(op: str, inputs: list[str], dtype: torch.dtype) -> str:
    kind = TYPES[dtype]
    if op == "cast":
        return f"({kind}){inputs[0]}"
    if (template := formula(op, dtype)) is None:
        is_long = op in REAL_FUNCTIONS and op not in _SHORT_FUNCTIONS
        return f"{'call_' * is_long}{libm_name(op)}({', '.join(inputs)})"
    if op in _WRAPPING and not dtype.is_floating_point:
        template = template.replace("-{0}", "-(u64){0}") if len(inputs) == 1 else f"(u64){template}"
    return template.format(*inputs, t=kind, choose="CHOOSE")


def _literal(constant: Literal) -> str:
    value, dtype = constant
    if dtype == torch.bool:
        return f"((u8){int(bool(value))})"
    if not dtype.is_floating_point:
        return f"(({TYPES[dtype]}){int(value) % 2**64}ULL)"
    if math.isfinite(value) and abs(value) <= torch.finfo(dtype).max:
        return f"(({TYPES[dtype]}){float(value)!r})"
    (bits,) = struct.unpack("Q", struct.pack("d", value))
    return f"(({TYPES[dtype]})__longlong_as_double({bits:#x}ULL))"
