"""pymanopt's first-order optimizers, with torch's autodiff."""

import math
import sys
from collections.abc import Callable

import numpy as np
import pymanopt
from pymanopt.optimizers.optimizer import Optimizer

from ..workloads import Workload
from .timing import Answer, Entrant, Solve


class WatchedProblem(pymanopt.Problem):
    """Keeps the last point whose gradient was taken.

    SteepestDescent returns one step beyond the point that passed its test, where the gradient may
    be too large again. That should not cost it a row.
    """

    tested: np.ndarray

    @property
    def riemannian_gradient(self) -> Callable[[np.ndarray], np.ndarray]:
        gradient = super().riemannian_gradient

        def watched(x: np.ndarray) -> np.ndarray:
            self.__dict__["tested"] = x  # Skips a slow setattr.
            return gradient(x)

        return watched


def autodiff(kind: type[Optimizer], max_iterations: int) -> Entrant:
    def prepare(w: Workload) -> Solve:
        M, starts = w.manifold_from(pymanopt.manifolds), [start.numpy() for start in w.starts]
        problem = WatchedProblem(M, pymanopt.function.pytorch(M)(lambda x: w.cost(x, *w.args)))
        optimizer = kind(
            min_gradient_norm=w.tolerance,
            max_iterations=max_iterations,
            max_time=math.inf,
            max_cost_evaluations=sys.maxsize,
            min_step_size=sys.float_info.epsilon,  # A shorter step cannot move a unit vector.
            verbosity=0,
        )

        def solve(start: int) -> Answer:
            result = optimizer.run(problem, initial_point=starts[start])
            ending = result.stopping_criterion.removeprefix("Terminated - ").partition(" after")[0]
            return Answer(problem.tested, result.iterations, ending=ending)

        return solve

    return prepare
