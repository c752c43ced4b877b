"""Kernels that differ only in their sizes, as those of ragged data do, share one C function."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence, Set

from . import c

# A size known to the compiler runs a little faster. So that is given up only by a large family, and
# by smaller ones that save enough C, and together do a small share of the program's work.
_LEAST_MEMBERS = 12
_LEAST_SAVING = 1000  # characters
_SMALL_SHARE = 0.03
# No part of a name or of a float, and few enough digits for an `int`. The search is quicker if the
# pattern begins with the digit.
_INTEGER = re.compile(r"(\d(?<![\w.]\d)(?<!\de[-+]\d)\d{0,8})(?![\w.])")

Text = tuple[str, ...]  # what stands between a kernel's integers
Members = dict[int, list[str]]  # the integers of each kernel, by its number


def definitions(
    kernels: Iterable[Sequence[str]], work: Sequence[int], rolled: Set[int]
) -> tuple[list[str], list[str]]:
    """C functions for these bodies, and the lines of the table `kernels`, with an entry for each.

    `work` is what all runs of each take together. Those in `rolled` are not unrolled.
    """
    functions, declarations, entries = [], [], {}
    for position, (text, members) in enumerate(_families(kernels, work)):
        # An integer on which the members disagree is read from the table.
        columns = list(zip(*members.values(), strict=True))
        varying = dict.fromkeys(column for column in columns if len(set(column)) > 1)
        names = {column: f"size{index}" for index, column in enumerate(varying)}
        integers = [names.get(column, column[0]) for column in columns]
        body = "".join(
            piece + integer for piece, integer in zip(text, [*integers, ""], strict=True)
        )
        # The declaration needs it too, or gcc would go back to the options of the whole file.
        marks = (mark for mark in (c.FEW_PASSES, c.FEWEST_PASSES) if mark in body)
        options = "".join(f"{mark.removeprefix('// ')} " for mark in marks)
        lines = [
            f"{options}HIDDEN void kernel{position}(void **p, const int *sizes, i64 part) {{",
            *(f"  int {name} = sizes[{index}];" for index, name in enumerate(names.values())),
            body.replace(c.UNROLL, "") if members.keys() <= rolled else body,
            "}",
        ]
        functions.append("\n".join(lines))
        declarations.append(f"{options}HIDDEN kernel_function kernel{position};")
        for row, number in enumerate(members):
            listed = ", ".join(column[row] for column in varying)
            sizes = f"(const int[]){{{listed}}}" if varying else "0"
            entries[number] = f"  {{kernel{position}, {sizes}}},"
    rows = (entries[number] for number in sorted(entries))
    return functions, [*declarations, "HIDDEN const struct kernel kernels[] = {", *rows, "};"]


def _families(
    kernels: Iterable[Sequence[str]], work: Sequence[int]
) -> Iterator[tuple[Text, Members]]:
    alike: dict[Text, Members] = defaultdict(dict)
    for number, body in enumerate(kernels):
        pieces = _INTEGER.split("  " + "\n  ".join(body))
        alike[tuple(pieces[::2])][number] = pieces[1::2]
    shared = {text for text, members in alike.items() if len(members) >= _LEAST_MEMBERS}
    smaller = sorted(
        (sum(work[number] for number in members), text)
        for text, members in alike.items()
        if text not in shared and (len(members) - 1) * sum(map(len, text)) >= _LEAST_SAVING
    )
    spare = _SMALL_SHARE * sum(work)
    shared.update(text for own, text in smaller if (spare := spare - own) >= 0)
    for text, members in alike.items():
        if text in shared:
            yield text, members
        else:
            yield from ((text, {number: integers}) for number, integers in members.items())
