"""What a workload is, and how an answer to one is judged."""

import os
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .constraints import violation_and_gradient_norm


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
    manifold: str  # The class name, which is the same in manifold_opt and for the peers.
    cost: Callable[..., Tensor]
    args: tuple[Tensor, ...]
    starts: tuple[Any, ...]  # Each is a tensor, or a tuple of them.
    tolerance: float
    optimum: float
    slack: float  # How far from `optimum` the cost of a right answer may lie.
    constants: dict[str, int] = field(default_factory=dict)  # What `cost` fixes, for its ports.
    derivatives: dict[str, Callable[..., Tensor]] = field(default_factory=dict)  # By hand.
    # The floor of a large problem is made of products of `args[0]` with this many columns.
    floor_columns: int | None = None
    sizes: tuple[int, ...] = ()  # The manifold's arguments, where they are not the point's shape.
    copies: int | None = None  # Its argument k.
    plain_cost: Callable[..., Tensor] | None = None  # In torch alone, if `cost` uses manifold_opt.
    batch: tuple[int | None, ...] = ()  # In a batch: each argument's axis of instances, if any.

    @property
    def peer_cost(self) -> Callable[..., Tensor]:
        return self.plain_cost or self.cost

    @property
    def device(self) -> torch.device:
        return _tensors(self.starts[0])[0].device

    def to(self, device: str) -> "Workload":
        args, *starts = (map_parts(lambda t: t.to(device), x) for x in (self.args, *self.starts))
        return replace(self, args=args, starts=tuple(starts))

    def synchronize(self) -> None:
        """Call before reading a clock, since a GPU works on after its calls have returned."""
        if self.device.type == "cuda":
            torch.cuda.synchronize(self.device)

    def manifold_from(self, library: Any) -> Any:
        """Build the manifold from `manifold_opt`, or from a peer's module of the same names."""
        copies = {} if self.copies is None else {"k": self.copies}
        return getattr(library, self.manifold)(*(self.sizes or self.starts[0].shape), **copies)

    def fault(self, point: Any) -> str | None:
        """Say what is wrong with an answer, or None if it is right.

        Everything is recomputed from the point, so no contestant's own report is trusted.
        """
        parts, start = _tensors(point), self.starts[0]
        if [(p.shape, p.dtype) for p in parts] != [(p.shape, p.dtype) for p in _tensors(start)]:
            found = " and ".join(f"{p.dtype} of shape {tuple(p.shape)}" for p in parts)
            return f"the point is {found}"

        x = [part.clone().requires_grad_() for part in parts]
        value = self.peer_cost(x[0] if isinstance(start, Tensor) else tuple(x), *self.args)
        gradient = torch.autograd.grad(value, x)
        violation, norm = violation_and_gradient_norm(self.manifold, parts, gradient)
        cost = value.item()
        # Written with `not`, so that NaN fails.
        if not violation <= 1e-10:
            return f"off the manifold by {violation:.1e}"
        if not norm <= 1.01 * self.tolerance:  # A contestant's own norm is rounded differently.
            return f"gradient norm {norm:.1e} is above {self.tolerance:.0e}"
        if not abs(cost - self.optimum) <= self.slack:
            return f"cost {cost:.10g} is not within {self.slack:.1e} of {self.optimum:.10g}"
        return None


def map_parts(function: Callable[[Any], Any], point: Any) -> Any:
    """Apply it to a point that is one array, or to each array of one that has several."""
    return tuple(map(function, point)) if isinstance(point, (tuple, list)) else function(point)


def _tensors(point: Any) -> list[Tensor]:
    parts = point if isinstance(point, (tuple, list)) else [point]
    return [p.detach() if isinstance(p, Tensor) else torch.from_numpy(np.array(p)) for p in parts]
