"""What a solve returns."""

import enum
from dataclasses import dataclass, field

import torch
from torch import Tensor

from ..helpers.trees import Tree
from ..problem import Evaluations


class Status(enum.IntEnum):
    """Why a solve ended. Only `CONVERGED` says that the point is a solution."""

    CONVERGED = 1
    MAX_ITERATIONS = 2
    MAX_TIME = 3
    STALLED = 4
    NONFINITE = 5
    STOPPED = 6

    __str__ = enum.Enum.__str__


class History:
    """One entry for the start, and one for each iteration after it."""

    def __init__(self, rows: Tensor) -> None:
        self._rows = rows

    def __len__(self) -> int:
        return len(self._rows)

    def __repr__(self) -> str:
        return f"History({len(self)} entries of iteration, cost, gradient_norm, step_size)"

    @property
    def iteration(self) -> Tensor:
        """0, 1, 2 and so on."""
        return torch.arange(len(self), device=self._rows.device)

    @property
    def cost(self) -> Tensor:
        """The cost at each iterate."""
        return self._rows[:, 0]

    @property
    def gradient_norm(self) -> Tensor:
        """The norm of the Riemannian gradient at each iterate."""
        return self._rows[:, 1]

    @property
    def step_size(self) -> Tensor:
        """The length of the step to each iterate: 0 at the start, and if it was rejected."""
        return self._rows[:, 2]


@dataclass(frozen=True, eq=False, kw_only=True)
class Result:
    """The outcome of a solve. Its numbers are scalar tensors on the problem's device."""

    point: Tree = field(repr=False)
    """The last accepted iterate, with the structure, dtype and device of the start."""
    cost: Tensor
    gradient_norm: Tensor
    """The norm of the Riemannian gradient at `point`."""
    iterations: Tensor
    """Outer steps, rejected ones included."""
    status: Status
    message: str
    """Why the solve ended and, unless it converged, what to try."""
    history: History = field(repr=False)
    evaluations: Evaluations = field(repr=False)
    backend: str
    """The back end that ran."""
    time: float
    """Seconds in the solve itself."""
    compile_time: float
    """Seconds that this call spent on recording and compiling."""

    @property
    def converged(self) -> bool:
        """Whether `status` is `CONVERGED`."""
        return self.status is Status.CONVERGED

    def __repr__(self) -> str:
        return (
            f"Result({self.status.name}, cost={self.cost:.10g}, "
            f"gradient_norm={self.gradient_norm:.3g}, iterations={int(self.iterations)}, "
            f"backend={self.backend!r})"
        )

    def __str__(self) -> str:
        return f"{self!r}\n{self.message}"
