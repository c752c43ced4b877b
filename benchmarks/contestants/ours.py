"""manifold_opt, given the torch cost and whatever derivatives the workload writes by hand."""

from functools import partial
from typing import Any

import manifold_opt as mo

from ..workloads import Workload
from .base import Answer, Solve


def compiled(w: Workload, max_iterations: int, **choices: Any) -> Solve:
    M, options = w.manifold_from(mo), _options(w, max_iterations)
    solve = mo.compile(mo.trust_regions, M, w.cost, x0=w.starts[0], **options, **choices)
    plan = solve.explain()
    expected = choices.get("backend", plan.backend)

    def answer(start: int) -> Answer:
        result, notes = solve(w.starts[start], *w.args), plan.notes
        if result.backend != expected:  # Its time must not pass for that of the other back end.
            notes += (f"It should have run on {expected}.",)
        return _answer(result, notes, plan.reason)

    return answer


one_kernel = partial(compiled, backend="cuda_kernel")
graph = partial(compiled, backend="cuda_graph")  # For a batch it is vectorised, with masks.
eager = partial(compiled, backend="eager")  # The same solver, driven from Python.


def plain(w: Workload, max_iterations: int) -> Solve:
    M, options = w.manifold_from(mo), _options(w, max_iterations)
    return lambda start: _answer(mo.trust_regions(M, w.cost, x0=w.starts[start], **options))


def compilations() -> int:
    return mo.cache_info().compilations


def _options(w: Workload, max_iterations: int) -> dict[str, Any]:
    limits = {"min_gradient_norm": w.tolerance, "max_iterations": max_iterations}
    problem = {"args": w.args, "batch": w.batch or False, **w.derivatives}
    # On a GPU a slower path is timed and named, since a run there may be hard to repeat.
    return {"strict": w.device.type == "cpu", **limits, **problem}


def _answer(result: Any, slow_paths: tuple[str, ...] = (), reason: str | None = None) -> Answer:
    products = result.evaluations.hessian
    return Answer(result.point, result.iterations, products, result.backend, slow_paths, reason)
