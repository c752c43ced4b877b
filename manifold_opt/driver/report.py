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
from ..helpers.trees import leaves
from ..method.outer_loop import ON_MINIBATCHES, ON_RANDOM_COST, Limits, Outcome, Outputs
from ..method.stop import limits_of
from .options import Options
from .result import Status

Verdict: TypeAlias = tuple[Any, str, Callable[[int], str] | None]
"""A result's status and message, and in a batch the message of each instance."""

_ABOUT_TYPES = re.compile("dtype|scalar type|device|Double|Float|double|float")
_DEPTH = 3
TWO_COMPONENTS = (
    " Square orthogonal matrices form two components, by the sign of the determinant, and a solve "
    "stays in that of x0. Try the other too, by negating one column of x0."
)
_AT_THE_BOUNDARY = "Start further from the manifold's boundary, or use mo.trust_regions."
_UNDERFLOW = ", since its square underflows"
_OF_SAMPLE = {ON_MINIBATCHES: " on the last minibatch", ON_RANDOM_COST: " for the last random draw"}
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


def message(
    outcome: Outcome, outputs: Outputs, limits: Limits, options: Options, has_components: bool
) -> str:
    is_one_of_two = has_components and STATUS[outcome] is Status.CONVERGED
    return _reason(outcome, outputs, limits, options) + TWO_COMPONENTS * is_one_of_two


def _reason(outcome: Outcome, outputs: Outputs, limits: Limits, options: Options) -> str:
    norm, tolerance = outputs.gradient_norm.item(), limits.min_gradient_norm
    if limits.stop is not None:
        tolerance = max([tolerance, *limits_of(limits.stop, "gradient_norm")])
    usual, is_default = tolerance, outputs.scale and limits.uses_own_test and tolerance >= 0
    if is_default and (outcome is Outcome.CONVERGED or norm <= usual):
        tolerance = outputs.scale[0].item()
    if outcome is Outcome.CONVERGED:
        verdict = convergence(norm, tolerance)
        if norm > usual * (1 + 1e-6):  # which float32 has rounded
            verdict = f"Converged: the gradient norm {norm:.3g} is as small as roundoff allows."
        is_flat = limits.uses_own_test and norm == usual == 0  # as least squares may find x0
        return verdict + _caveat(outputs, norm) if outputs.scale or is_flat else verdict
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
        square = [x for x in leaves(outputs.point) if x.ndim > 1 and x.shape[-1] == x.shape[-2] > 1]
        if any(x.allclose(x.mT) and torch.linalg.eigvalsh(x).min() > 0 for x in square):
            remedy = (
                "The cause may be the data: dist and log are not finite at a singular matrix, such "
                "as a covariance of too few samples. Test the data with M.contains, and add a "
                f"small multiple of the identity. If the data pass, {remedy.lower()}"
            )
        return f"At x0 {values}, where finite values are needed. {remedy}"
    if outcome is Outcome.UNBOUNDED:
        return _overflow(cost)
    short = f"at cost {cost:.6g}" if math.isnan(norm) else f"with gradient norm {norm:.3g}"
    short += f" above {tolerance:.3g}" * (norm > tolerance > 0)
    short += _OF_SAMPLE.get(usual, "")
    stall_remedy = (
        f"If that is as small as {outputs.cost.dtype} allows, raise min_gradient_norm. If not, "
        "check that the cost is smooth here, and that any hand-written derivatives are right."
    )
    if math.isnan(norm):
        stall_remedy = "The search has converged, but stop does not hold."
    if is_default and tolerance < 0:
        stall_remedy = _AT_THE_BOUNDARY
        short += ", which hides a slope away from the boundary" if norm else _UNDERFLOW
    if outputs.curvature and outputs.curvature.is_saddle:
        short += ", at a saddle or a maximum"
        stall_remedy = "The cost does not fall as its Hessian says. See mo.check_hessian."
    if outputs.constraints and not outputs.constraints["is_feasible"]:
        short += f", and {violated}"
        stall_remedy = "They may be infeasible. Check them, try another x0, or raise max_violation."
    count_limit = "max_iterations" if options.epochs is None else "epochs"
    if outputs.iterations < limits.max_iterations:
        count_limit = "the limit in stop"
    time_limit = "the limit in stop" if options.max_time is None else "max_time"
    stalled = f"Stalled: {limits.patience} steps made no progress"
    return {
        Outcome.RUNNING: f"Running, {short}.",
        Outcome.STOPPED: f"Stopped by {limits.stop}, {short}.",
        Outcome.CALLED_OFF: f"Stopped by the callback, {short}.",
        Outcome.INTERRUPTED: "Interrupted. Go on with resume=result.",
        Outcome.MAX_TIME: f"Out of time, {short}. Raise {time_limit}.",
        Outcome.STALLED: f"{stalled}, {short}. {stall_remedy}",
        Outcome.MAX_ITERATIONS: f"Out of iterations, {short}. Raise {count_limit}{GO_ON}",
    }[outcome]


def _caveat(outputs: Outputs, norm: float) -> str:
    """Why a point whose gradient is small may still be no minimiser."""
    if not (outputs.iterations.item() or outputs.curvature):  # else its Hessian has been examined
        return (
            " x0 was already a critical point, which may be a saddle or a maximum. If it is not a "
            "known solution, move it a little."
        )
    if outputs.scale and norm > outputs.scale[1].item():  # so a Newton step would be longer than 1
        return (
            " But the cost is so flat here that x may be running off, towards a minimum that is "
            "far away or does not exist."
        )
    return ""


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
