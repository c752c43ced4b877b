"""Prints a loop nest as C, in the vector extension of gcc and clang."""

import math
from collections.abc import Container, Sequence

import torch

from ..ir.program import REAL_FUNCTIONS, Node
from ..loops.arrays import Array, Buffer, Literal
from ..loops.fuse import Group
from ..loops.nests import COMBINE, Compute, Input, Load, Nest, Operation, Reduce, Store, nest_of
from ..loops.steps import Kernel
from ..loops.target import Target
from . import c
from .arguments import KernelArguments
from .expressions import expression, type_name
from .parts import parts_for, with_sums
from .schedule import VectorSchedule

_BLOCK = 512  # trips between flushes of a long sum, whose error would else grow with its length
_TRIPS_FOR_TWO_SUMS = 16
_CYCLES_OF_A_SUM, _CYCLES_OF_A_FUNCTION = 4, 16
_MANY_ARRAYS = 10  # beyond which all their addresses must share one index anyway


def lower_iota(schedule: VectorSchedule, node: Node) -> list[Array]:
    out = schedule.allocate(node.outputs[0].shape, torch.int64)
    lines = [*c.pointers(out=out), *c.loop("i", node.attribute, ["out[i] = i;"])]
    schedule.add(Kernel(lines, [out], [], [out], node.attribute))
    return [out]


def loop_kernels(target: Target, group: Group, needed: Container[Buffer]) -> list[Kernel]:
    """Only results in `needed` buffers are stored."""
    return LoopWriter(nest_of(group, needed), KernelArguments(target)).kernels()


