"""Plain calls and compiled solves: getting ready, running, and looking twice at the result."""

import contextlib
import dataclasses
import time
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy
import torch
from torch import Tensor

from ..helpers.precision import PRECISION
from ..helpers.trees import Tree, leaves
from ..problem.bound import bound_to
from ..problem.numpy_functions import taking_tensors, to_numpy
from .arguments import Arguments, describe
from .blame import name_mismatched_tensors
from .build import build, live_oracle
from .concessions import Concessions
from .explanation import Explanation, explain
from .options import Options, count, starting_point
from .outer_loop import Inputs, Limits, pack_settings
from .ready import Ready
from .result import Result, Status
from .running import run_to_end
from .second_look import second_look
from .shortcuts import build_or_reuse
from .task import Task
from .verdict import OffManifold, require_on_manifold


class _Call(NamedTuple):
    inputs: Inputs
    arguments: Arguments
    options: Options
    limits: Limits
    gives_numpy: bool


def solve_once(task: Task, x0: Tree | None) -> Result:
    began = time.perf_counter()
    task, call = _first_call(task, x0)
    with _Explaining(call):
        ready = build_or_reuse(task, call.inputs, call.arguments)
        return _solve(task, call, ready, time.perf_counter() - began, is_plain_call=True)[0]


class CompiledSolve:
    """A solver bound to a problem. `mo.compile` makes one; call it as `solve(x0, *args)`."""

    def __init__(self, task: Task, x0: Tree | None) -> None:
        self._task, first = _first_call(task, x0)
        self._x0, self._first, self._like = x0, first, leaves(first.inputs.start)[0]
        with _Explaining(first):
            self._latest = first.arguments, build(self._task, first.inputs, first.arguments)

    def __call__(
        self,
        x0: Tree | None = None,
        *new_args: Any,
        args: Sequence[Any] | None = None,
        max_iterations: int | None = None,
        min_gradient_norm: float | None = None,
        max_time: float | None = None,
    ) -> Result:
        """Solve again. What is left out is as it was given to `mo.compile`.

        So without any `x0`, each call draws a new random start.
        """
        task, first, like = self._task, self._first, self._like
        options, limits, settings = first.options, first.limits, first.inputs.settings
        if not (max_iterations is min_gradient_norm is max_time is None):
            names = "max_iterations", "min_gradient_norm", "max_time"
            given = zip(names, (max_iterations, min_gradient_norm, max_time), strict=True)
            changes: dict[str, Any] = {name: value for name, value in given if value is not None}
            options = dataclasses.replace(options, **changes)
            limits = _limits(options, like)
            settings = pack_settings(limits, task.method, like.device)
        x0 = self._x0 if x0 is None else x0
        start = starting_point(task.manifold, x0, options, like)
        part = leaves(start)[0]
        if part.dtype != like.dtype or part.device != like.device:
            raise ValueError(
                f"x0 has {describe(part)}, but the solve was compiled for {describe(like)}. "
                "Convert it with .to(), or call mo.compile again."
            )
        if args is not None:
            if new_args:
                raise TypeError("Pass the arguments after x0 or as args=, but not both.")
            new_args = tuple(dataclasses.replace(options, args=args).args)
        arguments = Arguments(new_args or options.args)
        arguments.require_same_shapes(first.arguments)
        call = _Call(Inputs(start, settings), arguments, options, limits, _is_numpy(x0))
        (recorded_for, ready), compile_time = self._latest, 0.0
        with _Explaining(call):
            if ready.captures and not (
                arguments.differs_only_in_tensors_from(recorded_for)
                and ready.captures.still_hold(arguments)
            ):
                began = time.perf_counter()
                ready = build(task, call.inputs, arguments, said=[*ready.said, *ready.notes])
                compile_time = time.perf_counter() - began
            result, ready = _solve(task, call, ready, compile_time, is_plain_call=False)
        if ready is not self._latest[1]:
            self._latest = arguments, ready
        return result

    def explain(self) -> Explanation:
        """Say how the solve runs: its back end, kernels, memory and calls into torch."""
        return explain(self._latest[1])


