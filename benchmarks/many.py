"""`python -m benchmarks.many`: a batch of small Brockett problems, beside `jax.vmap`."""

import argparse
import itertools
import multiprocessing
import os
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from statistics import median
from typing import Any

import numpy as np
from tabulate import tabulate

from . import machine
from .memory import peak_bytes

ROWS, COLUMNS, TOLERANCE = 10, 3, 1e-6
WEIGHTS = np.arange(1.0, COLUMNS + 1)

_solve: Callable[[], Any]  # Each worker process keeps its contestant here.
_matrices: np.ndarray
_imported: int


def ours(starts: np.ndarray, matrices: np.ndarray) -> Callable[[], Any]:
    import torch

    import manifold_opt as mo

    from .workloads.eigenproblems import brockett_cost

    x0, *args = map(torch.from_numpy, (starts, matrices, np.diag(WEIGHTS)))
    M, options = mo.Stiefel(ROWS, COLUMNS), {"args": args, "batch": (0, None), "strict": True}
    solve = mo.compile(mo.trust_regions, M, brockett_cost, None, x0, **options)
    return lambda: solve().point


def with_jax(starts: np.ndarray, matrices: np.ndarray) -> Callable[[], Any]:
    import jax

    from .contestants import jax_costs, jax_geometry
    from .contestants.jax_trust_regions import trust_regions

    M, N = jax_geometry.Stiefel(ROWS, COLUMNS), np.diag(WEIGHTS)

    def one(x0: jax.Array, A: jax.Array) -> jax.Array:
        return trust_regions(M, lambda X: jax_costs.brockett(X, A, N), x0, TOLERANCE, 1000).x

    solve, data = jax.jit(jax.vmap(one)), jax.device_put((starts, matrices))
    return lambda: solve(*data).block_until_ready()


def prepare(
    contestant: Callable[..., Any], size: int, cores: list[int], part: slice, seed: int
) -> None:
    global _solve, _matrices, _imported
    os.sched_setaffinity(0, cores)
    machine.pin(len(cores))
    import torch  # noqa: F401  So that its memory counts as that of the imports.

    _imported, rng = peak_bytes(), np.random.default_rng(seed)
    G = rng.standard_normal((size, ROWS, ROWS))[part]
    starts = np.linalg.qr(rng.standard_normal((size, ROWS, COLUMNS))[part]).Q
    _matrices = (G + G.swapaxes(1, 2)) / 2
    _solve = contestant(np.ascontiguousarray(starts), _matrices)
    X = np.asarray(_solve())
    costs = np.einsum("bij,bij,j->b", X, _matrices @ X, WEIGHTS)
    error = np.abs(costs - np.linalg.eigvalsh(_matrices)[:, :COLUMNS] @ WEIGHTS[::-1]).max()
    if not (error < 1e-8 and np.abs(X.swapaxes(1, 2) @ X - np.eye(COLUMNS)).max() < 1e-10):
        raise RuntimeError(f"{contestant.__name__} is wrong: a cost is off by {error:.1e}")


def run() -> int:
    """Gives the bytes that the process has held beyond its imports, the data's included."""
    _solve()
    return peak_bytes() - _imported


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.many", description=__doc__)
    parser.add_argument(
        "--size", type=int, default=10_000, help="instances; also run at 10 times that"
    )
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    size, cores, whole = options.size, sorted(os.sched_getaffinity(0))[-2:], slice(None)
    halves = [([core], slice(i, None, len(cores))) for i, core in enumerate(cores)]
    rows = {
        "one thread": (ours, size, [(cores[-1:], whole)]),
        "jax.vmap, one core": (with_jax, size, [(cores[-1:], whole)]),
        "two threads": (ours, size, [(cores, whole)]),
        "jax.vmap, two cores": (with_jax, size, [(cores, whole)]),
        "two processes, half each": (ours, size, halves),
        "two threads, ten times as many": (ours, 10 * size, [(cores, whole)]),
    }
    context, workers = multiprocessing.get_context("spawn"), {}
    for name, (contestant, count, shares) in rows.items():
        workers[name] = [ProcessPoolExecutor(1, context) for _ in shares]
        for worker, share in zip(workers[name], shares, strict=True):
            worker.submit(prepare, contestant, count, *share, options.seed).result()

    seconds: dict[str, list[float]] = {name: [] for name in rows}
    megabytes = {}
    for _ in range(options.repeats):
        for name, team in workers.items():
            began = time.perf_counter()
            megabytes[name] = sum(job.result() for job in [w.submit(run) for w in team]) / 1e6
            seconds[name].append(time.perf_counter() - began)
    for worker in itertools.chain(*workers.values()):
        worker.shutdown()
    table = [
        [name, rows[name][1], median(s), min(s), max(s), megabytes[name]]
        for name, s in seconds.items()
    ]
    print(tabulate(table, ["", "instances", "s", "least", "most", "MB"], floatfmt=".3f"))


if __name__ == "__main__":
    main()
