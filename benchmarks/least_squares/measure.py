"""A problem comes in, and a row of figures goes out. __main__.py prints them.

Each of our timed calls gets the edges or observations in a new order. So its time includes the
analysis of the pattern, as GTSAM's does.
"""

import math
import multiprocessing
import os
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from statistics import median
from typing import Any, NamedTuple

import torch
from torch import Tensor

import manifold_opt as mo

from ..memory import peak_bytes
from . import with_gtsam
from .problems import Problem, chain

SLACK = 1e-5  # of GTSAM's cost
PATIENCE = 60  # seconds, after which our solve counts as failed
Row = dict[str, Any]
Rows = tuple[Tensor, ...]


class Timer(NamedTuple):
    clock: Callable[[], float]
    repeats: int

    def once(self, call: Callable[..., Any], *args: Any) -> float:
        began = self.clock()
        call(*args)
        return self.clock() - began

    def medians(self, problem: Problem, *calls: Callable[[Rows], Any]) -> list[float]:
        """The calls take turns."""
        turns = [[self.once(c, problem.new_rows()) for c in calls] for _ in range(self.repeats)]
        return [*map(median, zip(*turns, strict=True))]


def solving(problem: Problem, timer: Timer) -> Row:
    peer, solve = with_gtsam.graph_of(problem), problem.compiled()
    result, (cost, steps) = solve(max_time=PATIENCE), with_gtsam.solve(*peer)
    _require_same_cost(result.history.cost[0].item(), peer[0].error(peer[1]))
    goal = cost * (1 + SLACK)
    needed = int((result.history.cost > goal).sum())

    def to_goal(rows: Rows) -> None:
        """Another order may need more steps. The attempts that fall short are timed too."""
        nonlocal needed
        while (short := solve(problem.start, *rows, max_iterations=needed)).cost > goal:
            if short.iterations < needed:
                raise RuntimeError(f"In another order, the solve misses GTSAM's cost: {short}")
            needed += 1

    calls = [lambda _: with_gtsam.solve(*peer)]
    if result.cost <= goal and result.status is not mo.Status.MAX_TIME:  # or no time counts
        problem.solve(problem.rows)
        calls += [lambda rows: solve(problem.start, *rows), problem.solve, to_goal]
    theirs, ours, plain, early, *_ = *timer.medians(problem, *calls), *[math.nan] * 3
    return {
        "GTSAM, s": theirs,
        "its steps": steps,
        "compiled, s": ours,
        "plain, s": plain,
        "steps": int(result.iterations),
        "status": result.status.name,
        "solver": f"{solve.explain().linear_solver}, {result.backend}",
        "cost ÷ GTSAM's − 1": result.cost.item() / cost - 1,
        "speed-up": theirs / ours,
        "to GTSAM's cost, s": early,
        "steps to it": needed,
        "speed-up to it": theirs / early,
    }


def _require_same_cost(ours: float, theirs: float) -> None:
    if not math.isclose(ours, theirs, rel_tol=1e-8):
        raise RuntimeError(f"At the start our cost is {ours!r}, but GTSAM's is {theirs!r}.")


def marginals(problem: Problem, timer: Timer, only_last: bool) -> Row:
    """Of a pose graph in space, at our solution."""
    R, t = x = problem.solve(problem.rows).point
    graph, values = with_gtsam.graph_of(problem._replace(start=x))
    keys = (~problem.options["fixed"]).nonzero()[-1 if only_last else 0 :, 0].tolist()

    def ours(rows: Rows) -> Tensor:
        return mo.covariance(
            problem.M, problem.residuals, x, args=rows, blocks=keys, **problem.options
        )

    def theirs(_: Rows) -> Tensor:
        return with_gtsam.marginals(graph, values, keys)

    B = torch.stack([_from_gtsam(R[k], t[k]) for k in keys])
    expected = B @ theirs(()) @ B.mT
    error = (ours(problem.rows) - expected).norm(dim=(1, 2)) / expected.norm(dim=(1, 2))
    peer, own = timer.medians(problem, theirs, ours)
    figures = {"GTSAM, s": peer, "ours, s": own, "speed-up": peer / own}
    return {"poses": len(keys), **figures, "largest relative difference": error.max().item()}


def _from_gtsam(R: Tensor, t: Tensor) -> Tensor:
    """Takes GTSAM's coordinates, a rotation vector and a shift in the pose's frame, to ours."""
    G, axes = mo.SpecialEuclideanGroup(3), torch.eye(3, dtype=t.dtype)
    turns = [(torch.linalg.cross(axes, axis.expand(3, 3)), 0 * t) for axis in axes]
    shifts = [(0 * R, R @ axis) for axis in axes]
    return torch.stack([G.to_coordinates((R, t), v) for v in turns + shifts], 1)


def backward(problem: Problem, timer: Timer) -> Row:
    """The derivative of the poses' spread with respect to each measured translation."""
    solve, turns = problem.compiled(), []
    for _ in range(1 + timer.repeats):  # The first compiles.
        rows = problem.new_rows()
        forward = timer.once(solve, problem.start, *problem.new_rows())
        rows[3].requires_grad_()
        spread = problem.solve(rows, differentiable=True).point[1].var(0).sum()
        turns.append((forward, timer.once(spread.backward)))
        if not (rows[3].grad.isfinite().all() and rows[3].grad.any()):
            raise RuntimeError(f"backward gave {rows[3].grad}")
    forward, back = map(median, zip(*turns[1:], strict=True))
    return {"solve, s": forward, "backward, s": back, "backward ÷ solve": back / forward}


def first_answer(problem: Problem, timer: Timer) -> Row:
    """By the wall clock, since the C compiler is another process."""
    timer, peer = timer._replace(clock=time.perf_counter), with_gtsam.graph_of(problem)
    turns = [
        (timer.once(with_gtsam.solve, *peer), _in_new_process(_first_solve, problem))
        for _ in range(timer.repeats)
    ]
    theirs, ours = map(median, zip(*turns, strict=True))
    return {"GTSAM, s": theirs, "first answer, s": ours, "÷ GTSAM's": ours / theirs}


def _first_solve(problem: Problem) -> float:
    with tempfile.TemporaryDirectory() as folder:
        os.environ["MANIFOLD_OPT_CACHE"] = folder
        return Timer(time.perf_counter, 1).once(problem.solve, problem.rows)


def scaling(poses: int, timer: Timer) -> Row:
    """The first steps on a chain, with their share of the analysis. Memory includes the data."""
    return _in_new_process(_chain_steps, poses, timer)


def _chain_steps(poses: int, timer: Timer, steps: int = 5) -> Row:
    imported, problem, results = peak_bytes(), chain(poses), []
    solve = problem.compiled()

    def run(rows: Rows) -> None:
        results[:] = [solve(problem.start, *rows, max_iterations=steps)]

    (seconds,), (result,) = timer.medians(problem, run), results
    step, peak = seconds / int(result.iterations), peak_bytes() - imported
    return {
        "solver": f"{solve.explain().linear_solver}, {result.backend}",
        "cost ÷ the start's": (result.cost / result.history.cost[0]).item(),
        "s a step": step,
        "µs a step and pose": 1e6 * step / poses,
        "peak MB, less imports": round(peak / 1e6),
        "kB a pose": peak / 1e3 / poses,
    }


def _in_new_process(function: Callable[..., Any], *args: Any) -> Any:
    """It inherits the pinning."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as child:
        return child.submit(function, *args).result()