class LoopWriter:
    def __init__(self, nest: Nest, arguments: KernelArguments, shared: int | None = None) -> None:
        """In a strip, other groups have the loop along the axis `shared` too."""
        self._shared, self._own = shared, [a for a in range(len(nest.shape)) if a != shared]
        self._reduced, self._arguments = nest.reduced_axes, arguments
        self._shape, self._lane_bytes = nest.shape, nest.lane_bytes
        self.lanes = arguments.target.vector_bytes // self._lane_bytes if self._lane_bytes else 1
        self._mask = type_name(torch.bool, self._lane_bytes)
        self._indices = arguments.indices(len(self._shape))
        length = self._shape[-1] if self._shape else 1
        self._tail = length % self.lanes  # the entries in a row's last vector, if it is not full
        self._tail_start = length - self._tail
        self._reads, self._writes = nest.reads, nest.writes
        self._values: list[str] = []  # of the nest's operations
        self._once: list[str] = []  # before all loops
        self._each_trip: list[str] = []  # inside the shared loop, before the others
        self._before: list[str] = []  # before the loops that reduce
        self._body: list[str] = []
        self._flushes: list[str] = []
        self._after: list[str] = []
        computations = sum(type(operation) in (Compute, Reduce) for operation in nest.body)
        self.work = math.prod(self._shape) * computations
        self.cycles = self._cycles_per_trip(nest) * math.prod(self._shape) / self.lanes
        self.totals: dict[Array, str] = {}  # the stored results of reductions, with their ops
        self._divided, self._parts = -1, 1  # the axis that the kernel's parts divide
        for operation in nest.body:
            self._values.append(self._print(operation, nest))
        if self._flushes and shared not in self._reduced:
            self._body += self._flush_every(_BLOCK)

    def _cycles_per_trip(self, nest: Nest) -> float:
        if self._arguments.target.fixes_rounding and self._reduced:
            return _CYCLES_OF_A_SUM  # so that the axes alone decide the order of its terms
        calls = sum(type(step) is Compute and step.op in REAL_FUNCTIONS for step in nest.body)
        moves = len(self._reads) + len(self._writes)
        return len(nest.body) / 2 + moves + calls * _CYCLES_OF_A_FUNCTION

    def _flush_every(self, count: int) -> list[str]:
        trips = self._arguments.temporary()
        self._before.append(f"i64 {trips} = 0;")
        return [f"if (++{trips} % {count} == 0) {{", *c.indent(self._flushes), "}"]

    def kernels(self) -> list[Kernel]:
        if not self._writes:
            return []
        if self._shape and parts_for(self.cycles, 2) > 1:
            self._divided, self._parts = self._division()
        is_large = len(self._reads) + len(self._writes) > _MANY_ARRAYS
        passes = c.FEWEST_PASSES if is_large else c.FEW_PASSES
        lines = [passes, *self._once, *self._nests(range(len(self._shape)))]
        kernel = self._arguments.kernel(lines, self._reads, self._writes, self.work, self._parts)
        sums = self.totals if self._divided in self._reduced else {}
        return with_sums(self._arguments.target, kernel, sums)

    def _division(self) -> tuple[int, int]:
        """The longest axis, so that loops over the same arrays agree, unless it gives few parts."""
        trips = [*self._shape[:-1], -(-self._shape[-1] // self.lanes)]
        terms = math.prod(self._shape[axis] for axis in self._reduced)
        parts = [
            parts_for(self.cycles, count, terms if axis in self._reduced else None)
            for axis, count in enumerate(trips)
        ]
        axis = max(range(len(trips)), key=lambda axis: (parts[axis], trips[axis]))
        return axis, parts[axis]

    def for_one_trip(self) -> tuple[list[str], list[str], list[str]]:
        """The lines before, inside and after the shared loop."""
        # Moves lane by lane are long to compile, and beside them a loop costs nothing.
        moved = (a for a in (*self._reads, *self._writes) if self._place_of(a) is self._body)
        unroll = self.lanes == 1 or all(array.strides[-1] <= 1 for array in moved)
        if self._shared not in self._reduced:
            return self._once, self._each_trip + self._nests(self._own, unroll=unroll), []
        inside = self._each_trip + self._nest(self._own, self._body, unroll=unroll)
        if self._flushes:  # outside the unrolled loops, each of whose trips would get a branch
            rows = math.prod(self._shape[axis] for axis in self._own)
            inside += self._flush_every(max(_BLOCK >> (rows - 1).bit_length(), 1))
        return self._once + self._before, inside, self._after

    def _nests(self, axes: Sequence[int], *, unroll: bool = False) -> list[str]:
        reduced = self._nest([a for a in axes if a in self._reduced], self._body, unroll=unroll)
        kept = [axis for axis in axes if axis not in self._reduced]
        return self._nest(kept, [*self._before, *reduced, *self._after], unroll=unroll)

    def _nest(self, axes: Sequence[int], lines: list[str], *, unroll: bool) -> list[str]:
        for axis in reversed(axes):
            step = self.lanes if axis == len(self._shape) - 1 else 1
            count, parts = self._shape[axis], self._parts if axis == self._divided else 1
            lines = c.loop(self._indices[axis], count, lines, step, unroll=unroll, parts=parts)
        return lines

    def _print(self, operation: Operation, nest: Nest) -> str:
        """Gives the variable that holds its result."""
        if isinstance(operation, Load):
            array = operation.array
            return self._define(self._place_of(array), array.dtype, self._load(array))
        if isinstance(operation, Compute):
            op, inputs, dtype = operation
            value = self._apply(op, list(map(self._input, inputs)), dtype)
            return self._define(self._body, dtype, value)
        if isinstance(operation, Reduce):
            return self._reduce(operation)
        value, array = self._values[operation.value], operation.array
        if not isinstance(source := nest.body[operation.value], Reduce):
            self._store(self._body, operation, value)
            return value
        self.totals[array] = COMBINE[source.op]
        if self._reduces_lanes:
            self._after.append(f"*({self._address(array)}) = {_lane(value, 0, array.dtype)};")
        else:
            self._store(self._after, operation, value)
        return value

    def _place_of(self, array: Array) -> list[str]:
        """Where to load it: outside the loops along which it repeats."""
        if self._shape and not any(array.strides):
            return self._once
        is_repeated = self._own and not any(array.strides[axis] for axis in self._own)
        return self._each_trip if self._shared is not None and is_repeated else self._body

    @property
    def _reduces_lanes(self) -> bool:
        return self.lanes > 1 and len(self._shape) - 1 in self._reduced

    def _reduce(self, reduction: Reduce) -> str:
        dtype, op, across_lanes = reduction.dtype, COMBINE[reduction.op], self._reduces_lanes
        neutral, term = self._input(reduction.neutral), self._input(reduction.term)
        if across_lanes and self._tail:
            left = f"({self._mask[:-1]})({self._shape[-1]} - {self._indices[-1]})"
            valid = f"({self._mask})(LANES_{self._mask} < {left})"
            masked = self._apply("where", [valid, term, neutral], dtype)
            term = self._define(self._body, dtype, masked)
        total = self._define(self._before, dtype, neutral)
        self._body.append(f"{total} = {self._apply(op, [total, term], dtype)};")
        count = math.prod(self._shape[axis] for axis in self._reduced)
        trips = count / (self.lanes if across_lanes else 1)
        is_free = self._shared is None and not self._arguments.target.fixes_rounding
        if op == "add" and is_free and _TRIPS_FOR_TWO_SUMS <= trips <= _BLOCK:
            # Two sums take turns, so that no term waits for the one before it.
            other = self._define(self._before, dtype, neutral)
            kept = self._define(self._body, dtype, total)
            self._body.append(f"{total} = {other}, {other} = {kept};")
            self._after.append(f"{total} += {other};")
        elif op == "add" and trips > _BLOCK:
            flushed = self._define(self._before, dtype, neutral)
            self._flushes.append(f"{flushed} += {total}; {total} = {neutral};")
            self._after.append(f"{total} += {flushed};")
        distance = self.lanes if across_lanes else 1
        while distance := distance // 2:
            partners = c.lane_list([lane ^ distance for lane in range(self.lanes)])
            other = self._define(
                self._after, dtype, f"SHUFFLE({self._mask}, {total}, {total}, {partners})"
            )
            self._after.append(f"{total} = {self._apply(op, [total, other], dtype)};")
        return total

    def _apply(self, op: str, operands: list[str], dtype: torch.dtype) -> str:
        return expression(op, operands, dtype, self._lane_bytes)

    def _define(self, lines: list[str], dtype: torch.dtype, value: str) -> str:
        name = self._arguments.temporary()
        lines.append(f"{type_name(dtype, self._lane_bytes)} {name} = {value};")
        return name

    def _input(self, source: Input) -> str:
        if isinstance(source, Literal):
            return f"({self._splat(c.literal(source), source.dtype)})"
        assert isinstance(source, int), "the CPU's templates take the place of addresses"
        return self._values[source]

    def _splat(self, scalar: str, dtype: torch.dtype) -> str:
        if self.lanes == 1:
            return scalar
        kind = type_name(dtype, self._lane_bytes)
        return f"SPLAT({kind}, {f'-({kind[:-1]}){scalar}' if dtype == torch.bool else scalar})"

    def _address(self, array: Array) -> str:
        return self._arguments.address(array, self._indices)

    def _load(self, array: Array) -> str:
        at, kind = f"({self._address(array)})", type_name(array.dtype, self._lane_bytes)
        if self.lanes == 1 or (stride := array.strides[-1]) == 0:
            return self._splat(f"*{at}", array.dtype)
        is_mask = array.dtype == torch.bool

        def lane_by_lane(count: int) -> str:
            entries = (f"{'-' * is_mask}{at}[{lane * stride}]" for lane in range(count))
            return f"({kind}){{{', '.join(entries)}}}"

        side_by_side = f"LOAD{'_MASK' * is_mask}({kind}, {at})"
        full = lane_by_lane(self.lanes) if stride > 1 else side_by_side
        if not self._tail or (stride == 1 and array.buffer.parameter is None):
            return full
        if not self._tail_start:
            return lane_by_lane(self._tail)
        return f"{self._indices[-1]} < {self._tail_start} ? {full} : {lane_by_lane(self._tail)}"

    def _store(self, lines: list[str], store: Store, value: str) -> None:
        array = store.array
        at, kind = f"({self._address(array)})", type_name(array.dtype, self._lane_bytes)
        if self.lanes == 1:
            lines.append(f"*{at} = {value};")
            return
        stride, is_mask = array.strides[-1], array.dtype == torch.bool

        def part(count: int) -> str:
            if stride == 1 and not is_mask:
                return f"STORE_PART({kind}, {at}, {value}, {count});"
            return " ".join(
                f"{at}[{lane * stride}] = {_lane(value, lane, array.dtype)};"
                for lane in range(count)
            )

        side_by_side = f"STORE{'_MASK' * is_mask}({kind}, {at}, {value});"
        full = part(self.lanes) if stride > 1 else side_by_side
        if store.padded or not self._tail:
            lines.append(full)
        elif not self._tail_start:
            lines.append(part(self._tail))
        else:
            is_full = f"{self._indices[-1]} < {self._tail_start}"
            lines.append(f"if ({is_full}) {{ {full} }} else {{ {part(self._tail)} }}")


def _lane(vector: str, lane: int, dtype: torch.dtype) -> str:
    return f"{'-' * (dtype == torch.bool)}{vector}[{lane}]"
