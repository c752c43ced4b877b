"""SciPy's minimisers and least-squares solvers on swish-net, with jitted JAX callbacks.

Their own tests differ, so all are turned off, and the callback that finds a small enough gradient
ends the solve. That may be within a line search, which can only favour SciPy.
"""

import time
from collections import Counter
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from scipy.optimize import OptimizeResult, least_squares, minimize

from ..contestants import jax_costs
from ..workloads import Workload
from .timing import Answer, Entrant, Solve

MAX_SECONDS = 5  # For one start. A method that needs more is far from being SciPy's best.


class Finished(Exception):
    """Carries the point, and why the solve ends there."""


class Callbacks:
    """Each returns one array from JAX, since every further one adds to the cost of a call."""

    def __init__(self, w: Workload) -> None:
        cost, (x, y), _ = jax_costs.port(w)
        residuals = partial(jax_costs.swish_net_residuals, **w.constants)
        gradient = jax.grad(lambda theta: cost(theta, x, y))

        def gradient_and_cost(theta: Array) -> Array:
            value, g = jax.value_and_grad(cost)(theta, x, y)
            return jnp.append(g, value)

        def jacobian_and_gradient(theta: Array) -> Array:
            # A residual depends on one sample, so this is far quicker than jacfwd or jacrev.
            one = jax.value_and_grad(lambda theta, x, y: residuals(theta, x[None], y[None])[0, 0])
            r, J = jax.vmap(one, (None, 0, 0))(theta, x, y)
            return jnp.vstack([J, r @ J])

        self._cost = jax.jit(gradient_and_cost)
        self._product = jax.jit(lambda theta, v: jax.jvp(gradient, (theta,), (v,))[1])
        self._hessian = jax.jit(jax.jacfwd(gradient))
        self._residuals = jax.jit(lambda theta: residuals(theta, x, y)[0])
        self._jacobian = jax.jit(jacobian_and_gradient)
        self._tolerance = w.tolerance
        self.reset()

    def reset(self) -> None:
        self.counts: Counter[str] = Counter()
        self._deadline = time.perf_counter() + MAX_SECONDS

    def cost(self, theta: np.ndarray) -> tuple[float, np.ndarray]:
        self.counts["evaluations"] += 1
        both = np.array(self._cost(theta))
        self._test(theta, both[:-1])
        return both[-1], both[:-1]

    def product(self, theta: np.ndarray, v: np.ndarray) -> np.ndarray:
        self.counts["products"] += 1
        return np.asarray(self._product(theta, v))

    def hessian(self, theta: np.ndarray) -> np.ndarray:
        return np.asarray(self._hessian(theta))

    def residuals(self, theta: np.ndarray) -> np.ndarray:
        self.counts["evaluations"] += 1
        return np.asarray(self._residuals(theta))

    def jacobian(self, theta: np.ndarray) -> np.ndarray:
        both = np.asarray(self._jacobian(theta))
        self._test(theta, both[-1])
        return both[:-1]

    def _test(self, theta: np.ndarray, gradient: np.ndarray) -> None:
        if gradient @ gradient <= self._tolerance**2:
            raise Finished(theta.copy(), None)
        if time.perf_counter() > self._deadline:
            raise Finished(theta.copy(), f"stopped after {MAX_SECONDS} s")


Method = Callable[[Callbacks, np.ndarray], OptimizeResult]


def entrants(max_iterations: int) -> dict[str, Entrant]:
    many = 100 * max_iterations  # Evaluations, so that their limit never comes first.

    def minimiser(method: str, second: str | None = None, **options: Any) -> Method:
        if method != "TNC":  # It limits only evaluations.
            options["maxiter"] = max_iterations

        def run(f: Callbacks, x0: np.ndarray) -> OptimizeResult:
            extra = {second: {"hessp": f.product, "hess": f.hessian}[second]} if second else {}
            return minimize(f.cost, x0, method=method, jac=True, options=options, **extra)

        return run

    limits = {"ftol": 1e-15, "xtol": 1e-15, "gtol": 1e-15, "max_nfev": many}

    def fitter(method: str, **options: Any) -> Method:
        return lambda f, x0: least_squares(
            f.residuals, x0, f.jacobian, method=method, **limits, **options
        )

    def minpack(**options: Any) -> Method:
        def run(f: Callbacks, x0: np.ndarray) -> OptimizeResult:
            # It refuses fewer residuals than parameters, and zeros change nothing.
            def padded(function: Callable[[np.ndarray], np.ndarray], x: np.ndarray) -> np.ndarray:
                a = function(x)
                return np.concatenate([a, np.zeros((max(len(x) - len(a), 0), *a.shape[1:]))])

            r, J = partial(padded, f.residuals), partial(padded, f.jacobian)
            return least_squares(r, x0, J, method="lm", **limits, **options)

        return run

    methods = {
        "L-BFGS-B": minimiser("L-BFGS-B", gtol=0, ftol=0, maxfun=many),
        "L-BFGS-B maxcor=50": minimiser("L-BFGS-B", gtol=0, ftol=0, maxfun=many, maxcor=50),
        "BFGS": minimiser("BFGS", gtol=0),
        "SLSQP": minimiser("SLSQP", ftol=0),
        "CG": minimiser("CG", gtol=0),
        "TNC": minimiser("TNC", gtol=0, ftol=0, xtol=0, maxfun=many),
        "Newton-CG": minimiser("Newton-CG", "hessp", xtol=0),
        "trust-ncg": minimiser("trust-ncg", "hessp", gtol=0),
        "trust-krylov": minimiser("trust-krylov", "hessp", gtol=0),
        "trust-exact": minimiser("trust-exact", "hess", gtol=0),
        "trf": fitter("trf"),
        "trf lsmr": fitter("trf", tr_solver="lsmr"),
        "dogbox": fitter("dogbox"),
        "lm": minpack(),
        "lm x_scale=1": minpack(x_scale=1.0),
    }
    callbacks = cache(Callbacks)  # The methods share what is jitted.

    def prepare(method: Method, w: Workload) -> Solve:
        f, starts = callbacks(w), [start.numpy() for start in w.starts]

        def solve(start: int) -> Answer:
            f.reset()
            try:
                result = method(f, starts[start].copy())
                point, ending = result.x, result.message
            except Finished as finished:
                point, ending = finished.args
            return Answer(point, None, f.counts["evaluations"], f.counts["products"], ending)

        return solve

    return {f"scipy {name}": partial(prepare, method) for name, method in methods.items()}
