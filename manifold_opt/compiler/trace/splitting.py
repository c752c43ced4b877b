"""Gives each gather of a linear function its own copy of the function's vector.

In the product Jv of a graph's residuals, v[i] and v[j] then read different copies. Each row meets
only one block of each copy, so a handful of products gives all of J, however dense the graph is.
problem/sparsity.py passes the tape of that product.
"""

import math
from collections.abc import Hashable, Sequence
from typing import Any

from .conditions import ops_behind
from .tape import Entry, Operation, Tape, TensorPlace, places_in

_GATHERS = {"index", "index_select", "gather", "embedding"}
_MAX_COPIES = 8


def split_at_gathers(tape: Tape, vector: Sequence[TensorPlace], free_slot: int) -> Tape | None:
    """It has more inputs: `vector` once more for each set of indices. The first serves the rest.

    With all copies equal it computes what `tape` does. None if there is nothing to gain.
    """
    reached, gathered = {place.slot for place in vector}, set[int]()
    copies: dict[Hashable, int] = {}
    entries: list[Entry] = []
    for position, entry in enumerate(tape.entries):
        if not isinstance(entry, Operation):
            return None
        read = {place.slot for place in places_in((entry.args, entry.kwargs))}
        made = {place.slot for place in (*entry.written, *entry.outputs) if place}
        source = entry.args[0] if entry.operator.name in _GATHERS else None
        is_first = source is not None and source.slot in reached - gathered
        reached |= made if read & reached else set()
        gathered |= made if read & gathered or is_first else set()
        if not (source and is_first):
            entries.append(entry)
            continue
        ops, _ = ops_behind([source], tape.entries[:position], math.inf) or (None, None)
        own = {at.slot for op in ops or () for at in op.outputs if at}
        if ops is None or any(at.slot not in own for op in ops for at in op.written):
            return None
        copy = copies.setdefault(tuple(places_in(entry.args[1:])), len(copies) + 1)
        # Each gather repeats the ops that lead to it, and later passes merge what is the same.
        slots = {at.slot: at.slot + copy * free_slot for at in vector}
        slots |= {slot: slot + (_MAX_COPIES + 1 + position) * free_slot for slot in own}
        entries += [op._replace(**_renamed(op, slots)) for op in ops]
        entries.append(entry._replace(args=(_moved(source, slots), *entry.args[1:])))
    if not 2 <= len(copies) <= _MAX_COPIES:
        return None
    more = (
        at._replace(slot=at.slot + copy * free_slot) for copy in copies.values() for at in vector
    )
    return Tape((*tape.inputs, *more), tuple(entries), tape.outputs)


def _renamed(op: Operation, slots: dict[int, int]) -> dict[str, Any]:
    return {name: _moved(getattr(op, name), slots) for name in ("args", "kwargs", "outputs")}


def _moved(arg: Any, slots: dict[int, int]) -> Any:
    if isinstance(arg, TensorPlace):
        return arg._replace(slot=slots.get(arg.slot, arg.slot))
    return tuple(_moved(item, slots) for item in arg) if type(arg) is tuple else arg
