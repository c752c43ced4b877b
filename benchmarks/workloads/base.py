"""What a workload is, and how an answer to one is judged."""

import os
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor


class MissingData(FileNotFoundError):
    """A workload needs a public data file that this machine lacks."""


def data_file(relative: str) -> Path:
    """Find a file under the folder that MANIFOLD_OPT_DATA names."""
    folder = os.environ.get("MANIFOLD_OPT_DATA")
    if not folder:
        raise MissingData(f"set MANIFOLD_OPT_DATA to a folder that holds {relative}")
    path = Path(folder, relative)
    if not path.is_file():
        raise MissingData(f"{path} does not exist")
    return path


@dataclass(frozen=True, eq=False)
class Workload:
    """Minimise `cost(x, *args)` from each of `starts`, to gradient norm `tolerance`."""

    name: str
    label: str
    manifold: str  # The class name, which is the same in manifold_opt and pymanopt.
    cost: Callable[..., Tensor]
    args: tuple[Tensor, ...]
    starts: tuple[Tensor, ...]
    tolerance: float
    optimum: float
    slack: float  # How far from `optimum` the cost of a right answer may lie.
    constants: dict[str, int] = field(default_factory=dict)  # What `cost` fixes, for its ports.
    derivatives: dict[str, Callable[..., Tensor]] = field(default_factory=dict)  # By hand.
    # The floor of a large problem is made of products of `args[0]` with this many columns.
    floor_columns: int | None = None

    @property
    def device(self) -> torch.device:
        return self.starts[0].device

    def to(self, device: str) -> "Workload":
        args, starts = (tuple(t.to(device) for t in group) for group in (self.args, self.starts))
        return replace(self, args=args, starts=starts)

    def synchronize(self) -> None:
        """Call before reading a clock, since a GPU works on after its calls have returned."""
        if self.device.type == "cuda":
            torch.cuda.synchronize(self.device)

    def manifold_from(self, library: Any) -> Any:
        """Build the manifold from `manifold_opt` or `pymanopt.manifolds`."""
        return getattr(library, self.manifold)(*self.starts[0].shape)

    def fault(self, point: ArrayLike | Tensor) -> str | None:
        """Say what is wrong with an answer, or None if it is right.

        Everything is recomputed from the point, so no contestant's own report is trusted.
        """
        if not isinstance(point, Tensor):
            point = torch.from_numpy(np.array(point))
        start = self.starts[0]
        if (point.shape, point.dtype) != (start.shape, start.dtype):
            return f"the point is {point.dtype} of shape {tuple(point.shape)}"

        x = point.detach().clone().requires_grad_()
        value = self.cost(x, *self.args)
        violation, gradient = _CONSTRAINTS[self.manifold](point, *torch.autograd.grad(value, x))
        cost, norm = value.item(), gradient.norm().item()
        # Written with `not`, so that NaN fails.
        if not violation <= 1e-10:
            return f"off the manifold by {violation:.1e}"
        if not norm <= 1.01 * self.tolerance:  # A contestant's own norm is rounded differently.
            return f"gradient norm {norm:.1e} is above {self.tolerance:.0e}"
        if not abs(cost - self.optimum) <= self.slack:
            return f"cost {cost:.10g} is not within {self.slack:.1e} of {self.optimum:.10g}"
        return None


def _unconstrained(x: Tensor, gradient: Tensor) -> tuple[float, Tensor]:
    return 0.0, gradient


def _unit_columns(x: Tensor, gradient: Tensor) -> tuple[float, Tensor]:
    return (x.norm(dim=0) - 1).abs().max().item(), gradient - x * (x * gradient).sum(0)


def _orthonormal_columns(x: Tensor, gradient: Tensor) -> tuple[float, Tensor]:
    error, inner = x.T @ x - torch.eye(x.shape[1]).to(x), x.T @ gradient
    return error.abs().max().item(), gradient - x @ (inner + inner.T) / 2


# Each gives the distance from feasibility and the Riemannian gradient, without the library.
_CONSTRAINTS = {
    "Euclidean": _unconstrained,
    "Sphere": _unit_columns,
    "Oblique": _unit_columns,
    "Stiefel": _orthonormal_columns,
    "Grassmann": _orthonormal_columns,  # XᵀG is symmetric if the basis does not matter.
}
