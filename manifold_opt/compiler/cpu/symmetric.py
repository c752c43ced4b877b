"""A symmetric matrix times a vector. Memory is the limit, so it reads only half of the matrix.

That half is copied once, in the order in which a product reads it: a few rows at a time, and of
those a vector of each in turn, up to the vector that holds the diagonal. matmul.py asks for the
product, and lowering.py for the test that decides whether it may be used.
"""

from collections.abc import Callable

import torch

from ..loops.arrays import Array, round_up
from ..loops.steps import Kernel
from . import c
from .schedule import VectorSchedule

_CACHE_LINE = 64
_AHEAD = 12 * _CACHE_LINE  # how far a product fetches ahead of what it reads


def symmetric_product(schedule: VectorSchedule, a: Array, x: Array, out: Array) -> None:
    kind, lanes, n = f"{c.TYPES[a.dtype]}v", schedule.target.lanes(a.dtype), a.shape[0]
    half = _lower_half(schedule, a if a.strides[0] > a.strides[1] else a.transposed())
    if x.strides[0] != 1 or x.buffer.parameter is not None:
        x = schedule.contiguous_along(x, 0)

    def block(count: int) -> list[str]:
        """What lies left of the diagonal's vector also counts as columns."""
        rows, inside = range(count), f"LANES_i{8 * a.dtype.itemsize}v < (i32)({n} - last)"
        # Each is used twice, and gcc would load it twice if it were not volatile.
        entries = [f"*(volatile IN_MEMORY({kind}) *)(half + {r * lanes})" for r in rows]
        lines = range(0, count * schedule.target.vector_bytes, _CACHE_LINE)
        sweep = [
            f"{kind} v = {c.load(kind, 'x + k')}, sum = {c.load(kind, 'y + k')};",
            *(f"{{ {kind} e = {entries[r]}; s{r} += e * v, sum += e * x{r}; }}" for r in rows),
            c.store(kind, "y + k", "sum"),
            f"half += {count * lanes};",
            *(f"__builtin_prefetch((char *)half + {_AHEAD + line});" for line in lines),
        ]
        end = c.load(kind, "x + last")
        return [
            *(f"{kind} s{r} = {{0}}, x{r} = SPLAT({kind}, x[i + {r}]);" for r in rows),
            *c.loop("k", "last", sweep, lanes),
            f"{kind} end = {f'KEEP({kind}, {inside}, {end})' if n % lanes else end};",
            *(f"s{r} += {entries[r]} * end;" for r in rows),
            f"{kind} sums = {c.sums([f's{r}' for r in rows], kind, lanes)};",
            f"STORE_PART({kind}, y + i, sums, {count});",
        ]

    lines = c.pointers(half=half, x=x, y=out) + _for_each_block(schedule, a, block)
    schedule.add(Kernel(lines, [half, x, out], [half, x], [out], n * n // lanes))


def is_symmetric(schedule: VectorSchedule, a: Array) -> Array | None:
    """A flag, found square by square and with no transposed copy. None if `a` does not suit."""
    kind, lanes, n = f"{c.TYPES[a.dtype]}v", schedule.target.lanes(a.dtype), a.shape[0]
    if min(a.strides) != 1 or n < lanes:
        return None
    flag, pitch, mask = schedule.allocate((), torch.bool), max(a.strides), f"i{kind[1:]}"

    def rows(first: str, column: str) -> list[str]:
        return [c.load(kind, f"a + ({first} + {r}) * {pitch} + {column}") for r in range(lanes)]

    square = [
        "i64 j = k < i ? k : i;",
        f"{kind} v[] = {{{', '.join(rows('j', 'i'))}}};",
        f"to_columns_{kind}(v);",
        *(f"differs |= ({mask})(v[{r}] != {row});" for r, row in enumerate(rows("i", "j"))),
    ]
    lines = [
        *c.pointers(a=a, flag=flag),
        f"{mask} differs = {{0}};",
        *c.tiles("i", n, lanes, c.loop("k", f"i + {lanes}", square, lanes)),
        f"*flag = !any_{kind}(differs);",
    ]
    schedule.add(Kernel(lines, [a, flag], [a], [flag], n * n // lanes))
    return flag


def _lower_half(schedule: VectorSchedule, a: Array) -> Array:
    """Made outside every loop that does not change `a`."""
    kind, lanes, n = f"{c.TYPES[a.dtype]}v", schedule.target.lanes(a.dtype), a.shape[0]
    a = a if a.strides[1] == 1 else schedule.contiguous_along(a, 1)

    def block(count: int) -> list[str]:
        rows = [(f"half + {r * lanes}", f"(a + (i + {r}) * {a.strides[0]})") for r in range(count)]
        sweep = [c.store(kind, to, c.load(kind, f"{row} + k")) for to, row in rows]
        # The last vector may reach beyond the matrix.
        edge = [f"({to})[j] = last + j < {n} ? {row}[last + j] : 0;" for to, row in rows]
        step = f"half += {count * lanes};"
        return [*c.loop("k", "last", [*sweep, step], lanes), *c.loop("j", lanes, edge)]

    home, key = schedule.home.get(a.buffer, schedule.top), (a, "lower half")
    if key not in home.derived:
        size = sum(round_up(row + 1, lanes) for row in range(n))
        with schedule.inside(home):
            half = home.derived[key] = schedule.allocate((size,), a.dtype)
            lines = c.pointers(a=a, half=half) + _for_each_block(schedule, a, block)
            schedule.add(Kernel(lines, [a, half], [a], [half], size // lanes))
    return home.derived[key]


def _for_each_block(
    schedule: VectorSchedule, a: Array, block: Callable[[int], list[str]]
) -> list[str]:
    """`block` takes a number of rows from row i on, and leaves `half` at their last vectors."""
    lanes, n = schedule.target.lanes(a.dtype), a.shape[0]
    height = min(lanes, schedule.target.registers // 4)

    def lines(count: int) -> list[str]:
        return [f"i64 last = i - i % {lanes};", *block(count), f"half += {count * lanes};"]

    whole = n - n % height
    rest = [f"i64 i = {whole};", *lines(n - whole)] if n > whole else []
    return c.loop("i", whole, lines(height), height) + rest
