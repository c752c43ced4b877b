"""From the outcome of the outer loop to a status and a message."""

import math

from .limits import NEVER, Limits
from .options import Options
from .outer_loop import Outcome, Outputs
from .result import Status
from .stalls import PATIENCE
from .stop import limits_of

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
    cost = outputs.cost.item()
    if outcome is Outcome.NONFINITE_START:
        values = f"the cost is {cost:.6g} and the gradient norm is {norm:.3g}"
        if "violation" in outputs.report:
            values += f", with constraints violated by {outputs.report['violation'].item():.3g}"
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
    if "violation" in outputs.report and not outputs.report["is_feasible"]:
        short += f", and constraints violated by {outputs.report['violation'].item():.3g}"
        stall_remedy = "They may be infeasible. Check them, try another x0, or raise max_violation."
    count_limit = "max_iterations" if options.epochs is None else "epochs"
    count_limit = (
        count_limit if outputs.iterations >= limits.max_iterations else "the limit in stop"
    )
    time_limit = "the limit in stop" if options.max_time is None else "max_time"
    go_on = "go on with resume=result."
    return {
        Outcome.RUNNING: f"Running, {short}.",
        Outcome.STOPPED: f"Stopped by {limits.stop}, {short}.",
        Outcome.CALLED_OFF: f"Stopped by the callback, {short}.",
        Outcome.INTERRUPTED: "Interrupted. Go on with resume=result.",
        Outcome.MAX_TIME: f"Out of time, {short}. Raise {time_limit}.",
        Outcome.MAX_ITERATIONS: f"Out of iterations, {short}. Raise {count_limit}, or {go_on}",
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
