"""`OptimizerResult`, which `run` returns, and pymanopt's wording of why a solve ended."""

from dataclasses import dataclass
from typing import Any

from ..driver.result import Result, Status


@dataclass
class OptimizerResult:
    """pymanopt's fields, and then two of our own."""

    point: Any
    """The last accepted iterate, as NumPy arrays."""
    cost: float
    """At `point`."""
    iterations: int
    """Outer steps."""
    stopping_criterion: str
    """Why the run ended, as a sentence."""
    time: float
    """Seconds, compiling included."""
    cost_evaluations: int
    """Every trial of a line search counts."""
    step_size: float
    """The length of the last step."""
    gradient_norm: float | None
    """At `point`, or None for an optimizer without derivatives."""
    log: dict[str, Any]
    """The optimizer's settings and, with `log_verbosity`, its steps."""
    status: Status
    """Why the run ended."""
    backend: str
    """The back end that ran."""


def stopping_criterion(result: Result, is_out_of_evaluations: bool, seconds: float) -> str:
    """Why the solve ended, in the phrases that scripts for pymanopt look for."""
    limit = {
        Status.CONVERGED: None if result.gradient_norm.isnan() else "min grad norm",
        Status.STOPPED: "min step_size",
        Status.MAX_TIME: "max time",
        Status.MAX_ITERATIONS: "max cost evals" if is_out_of_evaluations else "max iterations",
    }.get(result.status)
    if limit is None:
        return f"Terminated - {result.message}"
    iterations = int(result.iterations)
    return f"Terminated - {limit} reached after {iterations} iterations, {seconds:.2f} seconds."
