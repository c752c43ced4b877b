"""Plain calls and compiled solves."""

import dataclasses
import os
import time
import warnings
from collections.abc import Sequence
from typing import Any

import torch

from ..helpers.slow_path import SlowPathWarning
from ..helpers.trees import Tree
from .building.build import build
from .building.shortcuts import build_or_reuse
from .calls.arguments import describe
from .calls.call import Call
from .calls.preparation import at_sound_instance, first_call, new_call
from .differentiation.differentiable import require_differentiable, with_derivatives
from .error_notes import Explaining
from .explanation import Explanation, explain
from .result import Result
from .running.solving import solve
from .task import Task


def solve_once(task: Task, x0: Tree | None) -> Result:
    began = time.perf_counter()
    task, call = first_call(task, x0)
    with Explaining(call):
        if call.options.differentiable:
            require_differentiable(task, call)
        ready = build_or_reuse(task, call)
        result, ready = solve(task, call, ready, time.perf_counter() - began, is_plain_call=True)
    return with_derivatives(task, call, ready, result) if call.options.differentiable else result


class CompiledSolve:
    """A solver bound to a problem. `mo.compile` makes one; call it as `solve(x0, *args)`."""

    def __init__(self, task: Task, x0: Tree | None) -> None:
        self._task, first = first_call(task, x0)
        self._x0, self._first, self._like = x0, first._replace(stream=None, saved=None), first.like
        with Explaining(first):
            if first.options.differentiable:
                with torch.enable_grad():
                    require_differentiable(self._task, first)
            self._latest = first.arguments, build(self._task, first)

    def __call__(
        self,
        x0: Tree | None = None,
        *new_args: Any,
        args: Sequence[Any] | None = None,
        max_iterations: int | None = None,
        min_gradient_norm: float | None = None,
        max_time: float | None = None,
        generator: torch.Generator | None = None,
        checkpoint: str | os.PathLike[str] | None = None,
        resume: str | os.PathLike[str] | Result | None = None,
    ) -> Result:
        """Solve again. What is left out is as it was given to `mo.compile`.

        So without any `x0`, each call draws a new random start.
        """
        given = {
            "max_iterations": max_iterations,
            "min_gradient_norm": min_gradient_norm,
            "max_time": max_time,
            "generator": generator,
            "checkpoint": checkpoint,
            "resume": resume,
        }
        changes: dict[str, Any] = {name: new for name, new in given.items() if new is not None}
        if max_iterations is not None:
            changes["epochs"] = None
        if args is not None:
            if new_args:
                raise TypeError("Pass the arguments after x0 or as args=, but not both.")
            new_args = tuple(dataclasses.replace(self._first.options, args=args).args)
        call = self._call(self._x0 if x0 is None else x0, new_args, changes)
        (recorded_for, ready), compile_time = self._latest, 0.0
        with Explaining(call):
            if call.options.differentiable:  # a captured tensor may have come to require grad
                require_differentiable(self._task, at_sound_instance(self._task, call))
            if not ready.suits(call.arguments, recorded_for):
                began, call = time.perf_counter(), at_sound_instance(self._task, call)
                ready = build(self._task, call, said=[*ready.said, *ready.notes])
                compile_time = time.perf_counter() - began
            result, ready = solve(self._task, call, ready, compile_time, is_plain_call=False)
        if ready is not self._latest[1]:
            self._latest = call.arguments, ready
        if call.options.differentiable:
            return with_derivatives(self._task, call, ready, result)
        return result

    def _call(self, x0: Tree | None, args: tuple[Any, ...], changes: dict[str, Any]) -> Call:
        first, like = self._first, self._like
        options = dataclasses.replace(first.options, **changes) if changes else first.options
        call = new_call(self._task, x0, options, first, args)
        part = call.like
        if part.dtype != like.dtype or part.device != like.device:
            raise ValueError(
                f"x0 has {describe(part)}, but the solve was compiled for {describe(like)}. "
                "Convert it with .to(), or call mo.compile again."
            )
        if call.many and first.many and call.many.size != first.many.size:
            raise ValueError(
                f"The batch has {call.many.size} instances, but the solve was compiled for "
                f"{first.many.size}. Call mo.compile again, or call the solver itself."
            )
        if options.data is None:
            call.whole.arguments.require_same_shapes(first.whole.arguments)
        return call

    def explain(self, device: torch.device | str | None = None) -> Explanation:
        """Say how the solve runs: its back end, kernels, memory and calls into torch.

        With `device="cuda"` it gives the plan that "auto" would choose on a GPU, and needs none.
        """
        ready, here, backend = self._latest[1], self._like.device, self._task.options.backend
        kind = None if device is None else torch.device(device).type
        if kind not in (None, here.type, "cuda"):
            raise ValueError(
                f"The solve is compiled for {here}, so explain() can give the plan for that device "
                f"or for 'cuda', but not for {device!r}. Compile it with x0 on that device."
            )
        if kind != "cuda" or (here.type, backend) == ("cuda", "auto"):  # then that plan runs
            return explain(ready)
        if backend == "eager":  # which has recorded no program
            options = dataclasses.replace(self._task.options, backend="replay", strict=False)
            task = dataclasses.replace(self._task, options=options)
            with warnings.catch_warnings(action="ignore", category=SlowPathWarning):  # see `notes`
                ready = build(*first_call(task, self._x0))
        return explain(ready, for_cuda=True, is_batch=self._task.options.is_batch)
