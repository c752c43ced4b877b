"""Many starts on one problem."""

import dataclasses
import math
import numbers
from typing import Any

import torch

from ...helpers.precision import PRECISION
from ...helpers.trees import Tree
from ...manifolds import Manifold
from ...problem.functions import Function
from ..calls.starting_point import leading_axis, random_start
from ..compiled import solve_once
from ..entry import Solver, make_task
from ..result import Result, Status
from ..validation import count


def multistart(
    solver: Solver,
    M: Manifold,
    cost: Function,
    grad: Function | None = None,
    starts: int | Tree = 32,
    **options: Any,
) -> Result:
    """Run `solver` from many starts as one batch, and give the best result.

    `starts` is a number of random points, or points stacked along a leading axis. Other options
    are the solver's, and all starts share `args`. The best has the lowest cost among those that are
    finite and feasible. Its `runs` is the result of the whole batch.
    """
    for name in options.keys() & {"x0", "batch"}:
        raise TypeError(
            f"multistart takes no {name}=. Pass a number or a stack of points as starts=."
        )
    task = make_task(solver, M, cost, grad, options)
    shared = dataclasses.replace(task.options, batch=[None] * len(task.options.args))
    if isinstance(starts, numbers.Real):
        starts = random_start(task.manifold, shared, (count("starts", starts),))
    elif leading_axis(task.manifold, starts) is None:
        raise TypeError(
            "starts must be a number of random points, or points stacked along a leading axis. "
            "For a single start, call the solver itself."
        )
    runs = solve_once(dataclasses.replace(task, options=shared), starts)
    return dataclasses.replace(runs.instance(_best(runs)), runs=runs, _saved=runs._saved)


def _best(runs: Result) -> int:
    costs = runs.cost.detach().where(runs.status != Status.NONFINITE, math.inf)
    if runs.violation is not None:  # a point that is further from feasible can cost less
        violation = runs.violation.nan_to_num(math.inf)
        is_feasible = runs.converged | (violation <= violation.min())
        costs = costs.where(is_feasible, math.inf)
    # Of runs that have found the same minimum, one that has converged is the better.
    lowest = costs.min()
    is_tied = costs <= lowest + PRECISION[costs.dtype].least_progress * lowest.abs()
    winners = is_tied & runs.converged
    return int(torch.where(winners, costs, math.inf).argmin() if winners.any() else costs.argmin())
