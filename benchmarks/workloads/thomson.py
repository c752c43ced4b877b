"""Thomson's problem: equal charges on a sphere."""

import numpy as np
import torch
from torch import Tensor

from .base import Workload

ENERGIES = {5: 6.474691495, 50: 1055.182314726}  # The lowest known.


def thomson_cost(X: Tensor) -> Tensor:
    """All pairs at once. On the sphere ‖xᵢ − xⱼ‖² = 2 − 2⟨xᵢ, xⱼ⟩, and the diagonal is made 1."""
    count = X.shape[1]
    squares = 2 - 2 * X.T @ X + torch.eye(count, dtype=X.dtype, device=X.device)
    return (squares.rsqrt().sum() - count) / 2


def thomson(charges: int = 50, seed: int = 0) -> Workload:
    """Minimise the Coulomb energy of unit vectors in R³, as many as a key of ENERGIES."""
    start = np.random.default_rng(seed).standard_normal((3, charges))
    return Workload(
        name="thomson",
        label=f"thomson {charges}",
        manifold="Oblique",
        cost=thomson_cost,
        args=(),
        starts=(torch.tensor(start / np.linalg.norm(start, axis=0)),),
        tolerance=1e-6,
        optimum=ENERGIES[charges],
        slack=5e-4 * ENERGIES[charges],  # A local method may end in a nearby local minimum.
    )
