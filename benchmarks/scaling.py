"""`python -m benchmarks.scaling`: whether time and memory follow the work, as it grows."""

import argparse
import multiprocessing
import tempfile
import warnings
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from pathlib import Path
from statistics import median

import torch
from tabulate import tabulate

import manifold_opt as mo
from examples.pose_graph import noisy_graph

from . import machine
from .memory import peak_bytes
from .workloads import Workload, completion
from .workloads.gset import laplacian_of, maxcut_of
from .workloads.pose_graphs import pose_graph_of

_DEGREE, _RANK, _SEEN_IN_A_ROW = 20, 40, 100


def random_maxcut(vertices: int) -> Workload:
    """The rank stays, so that the work follows the edges."""
    generator = torch.Generator().manual_seed(0)
    i, j = torch.randint(vertices, (2, vertices * _DEGREE // 2), generator=generator)
    w = maxcut_of(laplacian_of(i, j, torch.ones(len(i), dtype=torch.float64), vertices), 0, "")
    return replace(w, starts=(mo.Oblique(_RANK, vertices).random_point(generator=generator),))


PROBLEMS = {
    "max-cut, vertices": (1000, random_maxcut),
    "pose graph, poses": (2500, lambda poses: pose_graph_of(noisy_graph(poses), 0, "")),
    "completion, rows": (2000, lambda rows: completion(rows, share=_SEEN_IN_A_ROW / rows)),
}


def solve_saved(path: Path, repeats: int) -> tuple[float, int, int]:
    """Seconds a product; bytes beyond the imports, the data's included; and the workspace's."""
    machine.pin(1)
    torch.set_num_threads(1)
    imported = peak_bytes()
    with warnings.catch_warnings(action="ignore"):  # Torch calls CSR a beta feature.
        w: Workload = torch.load(path, weights_only=False)
    options = {"max_iterations": 12, "max_inner_iterations": 30, "min_gradient_norm": 0.0}
    M = w.manifold_from(mo)
    solve = mo.compile(
        mo.trust_regions, M, w.cost, x0=w.starts[0], args=w.args, strict=True, **options
    )
    results = [solve() for _ in range(repeats)]
    if not (results[0].backend == "native" and results[0].cost < results[0].history.cost[0]):
        raise RuntimeError(f"The solve gave {results[0]}")
    seconds = median(r.time / int(r.evaluations.hessian + r.evaluations.cost) for r in results)
    return seconds, peak_bytes() - imported, solve.explain().memory


def measure(w: Workload, repeats: int) -> tuple[float, int, int]:
    """In a new process, which is handed the problem so that making it is no part of the peak."""
    context = multiprocessing.get_context("spawn")
    with tempfile.TemporaryDirectory() as folder, ProcessPoolExecutor(1, context) as child:
        path = Path(folder, "workload.pt")
        torch.save(w, path)
        return child.submit(solve_saved, path, repeats).result()


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.scaling", description=__doc__)
    parser.add_argument("--factors", type=float, nargs="+", default=[1, 10], help="of the sizes")
    parser.add_argument("--repeats", type=int, default=5)
    options = parser.parse_args()
    if min(options.factors) < 0.1 or options.repeats < 1:
        parser.error("each factor must be at least 0.1, and --repeats at least 1")
    rows = []
    for name, (size, build) in PROBLEMS.items():
        for factor in options.factors:
            seconds, peak, workspace = measure(build(round(factor * size)), options.repeats)
            rows.append([name, round(factor * size), 1e3 * seconds, peak / 1e6, workspace / 1e6])
    headers = ["", "size", "ms a product or evaluation", "peak MB, less imports", "workspace MB"]
    print(tabulate(rows, headers, "github", intfmt=",", floatfmt=("", "", ".3g", ".0f", ".1f")))


if __name__ == "__main__":
    main()
