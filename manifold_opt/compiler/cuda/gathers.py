"""Gathers and scatters as statements. Their indices have passed ir/guards.py, so all are valid."""

import math

import torch

from ..ir.builder import constant_of
from ..ir.indexing import is_accumulation
from ..ir.program import Node
from ..loops.arrays import Array, Literal, Pointer, Position
from ..loops.indexing import Indexing, as_gather, as_scatter
from ..loops.steps import Callback, Operand
from ..windows import Shape, Window, whole
from .phases import Phase
from .schedule import ThreadSchedule

_MAX_SORTED_BY_A_BLOCK = 2**13
_MAX_ENTRIES_PER_TARGET = 2**10  # on average; beyond it too few threads would do the adding


def lower_gather(schedule: ThreadSchedule, node: Node, *inputs: Array) -> list[Array] | None:
    if (found := as_gather(node, inputs)) is None:
        return None
    source, (shape, indices, plain, _) = found
    out = schedule.allocate(shape, source.dtype)
    start = _along(source, {small: large for large, small in plain.items()}, shape)
    strides = ", ".join(str(source.strides[axis]) for axis in indices)
    schedule.compute(f"gather<{strides}>", [Pointer(start), *indices.values()], out)
    return [out]


def lower_scatter(schedule: ThreadSchedule, node: Node, *inputs: Array) -> list[Array] | None:
    """Each entry of the result gathers the values that are bound for it."""
    if (found := as_scatter(node, inputs)) is None:
        return None
    base, indexing, values = found
    shape, indices, plain, _ = indexing
    # Along a free axis whole rows move together. The others number the targets and the entries.
    free = {
        large: small
        for large, small in plain.items()
        if base.shape[large] == shape[small] and not any(i.strides[small] for i in indices.values())
    }
    target_shape = tuple(1 if axis in free else n for axis, n in enumerate(base.shape))
    entry_axes = [axis for axis in range(len(shape)) if axis not in free.values()]
    targets, count = math.prod(target_shape), math.prod(shape[axis] for axis in entry_axes)
    if schedule.target.teams > 1 and count > _MAX_ENTRIES_PER_TARGET * targets:
        return None
    entries = _entries(indexing, entry_axes, target_shape)
    keys, first = schedule.once(
        (*entries, targets),
        list(indices.values()),
        lambda: _sorted(schedule, node, entries, targets),
    )
    rows = whole((count, *(shape[small] for small in free.values())))
    values = schedule.view(
        values.seen_as(values.window.permute([*entry_axes, *free.values()])), rows
    )
    filling, out = constant_of(node.inputs[0]), schedule.allocate(base.shape, base.dtype)
    operands: list[Operand] = [
        base if filling is None else Literal(filling, base.dtype),
        Position(whole(target_shape)),
        Pointer(first.seen_as(whole(target_shape))),
        Pointer(keys.seen_as(Window((), ())), count // targets),
        Pointer(_along(values, {large: 1 + i for i, large in enumerate(free)}, base.shape)),
    ]
    op = "scatter_add" if is_accumulation(node) else "scatter_put"
    schedule.compute(f"{op}<{count}, {values.strides[0]}>", operands, out)
    return [out]


def _along(array: Array, axes: dict[int, int], shape: Shape) -> Array:
    """In `shape`, whose axis a runs along `axes[a]` of the array, and whose others stand still."""
    strides = tuple(array.strides[axes[a]] if a in axes else 0 for a in range(len(shape)))
    return array.seen_as(Window(shape, strides, array.window.offset))


def _entries(
    indexing: Indexing, entry_axes: list[int], target_shape: Shape
) -> list[tuple[Array | Position, int]]:
    """Terms and their factors, which add up to the key target·count + entry of each entry."""
    shape = tuple(indexing.shape[axis] for axis in entry_axes)
    factors = [stride * math.prod(shape) for stride in whole(target_shape).strides]
    strides = list(whole(shape).strides)
    for large, small in indexing.plain.items():
        if small in entry_axes:
            strides[entry_axes.index(small)] += factors[large]
    return [
        (Position(Window(shape, tuple(strides))), 1),
        *(
            (i.seen_as(i.window.permute(entry_axes)), factors[a])
            for a, i in indexing.indices.items()
        ),
    ]


def _sorted(
    schedule: ThreadSchedule, node: Node, entries: list[tuple[Array | Position, int]], targets: int
) -> list[Array]:
    """The keys in order, and where those of each target begin."""
    shape = entries[0][0].window.shape
    count, target = math.prod(shape), schedule.target

    def computed(op: str, *operands: Operand) -> Array:
        schedule.compute(op, operands, result := schedule.allocate(shape, torch.int64))
        return result

    key = computed("copy", entries[0][0])
    for index, factor in entries[1:]:
        key = computed("add", key, computed("mul", index, Literal(factor, key.dtype)))
    keys = schedule.allocate_in_memory((count,), torch.int64)
    schedule.copy(key, keys.seen_as(whole(shape)))
    if target.teams == 1 or count <= _MAX_SORTED_BY_A_BLOCK:
        lines = [f"sort<{target.threads}>(rank, a0, {count});"]
        schedule.add(Phase(lines, [keys], [keys], [keys], count))
    else:
        sorting = Node("sort", [], [], site=node.site)
        schedule.add(Callback(sorting, lambda x: [x.sort().values], [keys], [keys]))
    first = schedule.allocate((targets + 1,), torch.int64)
    operands = Pointer(keys.seen_as(Window((), ()))), Position(first.window)
    schedule.compute(f"first_entry<{count}>", operands, first)
    return [keys, first]
