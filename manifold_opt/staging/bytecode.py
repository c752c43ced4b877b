"""Which names a piece of Python reads, other than to update them or to append to a log.

python_state.py passes in the user's code. A variable is given as `step`, an attribute as `.step`,
and a key as `[step]`.
"""

import collections
import dis
import itertools
from collections.abc import Iterator
from types import CodeType
from typing import Any, TypeAlias

_Span: TypeAlias = tuple[Any, Any]  # from one (line, column) to another

_APPEND = {"append", "appendleft", "extend", "add", "update", "insert"}
_VARIABLES = "LOAD_FAST", "LOAD_GLOBAL", "LOAD_DEREF", "LOAD_NAME", "STORE_FAST_LOAD_FAST"
_ATTRIBUTES = "LOAD_ATTR", "LOAD_METHOD"


def with_nested(code: CodeType) -> Iterator[CodeType]:
    """With its lambdas, comprehensions and inner functions."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from with_nested(constant)


def names_read(code: CodeType) -> set[str]:
    """In doubt, a name counts as read."""
    steps = [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
    writes, updated = _writes(steps), _updated_by_line(steps)
    read = set()
    for before, step in itertools.pairwise(steps):
        span = _span(step)
        # In torch.log(x) and x.log(), the attribute is no variable of the user's.
        if _is_method(step) or (step.opname in _ATTRIBUTES and before.argval in ("torch", "np")):
            continue
        names = _names(step)
        if span and len(names) == 1:
            is_write = any(first <= span[0] and span[1] <= last for first, last in writes)
            if is_write or updated.get(span[0][0]) == names:
                continue
        read.update(names)
    return read


def _names(step: dis.Instruction) -> list[str]:
    if step.opname.startswith(_VARIABLES):
        return list(step.argval) if isinstance(step.argval, tuple) else [step.argval]
    if step.opname in _ATTRIBUTES:
        return [f".{step.argval}"]
    is_key = step.opname == "LOAD_CONST" and isinstance(step.argval, str)
    return [f"[{step.argval}]"] if is_key else []


def _is_method(step: dis.Instruction) -> bool:
    return step.opname == "LOAD_METHOD" or (step.opname == "LOAD_ATTR" and "NULL" in step.argrepr)


def _span(step: dis.Instruction) -> _Span | None:
    if (at := step.positions) is None or None in at:
        return None
    return (at.lineno, at.col_offset), (at.end_lineno, at.end_col_offset)


def _writes(steps: list[dis.Instruction]) -> list[_Span]:
    """The targets of assignments, and whole calls such as `log.append(value)`."""
    spans = [(step, span) for step in steps if (span := _span(step))]
    appends = {
        span[0]
        for step, span in spans
        if _is_method(step) or step.opname in _ATTRIBUTES
        if step.argval in _APPEND
    }
    # The result of x.add(y) is used, and that of a set's add is dropped.
    dropped = {a.offset for a, b in itertools.pairwise(steps) if b.opname == "POP_TOP"}
    return [
        span
        for step, span in spans
        if step.opname.startswith("STORE_")
        or (step.opname.startswith("CALL") and step.offset in dropped and span[0] in appends)
    ]


def _updated_by_line(steps: list[dis.Instruction]) -> dict[int, list[str]]:
    """For each line such as `n = n + 1`, the one name that it assigns to."""
    stores = collections.defaultdict(list)
    for index, step in enumerate(steps):
        if step.opname.startswith("STORE_") and (span := _span(step)):
            stores[span[0][0]].append(index)
    updated = {}
    for line, (index, *others) in stores.items():
        before, store = steps[index - 1], steps[index]
        if others or before.opname == "COPY":  # as in a = n = n + 1, and in (n := n + 1)
            continue
        if store.opname == "STORE_SUBSCR":
            updated[line] = _names(before) if before.opname == "LOAD_CONST" else []
        elif store.opname == "STORE_ATTR":
            updated[line] = [f".{store.argval}"]
        elif store.opname in ("STORE_GLOBAL", "STORE_DEREF"):
            updated[line] = [store.argval]
    return updated
