"""The compiler from end to end: record an iteration, translate, optimise, and pick a back end.

Staging calls `compile_iteration`, and keeps the `Compiled` that comes out in its cache.
"""

import functools
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from ..helpers.diagnostics import Diagnostic
from ..helpers.trees import Tree, leaves
from .choose import back_end, batch_back_end, runs_natively
from .cpu import Native
from .cpu.workspace import LARGE_WORKSPACE
from .ir.forgiving import forgive_failures
from .ir.passes import optimize
from .ir.program import Program
from .ir.subroutines import separate_products
from .runtime.interface import Executable, Instances
from .runtime.replay import Replay
from .trace.fingerprint import layout_of
from .trace.iteration import Iteration, record_iteration
from .trace.recorder import Recorder
from .translation.translate import translate


@dataclass(eq=False)
class Compiled:
    """A program and its back end, which all solves with the same tapes share."""

    program: Program
    executable: Executable
    backend: str  # as it was asked for
    fuse: bool
    key: Hashable = None  # in the cache that holds it
    _batches: dict[Instances, Executable] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self._constants = list(map(layout_of, self.program.constants))

    @property
    def has_same_constants(self) -> bool:
        """A manifold's own tensor, such as its curvature, changes its dtype with its module."""
        return list(map(layout_of, self.program.constants)) == self._constants

    def suits(self, numbers: list[float]) -> bool:
        baked = self.program.baked_numbers
        return self.has_same_constants and all(
            float(numbers[position]).hex() == baked[position] for position in baked
        )

    @functools.cached_property
    def has_float32(self) -> bool:
        """Only then can torch's precision for float32 products matter."""
        # A choice between two Python numbers is float32 too, but is no product.
        others = "constant", "where", "view", "apply"
        nodes = (node for node in self.program.body.walk() if node.op not in others)
        values = (value for node in nodes for value in node.outputs)
        return any(value.dtype in (torch.float32, torch.complex64) for value in values)

    @property
    def held_bytes(self) -> int:
        return sum(each.held_bytes for each in (self.executable, *self._batches.values()))

    def release_large_workspaces(self) -> None:
        """Before other work that needs as much memory. The next run allocates one anew."""
        if isinstance(self.executable, Native) and self.executable.held_bytes > LARGE_WORKSPACE:
            self.executable.idle.clear()

    @property
    def has_fallen_back(self) -> bool:
        """To replay, for a cause that the user may mend, such as a missing C compiler."""
        return isinstance(self.executable, Replay) and bool(self.executable.diagnostics)

    def for_batch(self, instances: Instances, inputs: Sequence[Tensor]) -> Executable | Diagnostic:
        """What runs the program on many instances, or why nothing can."""
        if known := self._batches.get(instances):
            return known
        single = self.backend, self.program, self.executable
        with torch.inference_mode(False):
            batch = batch_back_end(*single, instances, inputs, fuse=self.fuse)
        if not isinstance(batch, Diagnostic):
            self._batches = {instances: batch}  # only the latest, since it holds buffers
        return batch


def compile_iteration(
    iteration: Iteration,
    inputs: Tree,
    functions: Recorder,
    data: Sequence[Tensor],
    backend: str,
    fuse: bool,
    is_batch: bool,
) -> Compiled | Diagnostic:
    """Gives the reason if `iteration` cannot be recorded.

    `functions` has recorded the tapes that it calls. `inputs` are examples of its own, and `data`
    of what those tapes read from outside.
    """
    recorded = record_iteration(iteration, inputs)
    if recorded.recorder.diagnostic:
        return recorded.recorder.diagnostic
    is_native = runs_natively(backend, recorded.device)
    name, program = backend, translate(recorded, functions, with_subroutine=is_native)
    if is_batch:
        forgive_failures(program.body)
        if not is_native:
            name = "replay"  # only the program of the whole batch is worth compiling
    separate_products(optimize(program))
    executable = back_end(name, program, [*leaves(inputs), *data], fuse=fuse)
    return Compiled(program, executable, backend, fuse)
