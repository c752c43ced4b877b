"""The bar to beat: the same trust-region algorithm in JAX, jitted whole."""

from typing import Any

import jax

from ..workloads import Workload
from . import jax_costs, jax_geometry
from .base import Answer, Solve
from .jax_trust_regions import trust_regions


def whole_solve(w: Workload, max_iterations: int) -> Solve:
    M = w.manifold_from(jax_geometry)
    cost, args, starts = jax_costs.port(w)

    @jax.jit
    def jitted(x0: jax.Array, *args: Any) -> tuple[jax.Array, ...]:
        end = trust_regions(M, lambda x: cost(x, *args), x0, w.tolerance, max_iterations)
        return end.x, end.iterations, end.hessian_products

    def solve(start: int) -> Answer:
        point, iterations, products = jitted(starts[start], *args)
        return Answer(point.block_until_ready(), iterations, products)

    return solve
