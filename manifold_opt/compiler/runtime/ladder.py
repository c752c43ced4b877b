"""The best of several ways to run a program that builds, and whose first step is torch's."""

import contextlib
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ..ir.program import Program
from .first_step import check_first_step
from .interface import Executable, Instances, Run, StepDown, Summary

# The cost's own failures, which the solve will raise again.
_OF_THE_COST = torch.linalg.LinAlgError, IndexError  # type: ignore[attr-defined]


class Rung(NamedTuple):
    build: Callable[[], Executable]
    name: str  # the subject of "... cannot be used"
    consequence: str  # of stepping down to it


class Unusable(Exception):
    """The message says why a rung cannot serve, and what the user can do."""


class Ladder:
    """The last rung is trusted. Each step down to a lower one is kept in `step_downs`."""

    def __init__(
        self,
        rungs: Sequence[Rung],
        reference: Program,
        instances: Instances | None,
        inputs: Sequence[Tensor],
        reason: str | None = None,
        step_downs: Sequence[StepDown] = (),
    ) -> None:
        """`reference` is the program of one instance. `reason` is why the first rung is first."""
        self._rungs, self._reference, self._instances = list(rungs), reference, instances
        self._built: Executable | None = None
        self._trusted, self._reason, self.step_downs = False, reason, list(step_downs)
        self._settle(inputs)

    @property
    def executable(self) -> Executable:
        self._built = self._built or self._rungs[0].build()
        return self._built

    @property
    def name(self) -> str:
        return self.executable.name

    @property
    def was_compiled(self) -> bool:
        return self.executable.was_compiled

    @property
    def held_bytes(self) -> int:
        return self.executable.held_bytes

    def start(self, inputs: Sequence[Tensor]) -> Run:
        if not self._trusted:
            self._settle(inputs)
        return self.executable.start(inputs)

    def summary(self) -> Summary:
        return self.executable.summary()._replace(reason=self._reason)

    def _settle(self, inputs: Sequence[Tensor]) -> None:
        causes = []
        while len(self._rungs) > 1:
            try:
                with torch.inference_mode(False):
                    executable = self.executable
                    with contextlib.suppress(*_OF_THE_COST):
                        self._trusted = check_first_step(
                            executable, self._reference, self._instances, inputs
                        )
                break
            except torch.OutOfMemoryError:  # which no lower rung would mend
                raise
            except Exception as error:  # drivers and compilers raise all kinds
                self._built = self._reason = None
                causes.append(f"{self._rungs.pop(0).name} cannot be used: {summarised(error)}.")
        else:
            self._trusted = True
        self.step_downs += [StepDown(cause, self._rungs[0].consequence) for cause in causes]
        self.step_downs += [s for s in self.executable.step_downs if s not in self.step_downs]


def summarised(error: Exception) -> str:
    lines = str(error).strip().splitlines()
    return lines[0].removesuffix(".") if lines else type(error).__name__
