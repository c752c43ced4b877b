"""Compiles a plain function of tensors, as an iteration that takes no step."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import increment_version

from ..helpers.diagnostics import Diagnostic
from ..helpers.precision import numbers_device
from ..helpers.trees import Tree, leaves
from .choose import back_end, runs_natively
from .cpu import Native
from .ir.passes import optimize
from .runtime.interface import Executable
from .torch_private import copy_each
from .trace.iteration import RecordedFunction, record_iteration
from .trace.recorder import Recorder
from .translation.translate import translate


class NotCompiled(ValueError):
    def __init__(self, diagnostic: Diagnostic) -> None:
        super().__init__(f"The function {diagnostic.reason}. {diagnostic.remedy}")
        self.diagnostic = diagnostic


class CompiledFunction:
    """Call it as the function, with contiguous tensors of the examples' shapes and dtypes."""

    def __init__(
        self,
        function: Callable[..., Tree],
        examples: Sequence[Tensor],
        *,
        backend: str = "auto",
        device: torch.device | None = None,
        inline: bool = False,
        overwrites: Sequence[int] = (),
    ) -> None:
        """`function` is recorded as a cost is, so that its Python numbers stay inputs.

        With `inline` it is recorded as a solver is: it may loop and branch through
        helpers/control.py, and its numbers are fixed. It runs on `device`, or where its inputs are.
        `overwrites` serves `update`: its first results replace the inputs at those positions,
        whose dtypes and numbers of entries they have.
        """
        self._recorder = recorder = Recorder()
        self._backend, self._overwrites = backend, tuple(overwrites)
        self._executable: Executable | None = None
        device = device or next((x.device for x in examples), torch.device("cpu"))
        callee: Any = function
        if not inline:
            with recorder.recording():
                copies, places = recorder.fresh(examples)
                result = function(*copies)
                callee = RecordedFunction(recorder.tape(places, leaves(result)), result)
        iteration = record_iteration(_Once(callee, device), list(examples))
        if diagnostic := recorder.diagnostic or iteration.recorder.diagnostic:
            raise NotCompiled(diagnostic)
        self.numbers = recorder.numbers
        self.program = optimize(translate(iteration, recorder))
        self.program.is_function = True
        for position, value in zip(overwrites, self.program.main_loop.outputs, strict=False):
            target = examples[position]
            if (value.size, value.dtype) != (target.numel(), target.dtype):
                raise TypeError(f"Input {position} cannot hold the result that is to overwrite it.")
        self._own_numbers = self._vector(self.numbers)  # once, since a copy to a GPU waits for it

    def __call__(self, *inputs: Tensor, numbers: Sequence[float] | None = None) -> Tree:
        return self.run(self.executable(inputs), inputs, numbers)

    @contextlib.contextmanager
    def update(self, *inputs: Tensor) -> Iterator[list[Tensor]]:
        """Overwrites inputs. Gives the other results, which hold only inside the block.

        The native back end reads only the address of an input, so there its axes may be permuted.
        """
        executable, targets = self.executable(inputs), [inputs[i] for i in self._overwrites]
        if not isinstance(executable, Native):
            yield overwrite(targets, leaves(self(*inputs)))
            return
        increment_version(targets)  # so that autograd notices, as it does for torch's own writes
        with contextlib.closing(executable.start(self._parameters(inputs, None))) as run:
            run.advance(0)
            yield run.views()

    def executable(self, inputs: Sequence[Tensor]) -> Executable:
        """It is built at the first call, whose inputs a GPU's code is checked on."""
        if self._executable is None:
            parameters = self._parameters(inputs, None)
            if runs_natively(self._backend, self.program.device):
                self.program.overwritten = self._overwrites
            self._executable = back_end(self._backend, self.program, parameters, fuse=False)
        return self._executable

    def run(
        self, executable: Executable, inputs: Sequence[Tensor], numbers: Sequence[float] | None
    ) -> Tree:
        run = executable.start(self._parameters(inputs, numbers))
        try:
            run.advance(0)
            return run.outputs()
        finally:
            run.close()

    def _parameters(
        self, inputs: Sequence[Tensor], numbers: Sequence[float] | None
    ) -> list[Tensor]:
        vector = self._own_numbers if numbers is None else self._vector(numbers)
        return [*inputs, vector, *self._recorder.memory.captured]

    def _vector(self, numbers: Sequence[float]) -> Tensor:
        return torch.tensor(
            numbers, dtype=torch.float64, device=numbers_device(self.program.device)
        )


def overwrite(targets: list[Tensor], results: list[Tensor]) -> list[Tensor]:
    """Copies the first results into the targets, and gives the others."""
    copy_each(targets, [x.reshape(t.shape) for t, x in zip(targets, results, strict=False)])
    return results[len(targets) :]


class _Once:
    """Its first state holds the function's results."""

    def __init__(self, function: Callable[..., Tree], device: torch.device) -> None:
        self._function, self._device = function, device

    def init(self, inputs: Tree) -> tuple[Tree, Tensor]:
        return self._function(*inputs), torch.zeros(1, dtype=torch.float64, device=self._device)

    def step(self, inputs: Tree, state: Any) -> Any:
        return state

    def running(self, state: Any) -> Tensor:
        return torch.zeros((), dtype=torch.bool, device=self._device)

    def log_row(self, state: Any) -> Tensor:
        return state[1]

    def outputs(self, state: Any) -> Tree:
        return state[0]
