"""`mo.fit` on one network: its first call, and then its speed."""

import copy
import time
from statistics import median
from typing import Any

import torch

import manifold_opt as mo

from . import NETWORKS

MAX_INNER_ITERATIONS = 10


def first_call(network: str, sizes: dict[str, int], check: bool) -> dict[str, Any]:
    built = NETWORKS[network](**sizes)
    began = time.perf_counter()
    result = mo.fit(
        built.module, built.loss, max_iterations=1, max_inner_iterations=1, check=check, strict=True
    )
    # Not `compile_time`, which leaves out the checks that follow a solve.
    return {"seconds": time.perf_counter() - began - result.time, "backend": result.backend}


def speed(network: str, sizes: dict[str, int], iterations: int, repeats: int) -> dict[str, Any]:
    built = NETWORKS[network](**sizes)

    def held_out() -> float:
        with torch.no_grad():
            return built.held_out_loss().item()

    def fit(**options: Any) -> mo.Result:
        limits = {"max_inner_iterations": MAX_INNER_ITERATIONS, "min_gradient_norm": 0}
        return mo.fit(built.module, built.loss, check=False, strict=True, **limits, **options)

    before = held_out()
    seconds = fit(max_iterations=iterations).time
    figures: dict[str, Any] = {"before": before, "after": held_out(), "fit": seconds}
    fitted = copy.deepcopy(built.module.state_dict())

    def sample(backend: str) -> tuple[float, float, int]:
        # From the fitted point, where CG runs longer than at the start, so products dominate.
        built.module.load_state_dict(fitted)
        start = fit(backend=backend, max_iterations=0).time
        solve = fit(backend=backend, max_iterations=2, kappa=1e-9)
        products = int(solve.evaluations.hessian)
        return start, (solve.time - start) / products, products

    rounds = [{name: sample(name) for name in ("auto", "eager")} for _ in range(repeats)]
    for name in ("auto", "eager"):
        medians = map(median, zip(*(samples[name] for samples in rounds), strict=True))
        figures[name] = dict(zip(("gradient", "product", "products"), medians, strict=True))
    return figures
