"""The best of several ways to run a program that builds, and whose first step is torch's."""

import contextlib
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ...helpers.matmul_precision import in_either_precision
from ...helpers.trees import leaves
from ..ir.program import Program
from .interface import Executable, Instances, Run, StepDown, Summary
from .replay import Replay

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
                        self._trusted = self._check_first_step(executable, inputs)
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

    def _check_first_step(self, executable: Executable, inputs: Sequence[Tensor]) -> bool:
        """Whether there was anything to compare with torch's. Raises if they differ."""
        found, is_telling = self._figures(executable, inputs)
        nodes = self._reference.body.walk()
        if any(node.effect and node.outputs and node.op == "call" for node in nodes):
            return True  # neither random numbers nor other ranks would repeat themselves
        if self._instances is None:
            self._compare(found, inputs)
            return is_telling
        for index in {0, self._instances.size - 1}:
            pairs = zip(inputs, self._instances.is_batched, strict=True)
            own = [x[index] if is_own else x for x, is_own in pairs]
            self._compare([rows[:, index] for rows in found], own)
        return is_telling

    def _compare(self, figures: Sequence[Tensor], inputs: Sequence[Tensor]) -> None:
        differences: list[str] = []

        def agrees() -> bool:
            references, _ = self._figures(Replay(self._reference), inputs)
            differences[:] = filter(None, map(_difference, figures, references))
            return not differences

        if not in_either_precision(agrees):
            raise Unusable(f"its first step gave {differences[0]}")

    def _figures(
        self, executable: Executable, inputs: Sequence[Tensor]
    ) -> tuple[list[Tensor], bool]:
        """The log's rows around one step, or a plain function's results, and whether they tell."""
        program = self._reference
        with contextlib.closing(executable.start(inputs)) as run:
            run.advance(0)
            if program.is_function:
                results = leaves(run.outputs())
                return [x.cpu() for x in results if x.is_floating_point() and x.numel()], True
            before, is_running = leaves(run.snapshot().state)[program.log_row], run.running()
            run.advance(1)
            after = leaves(run.snapshot().state)[program.log_row]
        return [torch.stack([before, after]).cpu()], is_running


def _difference(found: Tensor, expected: Tensor) -> str | None:
    # Roundoff grows along an inner loop, while a fault in generated code is gross.
    tolerance = torch.finfo(expected.dtype).eps ** 0.25 * expected.nan_to_num(0, 0, 0).abs().max()
    if torch.allclose(found, expected, rtol=0, atol=tolerance.item(), equal_nan=True):
        return None
    return f"{found.flatten()[:6].tolist()}, not {expected.flatten()[:6].tolist()}"


def summarised(error: Exception) -> str:
    lines = str(error).strip().splitlines()
    return lines[0].removesuffix(".") if lines else type(error).__name__
