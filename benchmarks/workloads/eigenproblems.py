"""Eigenproblems of a symmetric Gaussian matrix, checked against LAPACK."""

import numpy as np
import torch
from torch import Tensor

from .base import Workload


def rayleigh_cost(x: Tensor, A: Tensor) -> Tensor:
    return -x @ A @ x


def brockett_cost(X: Tensor, A: Tensor, N: Tensor) -> Tensor:
    return torch.trace(X.T @ A @ X @ N)


def rayleigh(size: int = 100, seed: int = 0) -> Workload:
    """The leading eigenvector: minimise −xᵀAx on the sphere."""
    rng = np.random.default_rng(seed)
    A = _symmetric_gaussian(size, rng)
    start = rng.standard_normal(size)
    optimum = -float(np.linalg.eigvalsh(A)[-1])
    return Workload(
        name="rayleigh",
        label=f"rayleigh {size}",
        manifold="Sphere",
        cost=rayleigh_cost,
        args=(torch.tensor(A),),
        starts=(torch.tensor(start / np.linalg.norm(start)),),
        tolerance=1e-6,
        optimum=optimum,
        slack=1e-9 * max(1.0, abs(optimum)),
    )


def brockett(size: int = 100, columns: int = 5, seed: int = 0) -> Workload:
    """The lowest eigenvectors, in order: minimise tr(XᵀAX·diag(1..p)) on the Stiefel manifold."""
    rng = np.random.default_rng(seed)
    A = _symmetric_gaussian(size, rng)
    weights = np.arange(1.0, columns + 1)
    start, _ = np.linalg.qr(rng.standard_normal((size, columns)))
    optimum = float(np.linalg.eigvalsh(A)[:columns] @ weights[::-1])
    return Workload(
        name="brockett",
        label=f"brockett {size}x{columns}",
        manifold="Stiefel",
        cost=brockett_cost,
        args=(torch.tensor(A), torch.tensor(np.diag(weights))),
        starts=(torch.tensor(start).contiguous(),),
        tolerance=1e-6,
        optimum=optimum,
        slack=1e-9 * max(1.0, abs(optimum)),
    )


def _symmetric_gaussian(size: int, rng: np.random.Generator) -> np.ndarray:
    G = rng.standard_normal((size, size))
    return (G + G.T) / 2
