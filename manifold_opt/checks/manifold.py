"""`check_manifold`: the identities that every manifold must meet, as a test for users' own.

A manifold goes in, and a `ManifoldReport` names each identity that fails.
"""

import inspect
import math
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..helpers.matmul_precision import in_full_precision
from ..helpers.trees import Tree, add_scaled, from_vector, leaves, map_leaves, scale, to_vector
from ..manifolds import Manifold
from ..manifolds.foreign import as_manifold
from ..manifolds.internal import second_order_step
from ..manifolds.real_view import RealView, real_view
from ..problem import Problem
from ..problem.differences import central_difference
from ..problem.functions import Function, Functions, Hessian, as_solvers_call
from ..problem.live import LiveOracle

_MAX_ENTRIES = 2000
_MAX_BASIS_ENTRIES = 500  # the generic basis costs their cube
_BASIS_TOLERANCE = 1e-6  # it loses as many digits as the metric's condition number has
_STEP = 1e-4
_WALK = 120  # steps
_SHORT = 0.02  # of a geodesic, which on some manifolds soon ends, or stops being shortest


@dataclass(frozen=True)
class ManifoldReport:
    """The outcome of `check_manifold`. It is true if nothing failed. Print it for a summary."""

    failures: dict[str, str]
    """What is wrong, by the name of the test."""
    skipped: dict[str, str]
    """Why a test does not apply."""

    @property
    def passed(self) -> bool:
        """Whether no test failed."""
        return not self.failures

    def __bool__(self) -> bool:
        return self.passed

    def __str__(self) -> str:
        lines = [f"  {name}: {fault}" for name, fault in self.failures.items()]
        lines += [f"  {name}: skipped. {reason}" for name, reason in self.skipped.items()]
        return "\n".join(["Passed." if self.passed else "Failed.", *lines])


@in_full_precision
def check_manifold(
    M: Manifold, cost: Function | None = None, *, generator: torch.Generator | None = None
) -> ManifoldReport:
    """Test that the methods of `M` fit together, at random points, in float64 and float32.

    Derivatives are tested on a smooth `cost(x)`. Pass one if many tensors stand for one point, as
    on a Grassmann manifold, so that it can be one that does not tell them apart.
    """
    M, failures, skipped = as_manifold(M), {}, {}
    for name, test in _TESTS.items():
        dtype = torch.float32 if test is _float32 else torch.float64
        try:
            with torch.inference_mode(False):
                test(_Sample(M, cost, dtype, generator))
        except NotImplementedError as reason:
            skipped[name] = str(reason)
        except _Fault as fault:
            failures[name] = str(fault)
        except Exception as error:
            failures[name] = f"{_culprit(error)} raised {type(error).__name__}: {error}"
    return ManifoldReport(failures, skipped)


def _culprit(error: Exception) -> str:
    """The innermost public method of a manifold that was running, and its arguments."""
    calls = []
    for frame, _ in traceback.walk_tb(error.__traceback__):
        names, _, _, values = inspect.getargvalues(frame)
        owner, method = values.get(names[0]) if names else None, frame.f_code.co_name
        is_method = isinstance(owner, Manifold) and not isinstance(owner, RealView)
        if is_method and hasattr(owner, method) and not method.startswith("_"):
            calls.append((method, [f"{name}={_summary(values.get(name))}" for name in names[1:]]))
    if not calls:
        return "It"
    method, arguments = calls[-1]
    caller = f", called by {calls[0][0]}," if calls[0][0] != method else ""
    return f"{method}({', '.join(arguments)}){caller}"


def _summary(value: Tree) -> str:
    def of_leaf(leaf: Any) -> str:
        if not isinstance(leaf, Tensor):
            return repr(leaf)
        entries = ", ".join(f"{entry:.3g}" for entry in leaf.flatten()[:4].tolist())
        entries += ", ..." * (leaf.numel() > 4) + ", not all finite" * (not leaf.isfinite().all())
        return f"<{leaf.dtype} of shape {tuple(leaf.shape)}: {entries}>"

    parts = list(map(of_leaf, leaves(value)))
    return parts[0] if len(parts) == 1 else f"[{', '.join(parts)}]"


class _Fault(Exception):
    pass


def _require(holds: Any, fault: str) -> None:
    if not holds:
        raise _Fault(fault)


