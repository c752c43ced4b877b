"""Solves in which the host has no part: bind the inputs, call the C, and copy the state out.

solve.py runs each such call by a `Direct`, in the place of the host's loop. A compiled solve keeps
a `Repeat`, which goes straight there if new tensors are like the first, and prepares no `Call`.
A run that needs the host after all is handed to its loop as `Begun`, so nothing is done twice.
"""

import ctypes
import sys
import time
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy
import torch
from numpy.typing import NDArray
from torch import Tensor, from_numpy

from ..compiler import MAX_STEPS, Native, NativeRun, PackedState, layout_of, to_tensors
from ..helpers.trees import Tree, leaves, unflatten
from ..method.outer_loop import Limits, Outcome
from ..problem import Evaluations, Needs
from ..problem.functions import Arguments
from ..staging.plan import Plan
from . import checkpoints
from .call import Call, is_numpy, starting_point
from .checkpoint_format import Checkpoint
from .options import Options
from .report import STATUS, message
from .result import History, Result

# After any other outcome there may be an error to raise, a stall to examine or a path to retry.
_USUAL_STATUS = {
    end.value: STATUS[end] for end in (Outcome.CONVERGED, Outcome.SOLVED, Outcome.MAX_ITERATIONS)
}
# The bytes from an address on. To clone a small tensor takes three times as long as to read them.
_memory: Any = (ctypes.c_char * sys.maxsize).from_address


class Direct:
    """Runs a plan with the task and the limits of one call, from any start and on any data."""

    def __init__(self, call: Call, native: Native) -> None:
        self._native, (inputs, _, limits) = native, call.instance
        facts = checkpoints.facts_of(call.request)
        self._context = _Context(facts, limits, inputs.restriction, call.task.has_components)
        self._fields = {"backend": native.name, "compile_time": call.compile_time}
        self._fields["diagnostics"] = tuple(call.diagnostics)

    @classmethod
    def of(cls, call: Call, plan: Plan) -> "Direct | None":
        """None if the host has work before, between or after the steps."""
        options, request, native = call.options, call.request, plan.executable
        has_work = (
            options.is_watched
            or options.resume is not None
            or Needs.NOISE in call.task.needs
            or call.task.is_batch
            or plan.runs_python
            or plan.found
            or request.update_buffers
            or request.take_edit
            or request.buffers
        )
        if has_work or not isinstance(native, Native) or native.diagnostics:
            return None
        return cls(call, native)

    def run(self, start: list[Tensor], inputs: list[Tensor]) -> "Result | Begun":
        """`start` are the leaves of x0, with which `inputs` begin."""
        began = time.perf_counter()
        run = NativeRun(self._native, inputs)
        try:
            run.take(MAX_STEPS)
            outputs = run.arrays
            if (status := _USUAL_STATUS.get(outputs.outcome.item())) is None:
                return Begun(run, began)
            copies = [_memory(leaf.data_ptr())[: leaf.nbytes] for leaf in start]
            ending = _Ending(self._context, copies, run.log(), run.snapshot())
            costs, gradients, products = outputs.evaluations
            # Written out, since to walk a tree takes longer than to copy its scalars.
            fields = self._fields | {
                "point": to_tensors(outputs.point),
                "iterations": from_numpy(outputs.iterations.copy()),
                "evaluations": Evaluations(
                    from_numpy(costs.copy()),
                    from_numpy(gradients.copy()),
                    from_numpy(products.copy()),
                ),
                "status": status,
                "time": time.perf_counter() - began,
                "_saved": ending,
            }
            if constraints := outputs.constraints:
                fields |= {n: to_tensors(constraints[n]) for n in ("multipliers", "violation")}
            result = Result._with_later_fields(fields)
        except BaseException as error:
            return Begun(run, began, error)
        run.close()
        return result


class Begun:
    """A run that has taken its first steps. Its first advance gives what came of those."""

    def __init__(self, run: NativeRun, began: float, *errors: BaseException) -> None:
        self._run, self.began, self._errors = run, began, list(errors)

    def advance(self, steps: int) -> Tensor:
        if self._errors:
            raise self._errors.pop()
        rows = self._run.undelivered_rows()
        return rows[0] if rows else self._run.advance(steps)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._run, name)


