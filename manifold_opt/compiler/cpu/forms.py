"""Groups that differ only in where their arrays lie have one *form*, which is printed once.

A deep model has thousands of groups, and few forms.
"""

from collections.abc import Callable, Container, Hashable
from typing import NamedTuple

from ..loops.arrays import Array, Buffer
from ..loops.fuse import Group
from ..loops.steps import Kernel, Transposition
from ..loops.target import Target

_MOST_FORMS = 2048


class _Printed(NamedTuple):
    """A `Kernel`, with the positions of its arrays among those of its group."""

    lines: list[str]
    arrays: list[int]
    reads: list[int]
    writes: list[int]
    work: int
    parts: int


known_forms: dict[Hashable, _Printed] = {}


def printed_once(
    write: Callable[[Target, Group, Container[Buffer]], list[Kernel]],
    target: Target,
    group: Group,
    needed: Container[Buffer],
) -> list[Kernel]:
    """What `write` gives for the other arguments. It may ask only for what is in the form."""
    positions: dict[Array, int] = {}
    form = target, *_form(group, needed, positions)
    if printed := known_forms.get(form):
        at = list(positions).__getitem__
        lines, arrays, reads, writes, work, parts = printed
        placed = [*map(at, arrays)], [*map(at, reads)], [*map(at, writes)]
        return [Kernel(lines, *placed, work, parts=parts)]
    kernels = write(target, group, needed)
    if len(kernels) == 1:  # more of them pass sums through arrays of their own
        if len(known_forms) >= _MOST_FORMS:
            known_forms.clear()
        (k,) = kernels
        arrays, reads, writes = ([positions[a] for a in xs] for xs in (k.arrays, k.reads, k.writes))
        known_forms[form] = _Printed(k.lines, arrays, reads, writes, k.work, k.parts)
    return kernels


def _form(group: Group, needed: Container[Buffer], positions: dict[Array, int]) -> list[Hashable]:
    """Fills `positions` with the group's distinct arrays."""
    form: list[Hashable] = [group.loop]
    if isinstance(step := group.opaque, Transposition):
        form.append(step.op)
        for array in filter(None, (step.rows, step.columns, step.index)):
            form += positions.setdefault(array, len(positions)), array.shape, array.buffer.size
    for statement in group.statements:
        form += statement.op, statement.padded
        for x in (*statement.operands, statement.result):
            # A literal goes by its text, since 0.0 is not -0.0.
            form.append(positions.setdefault(x, len(positions)) if type(x) is Array else repr(x))
    written = group.writes
    for buffer, window in positions:
        is_stored = buffer in written and buffer in needed
        form += window.strides, buffer.dtype, buffer.parameter is None, is_stored
    return form