class _Sample:
    """A point, two unit tangent vectors there, and a cost."""

    def __init__(
        self,
        given: Manifold,
        cost: Function | None,
        dtype: torch.dtype,
        generator: torch.Generator | None,
    ) -> None:
        self.M = M = real_view(given)
        self.dtype, self.generator = dtype, generator
        self.tolerance = 1e-10 if dtype == torch.float64 else 1e-3
        self.x = M.random_point(generator=generator, dtype=dtype)
        self.u, self.v = (M.random_tangent_vector(self.x, generator=generator) for _ in range(2))
        functions = Functions(self._generic_cost)
        if cost is not None:
            functions = as_solvers_call(Functions(cost), given, takes_numpy=False)
        self.problem = Problem(M, LiveOracle(M, functions, ()), Hessian.OF_COST)

    def _generic_cost(self, point: Tree) -> Tensor:
        z = self.M.point_invariants(point)
        waves = (z + torch.arange(len(z), device=z.device)).sin()
        return (waves.sum() + waves[1:] @ z[:-1]) / len(z) ** 0.5

    def inner(self, u: Tree, v: Tree) -> Tensor:
        return self.M.inner_product(self.x, u, v)

    def moved(self, t: float) -> Tree:
        return self.M.retraction(self.x, scale(t, self.u))

    def near(self, actual: Tree, expected: Tree, fault: str, tolerance: float = 0) -> None:
        shapes = [[tuple(leaf.shape) for leaf in leaves(tree)] for tree in (actual, expected)]
        _require(shapes[0] == shapes[1], f"{fault}: it has shapes {shapes[0]}, not {shapes[1]}.")
        a, b = to_vector(actual).double(), to_vector(expected).double()
        error = (a - b).norm() / b.norm().clamp(min=1)
        _require(error <= max(tolerance, self.tolerance), f"{fault}: it is off by {error:.2g}.")

    def tangent(self, point: Tree, vector: Tree, name: str) -> None:
        again = self.M.projection(point, self.M.embedding(point, vector))
        self.near(again, vector, f"The result of {name} is not tangent, or projection moves it")

    def same_point(self, a: Tree, b: Tree, fault: str, tolerance: float = 0) -> None:
        self.near(self.M.point_invariants(a), self.M.point_invariants(b), fault, tolerance)


def _slope(function: Callable[[float], Tensor]) -> Tensor:
    return central_difference(function, _STEP)


def _points(s: _Sample) -> None:
    _require(s.M.contains(s.x), "random_point is not on the manifold, by contains.")
    s.same_point(s.M.project_point(s.x), s.x, "project_point moves a point of the manifold")
    spoilt = map_leaves(lambda leaf: leaf * math.nan, s.x)
    _require(not s.M.contains(spoilt), "contains accepts NaN.")


def _projection(s: _Sample) -> None:
    M, x = s.M, s.x
    s.tangent(x, s.u, "random_tangent_vector")
    if (count := len(to_vector(s.u))) > _MAX_ENTRIES:
        raise NotImplementedError(f"For its rank, use a size of at most {_MAX_ENTRIES} entries.")
    units = torch.eye(count, dtype=s.dtype, device=leaves(x)[0].device)
    images = [M.projection(x, M.embedding(x, from_vector(s.u, unit))) for unit in units]
    P = torch.stack(list(map(to_vector, images)))
    s.near(P @ P, P, "Projecting twice is not projecting once")
    if M.has_euclidean_metric:
        s.near(P.T, P, "projection is not orthogonal")
    rank = round(P.trace().item())
    _require(rank == M.dim, f"dim is {M.dim}, but projection has rank {rank}.")


def _metric(s: _Sample) -> None:
    u, v, one = s.u, s.v, leaves(s.x)[0].new_full((), min(s.M.dim, 1))
    s.near(s.inner(u, u), one, "random_tangent_vector has no unit length")
    s.near(s.M.norm(s.x, u), one, "norm disagrees with inner_product")
    s.near(s.inner(u, v), s.inner(v, u), "inner_product is not symmetric")
    s.near(s.inner(add_scaled(u, 2, v), v), s.inner(u, v) + 2 * one, "inner_product is not linear")


