"""Pose-graph optimisation: find a robot's poses from noisy measurements of one from another.

`python -m examples.pose_graph [FILE.g2o]`. Without a file it makes up a graph. It needs SciPy.
"""

import argparse
from pathlib import Path

import torch
from torch import Tensor

import manifold_opt as mo

from .g2o import PoseGraph, read_g2o


def cost(
    poses: tuple[Tensor, Tensor],
    i: Tensor,
    j: Tensor,
    rotations: Tensor,
    translations: Tensor,
    kappa: Tensor,
    tau: Tensor,
) -> Tensor:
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


def main(path: Path | None = None) -> mo.Result:
    from .chordal import chordal_start  # Here, so that the cost can be imported without SciPy.

    graph = read_g2o(path) if path else noisy_graph()
    start = chordal_start(graph)  # From a random start the solver ends in a local minimum.

    M = mo.SpecialEuclideanGroup(graph.dimension, k=graph.poses)
    result = mo.trust_regions(M, cost, x0=start, args=graph, min_gradient_norm=1e-2)

    print(result)
    print(f"{graph.poses} poses: the cost fell from {cost(start, *graph):.9g} to {result.cost:.9g}")
    return result


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path, nargs="?", help="of EDGE_SE2 or EDGE_SE3:QUAT lines")
    main(parser.parse_args().file)
