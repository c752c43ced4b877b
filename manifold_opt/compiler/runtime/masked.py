"""A batch as one run of its vectorised program, whose loops run until all have ended."""

from collections.abc import Sequence

from torch import Tensor

from ...helpers.diagnostics import Diagnostic
from ...helpers.trees import Tree, leaves
from .interface import Copied, Executable, Instances, Run, Summary


class Masked:
    def __init__(self, executable: Executable, instances: Instances, log_row: int) -> None:
        """`log_row` is a position in the state of one instance."""
        self._executable, self._instances, self._log_row = executable, instances, log_row

    @property
    def name(self) -> str:
        return self._executable.name

    @property
    def was_compiled(self) -> bool:
        return self._executable.was_compiled

    @property
    def held_bytes(self) -> int:
        return self._executable.held_bytes

    @property
    def diagnostics(self) -> Sequence[Diagnostic]:
        return self._executable.diagnostics

    def start(self, inputs: Sequence[Tensor]) -> "_MaskedRun":
        return _MaskedRun(self._executable.start(inputs), self._instances, self._log_row)

    def summary(self) -> Summary:
        return self._executable.summary()


class _MaskedRun:
    """Hides the mask and the log's row, which `vectorize` has added to the state."""

    def __init__(self, run: Run, instances: Instances, log_row: int) -> None:
        self._run, self._logged, self._log_row = run, instances.size * instances.logs, log_row

    def advance(self, steps: int) -> Tensor:
        return self._run.advance(steps)[:, : self._logged]

    def undelivered_rows(self) -> list[Tensor]:
        return [rows[:, : self._logged] for rows in self._run.undelivered_rows()]

    def running(self) -> bool:
        return self._run.running()

    def outputs(self) -> Tree:
        return self._run.outputs()

    def snapshot(self) -> Copied:
        return Copied(self._run.snapshot().state[0])

    def load(self, state: Tree, running: Tensor) -> None:
        rows = leaves(state)[self._log_row][: max(self._logged, 1)]
        self._run.load((state, running, rows), running.any())

    def close(self) -> None:
        self._run.close()