def _retraction(s: _Sample) -> None:
    s.same_point(s.moved(0), s.x, "A step of 0 moves the point")
    for length in (1e-3, 0.1, 0.5):
        _require(s.M.contains(s.moved(length)), f"A step of length {length} leaves the manifold.")
    velocity = _slope(lambda t: to_vector(s.M.inverse_retraction(s.x, s.moved(t))))
    s.near(velocity, to_vector(s.u), "It does not set out along the tangent vector", 1e-5)
    # A jump may lie anywhere, as where QR changes a sign, so this walks far.
    x, v, length = s.x, s.u, 0.05
    for _ in range(_WALK * s.M.has_euclidean_metric):
        y = s.M.retraction(x, scale(length, v))
        moved = to_vector(add_scaled(y, -1, x)).norm()
        fault = f"A step of length {length} jumps by {moved:.2g}. If it uses QR, fix the signs."
        _require(not moved > 10 * length, fault)
        x, v = y, s.M.transport(x, y, v)


def _transport(s: _Sample) -> None:
    y = s.moved(0.3)
    u, v, both = (s.M.transport(s.x, y, w) for w in (s.u, s.v, add_scaled(s.u, 2, s.v)))
    s.tangent(y, v, "transport")
    s.near(both, add_scaled(u, 2, v), "It is not linear")
    s.near(s.M.transport(s.x, s.x, s.v), s.v, "From a point to itself it changes the vector")


def _gradient(s: _Sample) -> None:
    at = s.problem.evaluate(s.x)
    raw = s.M.euclidean_to_riemannian_gradient(s.x, at.euclidean_gradient)
    s.tangent(s.x, raw, "euclidean_to_riemannian_gradient")
    slope = _slope(lambda t: s.problem.cost(s.moved(t)))
    s.near(s.inner(raw, s.u), slope, "⟨grad, u⟩ is not the slope of the cost along u", 1e-6)


def _hessian(s: _Sample) -> None:
    """The Hessian is symmetric and fits the metric, as only the Levi-Civita connection's does."""
    at = s.problem.evaluate(s.x)
    hessian = s.problem.hessian(at)
    Hu = hessian(s.u)
    s.tangent(s.x, Hu, "euclidean_to_riemannian_hessian")
    s.near(s.inner(Hu, s.v), s.inner(s.u, hessian(s.v)), "It is not symmetric")
    slope = _slope(lambda t: s.problem.evaluate(s.moved(t)).gradient_norm ** 2 / 2)
    fault = "⟨Hu, grad⟩ is not the slope of ½‖grad‖², so look at the curvature term"
    s.near(s.inner(Hu, at.gradient), slope, fault, 1e-5)


def _taylor(s: _Sample) -> None:
    at = s.problem.evaluate(s.x)
    slope, curvature = s.inner(at.gradient, s.u), s.inner(s.problem.hessian(at)(s.u), s.u)

    def remainder(step: float) -> float:
        costs = (s.problem.cost(second_order_step(s.M, s.x, scale(t, s.u))) for t in (step, -step))
        ahead, behind = (cost - at.cost - step**2 / 2 * curvature for cost in costs)
        return ((ahead - step * slope).abs() + (behind + step * slope).abs()).item()

    coarse, fine = remainder(1e-3), remainder(2.5e-4)
    # A cost of many terms has far more roundoff than its value suggests. Tiny steps show how much.
    noise = max(1e-13, 1e-13 * at.cost.abs().item(), *(20 * remainder(t) for t in (1e-9, 1e-8)))
    order = 3 if fine < noise else math.log(coarse / fine, 4)
    if order <= 2.8 and not s.M.has_euclidean_metric:
        # If there is no exp, this raises and so skips the test: a slope of 2 would then say only
        # that the retraction is of first order.
        s.M.exp(s.x, s.u)
    fault = f"The cost parts from its quadratic model with slope {order:.2f}, and not 3."
    _require(order > 2.8, f"{fault} Look at the Hessian, and at exp or project_point.")


def _exp(s: _Sample) -> None:
    M = s.M
    y = M.exp(s.x, scale(_SHORT, s.u))
    _require(M.contains(y), "It leaves the manifold.")
    velocity = _slope(
        lambda t: to_vector(M.inverse_retraction(y, M.exp(s.x, scale(_SHORT + t, s.u))))
    )
    speed = M.norm(y, from_vector(s.u, velocity))
    s.near(speed, M.norm(s.x, s.u), "Its speed is not constant, as a geodesic's is", 1e-5)


