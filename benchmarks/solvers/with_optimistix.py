"""optimistix's quasi-Newton and least-squares solvers on swish-net, each jitted whole."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import lineax
import optimistix as optx

from ..contestants import jax_costs
from ..contestants.with_optimistix import GradientNormBFGS
from ..workloads import Workload
from .timing import Answer, Entrant, Solve


class GradientNormLBFGS(optx.LBFGS):
    terminate = GradientNormBFGS.terminate


class GradientNormLM(optx.LevenbergMarquardt):
    """Stops as the other contestants do, rather than when the steps become small."""

    def terminate(
        self, fn: Any, y: Any, args: Any, options: Any, state: Any, tags: Any
    ) -> tuple[jax.Array, Any]:
        small = jnp.linalg.norm(state.f_info.compute_grad()) <= self.atol
        return small & ~state.first_step, state.result  # The first state holds no Jacobian yet.


def entrants(max_iterations: int) -> dict[str, Entrant]:
    cholesky = lineax.Normal(lineax.Cholesky())  # Less accurate than its default, QR, but quicker.
    solvers = {
        "BFGS": GradientNormBFGS,
        "LBFGS": GradientNormLBFGS,
        "LevenbergMarquardt": GradientNormLM,
        "LevenbergMarquardt Cholesky": partial(GradientNormLM, linear_solver=cholesky),
    }
    return {
        f"optimistix {name}": partial(_prepare, kind, max_iterations)
        for name, kind in solvers.items()
    }


def _prepare(kind: Any, max_iterations: int, w: Workload) -> Solve:
    function, args, starts = jax_costs.port(w)
    solver, run = kind(rtol=0.0, atol=w.tolerance), optx.minimise
    if isinstance(solver, GradientNormLM):
        function, run = partial(jax_costs.swish_net_residuals, **w.constants), optx.least_squares

    @jax.jit
    def jitted(x0: jax.Array, *args: Any) -> tuple[jax.Array, jax.Array]:
        solution = run(
            lambda x, args: function(x, *args),
            solver,
            x0,
            args,
            max_steps=max_iterations,
            throw=False,
        )
        return solution.value, solution.stats["num_steps"]

    def solve(start: int) -> Answer:
        point, steps = jitted(starts[start], *args)
        return Answer(point.block_until_ready(), evaluations=steps)  # Trials count as its steps.

    return solve
