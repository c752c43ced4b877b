"""The test that users run on their own retractions."""

import dataclasses

import torch
from torch import Tensor

from ...helpers.matmul_precision import in_full_precision
from ...helpers.trees import Tree, add_scaled, leaves, scale
from ...manifolds import Manifold
from ...manifolds.foreign import as_manifold
from ...manifolds.real_view import real_view
from ..check_result import CheckResult
from .procedure import (
    TOLERANCE,
    first_failure,
    flat,
    flat_norm,
    point_and_directions,
    result_of,
    sample,
    untested,
    verdict,
)


@in_full_precision
def check_retraction(
    M: Manifold,
    x: Tree | None = None,
    v: Tree | None = None,
    *,
    generator: torch.Generator | None = None,
) -> CheckResult:
    """Test that `M.retraction(x, t·v)` stays on `M`, and parts from x + t·v as t squared.

    On an embedded manifold the message also says whether the retraction is of second order.
    """
    M = as_manifold(M)
    point, directions = point_and_directions(M, x, v, generator)
    return first_failure(
        lambda direction: _check_retraction(real_view(M), point, direction), directions
    )


def _check_retraction(M: Manifold, x: Tree, v: Tree) -> CheckResult:
    def retracted(t: float) -> Tree:
        return M.retraction(x, scale(t, v))

    def entries(t: float) -> Tensor:
        return flat(retracted(t) if M._is_embedded else M.inverse_retraction(x, retracted(t)))

    name, size = "The retraction", flat_norm(x)
    at_rest = entries(0) - flat(x) if M._is_embedded else entries(0)
    if not at_rest.norm() <= TOLERANCE[leaves(x)[0].dtype] * size:
        return untested(2, f"{name} moves x when the step is 0. If it uses QR, fix the signs.")
    samples = sample(entries, x, size)
    if not samples.is_usable:
        return untested(2, f"{name} raises or is not finite for short steps. Look for 0/0.")
    velocity = flat(v)
    remainder = samples.remainder(velocity)
    for step in (0.01, 0.1, 1):
        if not M.contains(retracted(step)):
            fault = f"leaves {M} on a step of length {step}. End it with project_point."
            return result_of(remainder, f"{name} {fault}", passed=False)
    remedy = "Its derivative at 0 must be the identity, as that of project_point(x + v) is."
    result = verdict(remainder, name, "x + t·v", velocity, remedy)
    if not (result and M._is_embedded):
        return result
    # Second order means no acceleration along the manifold.
    along = sample(
        lambda t: flat(M.projection(x, add_scaled(retracted(t), -1, x))), x, size
    ).remainder(velocity, torch.zeros_like(velocity))
    order = "second" if along.is_right else "first"
    return dataclasses.replace(result, message=f"{result.message} It is of {order} order.")
