"""Rotation synchronisation: find rotations Rᵢ from noisy measurements of RᵢᵀRⱼ for some pairs.

`python -m examples.rotation_synchronisation`
"""

from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor

import manifold_opt as mo


class Pairs(NamedTuple):
    i: Tensor
    j: Tensor
    measured: Tensor


def cost(R: Tensor, i: Tensor, j: Tensor, measured: Tensor) -> Tensor:
    return (R[j] - R[i] @ measured).square().sum()


def noisy_rotations(count: int, seed: int = 0) -> tuple[Tensor, Pairs]:
    """Random rotations, and measurements of all pairs (i, i + 1) and of a fifth of the others."""
    generator = torch.Generator().manual_seed(seed)
    truth = mo.SpecialOrthogonalGroup(3, k=count).random_point(generator=generator)
    i, j = torch.triu_indices(count, count, 1)
    is_seen = (j == i + 1) | (torch.rand(len(i), generator=generator) < 0.2)
    i, j = i[is_seen], j[is_seen]
    noise = 0.1 * torch.randn(len(i), 3, 3, generator=generator, dtype=torch.float64)
    return truth, Pairs(i, j, truth[i].mT @ truth[j] @ torch.matrix_exp((noise - noise.mT) / 2))


def chained_start(pairs: Pairs) -> Tensor:
    """Each rotation from the one before it, so that the errors add up."""
    steps, first = pairs.measured[pairs.j == pairs.i + 1], torch.eye(3, dtype=torch.float64)
    return torch.stack(list(accumulate(steps, torch.matmul, initial=first)))


def degrees_off(R: Tensor, truth: Tensor) -> float:
    """The mean error, after the one rotation of them all that no measurement can tell."""
    SO3 = mo.SpecialOrthogonalGroup(3)
    aligned = SO3.project_point((truth @ R.mT).sum(0)) @ R
    return (SO3.dist(aligned, truth) / 2**0.5).rad2deg().mean().item()


def main(count: int = 50) -> mo.Result:
    truth, pairs = noisy_rotations(count)
    start = chained_start(pairs)

    M = mo.SpecialOrthogonalGroup(3, k=count)
    result = mo.trust_regions(M, cost, x0=start, args=pairs)

    print(result)
    before, after = degrees_off(start, truth), degrees_off(result.point, truth)
    print(f"The mean error fell from {before:.1f} to {after:.1f} degrees")
    return result


if __name__ == "__main__":
    main()
