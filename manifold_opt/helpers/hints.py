"""What our own code knows about its torch ops, and the ops themselves do not show.

A function runs its ops inside `hinted(...)`, and the recorder reads `current_hint` as it writes
them down. A hint never changes a value, so torch ignores it when nothing is being recorded.
"""

import contextlib
import enum
from collections.abc import Iterator
from contextvars import ContextVar


class Hint(enum.Enum):
    ACCEPTANCE = enum.auto()  # this `where` takes a step's candidate, or keeps the current value
    ANY_SIGNS = enum.auto()  # the signs of this `eigh`'s eigenvectors do not matter
    LOOP_CONDITION = enum.auto()  # it is `while_loop` that reads this flag


current_hint: ContextVar[Hint | None] = ContextVar("current_hint", default=None)


@contextlib.contextmanager
def hinted(hint: Hint) -> Iterator[None]:
    token = current_hint.set(hint)
    try:
        yield
    finally:
        current_hint.reset(token)
