"""Single comparisons of a recorded or derived value with what the user's own functions give.

Each takes an iterate, and says whether something is wrong there. verify.py decides where to ask,
and what follows from the answers.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

import torch
from torch import Tensor

from ..compiler import HeldReads, SameDraws, as_when_recorded
from ..helpers.hashing import normal_like
from ..helpers.matmul_precision import in_full_precision, is_reduced
from ..helpers.precision import cost_noise, same_value
from ..helpers.trees import Tree, add_scaled, largest_entry, leaves, scale, variable
from ..manifolds import Manifold
from ..manifolds.nearby import point_near
from ..method.convergence import underflows
from ..problem import Iterate, Problem
from ..problem.derivative_tests import Ray, gradient_is_wrong, hessian_is_wrong
from ..problem.functions import Functions, Hessian, Riemannian
from ..problem.live import LiveOracle

T = TypeVar("T")

_SHARES = 0.5, 0.05, 1e-3  # of the manifold's size, by which a probe leaves the start


class Comparisons:
    def __init__(
        self,
        manifold: Manifold,
        live: LiveOracle,
        hessian: Hessian,
        draws: SameDraws | None = None,
        derives_as_eager: bool = False,
    ) -> None:
        """Each `evaluate` runs under `draws`. `derives_as_eager` is known of the recording."""
        self.draws = draws or SameDraws()
        self._M, self.live, self.hessian = manifold, live, hessian
        self._problem, self._derives_as_eager = Problem(manifold, live, hessian), derives_as_eager
        # The comparisons at one iterate share a ray, and the Hessian's product along it.
        self._last_ray: Ray | None = None
        self._product: Tree | None = None

    @functools.cached_property
    def _generator(self) -> torch.Generator:
        return torch.Generator().manual_seed(0)  # the user's streams must not move

    def of_constraints(self) -> "Comparisons":
        """A random combination of the constraints is examined as a cost is."""

        def combination(point: Tree) -> Tensor:
            values = self.live.vector_function.differentiable_value(point)
            return values @ normal_like(values.new_ones((), dtype=torch.int64), values)[1]

        hessian = Hessian.OF_COST if self.hessian.is_exact else self.hessian
        live = LiveOracle(self._M, Functions(combination), ())
        return Comparisons(self._M, live, hessian, derives_as_eager=self._derives_as_eager)

    def evaluate(self, point: Tree) -> Iterate:
        with self.draws:
            return self._problem.evaluate(point)

    def probe(self, point: Tree) -> Iterate:
        """As `evaluate`. If it can, it takes the product for `hessian_fault` in the same pass."""
        if self.hessian is Hessian.OF_COST and self._derives_as_eager:
            # `evaluate` or `hessian_fault` meets the error again.
            with self.draws, contextlib.suppress(Exception):
                return self._evaluate_with_product(point)
        return self.evaluate(point)

    def _evaluate_with_product(self, x: Tree) -> Iterate:
        cost, gradient, hessian = self.live.linearize(x)
        if (at := self._problem.iterate(x, cost, gradient)).is_finite:
            M, v = self._M, self._ray(at).v
            product = hessian(M.point_velocity(x, v))
            del hessian  # which holds the graph
            self._product = M.euclidean_to_riemannian_hessian(x, at.euclidean_gradient, product, v)
        return at

    def away_from(self, start: Tree, *, nearby: bool = False) -> Iterate | None:
        """A point as far off as the cost allows: at the start, branches and kinks tell nothing.

        `nearby` is for a long scan, whose Hessian is seldom tested at full length.
        """
        shares, evaluate = (_SHARES[-1:], self.evaluate) if nearby else (_SHARES, self.probe)
        for point in self._points_around(start, shares):
            try:
                if (iterate := evaluate(point)).is_finite:
                    return iterate
            except Exception:  # the solver may never go there
                continue
        return None

    def is_random(self, at: Iterate) -> bool:
        again = self.evaluate(at.point)
        if not same_value(at.cost, again.cost, 0):
            return True
        if self._product is not None and not _has_same_slope(at, again):
            # `probe` has taken a gradient that can be derived again, which torch rounds otherwise.
            at = self.evaluate(at.point)
        return not _has_same_slope(at, again)

    def agrees(
        self, at: Iterate, magnitude: float, cost: Tensor, gradient_norm: Tensor | None = None
    ) -> bool:
        """Whether a program's values are eager torch's `at`, as far as roundoff lets one tell."""
        is_known = gradient_norm is not None and not underflows(gradient_norm + at.gradient_norm)
        found = [cost] if gradient_norm is None or not is_known else [cost, gradient_norm]

        def values(iterate: Iterate) -> list[Tensor]:
            return [iterate.cost, iterate.gradient_norm][: len(found)]

        if all(same_value(a, b, magnitude) for a, b in zip(found, values(at), strict=True)):
            return True
        # A chaotic cost, such as that of a long recurrence, amplifies its last digits.
        nudge = 16 * torch.finfo(cost.dtype).eps
        points, box = [scale(1 + sign * nudge, at.point) for sign in (1, -1)], self._problem.box
        nudged = [values(self.evaluate(box.clipped(x) if box else x)) for x in points]
        if is_reduced():  # a program rounds the factors of only those products that torch runs
            nudged.append(values(in_full_precision(self.evaluate)(at.point)))
        return all(
            same_value(a, b, magnitude) or any(10 * abs(c - b) >= abs(a - b) for c in others)
            for a, b, *others in zip(found, values(at), *nudged, strict=True)
        )

    def is_constant(self, at: Iterate, start: Tree) -> bool:
        has_moved = self._problem.free_dim and at.point is not start
        is_flat = has_moved and not largest_entry(at.euclidean_gradient)
        return bool(is_flat and self.live.cost(start) == at.cost)

    def gradient_is_wrong(self, at: Iterate, tolerance: float = 0) -> bool:
        return self._confirmed(lambda at: self._gradient_is_wrong(at, tolerance), at)

    def stops_gradient(self, at: Iterate, *, by_padding: bool) -> bool:
        """Whether the cost uses detach or no_grad, and x reaches it by no number in Python.

        An embedding's padding row has no gradient either. With `by_padding` only that counts.
        """
        nearby = next(self._points_around(at.point, _SHARES[-1:]))
        with torch.enable_grad():
            with (here := HeldReads()):
                self.live.cost(variable(at.point))
            if by_padding and not here.pads:
                return False
            if not (here.stops_gradient and here.reads):
                return here.stops_gradient
            try:
                with HeldReads(here):
                    held = self.live.cost(variable(nearby))
                cost = self.live.cost(variable(nearby))
            except Exception:  # the old numbers do not suit the new point, so they matter
                return False
        return bool((held - cost).abs() <= 0.01 * (cost - at.cost).abs())

    def hessian_fault(self, at: Iterate, *, compare: bool) -> str | None:
        return self._confirmed(lambda at: self._hessian_fault(at, compare), at)

    def _confirmed(self, find_fault: Callable[[Iterate], T], at: Iterate) -> T:
        """A fault that is gone in full precision was only the rounding of TF32."""
        if (fault := find_fault(at)) and is_reduced():
            return in_full_precision(lambda: find_fault(self.evaluate(at.point)))()
        return fault

    def _gradient_is_wrong(self, at: Iterate, tolerance: float) -> bool:
        is_euclidean = type(self.live.examples(at.point)[0]) is not Riemannian
        return bool(at.is_finite and leaves(at.gradient)) and gradient_is_wrong(
            self._ray(at), tolerance, is_euclidean=is_euclidean
        )

    def _hessian_fault(self, at: Iterate, compare: bool) -> str | None:
        if not (self.hessian.is_exact and at.is_finite):
            return None
        ray, product = self._ray(at), self._product
        try:
            with contextlib.nullcontext() if self._derives_as_eager else as_when_recorded():
                if self.hessian is Hessian.GAUSS_NEWTON:
                    return self._jacobian_fault(at, ray.v)
                product = self._problem.hessian(at)(ray.v) if product is None else product
        except RuntimeError as error:
            return missing_hessian(error)
        if not all(leaf.isfinite().all() for leaf in leaves(product)):
            return "is not finite where the gradient is, as that of a norm or a root at 0"
        if compare and hessian_is_wrong(ray, product):
            return "disagrees with differences of the gradient"
        if compare or self._derives_as_eager:
            return None
        return self._differs_from_eager(product, at, ray.v)

    def _jacobian_fault(self, at: Iterate, direction: Tree) -> str | None:
        """Jv is a second derivative to autograd, and must agree with the gradient Jᵀr."""
        (residuals,) = self._problem.values(at.point)
        image = self._problem.push(at.point, direction)
        slope = self._M.inner_product(at.point, at.gradient, direction)
        size = (residuals.norm() * image.norm() + at.gradient_norm).item()
        is_right = image.isfinite().all() and same_value(slope, residuals @ image, size)
        return None if is_right else "of the Gauss-Newton model disagrees with the gradient"

    def _differs_from_eager(self, product: Tree, at: Iterate, direction: Tree) -> str | None:
        try:
            eager = self._problem.hessian(at)(direction)
        except RuntimeError:  # only a substitute has a second derivative
            return None
        error, size = (self._M.norm(at.point, u) for u in (add_scaled(product, -1, eager), eager))
        return (
            "is not the same when recorded" if error > 0.01 * size + cost_noise(at.cost) else None
        )

    def _ray(self, at: Iterate) -> Ray:
        if self._last_ray is None or self._last_ray.at is not at:
            live, v = self.live, self._M.random_tangent_vector(at.point, generator=self._generator)
            tests_hessian = self.hessian.is_exact and self.hessian is not Hessian.GAUSS_NEWTON
            self._product = None
            self._last_ray = Ray(
                self._problem, lambda x: live.cost(x).detach(), at, v, tests_hessian=tests_hessian
            )
        return self._last_ray

    def _points_around(self, start: Tree, shares: Sequence[float]) -> Iterator[Tree]:
        M = self._M
        size = M.typical_dist * (
            1 if M.has_finite_diameter else max(M.point_magnitude(start).item(), 0.1)
        )
        for share in shares:
            point, box = point_near(M, start, share * size, self._generator), self._problem.box
            if box:  # on a bound an entry could not be probed
                inside = box.away_from_bounds(point, share * size / M.typical_dist / 3)
                point = M.retraction(point, M.inverse_retraction(point, inside))
            yield point
        yield start


def _has_same_slope(at: Iterate, again: Iterate) -> bool:
    return same_value(at.gradient_norm, again.gradient_norm, at.cost.abs().item())


def missing_hessian(error: RuntimeError) -> str:
    return f"cannot be had from autograd ({str(error).strip().splitlines()[0].rstrip('.')})"
