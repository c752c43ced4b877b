"""pymanopt's trust regions, with torch's autodiff and with hand-written NumPy derivatives."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import pymanopt
from pymanopt.optimizers import TrustRegions

from ..workloads import Workload
from .base import Answer, Solve
from .numpy_derivatives import Derivatives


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
    M = w.manifold_from(pymanopt.manifolds)
    problem = CountingProblem(M, pymanopt.function.pytorch(M)(lambda x: w.cost(x, *w.args)))
    run = _runner(w, problem, max_iterations)

    def solve(start: int) -> Answer:
        problem.hessian_products = 0
        result = run(start)
        return Answer(result.point, result.iterations, problem.hessian_products)

    return solve


def by_hand(w: Workload, max_iterations: int) -> Solve:
    M = w.manifold_from(pymanopt.manifolds)
    derivatives, wrap = Derivatives(w), pymanopt.function.numpy(M)
    problem = pymanopt.Problem(
        M,
        wrap(derivatives.cost),
        riemannian_gradient=wrap(derivatives.gradient),
        riemannian_hessian=wrap(derivatives.hessian),
    )
    run = _runner(w, problem, max_iterations)

    def solve(start: int) -> Answer:
        derivatives.reset()
        result = run(start)
        return Answer(result.point, result.iterations, derivatives.hessian_products)

    return solve


def _runner(w: Workload, problem: pymanopt.Problem, max_iterations: int) -> Callable[[int], Any]:
    optimizer = TrustRegions(
        min_gradient_norm=w.tolerance, max_iterations=max_iterations, verbosity=0
    )
    distance = problem.manifold.typical_dist
    radii = {
        "Delta0": distance / 8,
        "Delta_bar": math.inf if w.manifold == "Euclidean" else distance,
    }
    starts = [start.numpy() for start in w.starts]
    return lambda start: optimizer.run(problem, initial_point=starts[start], **radii)
