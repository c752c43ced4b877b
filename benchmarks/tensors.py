"""`python -m benchmarks.tensors`: tensor completion beside TensorLy, and its memory, on one core.

TensorLy's `tucker` with a mask gets our spectral start for nothing, runs on the faster of its NumPy
and torch back ends, and is told how many steps bring its error to 1e-3. Our times include the
start, and count only if the error is below 1e-8. TensorLy cannot complete a tensor train.
"""

import argparse
import math
import multiprocessing
import os
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from statistics import median
from typing import Any

import torch
from threadpoolctl import threadpool_limits

from . import machine, report
from .memory import peak_bytes

OURS, THEIRS = 1e-8, 1e-3  # the relative errors to reach
PATIENCE = 5000  # TensorLy's steps
LARGE = [
    ("FixedRankTucker", (200,) * 3, 5, 1_000_000),
    ("FixedRankTucker", (2000,) * 3, 5, 1_000_000),
    ("FixedRankTucker", (2000,) * 3, 5, 2_000_000),
    ("FixedRankTensorTrain", (2000,) * 3, 5, 2_000_000),
    ("FixedRankTucker", (10,) * 8, 2, 200_000),
    ("FixedRankTensorTrain", (10,) * 8, 3, 200_000),
]
Clock = Callable[[], float]


class Problem:
    def __init__(self, kind: str, shape: tuple[int, ...], rank: int, count: int, seed: int) -> None:
        import manifold_opt as mo
        from examples import tensor_completion as example

        self.M = M = getattr(mo, kind)(shape, rank)
        generator = torch.Generator().manual_seed(seed)
        self.truth = example.hidden_tensor(M, generator)
        indices = example.random_indices(shape, count, generator)
        self.seen = indices, M.entries(self.truth, indices)
        self.solve = partial(example.complete, M, *self.seen, strict=True)
        self.error = partial(example.relative_error, M, truth=self.truth, generator=generator)


def seconds(call: Callable[[], object], clock: Clock) -> float:
    began = clock()
    call()
    return clock() - began


def tensorly_call(problem: Problem, clock: Clock) -> tuple[Callable[[], object], int]:
    """The call that just reaches `THEIRS`, and its number of steps."""
    import tensorly
    from tensorly.decomposition import tucker

    M, (indices, values) = problem.M, problem.seen
    start, truth = M.spectral_start(indices, values), M.full(problem.truth)
    mask = torch.zeros_like(truth).index_put(indices.unbind(1), values.new_ones(()))
    known = mask * truth

    def run(backend: str, x: Any, steps: int) -> Any:
        given = torch.Tensor.numpy if backend == "numpy" else torch.as_tensor
        options = {"init": (given(x[0]), [*map(given, x[1])]), "mask": given(mask), "tol": 0}
        with tensorly.backend_context(backend):
            core, factors = tucker(given(known), list(M.ranks), n_iter_max=steps, **options)
        return torch.as_tensor(core), [*map(torch.as_tensor, factors)]

    def pace(backend: str) -> float:
        return min(seconds(partial(run, backend, start, 5), clock) for _ in range(3))

    backend, x, steps = min(("numpy", "pytorch"), key=pace), start, 0
    while (M.full(x) - truth).norm() > THEIRS * truth.norm():
        if steps == PATIENCE:
            raise RuntimeError(f"TensorLy has not reached {THEIRS} in {PATIENCE} steps.")
        x, steps = run(backend, x, 1), steps + 1
    return partial(run, backend, start, steps), steps


def race(problem: Problem, clock: Clock, repeats: int) -> dict[str, Any]:
    result = problem.solve()
    if not (error := problem.error(result.point)) <= OURS:
        raise RuntimeError(f"The error is {error:.1e}, after this solve: {result}")
    calls, peer_steps = [problem.solve], None
    if type(problem.M).__name__ == "FixedRankTucker":
        peer, peer_steps = tensorly_call(problem, clock)
        calls.append(peer)
    turns = [[seconds(call, clock) for call in calls] for _ in range(repeats)]
    ours, theirs, *_ = *map(median, zip(*turns, strict=True)), math.nan
    ratios = [turn[-1] / turn[0] for turn in turns]
    return {
        "error": error,
        "steps": int(result.iterations),
        "Hessian products": int(result.evaluations.hessian),
        "plain call, s": ours,
        "TensorLy, s": theirs,
        "its steps": peer_steps,
        "speed-up": theirs / ours,
        "its range": f"{min(ratios):.3g} to {max(ratios):.3g}" if peer_steps else None,
    }


def first_call(*sizes: Any) -> float:
    """With an empty cache. By the wall clock, since the C compiler is another process."""
    with tempfile.TemporaryDirectory() as folder:
        os.environ["MANIFOLD_OPT_CACHE"] = folder
        return seconds(Problem(*sizes).solve, time.perf_counter)


def memory(kind: str, shape: tuple[int, ...], rank: int, count: int) -> dict[str, Any]:
    """Of making the data, the start and the solve."""
    import manifold_opt  # noqa: F401

    imported, problem = peak_bytes(), Problem(kind, shape, rank, count, 0)
    result, peak = problem.solve(), peak_bytes() - imported
    return {
        "manifold": repr(problem.M),
        "entries": f"{count:,}",
        "error": problem.error(result.point),
        "full tensor, MB": f"{8 * math.prod(shape) / 1e6:,.0f}",
        "peak MB, less imports": f"{peak / 1e6:,.0f}",
        "bytes an entry": round(peak / count),
    }


def in_new_process(function: Callable[..., Any], *args: Any) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as child:
        return child.submit(function, *args).result()


def show(title: str, rows: list[dict[str, Any]]) -> None:
    def text(value: Any) -> Any:
        if isinstance(value, float):
            return None if math.isnan(value) else f"{value:.3g}"
        return value

    print(report.titled_table(title, [*rows[0]], [[*map(text, row.values())] for row in rows]))


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.tensors", description=__doc__)
    add = parser.add_argument
    add("--only", choices=["speed", "memory"])
    add("--size", type=int, default=100, help="of each of the three modes, for speed")
    add("--rank", type=int, default=5)
    add("--share", type=float, default=0.03, help="of the entries that are seen")
    add("--seeds", type=int, default=3)
    add("--repeats", type=int, default=3)
    add("--clock", choices=machine.CLOCKS, default="wall", help="cpu suits a busy machine")
    options = parser.parse_args()
    if min(options.seeds, options.repeats) < 1 or not 0 < options.share <= 1:
        parser.error("--seeds and --repeats must be at least 1, and --share in (0, 1]")
    machine.pin(1)
    # These are loaded already, and their threads would wait for one another on the one core.
    torch.set_num_threads(1)
    threadpool_limits(1)
    if options.only != "memory":
        rows, count = [], round(options.share * options.size**3)
        for kind in ("FixedRankTucker", "FixedRankTensorTrain"):
            for seed in range(options.seeds):
                sizes = kind, (options.size,) * 3, options.rank, count, seed
                row = race(Problem(*sizes), machine.CLOCKS[options.clock], options.repeats)
                first = None if seed else in_new_process(first_call, *sizes)
                rows.append({"manifold": kind, "seed": seed, **row, "first call, s": first})
        show(f"Rank {options.rank}, from {count:,} of {options.size}³ entries", rows)
    if options.only != "speed":
        show("Memory", [in_new_process(memory, *case) for case in LARGE])


if __name__ == "__main__":
    main()
