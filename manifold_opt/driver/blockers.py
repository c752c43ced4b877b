"""What keeps a solve from staying on a GPU, in the user's terms."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from ..compiler import Hindrance
from ..helpers.frames import Line


@dataclass(frozen=True)
class Blocker:
    """An op that would make a GPU wait for the host on each step."""

    op: str
    """Its name."""
    reason: str
    """Why it needs the host."""
    rewrite: str
    """What to write in its place."""
    line: str | None
    """The user's line that it, or the op whose derivative it is, comes from."""

    def __str__(self) -> str:
        return f"{self.op}{f' at {self.line}' if self.line else ''} {self.reason}. {self.rewrite}"


def line_of(site: int | None, lines: Sequence[Line | None]) -> str | None:
    line = None if site is None else lines[site]
    return str(line) if line else None


def blockers_of(hindrances: Iterable[Hindrance], lines: Sequence[Line | None]) -> list[Blocker]:
    """One for each op and line, however often the program holds it."""
    found = (
        Blocker(op, why, rewrite, line_of(site, lines)) for op, why, rewrite, site in hindrances
    )
    return list(dict.fromkeys(found))
