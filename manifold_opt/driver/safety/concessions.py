"""What a solve gives up in order to be right, and how it says so."""

from dataclasses import dataclass

from ...compiler import Objection
from ...helpers.frames import Line
from ...problem.functions import PRECONDITION, SCHEDULE

NUMPY = Objection(
    "is written for NumPy",
    "For a compiled solve, write the cost in torch and leave out grad.",
    None,
)
UNFAITHFUL = Objection(
    "gives other values than its recording does",
    "Look for state that it keeps between calls or between the steps of a scan, or for values "
    "that pass through NumPy.",
    None,
)
OUTSIDE_AUTOGRAD = (
    "depends on x outside autograd",
    "Use torch's functions on x throughout, with no detach, .data or no_grad, or pass grad.",
)
_SUBJECTS = {PRECONDITION: "The preconditioner", SCHEDULE: "The schedule"}


@dataclass(frozen=True)
class Concessions:
    in_python: bool = False  # the recording of the functions is not to be trusted
    differenced_gradient: bool = False
    differenced_hessian: str | None = None  # what is wrong with the exact one


def slow_paths(
    concessions: Concessions, objections: dict[str, Objection], suspect: Line | None, inputs: str
) -> list[tuple[str, str]]:
    """Causes and consequences. `suspect` is where autograd's graph was first cut.

    `inputs` names what differs from step to step.
    """
    paths: list[tuple[str, str]] = []
    for name, objection in objections.items():
        subject = _SUBJECTS.get(name, "Your function")
        if not any(objection.remedy in cause for cause, _ in paths):
            deed = objection.deed.replace(
                "on x", f"on {'the step' if name == SCHEDULE else inputs}"
            )
            cause = f"{subject} {deed}{at(objection.line)}, so it cannot be compiled."
            paths.append((f"{cause} {objection.remedy}", "it runs in Python on each step"))
    if concessions.differenced_gradient:
        paths.append(("", "the gradient is taken by differences, at two evaluations per entry"))
    if fault := concessions.differenced_hessian:
        cause = f"The Hessian {fault}.{f' Look{at(suspect)}.' if suspect else ''}"
        remedy = "Pass a right one as hess=, or hess='differences'."
        paths.append((f"{cause} {remedy}", "the solver takes differences of the gradient"))
    return paths


def at(line: Line | None) -> str:
    return f" at {line}" if line else ""
