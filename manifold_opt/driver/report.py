"""What the user is told of how a solve has ended.

The outcome of the outer loop goes in, and a status and a message come out, which run.py puts into
the result. An exception gets notes on what to do about it.
"""

import math
import re
import traceback
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any, TypeAlias

import torch
from torch import Tensor

from ..helpers.frames import is_users
from ..method.outer_loop import NEVER, PATIENCE, Limits, Outcome, Outputs
from ..method.stop import limits_of
from .options import Options
from .result import Status

Verdict: TypeAlias = tuple[Any, str, Callable[[int], str] | None]
"""A result's status and message, and in a batch the message of each instance."""

_ABOUT_TYPES = re.compile("dtype|scalar type|device|Double|Float|double|float")
_DEPTH = 3
GO_ON = ", which counts from the first start, and go on with resume=result."

STATUS = {
    Outcome.RUNNING: Status.RUNNING,
    Outcome.OFF_MANIFOLD: Status.NONFINITE,  # a finite start raises
    Outcome.NONFINITE_START: Status.NONFINITE,
    Outcome.CONVERGED: Status.CONVERGED,
    Outcome.SOLVED: Status.CONVERGED,
    Outcome.UNBOUNDED: Status.NONFINITE,
    Outcome.STOPPED: Status.STOPPED,
    Outcome.STALLED: Status.STALLED,
    Outcome.MAX_ITERATIONS: Status.MAX_ITERATIONS,
    Outcome.MAX_TIME: Status.MAX_TIME,
    Outcome.CALLED_OFF: Status.STOPPED,
    Outcome.INTERRUPTED: Status.STOPPED,
}


def convergence(norm: float, tolerance: float) -> str:
    return f"Converged: the gradient norm {norm:.3g} is within {tolerance:.3g}."


def message(outcome: Outcome, outputs: Outputs, limits: Limits, options: Options) -> str:
    norm, tolerance = outputs.gradient_norm.item(), limits.min_gradient_norm
    if limits.stop is not None:
        tolerance = max([tolerance, *limits_of(limits.stop, "gradient_norm")])
    if outcome is Outcome.CONVERGED:
        return convergence(norm, tolerance)
    if outcome is Outcome.SOLVED:
        return "Converged: steps have fallen to step_tolerance or to roundoff."
    if outcome is Outcome.OFF_MANIFOLD:
        return "x0 has entries that are NaN or infinite. Pass a finite start."
    cost, violation = outputs.cost.item(), float(outputs.constraints.get("violation", 0))
    violated = f"constraints violated by {violation:.3g}"
    if outcome is Outcome.NONFINITE_START:
        values = f"the cost is {cost:.6g} and the gradient norm is {norm:.3g}"
        if outputs.constraints:
            values += f", with {violated}"
        remedy = "Start elsewhere, or look for a log, a root or a division at 0."
        return f"At x0 {values}, where finite values are needed. {remedy}"
    if outcome is Outcome.UNBOUNDED:
        return _overflow(cost)
    short = f"at cost {cost:.6g}" if math.isnan(norm) else f"with gradient norm {norm:.3g}"
    short += f" above {tolerance:.3g}" * (norm > tolerance > 0)
    short += " on the last minibatch" * (tolerance == NEVER)
    stall_remedy = (
        f"If that is as small as {outputs.cost.dtype} allows, raise min_gradient_norm. If not, "
        "check that the cost is smooth here, and that any hand-written derivatives are right."
    )
    if math.isnan(norm):
        stall_remedy = "The search has converged, but stop does not hold."
    if outputs.constraints and not outputs.constraints["is_feasible"]:
        short += f", and {violated}"
        stall_remedy = "They may be infeasible. Check them, try another x0, or raise max_violation."
    count_limit = "max_iterations" if options.epochs is None else "epochs"
    if outputs.iterations < limits.max_iterations:
        count_limit = "the limit in stop"
    time_limit = "the limit in stop" if options.max_time is None else "max_time"
    return {
        Outcome.RUNNING: f"Running, {short}.",
        Outcome.STOPPED: f"Stopped by {limits.stop}, {short}.",
        Outcome.CALLED_OFF: f"Stopped by the callback, {short}.",
        Outcome.INTERRUPTED: "Interrupted. Go on with resume=result.",
        Outcome.MAX_TIME: f"Out of time, {short}. Raise {time_limit}.",
        Outcome.MAX_ITERATIONS: f"Out of iterations, {short}. Raise {count_limit}{GO_ON}",
        Outcome.STALLED: f"Stalled: {PATIENCE} steps made no progress, {short}. {stall_remedy}",
    }[outcome]


def _overflow(cost: float) -> str:
    if cost > 0:
        return (
            f"The steps diverge: the cost is {cost:.3g}, and the next ones would overflow. "
            "Lower learning_rate if the solver has one, or scale the cost down."
        )
    return (
        f"The cost looks unbounded below: it fell to {cost:.3g}, and the next steps would "
        "overflow. Check its sign, or add a term or a constraint that bounds it."
    )


def add_notes(error: BaseException, like: Tensor, *, gives_numpy: bool) -> None:
    if isinstance(error, RuntimeError):
        _name_mismatched_tensors(error, like)
    if isinstance(error, TypeError) and "positional argument" in str(error):
        error.add_note(
            "A solver calls cost(x, *args), grad(x, *args) and hess(x, v, *args). The parts of "
            "a Product's point arrive together, in x."
        )
    if isinstance(error, TypeError) and gives_numpy:
        error.add_note("Unless grad is given too, the cost is handed tensors, for autodiff.")
    if isinstance(error, torch.linalg.LinAlgError):  # type: ignore[attr-defined]
        error.add_note(
            "If this is at a trial point, use the function's _ex form, and make the cost NaN "
            "where its info is not 0. The solver then steps back."
        )


def _name_mismatched_tensors(error: RuntimeError, like: Tensor) -> None:
    """torch says that dtypes or devices differ, but not whose."""
    if not (error.args and isinstance(error.args[0], str) and _ABOUT_TYPES.search(error.args[0])):
        return
    for frame, _ in traceback.walk_tb(error.__traceback__):
        if not is_users(frame):
            continue
        for name, tensor in _tensors_in(frame):
            other_dtype = tensor.is_floating_point() and tensor.dtype != like.dtype
            if tensor.ndim and (other_dtype or tensor.device != like.device):
                error.args = (
                    f"{error.args[0]}\nx0 is {like.dtype} on {like.device}, but {name} in "
                    f"{frame.f_code.co_name} is {tensor.dtype} on {tensor.device}. Convert one of "
                    "them with .to(), or without x0 pass dtype= and device=.",
                    *error.args[1:],
                )
                return


def _tensors_in(frame: FrameType) -> Iterator[tuple[str, Tensor]]:
    used = {
        name: frame.f_globals[name] for name in frame.f_code.co_names if name in frame.f_globals
    }
    for name, value in (used | frame.f_locals).items():
        yield from _tensors_under(name, value, _DEPTH)


def _tensors_under(name: str, value: Any, depth: int) -> Iterator[tuple[str, Tensor]]:
    if isinstance(value, Tensor):
        yield name, value
    elif isinstance(value, torch.nn.Module):
        yield from value.state_dict(prefix=f"{name}.").items()
    elif depth and isinstance(value, (dict, list, tuple)):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _tensors_under(f"{name}[{key!r}]", item, depth - 1)
    elif depth and not (callable(value) or isinstance(value, type(torch))):
        for key, item in getattr(value, "__dict__", {}).items():
            yield from _tensors_under(f"{name}.{key}", item, depth - 1)
