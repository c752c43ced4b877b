"""What the Taylor tests share: where they look, and how they word what they find."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from ...helpers.trees import Tree, largest_entry, leaves, map_leaves, scale
from ...manifolds import Manifold
from ...manifolds.real_view import real_view
from ..calls.starting_point import starting_point
from ..check_result import CheckResult
from ..options import Options
from .taylor import Remainder, Samples

_DIRECTIONS = 3  # an error may be nearly orthogonal to one
# For identities such as symmetry. That of float64 allows for data that is float32.
TOLERANCE = {torch.float64: 1e-6, torch.float32: 1e-4}


def point_and_directions(
    M: Manifold, x: Tree | None, v: Tree | None, generator: torch.Generator | None
) -> tuple[Tree, list[Tree]]:
    M = real_view(M)
    if x is not None:
        M._conform(x, "x")  # so that an error has the argument's name
    elif v is not None:
        raise TypeError("v is a tangent vector at x, so pass x too.")
    x = starting_point(M, x, Options(generator=generator))
    if not M.contains(x):
        raise ValueError(f"x is not on {M}. Pass M.project_point(x), or leave x out.")
    # `contains` allows far more than roundoff, and the test would see the difference.
    x = map_leaves(torch.clone, M.project_point(x))
    if v is None:
        return x, [M.random_tangent_vector(x, generator=generator) for _ in range(_DIRECTIONS)]
    given = map_leaves(lambda leaf: leaf.detach().to(leaves(x)[0]), M._conform_tangent(v, "v"))
    v = M.to_tangent_space(x, M.to_tangent_space(x, given))
    if not flat_norm(v) > TOLERANCE[leaves(x)[0].dtype] * flat_norm(given):
        raise ValueError("v must be finite, and have a part tangent at x. Or leave it out.")
    return x, [scale(1 / M.norm(x, v), v)]


def sample(function: Callable[[float], Tensor], x: Tree, magnitude: float) -> Samples:
    eps = torch.finfo(leaves(x)[0].dtype).eps
    return Samples(function, eps, largest_entry(x).item(), magnitude)


def first_failure(check: Callable[[Tree], CheckResult], directions: list[Tree]) -> CheckResult:
    for direction in directions:
        if not (result := check(direction)):
            break
    return result


def verdict(
    remainder: Remainder, name: str, truth: str, derivative: Tensor, remedy: str
) -> CheckResult:
    slope, expected = remainder.slope, remainder.degree + 1
    found = f"slope is {slope:.2f}, where about {expected} or more is right"
    if remainder.is_right:
        found = "model is exact to roundoff near x" if slope == math.inf else found
        return result_of(remainder, f"{name} agrees with {truth}: the {found}.", passed=True)
    if remainder.discrepancy:
        claimed = derivative.item() if len(derivative) == 1 else derivative.norm().item()
        which = "derivative" if remainder.degree == 1 else "second derivative"
        detail = f"its {which} along v, {claimed:.6g}, is off by about {remainder.discrepancy:.2g}"
        # The other parity's term can keep the slope up, though the error is certain.
        detail = detail if slope > expected - 0.5 else f"the {found}; {detail}"
        return result_of(
            remainder, f"{name} disagrees with {truth}: {detail}. {remedy}", passed=False
        )
    message = f"{name} disagrees with {truth}, or there is a kink near x: the {found}."
    return result_of(remainder, f"{message} Try another x. {remedy}", passed=False)


def result_of(remainder: Remainder, message: str, *, passed: bool) -> CheckResult:
    return CheckResult(
        passed=passed,
        slope=remainder.slope,
        expected_slope=remainder.degree + 1,
        message=message,
        steps=remainder.steps,
        errors=remainder.errors,
        fitted=remainder.fitted,
    )


def untested(expected_slope: int, message: str) -> CheckResult:
    none = torch.zeros(0, dtype=torch.float64, device="cpu")
    remainder = Remainder(expected_slope - 1, none, none, slice(0, 0), math.nan, 0.0)
    return result_of(remainder, message, passed=False)


def flat(tree: Tree) -> Tensor:
    """In float64, where the squares of very large and very small costs stay in range."""
    return torch.cat([leaf.detach().reshape(-1) for leaf in leaves(tree)]).cpu().double()


def flat_norm(tree: Tree) -> float:
    return flat(tree).norm().item()
