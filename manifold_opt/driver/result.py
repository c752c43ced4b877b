"""What a solve returns."""

import enum
import functools
import operator
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from torch import Tensor

from ..helpers.trees import Tree, map_leaves
from ..problem import Evaluations
from .history import History
from .saved import Saved


class Status(enum.IntEnum):
    """Why a solve ended. Only `CONVERGED` says that the point is a solution."""

    CONVERGED = 1
    """The gradient's norm is within the tolerance, or the solver's own test holds."""
    MAX_ITERATIONS = 2
    """A limit on steps or evaluations was reached."""
    MAX_TIME = 3
    """The limit on seconds was reached."""
    STALLED = 4
    """Many steps in a row made no progress."""
    NONFINITE = 5
    """The cost or the gradient is not finite at the start, or the next steps would overflow."""
    STOPPED = 6
    """A criterion, the callback, an exception or Ctrl-C ended it."""
    RUNNING = 7
    """It has not ended. Only a callback sees this."""

    __str__ = enum.Enum.__str__


class Multipliers(NamedTuple):
    """Vectors λ and μ ≥ 0, with which f + ⟨λ, h⟩ + ⟨μ, g⟩ is stationary at a solution."""

    equality: Tensor
    """λ, with an entry for each of h(x) = 0."""
    inequality: Tensor
    """μ, with an entry for each of g(x) ≤ 0."""


@dataclass(frozen=True, eq=False, kw_only=True)
class Result:
    """The outcome of a solve. Its numbers are scalar tensors on the problem's device.

    In a batch they have an entry for each instance, as do `point`, `status` and `converged`.
    """

    point: Tree = field(repr=False)
    """The last accepted iterate, with the structure, dtype and device of the start."""
    cost: Tensor
    """At `point`."""
    gradient_norm: Tensor
    """Of the Riemannian gradient at `point`. With constraints it is the Lagrangian's, and for a
    solver without derivatives NaN."""
    iterations: Tensor
    """Outer steps, rejected ones included."""
    status: Any
    """A `Status`, or in a batch a tensor of their values."""
    message: str
    """Why the solve ended and, unless it converged, what to try."""
    history: History = field(repr=False)
    """The cost, the gradient's norm and the step size of each iteration."""
    evaluations: Evaluations = field(repr=False)
    """Counts of costs, gradients and Hessian products."""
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
    runs: "Result | None" = field(default=None, repr=False)
    """From `mo.multistart`: the batch that this is the best of."""
    _saved: Callable[[], Saved] | None = field(default=None, repr=False)
    _message_of: Callable[[int], str] | None = field(default=None, repr=False)  # an instance

    @property
    def converged(self) -> Any:
        """Whether `status` is `CONVERGED`."""
        return self.status == Status.CONVERGED

    def instance(self, index: int) -> "Result":
        """The result of one instance of a batch, with a message of its own."""
        if self._message_of is None:
            raise TypeError("Only the result of a batch has instances. Solve with batch=True.")
        index = range(len(self.cost))[operator.index(index)]
        names = ["point", "cost", "gradient_norm", "iterations", "evaluations"]
        names += ["multipliers", "violation"] * (self.violation is not None)
        own = {name: map_leaves(operator.itemgetter(index), getattr(self, name)) for name in names}
        rows = self.history._rows
        rows = rows[: int(self.iterations[index]) + 1, index] if len(rows) else rows.view(0, 3)
        status, message = Status(int(self.status[index])), self._message_of(index)
        own |= {"status": status, "message": message, "history": History([rows])}
        return replace(self, **own, _saved=None, _message_of=None)

    def __getstate__(self) -> dict[str, Any]:
        # A pickle must outlive the layout that a back end gives a state.
        saved = self._saved and functools.partial(Saved, *self._saved())
        return vars(self) | {"_saved": saved}

    def __repr__(self) -> str:
        if isinstance(self.status, Tensor):
            counts = ", ".join(f"{n} {status.name}" for status, n in tally(self.status).items())
            return f"Result({len(self.status)} instances: {counts}, backend={self.backend!r})"
        violation = "" if self.violation is None else f"violation={self.violation:.3g}, "
        norm = "" if self.gradient_norm.isnan() else f"gradient_norm={self.gradient_norm:.3g}, "
        return (
            f"Result({self.status.name}, cost={self.cost:.10g}, {norm}{violation}"
            f"iterations={int(self.iterations)}, backend={self.backend!r})"
        )

    def __str__(self) -> str:
        return f"{self!r}\n{self.message}"


def tally(statuses: Tensor) -> dict[Status, int]:
    values, counts = statuses.unique(return_counts=True)
    return dict(zip(map(Status, values.tolist()), counts.tolist(), strict=True))
