"""manifold_opt's solvers as entrants, with their defaults unless a name says otherwise."""

from argparse import Namespace
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch

import manifold_opt as mo

from ..workloads import Workload
from ..workloads.network import swish_net_residuals
from .timing import Answer, Entrant, Solve

Solver = Callable[..., mo.Result]


def compiled(o: Namespace, solver: Solver, **choices: Any) -> Entrant:
    def prepare(w: Workload) -> Solve:
        options = _options(o, w) | choices
        solve = mo.compile(solver, w.manifold_from(mo), w.cost, x0=w.starts[0], **options)

        def from_start(start: int) -> Answer:
            if "generator" in choices:  # So that every round does the same work.
                choices["generator"].manual_seed(o.seed)
            return _answer(solve(w.starts[start], *w.args))

        return from_start

    return prepare


def plain(o: Namespace, solver: Solver, **choices: Any) -> Entrant:
    def prepare(w: Workload) -> Solve:
        M, options = w.manifold_from(mo), _options(o, w) | choices
        return lambda start: _answer(solver(M, w.cost, x0=w.starts[start], **options))

    return prepare


def swarm(o: Namespace, **choices: Any) -> Entrant:
    return compiled(o, mo.particle_swarm, generator=torch.Generator(), **choices)


def least_squares(o: Namespace, **choices: Any) -> Entrant:
    """Levenberg-Marquardt on swish-net, whose answers are still checked against the cost."""
    prepare = compiled(o, mo.levenberg_marquardt, **choices)
    return lambda w: prepare(replace(w, cost=partial(swish_net_residuals, **w.constants)))


def _options(o: Namespace, w: Workload) -> dict[str, Any]:
    limits = {"min_gradient_norm": w.tolerance, "max_iterations": o.max_iterations}
    return {"args": w.args, "strict": True, "backend": "eager" if o.quick else "auto", **limits}


def _answer(result: mo.Result) -> Answer:
    counts = result.evaluations
    return Answer(result.point, result.iterations, counts.cost, counts.hessian, result.status.name)
