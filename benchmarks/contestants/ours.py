"""manifold_opt, given the torch cost and whatever derivatives the workload writes by hand."""

from functools import partial
from typing import Any

import manifold_opt as mo

from ..workloads import Workload
from .base import Answer, Solve


def compiled(w: Workload, max_iterations: int, **choices: Any) -> Solve:
    M, options = w.manifold_from(mo), _options(w, max_iterations)
    solve = mo.compile(mo.trust_regions, M, w.cost, x0=w.starts[0], **options, **choices)
    # A failed fusion does not show in the back end's name.
    slow_paths = solve.explain().notes
    return lambda start: _answer(solve(w.starts[start], *w.args), slow_paths)


fused = partial(compiled, fuse=True)
eager = partial(compiled, backend="eager")  # The same solver, driven from Python.


def plain(w: Workload, max_iterations: int) -> Solve:
    M, options = w.manifold_from(mo), _options(w, max_iterations)
    return lambda start: _answer(mo.trust_regions(M, w.cost, x0=w.starts[start], **options))


def compilations() -> int:
    return mo.cache_info().compilations


def _options(w: Workload, max_iterations: int) -> dict[str, Any]:
    limits = {"min_gradient_norm": w.tolerance, "max_iterations": max_iterations}
    # On a GPU a slower path is timed and named, since a run there may be hard to repeat.
    return {"args": w.args, "strict": w.device.type == "cpu", **limits, **w.derivatives}


def _answer(result: Any, slow_paths: tuple[str, ...] = ()) -> Answer:
    products = result.evaluations.hessian
    return Answer(result.point, result.iterations, products, result.backend, slow_paths)
