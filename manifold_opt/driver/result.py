"""What a solve returns."""

import enum
from dataclasses import dataclass, field
from typing import NamedTuple

from torch import Tensor

from ..helpers.trees import Tree
from ..problem import Evaluations
from .history import History


class Status(enum.IntEnum):
    """Why a solve ended. Only `CONVERGED` says that the point is a solution."""

    CONVERGED = 1
    MAX_ITERATIONS = 2
    MAX_TIME = 3
    STALLED = 4
    NONFINITE = 5
    STOPPED = 6
    RUNNING = 7  # only a callback sees this

    __str__ = enum.Enum.__str__


class Multipliers(NamedTuple):
    """Vectors λ and μ ≥ 0, with which f + ⟨λ, h⟩ + ⟨μ, g⟩ is stationary at a solution."""

    equality: Tensor
    inequality: Tensor


@dataclass(frozen=True, eq=False, kw_only=True)
class Result:
    """The outcome of a solve. Its numbers are scalar tensors on the problem's device."""

    point: Tree = field(repr=False)
    """The last accepted iterate, with the structure, dtype and device of the start."""
    cost: Tensor
    gradient_norm: Tensor
    """Of the Riemannian gradient at `point`. With constraints it is the Lagrangian's, and for a
    solver without derivatives NaN."""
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
    multipliers: Multipliers | None = field(default=None, repr=False)
    """Of the constraints, flattened, if the solver takes any."""
    violation: Tensor | None = None
    """The largest of all |h(x)| and g(x), or 0, if the solver takes constraints."""

    @property
    def converged(self) -> bool:
        """Whether `status` is `CONVERGED`."""
        return self.status is Status.CONVERGED

    def __repr__(self) -> str:
        violation = "" if self.violation is None else f"violation={self.violation:.3g}, "
        norm = "" if self.gradient_norm.isnan() else f"gradient_norm={self.gradient_norm:.3g}, "
        return (
            f"Result({self.status.name}, cost={self.cost:.10g}, {norm}{violation}"
            f"iterations={int(self.iterations)}, backend={self.backend!r})"
        )

    def __str__(self) -> str:
        return f"{self!r}\n{self.message}"
