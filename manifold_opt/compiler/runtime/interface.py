"""What the driver needs of a back end."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol, runtime_checkable

from torch import Tensor

from ...helpers.diagnostics import Diagnostic
from ...helpers.trees import Tree
from ..ir.program import Node
from ..ir.vectorize import Instances as Instances

MAX_STEPS = 4096
"""The most steps in one advance, which bounds the memory of the log."""


class Snapshot(Protocol):
    """A copy of the whole state. Few are ever read, so a back end may unpack it only then."""

    @property
    def state(self) -> Tree: ...


class Copied(NamedTuple):
    state: Tree


class Run(Protocol):
    """One solve in progress. It shares no state with any other."""

    def advance(self, steps: int) -> Tensor:
        """Take up to `steps` steps, and return their log rows, the first time after the start's."""

    def undelivered_rows(self) -> list[Tensor]:
        """After an interrupted advance: the rows of its steps. None of them if nothing began."""

    def running(self) -> bool: ...

    def outputs(self) -> Tree:
        """Copies of the iteration's outputs, as of the last advance."""

    def snapshot(self) -> Snapshot: ...

    def load(self, state: Tree, running: Tensor) -> None:
        """After an advance: go on from another state."""

    def close(self) -> None: ...


@runtime_checkable
class Restartable(Protocol):
    """A run that can begin again in its own memory, which spares a copy of each large table."""

    def restart(self, inputs_for: Callable[[Tree], Sequence[Tensor]]) -> None:
        """`inputs_for` takes the state, which the program must take on as it begins."""


class CallSite(NamedTuple):
    node: Node
    loop_depth: int


class Summary(NamedTuple):
    torch_calls: Sequence[CallSite] = ()
    kernels: int = 0
    workspace_bytes: int = 0
    source: str | None = None
    blockers: Sequence[Diagnostic] | None = None  # if the back end knows more than the audit
    launches: int | None = None  # on a GPU, in a trip of the loop that evaluates most often
    reason: str | None = None  # why it was chosen


class Executable(Protocol):
    @property
    def name(self) -> str: ...

    @property
    def diagnostics(self) -> Sequence[Diagnostic]:
        """Why it is not the back end that was asked for. A start may add to this."""

    @property
    def was_compiled(self) -> bool:
        """Whether making it ran a compiler."""

    @property
    def held_bytes(self) -> int: ...

    def start(self, inputs: Sequence[Tensor]) -> Run:
        """`inputs` are the program's parameters, less its constants, and are never written to."""

    def summary(self) -> Summary: ...
