"""`python -m benchmarks.completion_memory`: whether memory follows the number of seen entries."""

import argparse
import multiprocessing
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch
from tabulate import tabulate

import manifold_opt as mo

from .memory import peak_bytes
from .workloads import Workload, completion


def solve_saved(path: Path, steps: int) -> tuple[int, int, int]:
    """Bytes: the peak after the imports, the peak at the end, and the back end's own workspace."""
    torch.set_num_threads(1)
    imported = peak_bytes()
    w: Workload = torch.load(path, weights_only=False)
    M, start = w.manifold_from(mo), w.starts[0]
    solve = mo.compile(mo.trust_regions, M, w.cost, x0=start, args=w.args, strict=True)
    result = solve(start, *w.args, max_iterations=steps)
    if not (result.backend == "native" and result.iterations == steps):
        raise RuntimeError(f"The solve gave {result}")
    return imported, peak_bytes(), solve.explain().memory


def measure(size: int, entries: int, steps: int) -> list[object]:
    """In a new process, which is handed the problem so that making it is no part of the peak."""
    w = completion(size, share=entries / size**2)
    context = multiprocessing.get_context("spawn")
    with tempfile.TemporaryDirectory() as folder, ProcessPoolExecutor(1, context) as child:
        path = Path(folder, "workload.pt")
        torch.save(w, path)
        imported, peak, workspace = child.submit(solve_saved, path, steps).result()
    seen = len(w.args[0])
    sizes = peak, peak - imported, workspace, 8 * size**2
    return [size, seen, *(round(b / 1e6) for b in sizes), round((peak - imported) / seen)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sizes", type=int, nargs="+", default=[10_000, 20_000])
    parser.add_argument("--entries", type=int, nargs="+", default=[1_000_000, 2_000_000])
    parser.add_argument("--steps", type=int, default=3)
    o = parser.parse_args()
    if min(o.sizes) < 10 or not 0 < min(o.entries) <= max(o.entries) < min(o.sizes) ** 2:
        parser.error(
            "each matrix needs 10 rows, and more entries than --entries, which is positive"
        )
    if not peak_bytes():
        raise SystemExit("Peak memory is read from Linux's /proc.")
    rows = [measure(size, entries, o.steps) for size in o.sizes for entries in o.entries]
    headers = ["rows and columns", "seen entries", "peak MB", "less imports", "workspace MB"]
    print(
        tabulate(rows, [*headers, "one dense matrix, MB", "bytes an entry"], "github", intfmt=",")
    )


if __name__ == "__main__":
    main()
