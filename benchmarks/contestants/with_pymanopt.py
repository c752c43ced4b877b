"""pymanopt's trust regions, with torch's autodiff and with hand-written NumPy derivatives."""

import math
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import numpy as np
import pymanopt
from pymanopt.optimizers import TrustRegions

from ..workloads import Workload
from ..workloads.base import map_parts
from . import pymanopt_geometry
from .base import Answer, Solve
from .numpy_derivatives import Derivatives

_UNBOUNDED = (
    "Euclidean",
    "SpecialEuclideanGroup",
    "SymmetricPositiveDefinite",
    "FixedRankEmbedded",
)


class CountingProblem(pymanopt.Problem):
    """pymanopt does not count Hessian products itself."""

    hessian_products = 0

    @property
    def riemannian_hessian(self) -> Callable[[np.ndarray, np.ndarray], np.ndarray]:
        hessian = super().riemannian_hessian

        def counted(x: np.ndarray, v: np.ndarray) -> np.ndarray:
            self.__dict__["hessian_products"] = self.hessian_products + 1  # Skips a slow setattr.
            return hessian(x, v)

        return counted


def autodiff(w: Workload, max_iterations: int) -> Solve:
    M = w.manifold_from(pymanopt_geometry)
    problem = CountingProblem(M, pymanopt.function.pytorch(M)(lambda x: w.peer_cost(x, *w.args)))
    run = _runner(w, problem, max_iterations)

    def solve(start: int) -> Answer:
        problem.hessian_products = 0
        result = run(start)
        return Answer(result.point, result.iterations, problem.hessian_products)

    return solve


def by_hand(w: Workload, max_iterations: int) -> Solve:
    derivatives = Derivatives(w)
    # All that the optimizer reads of a Problem. pymanopt's own would turn a product's tangent
    # vectors into lists, on which the optimizer's arithmetic fails.
    problem = SimpleNamespace(
        manifold=w.manifold_from(pymanopt_geometry),
        cost=derivatives.cost,
        riemannian_gradient=derivatives.gradient,
        riemannian_hessian=derivatives.hessian,
        preconditioner=lambda x, v: v,
    )
    run = _runner(w, problem, max_iterations)

    def solve(start: int) -> Answer:
        derivatives.reset()
        result = run(start)
        return Answer(result.point, result.iterations, derivatives.hessian_products)

    return solve


def _runner(w: Workload, problem: Any, max_iterations: int) -> Callable[[int], Any]:
    optimizer = TrustRegions(
        min_gradient_norm=w.tolerance, max_iterations=max_iterations, verbosity=0
    )
    distance = problem.manifold.typical_dist
    radii = {
        "Delta0": distance / 8,
        "Delta_bar": math.inf if w.manifold in _UNBOUNDED else distance,
    }
    starts = [map_parts(lambda part: part.numpy(), start) for start in w.starts]
    return lambda start: optimizer.run(problem, initial_point=starts[start], **radii)
