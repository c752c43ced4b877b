"""Derivatives of a solution with respect to `args`, by the implicit function theorem.

At a minimiser grad f(x, θ) = 0. So a gradient x̄ of the point gives θ the gradient
−∂/∂θ Df(x, θ)[u], where Hess f(x)[u] = x̄, and a gradient of the cost gives it ∂f/∂θ.
"""

import contextlib
import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...helpers.matmul_precision import in_full_precision, is_reduced
from ...helpers.slow_path import step_down, warn_user
from ...helpers.trees import Tree, dot, leaves, map_leaves, unflatten, variable
from ...manifolds.manifold import spread_over
from ...manifolds.real_view import joined
from ...problem import Needs
from ...problem.functions import Functions
from ...problem.live import LiveOracle
from ..batches.axes import BatchedArgs
from ..building.shortcuts import build_or_reuse
from ..calls.preparation import new_call
from ..options import Options
from ..running.begin import start_run
from ..settings import ByDtype
from ..task import Task
from .adjoint import Adjoint

_RESIDUAL = ByDtype(1e-10, 1e-5)
_SAME_COST = {torch.float64: 1e-6, torch.float32: 1e-3}


class Solved(NamedTuple):
    task: Task
    point: Tree
    cost: Tensor
    args: tuple[Any, ...]
    is_batched: tuple[bool, ...] | None  # for each of them, in a batch
    is_finite: Tensor

    def cost_of_one(self, point: Tree, *args: Any) -> Tensor:
        task = self.task
        return LiveOracle(task.manifold, task.functions, args, task.needs).cost(point)

    def costs(self, point: Tree) -> Tensor:
        if self.is_batched is None:
            return self.cost_of_one(point, *self.args)
        args = BatchedArgs(self.args, self.is_batched)

        def of_instance(x: Tree, own: list[Tensor]) -> Tensor:
            return self.cost_of_one(x, *args.with_own(own))

        try:
            return torch.vmap(of_instance)(point, args.own)
        except (RuntimeError, ValueError) as error:
            cause = f"torch.vmap cannot map the cost ({str(error).splitlines()[0].rstrip('.')})."
            consequence = "derivatives are taken one instance after another"
            step_down([(cause, consequence)], (), strict=self.task.options.strict)
        rows = zip(*leaves(point), *args.own, strict=True)
        return torch.stack([of_instance(*unflatten((point, args.own), row)) for row in rows])


def gradients_of_args(
    solved: Solved, variables: Sequence[Tensor], of_cost: Tensor | None, *of_point: Tensor | None
) -> Sequence[Tensor | None]:
    """`variables` are the tensors in `args` that require grad. None stands for a zero."""
    if not solved.is_finite.any():
        return list(map(torch.zeros_like, variables))
    values = [solved.cost, *leaves(solved.point)]
    given = [
        torch.zeros_like(x) if g is None else g
        for x, g in zip(values, (of_cost, *of_point), strict=True)
    ]
    with torch.enable_grad():
        copies = [tensor.detach().requires_grad_() for tensor in variables]
        solved = solved._replace(args=_with_variables(solved.args, copies))
        if not solved.is_finite.all():  # a NaN would spoil the gradient of what instances share
            solved, given = _finite_part(solved), [part[solved.is_finite] for part in given]
        x = variable(solved.point)
        costs = solved.costs(x)
        _require_unchanged(solved, costs.detach())
        total = (given[0] * costs).sum()
        if any(gradient is not None for gradient in of_point):
            total = total - _slope(solved, x, costs, unflatten(x, given[1:]))
        if not total.requires_grad:  # the cost is a constant
            return [None] * len(copies)
        return torch.autograd.grad(total, copies, allow_unused=True)


def _with_variables(args: tuple[Any, ...], variables: list[Tensor]) -> tuple[Any, ...]:
    def is_variable(leaf: Any) -> bool:
        return isinstance(leaf, Tensor) and leaf.requires_grad

    remaining = iter(variables)
    return map_leaves(lambda leaf: next(remaining) if is_variable(leaf) else leaf, args)


def _finite_part(solved: Solved) -> Solved:
    assert solved.is_batched is not None
    kept = solved.is_finite
    point, cost = map_leaves(lambda leaf: leaf[kept], (solved.point, solved.cost))
    args = BatchedArgs(solved.args, solved.is_batched).at(kept)
    return solved._replace(point=point, cost=cost, args=args)


