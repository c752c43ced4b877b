"""Tries several ways to run a program, best first, and falls back to the next when one fails.

A way fails if it does not build, or if its first step differs from torch's. choose.py passes in
the alternatives, and gets back an `Executable` that stands for the first one that works.
"""

import contextlib
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ...helpers.diagnostics import Diagnostic
from ..ir.program import Program
from .first_step import check_first_step
from .interface import Executable, Instances, Run, Summary

# The cost's own failures, which the solve will raise again.
_OF_THE_COST = torch.linalg.LinAlgError, IndexError  # type: ignore[attr-defined]


class Alternative(NamedTuple):
    build: Callable[[], Executable]
    name: str  # the subject of "... cannot be used"
    consequence: str  # of falling back to it


class Unusable(Exception):
    """The message says why an alternative cannot serve, and what the user can do."""


class FallbackChain:
    """The last alternative is trusted. Each fallback is kept in `diagnostics`."""

    def __init__(
        self,
        alternatives: Sequence[Alternative],
        reference: Program,
        instances: Instances | None,
        inputs: Sequence[Tensor],
        reason: str | None = None,
        diagnostics: Sequence[Diagnostic] = (),
    ) -> None:
        """`reference` is the program of one instance. `reason` is why the first is preferred."""
        self._alternatives, self._reference, self._instances = (
            list(alternatives),
            reference,
            instances,
        )
        self._built: Executable | None = None
        self._trusted, self._reason, self.diagnostics = False, reason, list(diagnostics)
        self._settle(inputs)

    @property
    def executable(self) -> Executable:
        self._built = self._built or self._alternatives[0].build()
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
        while len(self._alternatives) > 1:
            try:
                with torch.inference_mode(False):
                    executable = self.executable
                    with contextlib.suppress(*_OF_THE_COST):
                        self._trusted = check_first_step(
                            executable, self._reference, self._instances, inputs
                        )
                break
            except torch.OutOfMemoryError:  # which no other alternative would mend
                raise
            except Exception as error:  # drivers and compilers raise all kinds
                self._built = self._reason = None
                causes.append(
                    f"{self._alternatives.pop(0).name} cannot be used: {summarised(error)}."
                )
        else:
            self._trusted = True
        self.diagnostics += [
            Diagnostic("backend_unavailable", cause, consequence=self._alternatives[0].consequence)
            for cause in causes
        ]
        self.diagnostics += [d for d in self.executable.diagnostics if d not in self.diagnostics]


def summarised(error: Exception) -> str:
    lines = str(error).strip().splitlines()
    return lines[0].removesuffix(".") if lines else type(error).__name__
