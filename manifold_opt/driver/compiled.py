"""A solve that is ready to run, and the host's loop around it."""

import dataclasses
import math
import time
from typing import Any

import torch
from torch import Tensor

from ..compiler.backends.interface import MAX_STEPS, Run
from ..helpers.precision import PRECISION
from ..helpers.trees import Tree, leaves
from .arguments import Arguments, describe
from .build import Build, Task, build
from .explanation import Explanation, explain
from .options import Options, count, starting_point
from .outer_loop import Inputs, Limits, Outcome, pack_settings
from .result import History, Result
from .verdict import require_on_manifold, verdict


class CompiledSolve:
    """A solver bound to a problem. `mo.compile` makes one; call it as `solve(x0, *args)`."""

    def __init__(self, task: Task, x0: Tree | None) -> None:
        began = time.perf_counter()
        self._task, self._x0 = task, x0
        self._start = starting_point(task.manifold, x0, task.options)
        self._like = leaves(self._start)[0]
        self._limits = self._limits_of(task.options)
        self._settings = pack_settings(self._limits, task.method, self._like.device)
        require_on_manifold(task.manifold, self._start)
        self._arguments = Arguments(task.options.args)
        self._latest = (
            self._arguments,
            build(task, Inputs(self._start, self._settings), self._arguments),
        )
        self._compile_time = time.perf_counter() - began

    def __call__(
        self,
        x0: Tree | None = None,
        *args: Any,
        max_iterations: int | None = None,
        min_gradient_norm: float | None = None,
        max_time: float | None = None,
    ) -> Result:
        """Solve again. What is left out is as it was given to `mo.compile`.

        So without any `x0`, each call draws a new random start.
        """
        task, options = self._task, self._task.options
        limits, settings = self._limits, self._settings
        if not (max_iterations is min_gradient_norm is max_time is None):
            given: dict[str, Any] = {
                "max_iterations": max_iterations,
                "min_gradient_norm": min_gradient_norm,
                "max_time": max_time,
            }
            options = dataclasses.replace(
                options, **{k: v for k, v in given.items() if v is not None}
            )
            limits = self._limits_of(options)
            settings = pack_settings(limits, task.method, self._like.device)
        start = starting_point(task.manifold, self._x0 if x0 is None else x0, options)
        first = leaves(start)[0]
        if first.dtype != self._like.dtype or first.device != self._like.device:
            raise ValueError(
                f"x0 has {describe(first)}, but the solve was compiled for {describe(self._like)}. "
                "Convert it with .to(), or call mo.compile again."
            )
        arguments = Arguments(args or options.args)
        arguments.require_same_shapes(self._arguments)
        inputs, compile_time = Inputs(start, settings), 0.0
        recorded_for, ready = self._latest
        if not (
            ready.captures
            and arguments.differs_only_in_tensors_from(recorded_for)
            and ready.captures.still_hold(arguments)
        ):
            began = time.perf_counter()
            ready = build(task, inputs, arguments, ready.notes.causes)
            self._latest, compile_time = (arguments, ready), time.perf_counter() - began
        return self._run(ready, inputs, arguments, limits, options.max_time, compile_time)

    def explain(self) -> Explanation:
        """Say how the solve runs: its back end, kernels, memory and calls into torch."""
        return explain(self._latest[1])

    def _run_as_compiled(self) -> Result:
        inputs, max_time = Inputs(self._start, self._settings), self._task.options.max_time
        arguments, ready = self._latest
        return self._run(ready, inputs, arguments, self._limits, max_time, self._compile_time)

    def _limits_of(self, options: Options) -> Limits:
        tolerance = options.min_gradient_norm
        if tolerance is None:
            tolerance = PRECISION[self._like.dtype].min_gradient_norm
        return Limits(count("max_iterations", options.max_iterations, least=0), float(tolerance))

    def _run(
        self,
        ready: Build,
        inputs: Inputs,
        arguments: Arguments,
        limits: Limits,
        max_time: float | None,
        compile_time: float,
    ) -> Result:
        began = time.perf_counter()
        data = ready.captures.inputs(arguments) if ready.captures else []
        run = ready.executable.start([*leaves(inputs.start), inputs.settings, *data])
        try:
            ready.report_step_downs(self._task.options.strict)
            rows = (
                _advance_to_end(run) if max_time is None else _advance_until(run, began + max_time)
            )
            outputs = run.outputs()
        finally:
            run.close()
        outcome = Outcome(outputs.outcome.item())
        if outcome is Outcome.OFF_MANIFOLD:
            require_on_manifold(self._task.manifold, inputs.start)
        status, message = verdict(outcome, outputs, limits.min_gradient_norm)
        return Result(
            point=outputs.point,
            cost=outputs.cost,
            gradient_norm=outputs.gradient_norm,
            iterations=outputs.iterations,
            status=status,
            message=message,
            history=History(rows[0] if len(rows) == 1 else torch.cat(rows)),
            evaluations=outputs.evaluations,
            backend=ready.executable.name,
            time=time.perf_counter() - began,
            compile_time=compile_time,
        )


def _advance_to_end(run: Run) -> list[Tensor]:
    rows = [run.advance(MAX_STEPS)]
    while run.running():
        rows.append(run.advance(MAX_STEPS))
    return rows


def _advance_until(run: Run, deadline: float) -> list[Tensor]:
    """Each advance is sized to a tenth of the time left, since later steps may be slower."""
    rows, steps = [run.advance(0)], 1
    while run.running() and (began := time.perf_counter()) < deadline:
        rows.append(run.advance(steps))
        now = time.perf_counter()
        affordable = 0.1 * (deadline - now) * len(rows[-1]) / max(now - began, 1e-9)
        steps = math.ceil(max(1, min(affordable, 2 * steps, MAX_STEPS)))
    return rows
