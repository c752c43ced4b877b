"""geoopt's Riemannian Adam, in the usual training loop."""

from functools import partial

import geoopt

from ..workloads import Workload
from .timing import Answer, Entrant, Solve

# Stiefel's default metric is the canonical one, which is not ours and takes longer.
MANIFOLDS = {"Sphere": geoopt.Sphere, "Stiefel": partial(geoopt.Stiefel, canonical=False)}


def adam(steps: int, learning_rate: float) -> Entrant:
    def prepare(w: Workload) -> Solve:
        M = MANIFOLDS[w.manifold]()

        def solve(start: int) -> Answer:
            x = geoopt.ManifoldParameter(w.starts[start].clone(), manifold=M)
            optimizer = geoopt.optim.RiemannianAdam([x], lr=learning_rate)
            for _ in range(steps):
                x.grad = None  # Quicker than zero_grad.
                w.cost(x, *w.args).backward()
                optimizer.step()
            return Answer(x.detach(), steps)

        return solve

    return prepare
