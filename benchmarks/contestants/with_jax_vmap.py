"""The bar for a batch: JAX's trust regions under `jax.vmap`, on the workload's own device."""

import os
from typing import Any

from ..workloads import Workload
from .base import Answer, Solve, Unavailable


def whole_batch(w: Workload, max_iterations: int) -> Solve:
    # JAX reads these as it starts, hence the late imports.
    if w.device.type == "cuda":
        os.environ["BENCHMARK_JAX_PLATFORMS"] = ""  # All that it has.
        os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # It shares the card with torch.
    import jax

    from . import jax_costs, jax_geometry
    from .jax_trust_regions import trust_regions

    try:
        device = jax.devices(w.device.type)[w.device.index or 0]
    except RuntimeError as error:
        raise Unavailable(f"JAX does not see {w.device}") from error
    M = w.manifold_from(jax_geometry)

    def one(x0: jax.Array, *args: Any) -> tuple[jax.Array, ...]:
        end = trust_regions(
            M, lambda X: jax_costs.brockett(X, *args), x0, w.tolerance, max_iterations
        )
        return end.x, end.iterations, end.hessian_products

    jitted = jax.jit(jax.vmap(one, (0, *w.batch)))
    starts, args = (
        jax.device_put([t.cpu().numpy() for t in tensors], device) for tensors in (w.starts, w.args)
    )
    return lambda start: Answer(*jax.block_until_ready(jitted(starts[start], *args)))
