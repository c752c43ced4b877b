"""The C kernel of `cumsum`, which lowering.py lists."""

import torch

from ..ir.evaluate import call_arguments
from ..ir.program import Node
from ..loops.arrays import Array
from ..loops.steps import Kernel
from . import c
from .schedule import VectorSchedule

MAX_ENTRIES = 2**14  # beyond them torch's kernel repays the call


def lower_cumsum(schedule: VectorSchedule, node: Node, *inputs: Array) -> list[Array] | None:
    (x, dim), _ = call_arguments(node.attribute, inputs)
    shape, dtype = node.outputs[0].shape, node.outputs[0].dtype
    is_exact = x.dtype == dtype or (dtype == torch.int64 and not x.dtype.is_floating_point)
    if node.attribute.is_batched or not (is_exact and shape and 0 < x.window.size <= MAX_ENTRIES):
        return None
    out, axis = schedule.allocate(shape, dtype), dim % len(shape)
    counters = [f"i{a}" for a in range(len(shape))]
    source, target = c.address("x", counters, x.strides), c.address("out", counters, out.strides)
    # As torch does, it adds in 64 bits and in order, and so gives the same result.
    wide = c.TYPES[torch.float64 if dtype.is_floating_point else torch.int64]
    lines = c.loop(counters[axis], shape[axis], [f"*({target}) = total += *({source});"])
    lines = [f"{wide} total = 0;", *lines]
    for other in sorted(set(range(len(shape))) - {axis}, key=out.strides.__getitem__):
        lines = c.loop(counters[other], shape[other], lines)
    lines = [*c.pointers(x=x, out=out), *lines]
    schedule.add(Kernel(lines, [x, out], [x], [out], 4 * x.window.size))
    return [out]
