"""What the readers of data files share: lines as fields, and errors that name their place."""

import math
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple


class Line(NamedTuple):
    place: str
    fields: list[str]

    def error(self, complaint: str) -> ValueError:
        return ValueError(f"{self.place} {complaint}, but has {' '.join(self.fields)[:200]!r}.")

    def numbers(self, count: int, skip: int = 0) -> list[float]:
        """All fields after the first `skip`."""
        try:
            numbers = list(map(float, self.fields[skip:]))
        except ValueError:
            numbers = []
        if len(numbers) != count or not all(map(math.isfinite, numbers)):
            raise self.error(f"should hold {count} numbers")
        return numbers


def read_lines(path: Path) -> Iterator[Line]:
    """Those that hold more than blanks and a comment after #."""
    # A byte that is not UTF-8 then spoils only its own line, which an error can name.
    with path.open(encoding="utf-8-sig", errors="replace") as file:
        for number, text in enumerate(file, 1):
            if fields := text.partition("#")[0].split():
                yield Line(f"{path}:{number}", fields)