class Repeat:
    """The calls of a compiled solve that change only the values in x0 and `args`."""

    def __init__(self, first: Call, plan: Plan, direct: Direct) -> None:
        self._first, self.plan, self._direct = first, plan, direct
        start, *others = first.instance.inputs
        self._layouts, self._other_inputs = list(map(layout_of, leaves(start))), leaves(others)
        self._layout = self._layouts[0] if type(start) is Tensor else None
        self._args, recorded = first.options.args, plan.recorded_for
        self._types = [Tensor] * len(recorded.values) if recorded.are_tensors else None

    @classmethod
    def of(cls, first: Call, plan: Plan) -> "Repeat | None":
        """None if each call has more to prepare, such as a seed or the tensors of `fixed`."""
        options, task = first.options, first.task
        has_work = (
            options.differentiable
            or options.penalty is not None
            or task.is_random
            or task.is_restricted
            or first.request.manifold.has_complex_points
            or first.instance.arguments.hidden
            or plan.recorded_for.hidden
            or plan.is_provisional
        )
        direct = None if has_work else Direct.of(first, plan)
        return cls(first, plan, direct) if direct else None

    def run(self, x0: Tree, args: Sequence[Any]) -> Result | Begun | None:
        """None if the plan is not for these, and then nothing has run."""
        is_ready = type(x0) is Tensor and layout_of(x0) == self._layout
        if (start := [x0] if is_ready else self._converted(x0)) is None:
            return None
        plan, tensors = self.plan, list(args or self._args)
        if list(map(type, tensors)) != self._types or not plan.suits_tensors(tensors):
            # A tensor may still suit once it is made contiguous, or taken out of its container.
            if not plan.suits(arguments := Arguments(tensors)):
                return None
            tensors = arguments.tensors
        return self._direct.run(start, start + self._other_inputs + plan.data(tensors))

    def _converted(self, x0: Tree) -> list[Tensor] | None:
        if x0 is None or is_numpy(x0):
            return None
        first = self._first
        start = leaves(
            starting_point(first.request.manifold, x0, first.options, first.instance.like)
        )
        return start if list(map(layout_of, start)) == self._layouts else None


class _Context(NamedTuple):
    """What a result needs of its call. It must not keep the user's data alive."""

    facts: Tree
    limits: Limits
    restriction: Tree
    has_components: bool


class _Ending:
    """Plain copies of how a run has ended. It makes a result's later fields, and its checkpoint."""

    def __init__(
        self, context: _Context, start: list[bytes], log: NDArray[Any], snapshot: PackedState
    ) -> None:
        self._context, self._start, self._log, self._snapshot = context, start, log, snapshot

    @property
    def cost(self) -> Tensor:
        return _ordinary_tensor(self._snapshot.array(self._snapshot.layout.outputs.cost))

    @property
    def gradient_norm(self) -> Tensor:
        return _ordinary_tensor(self._snapshot.array(self._snapshot.layout.outputs.gradient_norm))

    @property
    def message(self) -> str:
        outputs, (_, limits, _, has_components) = self._snapshot.outputs, self._context
        return message(Outcome(outputs.outcome.item()), outputs, limits, Options(), has_components)

    @property
    def history(self) -> History:
        return History([_ordinary_tensor(self._log)])

    def __call__(self) -> Checkpoint:
        point, (facts, limits, restriction, _) = self._snapshot.outputs.point, self._context
        start = [
            _ordinary_tensor(numpy.ndarray(like.shape, like.numpy().dtype, data))
            for data, like in zip(self._start, leaves(point), strict=True)
        ]
        parts = {"start": unflatten(point, start), "restriction": restriction, "seed": limits.seed}
        return checkpoints.checkpoint_from(facts, self._snapshot, self.history, parts)


def _ordinary_tensor(array: NDArray[Any]) -> Tensor:
    """A copy. Its first reader may be in inference mode, and the next outside it."""
    if not torch.is_inference_mode_enabled():
        return from_numpy(array.copy())
    with torch.inference_mode(False):
        return from_numpy(array.copy())
