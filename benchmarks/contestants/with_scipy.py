"""SciPy's trust-region Newton-CG, with the hand-written NumPy derivatives."""

import math

from scipy.optimize import minimize

from ..workloads import Workload
from .base import Answer, Solve
from .numpy_derivatives import Derivatives


def trust_ncg(w: Workload, max_iterations: int) -> Solve:
    derivatives = Derivatives(w)
    starts = [start.numpy() for start in w.starts]
    options = {
        "gtol": w.tolerance,
        "maxiter": max_iterations,
        "initial_trust_radius": math.sqrt(starts[0].size) / 8,
        "max_trust_radius": math.inf,
    }

    def solve(start: int) -> Answer:
        derivatives.reset()
        result = minimize(
            derivatives.cost,
            starts[start],
            method="trust-ncg",
            jac=derivatives.gradient,
            hessp=derivatives.hessian,
            options=options,
        )
        return Answer(result.x, result.nit, derivatives.hessian_products)

    return solve
