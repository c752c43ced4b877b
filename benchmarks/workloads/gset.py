"""The low-rank relaxation of max-cut, on Helmberg and Rendl's Gset graphs."""

import math
import warnings
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from examples.text_files import Line, read_lines

from .base import Workload, data_file

# The relaxation's optima, each confirmed by a dual bound, save G55's: the best feasible value seen.
CUTS = {
    "G1": 12083.19766,
    "G11": 629.16478,
    "G14": 3191.56680,
    "G43": 7032.22184,
    "G55": 11039.46035,
}


def maxcut_cost(Y: Tensor, L: Tensor) -> Tensor:
    return -(Y.T * (L @ Y.T)).sum() / 4


def maxcut(graph: str = "G1", seed: int = 0) -> Workload:
    """Max-cut on a graph named in CUTS. Raises MissingData without its file."""
    laplacian = read_laplacian(data_file(f"gset/{graph}.txt"))
    # G11 is so ill-conditioned that the last two digits would take ten times as long as the rest.
    tolerance = 1e-4 if graph == "G11" else 1e-6
    return maxcut_of(laplacian, CUTS[graph], graph, seed, tolerance)


def maxcut_of(
    laplacian: Tensor, cut: float, graph: str, seed: int = 0, tolerance: float = 1e-6
) -> Workload:
    """Maximise tr(L YᵀY)/4, whose optimum is `cut`, over n unit columns of length ⌈√(2n)⌉."""
    vertices = laplacian.shape[0]
    rank = math.ceil(math.sqrt(2 * vertices))
    start = np.random.default_rng(seed).standard_normal((rank, vertices))
    return Workload(
        name="maxcut",
        label=f"maxcut {graph}",
        manifold="Oblique",
        cost=maxcut_cost,
        args=(laplacian,),
        starts=(torch.tensor(start / np.linalg.norm(start, axis=0)),),
        tolerance=tolerance,
        optimum=-cut,
        slack=1e-6 * cut,
        floor_columns=rank,
    )


def read_laplacian(path: Path) -> Tensor:
    """Read a line `n m`, then a line `i j w` per edge, 1-based, into a sparse CSR Laplacian."""
    lines = list(read_lines(path))
    if not lines:
        raise ValueError(f"{path} is empty, but should begin with the counts 'n m'.")
    header, *lines = lines
    size, count = header.numbers(2)
    if not (size.is_integer() and size > 0):
        raise header.error("should begin with the number of vertices")
    vertices, edges = int(size), np.array([_edge(line, size) for line in lines]).reshape(-1, 3)
    if count != len(edges):  # The file may have been cut short.
        raise header.error(f"should count the {len(edges)} edges that follow")
    i, j, w = torch.tensor(edges).T
    return laplacian_of(i.long() - 1, j.long() - 1, w, vertices)


def laplacian_of(i: Tensor, j: Tensor, w: Tensor, vertices: int) -> Tensor:
    indices = torch.stack([torch.cat([i, j, i, j]), torch.cat([i, j, j, i])])
    values = torch.cat([w, w, -w, -w])
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Sparse")  # Torch calls CSR a beta feature.
        entries = torch.sparse_coo_tensor(
            indices, values, (vertices, vertices), check_invariants=True
        )
        return entries.coalesce().to_sparse_csr()


def _edge(line: Line, vertices: float) -> list[float]:
    edge = line.numbers(3)
    if not all(end.is_integer() and 1 <= end <= vertices for end in edge[:2]):
        raise line.error(f"should join two of the vertices 1 to {vertices:.0f}")
    return edge
