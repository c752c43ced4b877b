"""From the outcome of the outer loop to a status and a message."""

from ..helpers.trees import Tree, leaves
from ..manifolds import Manifold
from .outer_loop import PATIENCE, Outcome, Outputs
from .result import Status

WRONG_GRADIENT = (
    "{} disagrees with differences of the cost, and is the likely cause if the solve stalls or "
    "ends at the wrong point. mo.check_gradient shows the error."
)


class OffManifold(Exception):
    """The program's own test has found the start off the manifold."""


def require_on_manifold(manifold: Manifold, start: Tree, *, is_off: bool = False) -> None:
    if not all(leaf.isfinite().all() for leaf in leaves(start)):
        raise ValueError("x0 has entries that are NaN or infinite. Pass a finite start.") from None
    if is_off or not manifold.contains(start):
        raise ValueError(
            f"x0 is not on {manifold}. Pass M.project_point(x0), the nearest point that is, "
            "or leave x0 out for a random start."
        ) from None


def verdict(outcome: Outcome, outputs: Outputs, tolerance: float) -> tuple[Status, str]:
    if outcome is Outcome.OFF_MANIFOLD:
        raise OffManifold
    norm = outputs.gradient_norm.item()
    if outcome is Outcome.CONVERGED:
        return (
            Status.CONVERGED,
            f"Converged: the gradient norm {norm:.3g} is within {tolerance:.3g}.",
        )
    cost = outputs.cost.item()
    short = f"with gradient norm {norm:.3g} above {tolerance:.3g}"
    return {
        Outcome.RUNNING: (Status.MAX_TIME, f"Out of time, {short}. Raise max_time."),
        Outcome.MAX_ITERATIONS: (
            Status.MAX_ITERATIONS,
            f"Out of iterations, {short}. Raise max_iterations, or go on from result.point.",
        ),
        Outcome.STALLED: (
            Status.STALLED,
            f"Stalled: {PATIENCE} steps made no progress, {short}. If that is as small as "
            f"{outputs.cost.dtype} allows, raise min_gradient_norm. If not, check that the cost is "
            "smooth here, and that any hand-written derivatives are right.",
        ),
        Outcome.NONFINITE_START: (
            Status.NONFINITE,
            f"At x0 the cost is {cost:.6g} and the gradient norm is {norm:.3g}, and both must be "
            "finite. Start elsewhere, or look for a log, a root or a division at 0.",
        ),
        Outcome.UNBOUNDED: (
            Status.NONFINITE,
            f"The cost looks unbounded below: it fell to {cost:.3g}, and the next steps would "
            "overflow. Check its sign, or add a term or a constraint that bounds it.",
        ),
    }[outcome]
