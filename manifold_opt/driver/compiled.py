"""Plain calls and compiled solves."""

import dataclasses
import time
from collections.abc import Sequence
from typing import Any

import torch

from ..helpers.trees import Tree, leaves
from .arguments import Arguments, describe
from .blame import Explaining
from .build import build
from .call import Call, first_call, is_numpy
from .explanation import Explanation, explain
from .limits import Limits
from .outer_loop import Inputs
from .result import Result
from .settings import pack
from .shortcuts import build_or_reuse
from .solving import solve
from .start import starting_point
from .task import Task


def solve_once(task: Task, x0: Tree | None) -> Result:
    began = time.perf_counter()
    task, call = first_call(task, x0)
    with Explaining(call):
        ready = build_or_reuse(task, call)
        return solve(task, call, ready, time.perf_counter() - began, is_plain_call=True)[0]


class CompiledSolve:
    """A solver bound to a problem. `mo.compile` makes one; call it as `solve(x0, *args)`."""

    def __init__(self, task: Task, x0: Tree | None) -> None:
        self._task, first = first_call(task, x0)
        self._x0, self._first, self._like = x0, first._replace(later_batches=None), first.like
        with Explaining(first):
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
    ) -> Result:
        """Solve again. What is left out is as it was given to `mo.compile`.

        So without any `x0`, each call draws a new random start.
        """
        given = {
            "max_iterations": max_iterations,
            "min_gradient_norm": min_gradient_norm,
            "max_time": max_time,
            "generator": generator,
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
            if not ready.suits(call.arguments, recorded_for):
                began = time.perf_counter()
                ready = build(self._task, call, said=[*ready.said, *ready.notes])
                compile_time = time.perf_counter() - began
            result, ready = solve(self._task, call, ready, compile_time, is_plain_call=False)
        if ready is not self._latest[1]:
            self._latest = call.arguments, ready
        return result

    def _call(self, x0: Tree | None, args: tuple[Any, ...], changes: dict[str, Any]) -> Call:
        task, first, like = self._task, self._first, self._like
        options, limits, settings = first.options, first.limits, first.inputs.settings
        if args and options.data is not None:
            changes["args"] = args
        if changes:
            options = dataclasses.replace(options, **changes)
        start = starting_point(task.manifold, x0, options, like)
        if changes or task.is_random:
            limits = Limits.of(task, options, like.dtype)
            settings = pack((limits, task.method), like)
        part = leaves(start)[0]
        if part.dtype != like.dtype or part.device != like.device:
            raise ValueError(
                f"x0 has {describe(part)}, but the solve was compiled for {describe(like)}. "
                "Convert it with .to(), or call mo.compile again."
            )
        arguments = Arguments(args or options.args)
        if options.data is None:
            arguments.require_same_shapes(first.arguments)
        call = Call(Inputs(start, settings), arguments, options, limits, is_numpy(x0))
        return call.at_first_batch()

    def explain(self) -> Explanation:
        """Say how the solve runs: its back end, kernels, memory and calls into torch."""
        return explain(self._latest[1])
