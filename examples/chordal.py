"""The chordal start of a pose graph (Carlone et al., 2015): two linear least-squares problems."""

import numpy as np
import torch
from scipy.sparse import csr_array, diags_array
from scipy.sparse.csgraph import connected_components
from scipy.sparse.linalg import splu
from torch import Tensor

import manifold_opt as mo

from .g2o import PoseGraph


def chordal_start(graph: PoseGraph) -> tuple[Tensor, Tensor]:
    """Fit any matrices, round them to rotations, and fit translations. Pose 0 is the origin."""
    i, j, rotations, translations, kappa, tau = (part.numpy() for part in graph)
    n, d = graph.poses, graph.dimension
    parts, _ = connected_components(csr_array((tau, (i, j)), shape=(n, n)))
    if parts > 1:
        raise ValueError(f"The pose graph has {parts} parts that no edge joins. Solve each alone.")

    turns = differences(i, j, rotations.transpose(0, 2, 1), n)  # Rⱼᵀ − R̃ᵀRᵢᵀ
    transposes = _fit(turns, np.zeros((len(i) * d, d)), kappa.repeat(d), first=np.eye(d))
    R = mo.SpecialOrthogonalGroup(d, k=n).project_point(transposes.view(n, d, d).mT)

    shifts = differences(i, j, np.ones((len(i), 1, 1)), n)
    targets = np.einsum("eab,eb->ea", R.numpy()[i], translations)
    return R.contiguous(), _fit(shifts, targets, tau, first=np.zeros((1, d)))


def differences(i: np.ndarray, j: np.ndarray, blocks: np.ndarray, poses: int) -> csr_array:
    """The matrix that takes stacked xᵢ to the stacked xⱼ − block·xᵢ of all edges."""
    edges, d, _ = blocks.shape
    edge, row, column = np.indices(blocks.shape).reshape(3, -1)

    def spread(values: np.ndarray, pose: np.ndarray) -> csr_array:
        places = edge * d + row, pose[edge] * d + column
        return csr_array((values, places), shape=(edges * d, poses * d))

    return spread(1.0 * (row == column), j) - spread(blocks.ravel(), i)


def _fit(A: csr_array, targets: np.ndarray, weights: np.ndarray, first: np.ndarray) -> Tensor:
    """The x that begins with the rows `first`, and brings Ax nearest to the targets."""
    fixed, free = A[:, : len(first)], A[:, len(first) :]
    weighted = free.T @ diags_array(weights)
    rest = splu((weighted @ free).tocsc()).solve(weighted @ (targets - fixed @ first))
    return torch.tensor(np.vstack([first, rest])).contiguous()
