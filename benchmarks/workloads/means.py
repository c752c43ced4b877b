"""The Karcher mean of positive definite matrices."""

import torch
from torch import Tensor

from examples.karcher_mean import cost, covariances

from .base import Workload


def karcher_cost(X: Tensor, matrices: Tensor) -> Tensor:
    """Autodiff gets its Hessian right only at distinct eigenvalues, which random data have."""
    whitening = torch.linalg.cholesky(matrices).inverse()
    return torch.linalg.eigvalsh(whitening @ X @ whitening.mT).log().square().sum() / 2


def karcher(count: int = 20, size: int = 10, seed: int = 0) -> Workload:
    """Minimise half the sum of squared affine-invariant distances, from the arithmetic mean."""
    matrices = covariances(count, size, seed)
    optimum = karcher_cost(_fixed_point(matrices), matrices).item()
    return Workload(
        name="karcher",
        label=f"karcher {count}x{size}x{size}",
        manifold="SymmetricPositiveDefinite",
        sizes=(size,),
        cost=cost,
        plain_cost=karcher_cost,
        args=(matrices,),
        starts=(matrices.mean(0),),
        tolerance=1e-6,
        optimum=optimum,
        slack=1e-9 * max(1.0, optimum),
    )


def _fixed_point(matrices: Tensor) -> Tensor:
    """The mean by other means: X = FFᵀ moves half way to the mean of the logarithms, repeatedly."""
    factor = torch.linalg.cholesky(matrices.mean(0))
    for _ in range(50):
        whitening = factor.inverse()
        values, vectors = torch.linalg.eigh(whitening @ matrices @ whitening.T)
        logs = vectors * values.log()[:, None, :] @ vectors.mT
        factor = factor @ torch.matrix_exp(logs.mean(0) / 4)
    return factor @ factor.T
