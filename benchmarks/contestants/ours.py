"""manifold_opt, given nothing but the torch cost."""

from typing import Any

import manifold_opt as mo

from ..workloads import Workload
from .base import Answer, Solve


def compiled(w: Workload, max_iterations: int) -> Solve:
    M, options = w.manifold_from(mo), _options(w, max_iterations)
    solve = mo.compile(mo.trust_regions, M, w.cost, None, w.starts[0], **options)
    return lambda start: _answer(solve(w.starts[start], *w.args))


def plain(w: Workload, max_iterations: int) -> Solve:
    M, options = w.manifold_from(mo), _options(w, max_iterations)
    return lambda start: _answer(mo.trust_regions(M, w.cost, None, w.starts[start], **options))


def compilations() -> int:
    return mo.cache_info().compilations


def _options(w: Workload, max_iterations: int) -> dict[str, Any]:
    return {"args": w.args, "min_gradient_norm": w.tolerance, "max_iterations": max_iterations}


def _answer(result: Any) -> Answer:
    assert result.backend == "native", f"the solve fell back to {result.backend!r}"
    return Answer(result.point, result.iterations, result.evaluations.hessian)
