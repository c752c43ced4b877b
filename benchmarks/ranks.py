"""`torchrun --standalone --nproc-per-node 2 -m benchmarks.ranks`: what a second rank gains."""

import argparse
import timeit
import warnings
from collections.abc import Callable
from functools import partial
from statistics import median

import torch
from tabulate import tabulate
from torch import Tensor, distributed

import manifold_opt as mo

FEATURES, COMPONENTS = 100, 5


def cost(X: Tensor, rows: Tensor, total: int) -> Tensor:
    """A robust PCA, which unlike the plain one needs every row in every product."""
    return -torch.log1p((rows @ X).square().sum(1) / FEATURES).sum() * (FEATURES / total)


def seconds(function: Callable[[], object]) -> float:
    distributed.barrier()
    return timeit.timeit(function, number=1)


def compare(samples: int, repeats: int) -> list[object]:
    rank, generator = distributed.get_rank(), torch.Generator().manual_seed(0)
    rows = torch.randn(samples, FEATURES, generator=generator, dtype=torch.float64)
    rows *= torch.linspace(2, 1, FEATURES)
    M = mo.Grassmann(FEATURES, COMPONENTS)
    compiled = partial(
        mo.compile,
        mo.trust_regions,
        M,
        cost,
        None,
        M.random_point(generator=generator),
        strict=True,
    )
    share = rows.tensor_split(distributed.get_world_size())[rank]
    alone = compiled(args=(rows, samples))
    together = compiled(args=(share, samples), group=distributed.group.WORLD)
    expected, result = alone(), together()
    if not (result.converged and torch.isclose(result.cost, expected.cost, rtol=1e-9)):
        raise RuntimeError(f"The group gave {result}, and one process {expected}")
    rounds = [(seconds(alone if rank == 0 else int), seconds(together)) for _ in range(repeats)]
    one, several = map(median, zip(*rounds, strict=True))
    sums = int(result.evaluations.cost + result.evaluations.hessian)
    return [samples, 1e3 * one, 1e3 * several, one / several, sums, 1e6 * one / sums]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--samples", type=int, nargs="+", default=[2_000, 20_000, 200_000])
    parser.add_argument("--repeats", type=int, default=5)
    options = parser.parse_args()
    warnings.simplefilter("ignore", mo.RecompileWarning)  # Each size is a program of its own.
    torch.set_num_threads(1)  # Not pinned: Gloo's own threads would wait for the same core.
    distributed.init_process_group("gloo")
    table = [compare(samples, options.repeats) for samples in options.samples]
    message = torch.zeros(FEATURES * COMPONENTS, dtype=torch.float64)
    latency = seconds(lambda: [distributed.all_reduce(message) for _ in range(500)]) / 500
    if distributed.get_rank() == 0:
        headers = ["rows", "one, ms", "all, ms", "gain", "all-reduces", "work between them, µs"]
        print(tabulate(table, headers, floatfmt=".2f"))
        print(f"An all-reduce of {message.nbytes:,} bytes takes {1e6 * latency:.0f} µs.")
    distributed.destroy_process_group()


if __name__ == "__main__":
    main()
