"""Turns rows into tables and ratios."""

from collections.abc import Callable
from statistics import geometric_mean, median

from ..report import _digits, _spread, titled_table
from .timing import Row

Column = Callable[[Row], str | None]


def table(title: str, rows: list[Row], columns: dict[str, Column]) -> str:
    """The time of a row that does not count is in brackets."""
    lines = []
    for row in rows:
        time = _digits(1e3 * median(row.seconds)) if row.seconds else None
        figures = [f"({time})" if time and row.fault else time, _spread(row.seconds)]
        figures += [column(row) if row.seconds else None for column in columns.values()]
        lines.append([row.label, row.contestant, *figures, row.fault or "right"])
    title += "\nMedians, with the interquartile range as the spread"
    return titled_table(
        title, ["workload", "contestant", "ms", "spread", *columns, "answer"], lines
    )


def counts(*names: str) -> dict[str, Column]:
    def column(name: str) -> Column:
        return lambda row: f"{getattr(row, name):.0f}" if getattr(row, name) else None

    return {name: column(name) for name in names}


def ratios(rows: list[Row], slower: str, faster: str) -> str:
    """One's time over another's on each workload, and the geometric mean if all rows count."""
    times = {(row.label, row.contestant): median(row.seconds) for row in rows if not row.fault}
    labels = list(dict.fromkeys(row.label for row in rows))
    found = {
        label: times[label, slower] / times[label, faster]
        for label in labels
        if (label, slower) in times and (label, faster) in times
    }
    parts = [f"{w} {_digits(found[w])}×" if w in found else f"{w} does not count" for w in labels]
    if len(found) == len(labels) > 1:
        parts.append(f"geometric mean {_digits(geometric_mean(found.values()))}×")
    return f"- {slower} ÷ {faster}: {'; '.join(parts)}"
