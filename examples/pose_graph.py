"""Pose-graph optimisation: find a robot's poses from noisy measurements of one from another.

`python -m examples.pose_graph [FILE.g2o] [--robust cauchy] [--output SOLVED.g2o]`. Without a file
it makes up a graph. It needs SciPy.
"""

import argparse
from pathlib import Path

import torch
from torch import Tensor

import manifold_opt as mo

from .g2o import G2oFile, PoseGraph, Poses, read_file, read_g2o, write_file


def residuals(
    poses: Poses, i: Tensor, j: Tensor, rotations: Tensor, translations: Tensor, roots: Tensor
) -> Tensor:
    """The geodesic error of each edge, weighted by a square root of its information matrix."""
    R, t = poses
    G = mo.SpecialEuclideanGroup(t.shape[1])
    found = G.compose(G.inverse((R[i], t[i])), (R[j], t[j]))
    errors = G.group_log(G.compose(G.inverse((rotations, translations)), found))
    return (roots * errors[:, None, :]).sum(2)


def edges_of(file: G2oFile) -> tuple[Tensor, ...]:
    """The arguments of `residuals`."""
    return *file.graph[:4], torch.linalg.cholesky(file.information).mT.contiguous()


def cost(
    poses: Poses,
    i: Tensor,
    j: Tensor,
    rotations: Tensor,
    translations: Tensor,
    kappa: Tensor,
    tau: Tensor,
) -> Tensor:
    """The chordal cost, which compares rotations entry by entry."""
    R, t = poses
    Ri = R[i]
    turn_error = R[j] - Ri @ rotations
    shift_error = t[j] - t[i] - (Ri * translations[:, None, :]).sum(2)
    return kappa @ turn_error.square().sum((1, 2)) + tau @ shift_error.square().sum(1)


def noisy_graph(poses: int = 100, dimension: int = 3, seed: int = 0) -> PoseGraph:
    """Random poses, each of which sees the next and the fifth from it."""
    generator = torch.Generator().manual_seed(seed)
    R, t = mo.SpecialEuclideanGroup(dimension, k=poses).random_point(generator=generator)
    i = torch.arange(poses).repeat(2)
    j = (i + torch.tensor([1, 5]).repeat_interleave(poses)) % poses

    def noisy(exact: Tensor) -> Tensor:
        return exact + 0.05 * torch.randn(exact.shape, generator=generator, dtype=exact.dtype)

    rotations = mo.SpecialOrthogonalGroup(dimension).project_point(noisy(R[i].mT @ R[j]))
    translations = noisy(torch.einsum("eab,ea->eb", R[i], t[j] - t[i]))
    kappa, tau = (torch.ones(len(i), dtype=torch.float64) for _ in range(2))
    return PoseGraph(i, j, rotations, translations, kappa, tau)


def as_file(graph: PoseGraph) -> G2oFile:
    """With no vertices, and the information at which the two costs agree for small errors."""
    n, d = graph.poses, graph.dimension
    weights = torch.stack([4 * graph.kappa] * (2 * d - 3) + [2 * graph.tau] * d, 1)
    vertices = weights.new_full((n, d, d), torch.nan), weights.new_full((n, d), torch.nan)
    return G2oFile(graph, weights.diag_embed(), torch.arange(n), vertices, torch.zeros(n).bool())


def start_of(file: G2oFile, from_vertices: bool = False) -> tuple[Poses, Tensor]:
    """A start, and the poses to hold: those of the FIX lines, or else the first."""
    from .chordal import chordal_start  # Here, so that the costs can be imported without SciPy.

    n, G = file.graph.poses, mo.SpecialEuclideanGroup(file.graph.dimension)
    R, t = (part[:n] for part in file.vertices)
    fixed = file.fixed[:n] if file.fixed[:n].any() else torch.arange(n) == 0
    has_vertex = ~t.isnan().any(1)
    if from_vertices:
        if not has_vertex.all():
            raise ValueError(f"Pose {file.ids[:n][~has_vertex][0]} has no vertex to start from.")
        return (R, t), fixed

    start = chordal_start(file.graph)  # From a random start the solver ends in a local minimum.
    if anchors := (fixed & has_vertex).nonzero()[:, 0].tolist():
        k = anchors[0]
        into_frame = G.compose((R[k], t[k]), G.inverse((start[0][k], start[1][k])))
        start = G.compose(into_frame, start)
        start[0][anchors], start[1][anchors] = R[anchors], t[anchors]
    return start, fixed


def solve(
    file: G2oFile, robust: str | None = None, robust_scale: float = 1.0, from_vertices: bool = False
) -> tuple[mo.Result, G2oFile]:
    """Minimise the geodesic errors. Gives the result, and the file with its poses as vertices."""
    start, fixed = start_of(file, from_vertices)
    M = mo.SpecialEuclideanGroup(file.graph.dimension, k=file.graph.poses)
    loss = {"robust": robust, "robust_scale": robust_scale} if robust else {}
    result = mo.levenberg_marquardt(
        M, residuals, x0=start, args=edges_of(file), fixed=fixed, **loss
    )
    parts = zip(result.point, file.vertices, strict=True)
    R, t = (torch.cat([new, old[len(new) :]]) for new, old in parts)
    return result, file._replace(vertices=(R, t))


def main(path: Path | None = None) -> mo.Result:
    """Minimise the chordal cost, whose global minima are known for the public graphs."""
    from .chordal import chordal_start

    graph = read_g2o(path) if path else noisy_graph()
    start = chordal_start(graph)

    M = mo.SpecialEuclideanGroup(graph.dimension, k=graph.poses)
    result = mo.trust_regions(M, cost, x0=start, args=graph, min_gradient_norm=1e-2)

    print(result)
    print(f"{graph.poses} poses: the cost fell from {cost(start, *graph):.9g} to {result.cost:.9g}")
    return result


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("file", type=Path, nargs="?", help="of EDGE_SE2 or EDGE_SE3:QUAT lines")
    add("--output", type=Path, help="where to write the graph, with the solution as its vertices")
    add("--robust", choices=["huber", "soft_l1", "cauchy", "tukey"], help="a loss for outliers")
    add("--robust-scale", type=float, default=2.0, help="in standard deviations (default: 2)")
    add("--from-vertices", action="store_true", help="start there: outliers spoil a chordal start")
    add("--chordal", action="store_true", help="minimise the chordal cost by trust regions instead")
    o = parser.parse_args()
    if o.chordal and (o.output or o.robust or o.from_vertices):
        parser.error("--chordal takes no other option")
    elif o.chordal:
        main(o.file)
    else:
        file = read_file(o.file) if o.file else as_file(noisy_graph())
        result, solved = solve(file, o.robust, o.robust_scale, o.from_vertices)
        print(result)
        if o.output:
            write_file(o.output, solved)
