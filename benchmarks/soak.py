"""`python -m benchmarks.soak`: whether memory stays flat over many solves and many costs."""

import argparse
import os
import tempfile
from collections.abc import Callable
from pathlib import Path

import torch
from tabulate import tabulate

import manifold_opt as mo

from .workloads import rayleigh


def resident_megabytes() -> float:
    pages = int(Path("/proc/self/statm").read_text().split()[1])
    return pages * os.sysconf("SC_PAGE_SIZE") / 2**20


def by_quarters(name: str, count: int, solve: Callable[[int], mo.Result]) -> list[object]:
    row: list[object] = [f"{count:,} {name}"]
    for quarter in range(4):
        for index in range(count * quarter // 4, count * (quarter + 1) // 4):
            result = solve(index)
            if not (result.converged and result.backend == "native"):
                raise RuntimeError(f"Solve {index} of the {name} gave {result}")
        row.append(resident_megabytes())
    return row


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--solves", type=int, default=10_000)
    parser.add_argument("--costs", type=int, default=200)
    options = parser.parse_args()
    torch.set_num_threads(1)
    work = rayleigh(100, 0)
    M, x0, (matrix,) = work.manifold_from(mo), work.starts[0], work.args

    def distinct(index: int) -> mo.Result:
        n = 3 + index  # a new shape is a new program and a new library
        return mo.trust_regions(mo.Sphere(n), lambda x: (x - 1).square().sum())

    with tempfile.TemporaryDirectory() as cache:
        os.environ["MANIFOLD_OPT_CACHE"] = cache
        solve = mo.compile(mo.trust_regions, M, work.cost, None, x0, args=(matrix,))
        rows = [
            by_quarters("compiled solves", options.solves, lambda i: solve(x0, matrix + 0)),
            by_quarters(
                "plain calls, each with a new number",
                options.solves,
                lambda i: mo.trust_regions(M, lambda x: work.cost(x, matrix) + i, None, x0),
            ),
            by_quarters("distinct costs", options.costs, distinct),
        ]
    headers = ["resident MB after", "a quarter", "half", "three quarters", "all"]
    print(tabulate(rows, headers, tablefmt="github", floatfmt=".1f"))


if __name__ == "__main__":
    main()
