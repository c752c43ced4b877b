"""The Karcher mean: the positive definite matrix with the least squared distance to some others.

`python -m examples.karcher_mean`
"""

import torch
from torch import Tensor

import manifold_opt as mo


def cost(X: Tensor, matrices: Tensor) -> Tensor:
    M = mo.SymmetricPositiveDefinite(len(X))
    return M.squared_dist(matrices, X).sum() / 2  # One distance for each matrix of the stack.


def covariances(count: int, size: int, seed: int = 0) -> Tensor:
    """Sample covariances, each of twice as many Gaussian vectors as it has rows."""
    generator = torch.Generator().manual_seed(seed)
    samples = torch.randn(count, size, 2 * size, generator=generator, dtype=torch.float64)
    return samples @ samples.mT / (2 * size)


def main(count: int = 20, size: int = 10) -> mo.Result:
    matrices = covariances(count, size)

    M = mo.SymmetricPositiveDefinite(size)
    result = mo.trust_regions(M, cost, x0=matrices.mean(0), args=(matrices,))

    print(result)
    # The arithmetic mean swells the determinant. This one keeps it.
    print(f"mean of the log-determinants:           {matrices.logdet().mean():.6f}")
    print(f"log-determinant of the Karcher mean:    {result.point.logdet():.6f}")
    print(f"log-determinant of the arithmetic mean: {matrices.mean(0).logdet():.6f}")
    return result


if __name__ == "__main__":
    main()