def _require_unchanged(solved: Solved, costs: Tensor) -> None:
    allowed = _SAME_COST[costs.dtype] * solved.cost.abs().clamp(min=1)
    error = (costs - solved.cost).abs()
    if not solved.task.options.check or not (error > allowed).any():
        return
    if is_reduced():  # the solve may have rounded fewer of the products than eager torch does
        exact = in_full_precision(solved.costs)(solved.point).detach()
        allowed = allowed + 10 * (exact - costs).abs().amax()
    if (error > allowed).any():
        raise RuntimeError(
            "The cost is no longer what it was in the solve, so its derivatives would be wrong. "
            "Call backward before changing what the cost captures, or pass that in args."
        )


def _slope(solved: Solved, x: Tree, costs: Tensor, of_point: Tree) -> Tensor:
    """Df(x, θ)[u], summed over the instances, as a function of θ."""
    velocity, is_twice_differentiable = _adjoint(solved, of_point)
    if is_twice_differentiable:
        gradient = torch.autograd.grad(
            costs.sum(), leaves(x), create_graph=True, materialize_grads=True
        )
        return dot(list(gradient), leaves(velocity))

    def moved(t: Tensor) -> Tree:
        return map_leaves(lambda a, v: a + spread_over(t, v) * v, solved.point, velocity)

    speed = _largest(solved, velocity)
    step = torch.finfo(costs.dtype).eps ** (1 / 3) * _largest(solved, solved.point).clamp(min=1)
    t = step / speed.where(speed > 0, 1)
    return ((solved.costs(moved(t)) - solved.costs(moved(-t))) / (2 * t)).sum()


def _largest(solved: Solved, tree: Tree) -> Tensor:
    """Of the entries of each instance."""
    rows = [leaf.reshape(*solved.cost.shape, -1) for leaf in leaves(tree)]
    return torch.cat(rows, -1).abs().amax(-1)


def _adjoint(solved: Solved, of_point: Tree) -> tuple[Tree, bool]:
    """How the point moves along u, and whether autograd's second derivatives can be trusted."""
    task = _adjoint_task(solved)
    of_point = map_leaves(Tensor.detach, of_point)
    # The norm of a tiny gradient would underflow, and one that is NaN says nothing of the Hessian.
    size = _largest(solved, of_point)
    given = map_leaves(lambda x: (x / spread_over(size, x)).nan_to_num(0).contiguous(), of_point)
    call = new_call(task, joined(solved.point), task.options, given=given)
    with contextlib.ExitStack() as stack:
        ready = build_or_reuse(task, call)
        run, _ = start_run(task, call, ready, stack)
        run.advance(0)
        report = run.outputs().report
    if not (is_regular := report["is_regular"]).all():
        where = ""
        if is_regular.ndim:
            first = solved.is_finite.nonzero()[~is_regular][0].item()
            where = f" of {int((~is_regular).sum())} instances, the first being {first},"
        warn_user(
            f"The Hessian at the solution{where} is singular or not positive definite, as far as "
            "the solve's tolerance shows, so the point's derivatives cannot be trusted. Remove the "
            "cost's symmetry, as by mo.Grassmann for a subspace, or lower min_gradient_norm.",
            RuntimeWarning,
        )
    velocity = map_leaves(lambda leaf: leaf * spread_over(size, leaf), report["velocity"])
    return velocity, ready.hessian.is_exact


def _adjoint_task(solved: Solved) -> Task:
    """From the cost alone, so that the safety nets vouch for autograd's second derivatives."""
    task, options, functions = solved.task, solved.task.options, solved.task.functions

    def half_squares(point: Tree, *args: Any) -> Tensor:
        return LiveOracle(task.manifold, functions, args, task.needs).cost(point)

    vars(half_squares)["__wrapped__"] = functions.cost  # so that messages name the user's function
    return dataclasses.replace(
        task,
        functions=Functions(
            half_squares if Needs.RESIDUALS in task.needs else functions.cost,
            hess=None if callable(functions.hess) else functions.hess,
            preconditioner=functions.preconditioner,
        ),
        method=Adjoint(_RESIDUAL, 10 * task.manifold.dim + 100),
        options=Options(
            args=solved.args,
            batch=solved.is_batched is not None and [0 if b else None for b in solved.is_batched],
            max_iterations=0,
            **{name: getattr(options, name) for name in ("backend", "strict", "fuse", "check")},
        ),
    )
