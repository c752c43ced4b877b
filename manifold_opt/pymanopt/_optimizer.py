"""`Optimizer`: the options that pymanopt's optimizers share, and the run of one solve.

The classes of optimizers.py pass it a solver and a `Translated` problem, and get an
`OptimizerResult`.
"""

import collections
import math
import time
from typing import Any

from ..driver.entry import Solver, make_request, solve_once
from ..driver.result import Result
from ..helpers.trees import Tree
from ..method.settings import MAX_COUNT
from ..problem import Needs
from ._problem import Translated
from ._result import OptimizerResult, stopping_criterion


class Optimizer:
    def __init__(
        self,
        max_time: float = 1000,
        max_iterations: float = 1000,
        min_gradient_norm: float = 1e-6,
        min_step_size: float = 1e-10,
        max_cost_evaluations: float = 5000,
        verbosity: int = 2,
        log_verbosity: int = 0,
        *,
        backend: str = "auto",
        strict: bool = False,
    ) -> None:
        self._limits: dict[str, Any] = {
            "max_time": max_time,
            "max_iterations": max_iterations,
            "min_gradient_norm": min_gradient_norm,
            "min_step_size": min_step_size,
            "max_cost_evaluations": max_cost_evaluations,
        }
        self._verbosity, self._log_verbosity = verbosity, log_verbosity
        self._backend, self._strict = backend, strict
        self._parameters: dict[str, Any] | None = None  # for the log

    def __str__(self) -> str:
        return type(self).__name__

    def _run(
        self,
        solver: Solver,
        problem: Translated,
        initial_point: Tree,
        options: dict[str, Any],
        limits: dict[str, Any] | None = None,
        earlier_evaluations: int = 0,
    ) -> OptimizerResult:
        limits, began = limits or self._limits, time.time()
        if initial_point is None:  # drawn as pymanopt would, so that a seeded script starts alike
            initial_point = problem.problem.manifold.random_point()
        start = problem.our_point(initial_point)
        visits = {0: (began, problem.their_point(start))}

        def visit(result: Result) -> None:
            visits[int(result.iterations)] = time.time(), problem.their_point(result.point)

        options = problem.functions | options
        options |= {
            "max_time": None if limits["max_time"] == math.inf else limits["max_time"],
            "max_iterations": as_count(limits["max_iterations"]),
            "min_gradient_norm": limits["min_gradient_norm"],
            "verbose": self._verbosity >= 2,
            "callback": visit if self._log_verbosity >= 1 else None,
            "backend": self._backend,
            "strict": self._strict,
        }
        cost, grad = options.pop("cost"), options.pop("grad", None)
        request = make_request(solver, problem.manifold, cost, grad, options)
        has_gradient = Needs.GRADIENT in request.method.needs
        request = request._replace(
            # A limit on evaluations comes as stop=, which would replace the test of convergence.
            keeps_own_test=not has_gradient,
            # That functions on arrays stay in Python is no news to a user of pymanopt.
            expected=("numpy_function",) if problem.has_callback else (),
        )
        result = solve_once(request, start)

        seconds, norm = time.time() - began, result.gradient_norm.item()
        evaluations = earlier_evaluations + int(result.evaluations.cost)
        is_out_of_evaluations = result.iterations < options["max_iterations"]
        reason = stopping_criterion(result, bool(is_out_of_evaluations), seconds)
        if self._verbosity >= 1:
            print(reason, end="\n\n")
        return OptimizerResult(
            point=problem.their_point(result.point),
            cost=result.cost.item(),
            iterations=int(result.iterations),
            stopping_criterion=reason,
            time=seconds,
            cost_evaluations=evaluations,
            step_size=result.history.step_size[-1].item(),
            gradient_norm=norm if has_gradient else None,
            log={
                "optimizer": str(self),
                "stopping_criteria": dict(limits),
                "optimizer_parameters": self._parameters,
                "iterations": _entries(result, visits) if self._log_verbosity >= 1 else None,
            },
            status=result.status,
            backend=result.backend,
        )


def as_count(limit: float) -> int:
    """A limit as an integer. Scripts also write 1e5 and numpy.inf."""
    return math.ceil(min(limit, MAX_COUNT))


def _entries(result: Result, visits: dict[int, tuple[float, Tree]]) -> dict[str, list[Any]]:
    """The log. As in pymanopt, each iteration has one entry, with the point that it began at."""
    history, steps = result.history, range(max(len(result.history) - 1, 1))
    entries: dict[str, list[Any]] = {
        "time": [visits[step][0] for step in steps],
        "iteration": [step + 1 for step in steps],
        "point": [visits[step][1] for step in steps],
        "cost": history.cost.tolist()[: len(steps)],
    }
    if not history.gradient_norm.isnan().all():
        entries["gradient_norm"] = history.gradient_norm.tolist()[: len(steps)]
    return collections.defaultdict(list, entries)
