"""What a run returns."""

from dataclasses import dataclass
from typing import Any

from ..driver.result import Result, Status


@dataclass
class OptimizerResult:
    """pymanopt's fields, and then two of our own."""

    point: Any
    cost: float
    iterations: int
    stopping_criterion: str
    time: float
    cost_evaluations: int
    step_size: float
    gradient_norm: float | None
    log: dict[str, Any]
    status: Status
    backend: str


def stopping_criterion(result: Result, is_out_of_evaluations: bool, seconds: float) -> str:
    """With the phrases that scripts for pymanopt look for."""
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
