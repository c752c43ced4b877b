"""Many independent Brockett problems, which one call solves."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .base import Workload
from .eigenproblems import brockett_cost


@dataclass(frozen=True, eq=False)
class BrockettBatch(Workload):
    optima: Tensor = field(kw_only=True)

    def fault(self, point: Any) -> str | None:
        """The worst instance decides, which a sum of the costs would hide."""
        X = point.cpu() if isinstance(point, Tensor) else torch.from_numpy(np.array(point))
        if (X.shape, X.dtype) != (self.starts[0].shape, self.starts[0].dtype):
            return f"the point is {X.dtype} of shape {tuple(X.shape)}"
        A, N = (arg.cpu() for arg in self.args)
        AXN = A @ X @ N
        gradient = 2 * AXN - X @ (X.mT @ AXN + AXN.mT @ X)
        checks = {
            "distance from the manifold": (
                (X.mT @ X - torch.eye(len(N))).abs().amax((1, 2)),
                1e-10,
            ),
            "gradient norm": (gradient.norm(dim=(1, 2)), 1.01 * self.tolerance),
            "error in the cost": (((X * AXN).sum((1, 2)) - self.optima).abs(), self.slack),
        }
        for what, (values, most) in checks.items():
            if not values.max() <= most:  # Written with `not`, so that NaN fails.
                return f"instance {int(values.argmax())}: its {what} is {values.max():.1e}"
        return None


def many(instances: int = 10_000, size: int = 10, columns: int = 3, seed: int = 0) -> Workload:
    """Each instance has a symmetric Gaussian matrix and a start of its own."""
    rng = np.random.default_rng(seed)
    G = rng.standard_normal((instances, size, size))
    A, weights = (G + G.swapaxes(1, 2)) / 2, np.arange(1.0, columns + 1)
    starts, _ = np.linalg.qr(rng.standard_normal((instances, size, columns)))
    optima = torch.tensor(np.linalg.eigvalsh(A)[:, :columns] @ weights[::-1])
    return BrockettBatch(
        name="many",
        label=f"many {instances} of {size}x{columns}",
        manifold="Stiefel",
        sizes=(size, columns),
        cost=brockett_cost,
        args=(torch.tensor(A), torch.tensor(np.diag(weights))),
        batch=(0, None),
        starts=(torch.tensor(starts).contiguous(),),
        tolerance=1e-6,
        optimum=float(optima.sum()),
        optima=optima,
        slack=1e-9 * max(1.0, float(optima.abs().max())),
    )
