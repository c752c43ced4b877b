"""`check_gradient`, `check_hessian` and `check_retraction`: Taylor tests that users run.

A manifold and the user's functions go in. Each is sampled along a few directions (taylor.py), and
a `CheckResult` comes out.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..compiler import ReadWatcher
from ..driver.call import is_numpy, starting_point
from ..driver.options import Options
from ..driver.solve import with_inference_tensors
from ..helpers.matmul_precision import in_full_precision
from ..helpers.trees import Tree, add_scaled, largest_entry, leaves, map_leaves, scale
from ..manifolds import Manifold
from ..manifolds.foreign import as_manifold
from ..manifolds.internal import conform_point, conform_tangent, second_order_step
from ..manifolds.real_view import real_view
from ..problem import Problem
from ..problem.conversion import converted_if_needed
from ..problem.functions import Arguments, Function, Functions, Hessian, Operator, as_solvers_call
from ..problem.live import LiveOracle
from ..staging.comparisons import missing_hessian
from .taylor import CheckResult, Samples, result_of, untested, verdict

_DIRECTIONS = 3  # an error may be nearly orthogonal to one
# For identities such as symmetry. That of float64 allows for data that is float32.
_TOLERANCE = {torch.float64: 1e-6, torch.float32: 1e-4}


@in_full_precision
@with_inference_tensors
def check_gradient(
    M: Manifold,
    cost: Function,
    grad: Function | None = None,
    x: Tree | None = None,
    v: Tree | None = None,
    *,
    args: Sequence[Any] = (),
    riemannian_gradient: Function | None = None,
    generator: torch.Generator | None = None,
) -> CheckResult:
    """Test that the cost parts from its linear model at `x`, along `v`, as the step squared.

    The functions are those that a solver takes. Without `x` the point is random, and without `v`
    three directions are. A `riemannian_gradient` must also be tangent.
    """
    M = as_manifold(M)
    functions = _as_solvers_call(Functions(cost, grad, None, riemannian_gradient), M, x)
    with torch.inference_mode(False):
        point, directions = _point_and_directions(M, x, v, generator)
        checker = _Derivatives(real_view(M), functions, args, point, generator)
        return _first_failure(checker.check_gradient, directions)


@in_full_precision
@with_inference_tensors
def check_hessian(
    M: Manifold,
    cost: Function,
    grad: Function | None = None,
    x: Tree | None = None,
    v: Tree | None = None,
    *,
    args: Sequence[Any] = (),
    hess: Function | None = None,
    riemannian_gradient: Function | None = None,
    riemannian_hessian: Function | None = None,
    generator: torch.Generator | None = None,
) -> CheckResult:
    """Test that the cost parts from its quadratic model at `x`, along `v`, as the step cubed.

    The gradient must pass `check_gradient`. Hessian products must also be tangent, linear and
    symmetric, which the model cannot show.
    """
    M = as_manifold(M)
    functions = Functions(cost, grad, hess, riemannian_gradient, riemannian_hessian)
    functions = _as_solvers_call(functions, M, x)
    if functions.hessian is Hessian.DIFFERENCES:
        raise TypeError(
            "There is no Hessian to check, since a solver would take differences of the gradient. "
            "Pass a function as hess= or riemannian_hessian=, or call mo.check_gradient."
        )
    with torch.inference_mode(False):
        point, directions = _point_and_directions(M, x, v, generator)
        checker = _Derivatives(real_view(M), functions, args, point, generator)
        return _first_failure(checker.check_hessian, directions)


class _Derivatives:
    def __init__(
        self,
        M: Manifold,
        functions: Functions,
        args: Sequence[Any],
        x: Tree,
        generator: torch.Generator | None,
    ) -> None:
        self._M, self._x, self._generator, self._source = M, x, generator, functions.hessian
        functions, args = converted_if_needed(functions, M, x, Options(args=args).args)
        self._live = LiveOracle(M, functions, Arguments(args).values)
        self._problem = Problem(M, self._live, functions.hessian)
        self._at = self._problem.evaluate(x)
        self._tolerance = _TOLERANCE[self._at.cost.dtype]
        self._caveat = _KINKS if self._at.cost.dtype == torch.float32 else ""
        self._gradient_name = self._live.gradient_source if not self._live.uses_autodiff else None
        self._has_rounded_constants = False

    def check_gradient(self, v: Tree) -> CheckResult:
        return self._check_gradient(v, self._sample(v))

    def check_hessian(self, v: Tree) -> CheckResult:
        samples = self._sample(v)
        if not (gradient := self._check_gradient(v, samples)):
            message = f"The Hessian cannot be tested until the gradient passes. {gradient.message}"
            return dataclasses.replace(gradient, expected_slope=3, message=message)
        is_given = self._source in (Hessian.EUCLIDEAN, Hessian.RIEMANNIAN)
        name = self._source.value if is_given else "The Hessian"
        remedy = _HESSIAN_REMEDIES.get(self._source, "Pass hess=, or hess='differences'.")
        try:
            with ReadWatcher():  # with the substitutes that a recording has
                hessian = self._problem.hessian(self._at)
                product = hessian(v)
        except RuntimeError as error:
            if is_given:
                raise
            return untested(3, f"{name} {missing_hessian(error)}. {remedy}")
        if not _flat(product).isfinite().all():
            return untested(3, f"{name} is not finite at x, where the gradient is. {remedy}")
        curvature = self._inner(product, v)
        remainder = samples.remainder(self._inner(self._at.gradient, v), curvature)
        if fault := self._operator_fault(hessian, v, product, samples):
            return result_of(remainder, f"{name} {fault} {remedy}", passed=False)
        remedy += self._caveat
        can_compare = remainder.is_right and self._M.has_euclidean_metric
        if can_compare and (gap := self._error_of_product(v, product)):
            fault = f"Hv, of norm {_length(product):.6g}, is off by about {gap:.2g}."
            message = f"{name} disagrees with the gradient: {fault} {remedy}"
            return result_of(remainder, message, passed=False)
        return verdict(remainder, name, "the cost", curvature, remedy)

    def _error_of_product(self, v: Tree, product: Tree) -> float:
        """The error of Hv, by differences of the gradient, or 0 if none shows.

        The cost shows only ⟨v, Hv⟩, and few digits of that.
        """

        def gradient(t: float) -> Tensor:
            nearby = self._problem.evaluate(self._along(v, t))
            return _flat(self._M.projection(self._x, nearby.gradient))

        magnitude = _length(self._at.euclidean_gradient) + _length(product) * _length(self._x)
        samples = _sample(gradient, self._x, magnitude)
        if self._has_rounded_constants:
            samples.allow_rounded_constants(_length(product) + _length(self._at.gradient))
        return samples.remainder(_flat(product)).discrepancy

    def _along(self, v: Tree, t: float) -> Tree:
        return second_order_step(self._M, self._x, scale(t, v))

    def _sample(self, v: Tree) -> Samples:
        magnitude = _length(self._at.euclidean_gradient) * self._M.point_magnitude(self._x).item()
        if self._M.has_euclidean_metric:
            magnitude = (_flat(self._at.euclidean_gradient) * _flat(self._x)).norm().item()
        return _sample(lambda t: _flat(self._live.cost(self._along(v, t))), self._x, magnitude)

    def _check_gradient(self, v: Tree, samples: Samples) -> CheckResult:
        at, name = self._at, self._gradient_name or "Autograd's gradient"
        if obstacle := self._obstacle(samples):
            return untested(2, obstacle)
        slope, steepness = self._inner(at.gradient, v), _length(at.euclidean_gradient)
        remainder = samples.remainder(slope)
        if self._live.uses_autodiff and not (remainder.is_right or self._has_rounded_constants):
            # torch's own derivatives may hold one in float32, as that of hardsigmoid does.
            self._has_rounded_constants = 0 < remainder.discrepancy <= self._tolerance * steepness
        if self._has_rounded_constants:
            samples.allow_rounded_constants(steepness)
            remainder = samples.remainder(slope)
        if self._gradient_name == "riemannian_gradient":
            # At a critical point the gradient is all roundoff, so its length is no yardstick.
            allowed = self._tolerance * (steepness + samples.changes[-1] / samples.steps[-1])
            if self._normal_part(at.euclidean_gradient) > allowed + 100 * samples.roundoff[-1]:
                fault = "is not tangent. Apply M.projection to it, or pass it as grad."
                return result_of(remainder, f"{name} {fault}", passed=False)
        if samples.is_flat and remainder.is_right and slope.abs() > self._tolerance * steepness:
            message = (
                "Roundoff hides every change of the cost, so nothing can be told. "
                "Drop any large constant from the cost, or use float64."
            )
            return result_of(remainder, message, passed=False)
        remedy = _GRADIENT_REMEDIES[self._gradient_name] + self._caveat
        return verdict(remainder, name, "the cost", slope, remedy)

    def _obstacle(self, samples: Samples) -> str | None:
        at = self._at
        if not _flat([at.cost, at.gradient]).isfinite().all():
            return "The cost or its gradient is not finite at x. Pass an x where both are."
        if not samples.is_usable:
            return "The cost raises or is not finite right beside x. Pass an x inside its domain."
        again = _flat([self._live.cost(self._x) for _ in range(2)])
        magnitude = at.cost.abs().item() + _length(at.euclidean_gradient)
        if (again - at.cost.item()).abs().max() > self._tolerance * magnitude:
            return (
                "The cost is random: it gives different values at one point. Draw the numbers "
                "once, outside it, and turn off dropout with model.eval()."
            )
        return None

    def _operator_fault(self, hessian: Operator, v: Tree, Hv: Tree, samples: Samples) -> str | None:
        u = self._M.random_tangent_vector(self._x, generator=self._generator)
        Hu = hessian(u)
        # The curvature term is as large as the gradient's normal part, and may cancel the rest.
        euclidean = self._at.euclidean_gradient
        normal = (
            self._normal_part(euclidean) if self._M.has_euclidean_metric else _length(euclidean)
        )
        size = _length(Hu) + _length(Hv) + normal
        allowed = self._tolerance * size + 100 * samples.roundoff[-1] / samples.steps[-1] ** 2
        if self._normal_part(Hv) > allowed:
            return "is not tangent."
        combined = hessian(add_scaled(u, -2, v))
        if _length(add_scaled(combined, -1, add_scaled(Hu, -2, Hv))) > allowed:
            return "is not linear in v."
        one, other = self._inner(u, Hv).item(), self._inner(Hu, v).item()
        if abs(one - other) > allowed:
            return f"is not symmetric: ⟨u, Hv⟩ is {one:.6g}, and ⟨Hu, v⟩ is {other:.6g}."
        return None

    def _inner(self, u: Tree, v: Tree) -> Tensor:
        return _flat(self._M.inner_product(self._x, u, v))

    def _normal_part(self, vector: Tree) -> float:
        return _length(add_scaled(vector, -1, self._M.to_tangent_space(self._x, vector)))


_KINKS = " In float32, kinks such as relu's can look the same: if there are any, use float64."
_GRADIENT_REMEDIES = {
    "grad": "Compare it with torch.func.grad(cost) entry by entry, or leave it out.",
    "riemannian_gradient": "It must be M.projection of the Euclidean gradient. Or leave it out.",
    None: "Look for detach, .data, .item(), NumPy or a custom backward in the cost.",
}
_HESSIAN_REMEDIES = {
    Hessian.EUCLIDEAN: "It must be the derivative of the Euclidean gradient along v.",
    Hessian.RIEMANNIAN: (
        "It must be the projected derivative of the Riemannian gradient along v, with the "
        "curvature term. Or pass the Euclidean one as hess=."
    ),
}


def _as_solvers_call(functions: Functions, M: Manifold, x: Tree | None) -> Functions:
    takes_numpy = functions.has_derivative and is_numpy(x)
    return as_solvers_call(functions, M, takes_numpy)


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
    point, directions = _point_and_directions(M, x, v, generator)
    return _first_failure(lambda u: _check_retraction(real_view(M), point, u), directions)


def _check_retraction(M: Manifold, x: Tree, v: Tree) -> CheckResult:
    def retracted(t: float) -> Tree:
        return M.retraction(x, scale(t, v))

    def entries(t: float) -> Tensor:
        y = retracted(t)
        return _flat(y if M.has_euclidean_metric else M.inverse_retraction(x, y))

    name, size = "The retraction", _length(x)
    at_rest = entries(0) - _flat(x) if M.has_euclidean_metric else entries(0)
    if not at_rest.norm() <= _TOLERANCE[leaves(x)[0].dtype] * size:
        return untested(2, f"{name} moves x when the step is 0. If it uses QR, fix the signs.")
    samples = _sample(entries, x, size)
    if not samples.is_usable:
        return untested(2, f"{name} raises or is not finite for short steps. Look for 0/0.")
    velocity = _flat(v)
    remainder = samples.remainder(velocity)
    for step in (0.01, 0.1, 1):
        if not M.contains(retracted(step)):
            fault = f"leaves {M} on a step of length {step}. End it with project_point."
            return result_of(remainder, f"{name} {fault}", passed=False)
    remedy = "Its derivative at 0 must be the identity, as that of project_point(x + v) is."
    result = verdict(remainder, name, "x + t·v", velocity, remedy)
    if not (result and M.has_euclidean_metric):
        return result
    # Second order means no acceleration along the manifold.
    tangential = _sample(lambda t: _flat(M.projection(x, add_scaled(retracted(t), -1, x))), x, size)
    along = tangential.remainder(velocity, torch.zeros_like(velocity))
    order = "second" if along.is_right else "first"
    return dataclasses.replace(result, message=f"{result.message} It is of {order} order.")


def _point_and_directions(
    M: Manifold, x: Tree | None, v: Tree | None, generator: torch.Generator | None
) -> tuple[Tree, list[Tree]]:
    M = real_view(M)
    if x is not None:
        conform_point(M, x, "x")  # so that an error has the argument's name
    elif v is not None:
        raise TypeError("v is a tangent vector at x, so pass x too.")
    x = starting_point(M, x, Options(generator=generator))
    if not M.contains(x):
        raise ValueError(f"x is not on {M}. Pass M.project_point(x), or leave x out.")
    # `contains` allows far more than roundoff, and the test would see the difference.
    x = map_leaves(torch.clone, M.project_point(x))
    if v is None:
        return x, [M.random_tangent_vector(x, generator=generator) for _ in range(_DIRECTIONS)]
    given = map_leaves(lambda leaf: leaf.detach().to(leaves(x)[0]), conform_tangent(M, v, "v"))
    v = M.to_tangent_space(x, M.to_tangent_space(x, given))
    if not _length(v) > _TOLERANCE[leaves(x)[0].dtype] * _length(given):
        raise ValueError("v must be finite, and have a part tangent at x. Or leave it out.")
    return x, [scale(1 / M.norm(x, v), v)]


def _sample(function: Callable[[float], Tensor], x: Tree, magnitude: float) -> Samples:
    eps = torch.finfo(leaves(x)[0].dtype).eps
    return Samples(function, eps, largest_entry(x).item(), magnitude)


def _first_failure(check: Callable[[Tree], CheckResult], directions: list[Tree]) -> CheckResult:
    for direction in directions:
        if not (result := check(direction)):
            break
    return result


def _flat(tree: Tree) -> Tensor:
    """All entries as one float64 vector, in which the squares of extreme costs stay in range."""
    return torch.cat([leaf.detach().reshape(-1) for leaf in leaves(tree)]).cpu().double()


def _length(tree: Tree) -> float:
    return _flat(tree).norm().item()
