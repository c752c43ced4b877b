"""The bar to beat: the same trust-region algorithm in JAX, jitted whole."""

from typing import Any

import jax
import jax.numpy as jnp

from ..workloads import Workload
from . import jax_costs, jax_geometry
from .base import Answer, Solve
from .jax_trust_regions import trust_regions


def whole_solve(w: Workload, max_iterations: int) -> Solve:
    M = w.manifold_from(jax_geometry)
    cost, args, starts = jax_costs.port(w)

    @jax.jit
    def jitted(x0: jax.Array, *args: Any) -> tuple[jax.Array, ...]:
        if w.copies:  # The geometry keeps them along the last axis.
            x0 = jnp.moveaxis(x0, 0, -1)
        if w.name in jax_costs.PREPARE:
            args = jax_costs.PREPARE[w.name](x0, *args)
        end = trust_regions(M, lambda x: cost(x, *args), x0, w.tolerance, max_iterations)
        return (
            jnp.moveaxis(end.x, -1, 0) if w.copies else end.x,
            end.iterations,
            end.hessian_products,
        )

    def solve(start: int) -> Answer:
        point, iterations, products = jitted(starts[start], *args)
        return Answer(point.block_until_ready(), iterations, products)

    return solve
