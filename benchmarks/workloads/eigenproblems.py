"""Eigenproblems of a dense symmetric matrix, checked against its spectrum."""

import numpy as np
import torch
from torch import Tensor

from .base import Workload


def rayleigh_cost(x: Tensor, A: Tensor) -> Tensor:
    return -x @ A @ x


def brockett_cost(X: Tensor, A: Tensor, N: Tensor) -> Tensor:
    return torch.trace(X.T @ A @ X @ N)


def brockett_by_columns(X: Tensor, A: Tensor, N: Tensor) -> Tensor:
    """The same for a diagonal N, which then only scales the columns."""
    return (X * (A @ X) * N.diagonal()).sum()


def eigenspace_cost(X: Tensor, A: Tensor) -> Tensor:
    return -(X * (A @ X)).sum() / 2


def eigenspace_gradient(X: Tensor, A: Tensor) -> Tensor:
    return -(A @ X)


def eigenspace_hessian(X: Tensor, V: Tensor, A: Tensor) -> Tensor:
    return -(A @ V)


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
        cost=brockett_by_columns,
        args=(torch.tensor(A), torch.tensor(np.diag(weights))),
        starts=(torch.tensor(start).contiguous(),),
        tolerance=1e-6,
        optimum=optimum,
        slack=1e-9 * max(1.0, abs(optimum)),
    )


def eigenspace(
    size: int = 2000, columns: int = 16, by_hand: bool = False, seed: int = 0, device: str = "cpu"
) -> Workload:
    """The leading invariant subspace: minimise −tr(XᵀAX)/2 on the Grassmann manifold.

    A is a chosen spectrum, reflected in a random subspace, so the optimum is known at sizes where
    LAPACK would take minutes. From a random start a solver can tell nothing but the spectrum.
    """
    rng = np.random.default_rng(seed)
    spectrum = _semicircle(size)
    U, start = (np.linalg.qr(rng.standard_normal((size, columns)))[0] for _ in range(2))
    # (I − 2UUᵀ)Λ(I − 2UUᵀ) = Λ + UWᵀ + WUᵀ
    scaled = spectrum[:, None] * U
    W = 2 * (U @ (U.T @ scaled) - scaled)
    left, right = (torch.tensor(np.hstack(pair), device=device) for pair in ((U, W), (W, U)))
    A = left @ right.T
    A = (A + A.T).div_(2)  # The product is symmetric only to roundoff.
    A.diagonal().add_(torch.tensor(spectrum, device=device))
    optimum = -float(spectrum[:columns].sum()) / 2
    return Workload(
        name="eigenspace",
        label=f"eigenspace {size} {'by hand' if by_hand else 'autodiff'}",
        manifold="Grassmann",
        cost=eigenspace_cost,
        args=(A,),
        starts=(torch.tensor(start, device=device).contiguous(),),
        tolerance=1e-6,
        optimum=optimum,
        slack=1e-9 * max(1.0, abs(optimum)),
        derivatives={"grad": eigenspace_gradient, "hess": eigenspace_hessian} if by_hand else {},
        floor_columns=columns,
    )


def _semicircle(size: int) -> np.ndarray:
    """Where a symmetric Gaussian matrix's eigenvalues lie by Wigner's law, largest first."""
    angles = np.linspace(0, np.pi, 100_000)
    share_above = (angles - np.sin(angles) * np.cos(angles)) / np.pi
    quantiles = np.interp((np.arange(size) + 0.5) / size, share_above, angles)
    return np.sqrt(2 * size) * np.cos(quantiles)


def _symmetric_gaussian(size: int, rng: np.random.Generator) -> np.ndarray:
    G = rng.standard_normal((size, size))
    return (G + G.T) / 2
