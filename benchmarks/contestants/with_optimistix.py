"""optimistix's BFGS, jitted whole. It has no Newton method for minimisation."""

from typing import Any

import jax
import jax.numpy as jnp
import optimistix as optx

from ..workloads import Workload
from . import jax_costs
from .base import Answer, Solve


class GradientNormBFGS(optx.BFGS):
    """Stops as the other contestants do, rather than when the steps become small."""

    def terminate(
        self, fn: Any, y: Any, args: Any, options: Any, state: Any, tags: Any
    ) -> tuple[jax.Array, Any]:
        small = jnp.linalg.norm(state.f_info.grad) <= self.atol
        return small & ~state.first_step, state.result  # The first state holds no gradient yet.


def bfgs(w: Workload, max_iterations: int) -> Solve:
    cost, args, starts = jax_costs.port(w)
    solver = GradientNormBFGS(rtol=0.0, atol=w.tolerance)

    @jax.jit
    def jitted(x0: jax.Array, *args: Any) -> tuple[jax.Array, jax.Array]:
        solution = optx.minimise(
            lambda x, args: cost(x, *args), solver, x0, args, max_steps=max_iterations, throw=False
        )
        return solution.value, solution.stats["num_steps"]

    def solve(start: int) -> Answer:
        point, steps = jitted(starts[start], *args)
        return Answer(point.block_until_ready(), steps, 0)

    return solve