def _first_call(task: Task, x0: Tree | None) -> tuple[Task, _Call]:
    options, functions, is_numpy = task.options, task.functions, _is_numpy(x0)
    if is_numpy and (functions.grad is not None or functions.riemannian_gradient is not None):
        task = dataclasses.replace(task, functions=taking_tensors(functions), takes_numpy=True)
    start = starting_point(task.manifold, x0, options)
    like = leaves(start)[0]
    limits = _limits(options, like)
    inputs = Inputs(start, pack_settings(limits, task.method, like.device))
    return task, _Call(inputs, Arguments(options.args), options, limits, is_numpy)


def _is_numpy(x0: Tree | None) -> bool:
    return not isinstance(x0, Tensor) and isinstance(next(iter(leaves(x0)), None), numpy.ndarray)


def _limits(options: Options, like: Tensor) -> Limits:
    tolerance = options.min_gradient_norm
    if tolerance is None:
        tolerance = PRECISION[like.dtype].min_gradient_norm
    return Limits(count("max_iterations", options.max_iterations, least=0), float(tolerance))


def _solve(
    task: Task, call: _Call, ready: Ready, compile_time: float, *, is_plain_call: bool
) -> tuple[Result, Ready]:
    """Each concession can be made only once, so this ends."""
    while True:
        result = _run(task, call, ready)
        is_doubtful = result.status is Status.STALLED or ready.runs_python or ready.doubts_gradient
        if not (task.options.check and (is_plain_call or is_doubtful)):
            break
        try:
            live = live_oracle(task, call.arguments, ready.concessions)
            with bound_to(live, call.inputs.start), ready.undoing_writes:
                tolerance = call.limits.min_gradient_norm
                outcome = second_look(
                    task, ready, live, result, tolerance, is_plain_call=is_plain_call
                )
            if not isinstance(outcome, Concessions):
                result = outcome
                break
            began = time.perf_counter()
            ready = build(task, call.inputs, call.arguments, outcome, [*ready.said, *ready.notes])
            compile_time += time.perf_counter() - began
        except BaseException as error:
            unchecked = "Interrupted before the result could be checked."
            stopped = dataclasses.replace(result, status=Status.STOPPED, message=unchecked)
            vars(error).setdefault("result", stopped)
            raise
    if compile_time or call.gives_numpy:
        point = to_numpy(result.point) if call.gives_numpy else result.point
        result = dataclasses.replace(result, point=point, compile_time=compile_time)
    return result, ready


def _run(task: Task, call: _Call, ready: Ready) -> Result:
    began, (start, settings) = time.perf_counter(), call.inputs
    data = ready.captures.inputs(call.arguments) if ready.captures else []
    with contextlib.ExitStack() as stack:
        if ready.runs_python:
            stack.enter_context(
                bound_to(live_oracle(task, call.arguments, ready.concessions), start)
            )
        if ready.compiled is None:  # its first evaluation would come before the program's own test
            require_on_manifold(task.manifold, start)
        run = ready.executable.start([*leaves(start), settings, *data])
        stack.callback(run.close)
        ready.report_step_downs(task.options.strict)
        tolerance, max_time = call.limits.min_gradient_norm, call.options.max_time
        try:
            return run_to_end(
                run, ready.executable.name, tolerance, max_time, began, task.after_accepted_step
            )
        except OffManifold:
            require_on_manifold(task.manifold, start, is_off=True)
            raise


class _Explaining:
    """Lets exceptions pass as themselves, with what they lack added."""

    def __init__(self, call: _Call) -> None:
        self._call = call

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if isinstance(error, RuntimeError):
            name_mismatched_tensors(error, leaves(self._call.inputs.start)[0])
        if isinstance(error, TypeError) and "positional argument" in str(error):
            error.add_note(
                "A solver calls cost(x, *args), grad(x, *args) and hess(x, v, *args). The parts of "
                "a Product's point arrive together, in x."
            )
        if isinstance(error, TypeError) and self._call.gives_numpy:
            error.add_note("Unless grad is given too, the cost is handed tensors, for autodiff.")
        if isinstance(error, torch.linalg.LinAlgError):  # type: ignore[attr-defined]
            error.add_note(
                "If this is at a trial point, use the function's _ex form, and make the cost NaN "
                "where its info is not 0. The solver then steps back."
            )
        if isinstance(error, KeyboardInterrupt):
            vars(error).setdefault("result", None)
        if isinstance(result := getattr(error, "result", None), Result) and self._call.gives_numpy:
            vars(error)["result"] = dataclasses.replace(result, point=to_numpy(result.point))
