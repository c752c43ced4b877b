"""A solve's `Result`, with a `Status` and a `History`. run.py or direct.py makes it."""

import enum
import functools
import operator
from collections.abc import Callable
from dataclasses import dataclass, field, fields, replace
from typing import Any

import torch
from torch import Tensor

from ..helpers.diagnostics import Diagnostic
from ..helpers.extras import new_axes, optional_module
from ..helpers.trees import Tree, map_leaves
from ..method import Multipliers
from ..problem import Evaluations
from .checkpoint_format import Checkpoint

_COLUMNS = "cost", "gradient_norm", "step_size"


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


class Log(list[Tensor]):
    """Chunks of rows, each of which is copied once however often a callback reads the history."""

    _buffer: Tensor | None = None
    _ends: list[int]  # of the chunks that are in the buffer

    def joined(self, count: int) -> Tensor:
        """The first `count` chunks."""
        if self._buffer is None:
            self._buffer, self._ends = self[0][:0], [0]
        for chunk in self[len(self._ends) - 1 : count]:
            start, end = self._ends[-1], self._ends[-1] + len(chunk)
            with torch.inference_mode(False):  # the next reader may be outside it
                if end > len(self._buffer) or not start:
                    spare = chunk.new_zeros(2 * end - start, *chunk.shape[1:])
                    self._buffer = torch.cat([self._buffer[:start], spare])
                self._buffer[start:end] = chunk
            self._ends.append(end)
        return self._buffer[: self._ends[count]]


class History:
    """One entry for the start, and one for each iteration after it.

    In a batch each entry has a value for each instance, and one that has ended repeats its last.
    """

    def __init__(self, chunks: list[Tensor], spans: tuple[Tensor, Tensor] | None = None) -> None:
        """`spans` are the iterations of a resumed batch after the first chunk, and at the end."""
        # The list may grow, and a callback that ignores the history must not pay for joining it.
        self._chunks, self._count = chunks, len(chunks)
        self._spans = spans

    @functools.cached_property
    def _rows(self) -> Tensor:
        chunks, count = self._chunks, self._count
        if isinstance(chunks, Log):
            rows = chunks.joined(count)
        else:
            rows = chunks[0] if count == 1 else torch.cat(chunks[:count])
        if not rows.numel():
            return rows[:0]
        if self._spans is None:
            return rows
        # An instance that had ended early goes on from its own last entry, not from the repeats.
        then, now = (iterations.to(rows.device) for iterations in self._spans)
        steps = torch.arange(int(now.max()) + 1, device=rows.device)[:, None]
        repeats = (steps > then) * (len(self._chunks[0]) - 1 - then)
        return rows.take_along_dim((steps + repeats).clamp(max=len(rows) - 1)[..., None], 0)

    def __getstate__(self) -> dict[str, Any]:
        # Not the whole of a `Log`, which may have grown since.
        return {"_chunks": [self._rows.clone()], "_count": 1, "_spans": None}

    def __len__(self) -> int:
        return len(self._rows)

    def __repr__(self) -> str:
        if not len(self):
            return "History(empty, since a batch keeps it only with keep_history=True)"
        return f"History({len(self)} entries of iteration, cost, gradient_norm, step_size)"

    @property
    def iteration(self) -> Tensor:
        """0, 1, 2 and so on."""
        return torch.arange(len(self), device=self._rows.device)

    @property
    def cost(self) -> Tensor:
        """The cost at each iterate."""
        return self._rows[..., 0]

    @property
    def gradient_norm(self) -> Tensor:
        """The norm of the Riemannian gradient at each iterate."""
        return self._rows[..., 1]

    @property
    def step_size(self) -> Tensor:
        """The length of the step to each iterate: 0 at the start, and if it was rejected."""
        return self._rows[..., 2]

    def to_dataframe(self) -> Any:
        """A pandas DataFrame with a row for each iteration, and in a batch for each instance."""
        pandas = optional_module("pandas", "to_dataframe")
        rows = self._rows.numpy(force=True)
        frame = pandas.DataFrame(rows.reshape(-1, 3), columns=_COLUMNS, copy=True)
        if rows.ndim == 2:
            return frame.rename_axis("iteration")
        axes, names = map(range, rows.shape[:2]), ["iteration", "instance"]
        return frame.set_index(pandas.MultiIndex.from_product(list(axes), names=names))

    def plot(self, column: str | None = None, ax: Any = None, **style: Any) -> Any:
        """Draw a column against the iterations, on matplotlib's axes `ax` or new ones. Gives those.

        By default it is the gradient norm, or the cost if there is none. `style` goes to `ax.plot`.
        """
        column = column or ("cost" if self.gradient_norm.isnan().all() else "gradient_norm")
        if column not in _COLUMNS:
            raise ValueError(f"column must be one of {_COLUMNS}, but is {column!r}.")
        values, ax = getattr(self, column).numpy(force=True), ax or new_axes()
        ax.plot(values, **style)
        ax.set(xlabel="iteration", ylabel=column.replace("_", " "))
        if not (values < 0).any() and (values > 0).any():
            ax.set_yscale("log", nonpositive="mask")
        return ax


class _Attributes:
    """Gives `Result` a way to its attributes beside `__dict__`, which it overrides."""


_held: Any = vars(_Attributes)["__dict__"]


@dataclass(frozen=True, eq=False, kw_only=True)
class Result(_Attributes):
    """The outcome of a solve. Its numbers are scalar tensors on the problem's device.

    In a batch they have an entry for each instance, as do `point`, `status` and `converged`.
    """

    point: Tree = field(repr=False)
    """The last accepted iterate, with the structure, dtype and device of the start."""
    cost: Tensor
    """At `point`, with any `penalty`."""
    gradient_norm: Tensor
    """Of the Riemannian gradient at `point`. With constraints it is the Lagrangian's, with a
    penalty that of a subgradient, and for a solver without derivatives NaN."""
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
    diagnostics: tuple[Diagnostic, ...] = field(default=(), repr=False)
    """One for each slow path that the solve has taken, and for each doubt about its answer."""
    _saved: Callable[[], Checkpoint] | None = field(default=None, repr=False)
    _message_of: Callable[[int], str] | None = field(default=None, repr=False)  # an instance

    @classmethod
    def _with_later_fields(cls, known: dict[str, Any]) -> "Result":
        """`_LATER_FIELDS` are left out, and are taken from `_saved` when they are first read."""
        result = object.__new__(cls)
        _held.__set__(result, known)
        return result

    @property
    def __dict__(self) -> dict[str, Any]:  # type: ignore[override]
        """So that `vars` shows every field. It is empty while a pickle is being opened."""
        if held := _held.__get__(self):
            held |= {each.name: getattr(self, each.name) for each in fields(self)}
        return held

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
        saved = self._saved and functools.partial(Checkpoint, *self._saved())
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
        return "\n".join([repr(self), self.message, *map(str, self.diagnostics)])


class _Later:
    """Stands in the class for a field that a result may not hold yet."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __get__(self, result: Result | None, owner: type) -> Any:
        if result is None:
            return self
        return _held.__get__(result).setdefault(self._name, getattr(result._saved, self._name))


# To make these at once would add a fifth to a small solve.
_LATER_FIELDS = "cost", "gradient_norm", "message", "history"
for _name in _LATER_FIELDS:
    setattr(Result, _name, _Later(_name))


def tally(statuses: Tensor) -> dict[Status, int]:
    values, counts = statuses.unique(return_counts=True)
    return dict(zip(map(Status, values.tolist()), counts.tolist(), strict=True))
