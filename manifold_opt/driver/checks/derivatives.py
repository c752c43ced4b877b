"""Tests that users run on their own derivatives."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ...compiler import ReadWatcher
from ...helpers.matmul_precision import in_full_precision
from ...helpers.trees import Tree, add_scaled, scale
from ...manifolds import Manifold
from ...manifolds.foreign import as_manifold
from ...manifolds.real_view import real_view
from ...problem import Problem
from ...problem.conversions import as_solvers_call
from ...problem.functions import Function, Functions, Hessian, Operator
from ...problem.live import LiveOracle
from ..calls.arguments import Arguments
from ..calls.starting_point import is_numpy
from ..check_result import CheckResult
from ..options import Options
from ..safety.comparisons import missing_hessian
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
from .taylor import Samples


@in_full_precision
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
    functions = Functions(cost, grad, riemannian_gradient=riemannian_gradient)
    with torch.inference_mode(False):
        point, directions = point_and_directions(M, x, v, generator)
        checker = _Derivatives(
            real_view(M), _as_solvers_call(functions, M, x), args, point, generator
        )
        return first_failure(checker.check_gradient, directions)


@in_full_precision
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
        point, directions = point_and_directions(M, x, v, generator)
        checker = _Derivatives(real_view(M), functions, args, point, generator)
        return first_failure(checker.check_hessian, directions)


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
        self._live = LiveOracle(M, functions, Arguments(Options(args=args).args).values)
        self._problem = Problem(M, self._live, functions.hessian)
        self._at = self._problem.evaluate(x)
        self._tolerance = TOLERANCE[self._at.cost.dtype]
        self._caveat = _KINKS if self._at.cost.dtype == torch.float32 else ""
        self._gradient_name = self._live.gradient_source if not self._live.uses_autodiff else None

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
        if not flat(product).isfinite().all():
            return untested(3, f"{name} is not finite at x, where the gradient is. {remedy}")
        curvature = self._inner(product, v)
        remainder = samples.remainder(self._inner(self._at.gradient, v), curvature)
        if fault := self._operator_fault(hessian, v, product, samples):
            return result_of(remainder, f"{name} {fault} {remedy}", passed=False)
        remedy += self._caveat
        if (
            remainder.is_right
            and self._M._is_embedded
            and (gap := self._error_of_product(v, product))
        ):
            fault = f"Hv, of norm {flat_norm(product):.6g}, is off by about {gap:.2g}."
            message = f"{name} disagrees with the gradient: {fault} {remedy}"
            return result_of(remainder, message, passed=False)
        return verdict(remainder, name, "the cost", curvature, remedy)

    def _error_of_product(self, v: Tree, product: Tree) -> float:
        """The cost shows only ⟨v, Hv⟩, and few digits of that. The gradient shows all of Hv."""

        def gradient(t: float) -> Tensor:
            nearby = self._problem.evaluate(self._along(v, t))
            return flat(self._M.projection(self._x, nearby.gradient))

        magnitude = flat_norm(self._at.euclidean_gradient) + flat_norm(product) * flat_norm(self._x)
        samples = sample(gradient, self._x, magnitude)
        return samples.remainder(flat(product)).discrepancy

    def _along(self, v: Tree, t: float) -> Tree:
        return self._M._second_order_step(self._x, scale(t, v))

    def _sample(self, v: Tree) -> Samples:
        magnitude = flat_norm(self._at.euclidean_gradient) * self._M._magnitude(self._x).item()
        if self._M._is_embedded:
            magnitude = (flat(self._at.euclidean_gradient) * flat(self._x)).norm().item()
        return sample(lambda t: flat(self._live.cost(self._along(v, t))), self._x, magnitude)

    def _check_gradient(self, v: Tree, samples: Samples) -> CheckResult:
        at, name = self._at, self._gradient_name or "Autograd's gradient"
        if obstacle := self._obstacle(samples):
            return untested(2, obstacle)
        slope, steepness = self._inner(at.gradient, v), flat_norm(at.euclidean_gradient)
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
        if not flat([at.cost, at.gradient]).isfinite().all():
            return "The cost or its gradient is not finite at x. Pass an x where both are."
        if not samples.is_usable:
            return "The cost raises or is not finite right beside x. Pass an x inside its domain."
        again = flat([self._live.cost(self._x) for _ in range(2)])
        magnitude = at.cost.abs().item() + flat_norm(at.euclidean_gradient)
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
        normal = self._normal_part(euclidean) if self._M._is_embedded else flat_norm(euclidean)
        size = flat_norm(Hu) + flat_norm(Hv) + normal
        allowed = self._tolerance * size + 100 * samples.roundoff[-1] / samples.steps[-1] ** 2
        if self._normal_part(Hv) > allowed:
            return "is not tangent."
        if (
            flat_norm(add_scaled(hessian(add_scaled(u, -2, v)), -1, add_scaled(Hu, -2, Hv)))
            > allowed
        ):
            return "is not linear in v."
        one, other = self._inner(u, Hv).item(), self._inner(Hu, v).item()
        if abs(one - other) > allowed:
            return f"is not symmetric: ⟨u, Hv⟩ is {one:.6g}, and ⟨Hu, v⟩ is {other:.6g}."
        return None

    def _inner(self, u: Tree, v: Tree) -> Tensor:
        return flat(self._M.inner_product(self._x, u, v))

    def _normal_part(self, vector: Tree) -> float:
        return flat_norm(add_scaled(vector, -1, self._M.to_tangent_space(self._x, vector)))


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
