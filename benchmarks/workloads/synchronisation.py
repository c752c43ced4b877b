"""Synchronisation of rotations in SO(3)."""

import torch
from torch import Tensor

from examples.rotation_synchronisation import Pairs, chained_start, cost, noisy_rotations

from .base import Workload


def rotations(count: int = 50, seed: int = 0) -> Workload:
    """Minimise Σ‖Rⱼ − RᵢR̃ᵢⱼ‖² over the measured pairs, from a start that chains some of them."""
    truth, pairs = noisy_rotations(count, seed)
    optimum = cost(_power_method(truth, pairs), *pairs).item()
    return Workload(
        name="rotations",
        label=f"rotations {count}",
        manifold="SpecialOrthogonalGroup",
        sizes=(3,),
        copies=count,
        cost=cost,
        args=tuple(pairs),
        starts=(chained_start(pairs),),
        tolerance=1e-6,
        optimum=optimum,
        slack=1e-9 * max(1.0, optimum),
    )


def _power_method(R: Tensor, pairs: Pairs) -> Tensor:
    """The minimiser near R by other means: each rotation moves to what its neighbours say of it."""
    i, j, measured = pairs
    for _ in range(500):
        votes = R.index_add(0, j, R[i] @ measured).index_add(0, i, R[j] @ measured.mT)
        u, _, vt = torch.linalg.svd(votes)
        R = u @ vt
    return R