def _log(s: _Sample) -> None:
    for length in (0, 1e-6, _SHORT):
        step = scale(length, s.u)
        s.near(s.M.log(s.x, s.M.exp(s.x, step)), step, "It does not undo exp")


def _dist(s: _Sample) -> None:
    for length in (0, 1e-6, _SHORT):
        step = scale(length, s.u)
        y = s.M.exp(s.x, step)
        for ends in ((s.x, y), (y, s.x)):
            s.near(s.M.dist(*ends), s.M.norm(s.x, step), "It is not the length of a geodesic")


def _leading_axes(s: _Sample) -> None:
    M, y = s.M, s.moved(0.3)
    w = M.random_tangent_vector(y, generator=s.generator)
    calls: dict[str, list[tuple[Tree, ...]]] = {
        "inner_product": [(s.x, s.u, s.v), (y, w, w)],
        "to_tangent_space": [(s.x, s.u), (y, w)],
        "retraction": [(s.x, scale(0.3, s.u)), (y, scale(0.3, w))],
        "transport": [(s.x, y, s.u), (y, s.x, w)],
        "euclidean_to_riemannian_gradient": [(s.x, y), (y, s.x)],
        "contains": [(s.x,), (y,)],
    }
    for name, rows in calls.items():
        method = getattr(M, name)
        expected = _stacked([method(*row) for row in rows * 3])
        s.near(method(*_stacked(rows * 3)), expected, f"{name} mixes up a stack of points")
    # As when a solver carries many vectors between two points.
    expected = _stacked([M.transport(s.x, y, vector) for vector in [s.u, s.v] * 3])
    s.near(M.transport(s.x, y, _stacked([s.u, s.v] * 3)), expected, "transport does not broadcast")


def _stacked(trees: list[Tree]) -> Tree:
    return map_leaves(lambda *parts: torch.stack(parts).unflatten(0, (3, 2)), *trees)


def _float32(s: _Sample) -> None:
    y = s.x
    for _ in range(20):
        step = scale(0.1, s.M.random_tangent_vector(y, generator=s.generator))
        y = s.M.retraction(y, step)
    results = leaves((y, s.inner(s.u, s.v), s.M.transport(s.x, y, s.u)))
    _require(all(leaf.dtype == s.dtype for leaf in results), "A result is not float32.")
    _require(s.M.contains(y), "Repeated steps drift off the manifold.")
    _metric(s)


def _coordinates(s: _Sample) -> None:
    M, x, y = s.M, s.x, s.moved(0.3)
    if len(to_vector(s.u)) > _MAX_BASIS_ENTRIES:
        raise NotImplementedError(f"Use a size of at most {_MAX_BASIS_ENTRIES} entries.")
    a, b = M.to_coordinates(x, s.u), M.to_coordinates(x, s.v)
    _require(a.shape == (M.dim,), f"to_coordinates gives shape {tuple(a.shape)}, not ({M.dim},).")
    metric = torch.stack([s.inner(s.u, s.u), s.inner(s.u, s.v)])
    s.near(torch.stack([a @ a, a @ b]), metric, "The basis is not orthonormal", _BASIS_TOLERANCE)
    fault = "from_coordinates does not undo to_coordinates"
    s.near(M.from_coordinates(x, a), s.u, fault, _BASIS_TOLERANCE)
    w = M.from_coordinates(y, b)
    points, vectors, both = _stacked([(x, s.u, a), (y, w, b)] * 3)
    fault = "mixes up a stack of points"
    s.near(M.to_coordinates(points, vectors), both, f"to_coordinates {fault}", _BASIS_TOLERANCE)
    s.near(M.from_coordinates(points, both), vectors, f"from_coordinates {fault}", _BASIS_TOLERANCE)


_TESTS: dict[str, Callable[[_Sample], None]] = {
    "points": _points,
    "projection": _projection,
    "metric": _metric,
    "retraction": _retraction,
    "transport": _transport,
    "gradient": _gradient,
    "Hessian": _hessian,
    "Taylor slope": _taylor,
    "exp": _exp,
    "log": _log,
    "dist": _dist,
    "leading axes": _leading_axes,
    "float32": _float32,
    "coordinates": _coordinates,
}
