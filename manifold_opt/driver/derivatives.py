"""`differentiable=True`: a solve as a node of autograd's graph.

entry.py calls `solve_differentiably` in place of `solve`, and gets a result whose point and cost
autograd can follow to `args`. At a minimiser grad f(x, θ) = 0. So by the implicit function theorem
a gradient x̄ of the point gives θ the gradient −∂/∂θ Df(x, θ)[u], where Hess f(x)[u] = x̄, and a
gradient of the cost gives it ∂f/∂θ.
"""

import contextlib
import dataclasses
import itertools
import math
import time
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd import forward_ad

from ..compiler import graph_leaves, inside_a_transform
from ..helpers.diagnostics import Diagnostic, SlowPathWarner, warn_of_doubt, warn_user
from ..helpers.matmul_precision import (
    ThreadModes,
    in_full_precision,
    is_reduced,
    setting_aside,
    users_thread_modes,
)
from ..helpers.trees import Tree, dot, leaves, map_leaves, unflatten, variable
from ..manifolds.manifold import spread_over
from ..manifolds.real_view import joined, split
from ..method.adjoint import Adjoint
from ..method.settings import MAX_COUNT, ByDtype
from ..method.stop import limits_of
from ..problem import Needs
from ..problem.differences import best_step, central_difference
from ..problem.functions import Functions
from ..problem.live import LiveOracle
from ..staging.plan import Plan
from ..staging.task import Task
from .batches import BatchCall, BatchedArgs
from .call import Call
from .displays import displays_for
from .options import Options, Request
from .result import Result, Status
from .solve import explaining_errors, isolated, prepare, solve, with_inference_tensors, with_retries

_RESIDUAL = ByDtype(1e-10, 1e-5)
_SAME_COST = {torch.float64: 1e-6, torch.float32: 1e-3}


class _Solved(NamedTuple):
    task: Task
    options: Options  # those that apply to the backward pass too
    point: Tree
    cost: Tensor
    args: tuple[Any, ...]
    is_batched: tuple[bool, ...] | None  # for each of them, in a batch
    is_finite: Tensor
    modes: ThreadModes  # of the solve, whatever those of the backward pass are
    restriction: Tree
    is_sparse: bool  # whether the solve has factorised a sparse JᵀJ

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
            slow_path = Diagnostic("batch_in_sequence", cause, consequence=consequence)
            SlowPathWarner(strict=self.options.strict).warn([slow_path])
        rows = zip(*leaves(point), *args.own, strict=True)
        return torch.stack([of_instance(*unflatten((point, args.own), row)) for row in rows])


def solve_differentiably(
    call: Call, plan: Plan | None, *, is_plain_call: bool
) -> tuple[Result, Plan]:
    with explaining_errors(call):
        require_differentiable(call)  # on each call: a captured tensor may come to require grad
    result, plan = solve(call, plan, is_plain_call=is_plain_call)
    args = call.instance.arguments.originals
    variables = [x for x in leaves(args) if isinstance(x, Tensor) and x.requires_grad]
    if not (variables and torch.is_grad_enabled()):
        return result, plan
    if "gradient_by_differences" in plan.faults:
        raise ValueError(
            "differentiable=True needs a cost that autograd can follow. Use torch's functions "
            "throughout, with no detach, .data or no_grad."
        )
    if not torch.as_tensor(result.converged).all():
        cause = (
            "The solve has not converged, and the derivatives of a solution are right only at a "
            "minimiser."
        )
        doubt = Diagnostic("not_at_minimum", cause, result.message)
        warn_of_doubt(doubt)
        result = dataclasses.replace(result, diagnostics=(*result.diagnostics, doubt))
    point, is_finite = split(result.point), torch.as_tensor(result.status != Status.NONFINITE)
    is_batched = call.is_batched if isinstance(call, BatchCall) else None
    solution = point, result.cost, tuple(args), is_batched, is_finite
    held = call.instance.inputs.restriction
    held = held and held.at_solution(call.task.manifold, point)
    circumstances = users_thread_modes(), held, plan.linear_solver == "sparse"
    solved = _Solved(call.task, _for_backward(call.options), *solution, *circumstances)
    # Autograd notices when a saved tensor is changed in place, if it has a version.
    constants = [x for x in _dense(call) if not (x.requires_grad or x.is_inference())]
    cost, *parts = _Solution.apply(solved, constants, *variables)  # type: ignore[no-untyped-call]
    return dataclasses.replace(result, cost=cost, point=joined(unflatten(point, parts))), plan


def _for_backward(options: Options) -> Options:
    """Not the limit on iterations, since a few steps of the solver may need many of CG."""
    limits = [*limits_of(options.stop, "time"), options.max_time]
    seconds = min((limit for limit in limits if limit is not None), default=None)
    return Options(
        max_time=seconds, strict=options.strict, verbose=options.verbose, progress=options.progress
    )


def require_differentiable(call: Call) -> None:
    if call.task.functions.has_constraints:
        raise TypeError(
            "differentiable=True covers no equality= or inequality=. Express the constraints by "
            "the manifold, or by a penalty in the cost."
        )
    if call.gives_numpy:
        raise TypeError(
            "differentiable=True needs a point that autograd can follow. Pass x0 as a tensor."
        )
    has_tangents = (forward_ad.unpack_dual(x).tangent is not None for x in _dense(call))
    if inside_a_transform() or any(has_tangents):
        raise TypeError(
            "differentiable=True serves backward and torch.autograd.grad, but neither torch.func "
            "nor forward mode. In place of vmap, use batch=."
        )
    if not torch.is_grad_enabled():
        return
    live, start = call.task.oracle(call.example), call.example.inputs.start
    with contextlib.suppress(torch.linalg.LinAlgError):  # type: ignore[attr-defined]
        if _captures_a_variable(live, start):
            raise ValueError(
                "The cost captures a tensor that requires grad, and differentiable=True gives "
                "derivatives only with respect to args. Pass the tensor in args, or detach it."
            )


def _dense(call: Call) -> list[Tensor]:
    given = leaves(call.instance.arguments.originals)
    return [x for x in given if isinstance(x, Tensor) and x.layout is torch.strided]


def _captures_a_variable(live: LiveOracle, point: Tree) -> bool:
    """A cost may make variables of its own, but those are new on each call."""
    first, second = (graph_leaves(live.cost(point)) for _ in range(2))
    return not set(map(id, first)).isdisjoint(map(id, second))


class _Solution(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, solved: _Solved, constants: list[Tensor], *variables: Tensor
    ) -> tuple[Tensor, ...]:
        ctx.solved, ctx.count = solved, len(variables)
        ctx.save_for_backward(*variables, *constants)
        ctx.set_materialize_grads(False)
        return tuple(map(torch.clone, leaves([solved.cost, solved.point])))

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        variables = ctx.saved_tensors[: ctx.count]
        found = _Gradients.apply(ctx.solved, *variables, *gradients)  # type: ignore[no-untyped-call]
        return None, None, *found


class _Gradients(torch.autograd.Function):
    """With `once_differentiable`, second derivatives with respect to `args` would quietly be 0."""

    @staticmethod
    @isolated
    def forward(ctx: Any, solved: _Solved, *tensors: Any) -> tuple[Tensor | None, ...]:
        count = len(tensors) - len(leaves([solved.cost, solved.point]))
        with setting_aside(solved.modes):
            return tuple(_gradients_of_args(solved, tensors[:count], *tensors[count:]))

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> None:
        raise RuntimeError(
            "differentiable=True gives first derivatives only. For second ones, take differences "
            "of the first."
        )


@with_inference_tensors
def _gradients_of_args(
    solved: _Solved, variables: Sequence[Tensor], of_cost: Tensor | None, *of_point: Tensor | None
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
        box = solved.restriction and solved.restriction.of(solved.task.manifold).box
        x = variable(box.just_inside(solved.point) if box else solved.point)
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


def _finite_part(solved: _Solved) -> _Solved:
    assert solved.is_batched is not None
    kept = solved.is_finite
    stacks = solved.point, solved.cost, solved.restriction
    point, cost, restriction = map_leaves(lambda leaf: leaf[kept], stacks)
    args = BatchedArgs(solved.args, solved.is_batched).at(kept)
    return solved._replace(point=point, cost=cost, args=args, restriction=restriction)


def _require_unchanged(solved: _Solved, costs: Tensor) -> None:
    allowed = _SAME_COST[costs.dtype] * solved.cost.abs().clamp(min=1)
    error = (costs - solved.cost).abs()
    if not solved.task.check or not (error > allowed).any():
        return
    if is_reduced():  # the solve may have rounded fewer of the products than eager torch does
        exact = in_full_precision(solved.costs)(solved.point).detach()
        allowed = allowed + 10 * (exact - costs).abs().amax()
    if (error > allowed).any():
        raise RuntimeError(
            "The cost is no longer what it was in the solve, so its derivatives would be wrong. "
            "Call backward before changing what the cost captures, or pass that in args."
        )


def _slope(solved: _Solved, x: Tree, costs: Tensor, of_point: Tree) -> Tensor:
    """Df(x, θ)[u], summed over the instances, as a function of θ."""
    velocity, is_twice_differentiable = _adjoint(solved, of_point)
    if is_twice_differentiable:
        gradient = torch.autograd.grad(
            costs.sum(), leaves(x), create_graph=True, materialize_grads=True
        )
        return dot(list(gradient), leaves(velocity))

    def costs_at(t: Tensor) -> Tensor:
        moved = map_leaves(lambda a, v: a + spread_over(t, v) * v, solved.point, velocity)
        return solved.costs(moved)

    speed, step = _largest(solved, velocity), best_step(_largest(solved, solved.point).clamp(min=1))
    return central_difference(costs_at, step / speed.where(speed > 0, 1)).sum()


def _largest(solved: _Solved, tree: Tree) -> Tensor:
    """Of the entries of each instance."""
    rows = [leaf.reshape(*solved.cost.shape, -1) for leaf in leaves(tree)]
    return torch.cat(rows, -1).abs().amax(-1)


def _adjoint(solved: _Solved, of_point: Tree) -> tuple[Tree, bool]:
    """How the point moves along u, and whether autograd's second derivatives can be trusted."""
    of_point = map_leaves(Tensor.detach, of_point)
    # The norm of a tiny gradient would underflow, and one that is NaN says nothing of the Hessian.
    size = _largest(solved, of_point)
    given = map_leaves(lambda x: (x / spread_over(size, x)).nan_to_num(0).contiguous(), of_point)
    call = prepare(_adjoint_request(solved)._replace(given=given), joined(solved.point))
    state, plan = with_retries(call, None, lambda p: (_last_state(call, p), p), may_skip=True)
    if not (is_regular := state.is_regular).all():
        where = ""
        if is_regular.ndim:
            first = solved.is_finite.nonzero()[~is_regular][0].item()
            where = f" of {int((~is_regular).sum())} instances, the first being {first},"
        warn_user(
            f"The Hessian at the solution{where} is singular or not positive definite, as far as "
            "the solve's tolerance shows, so the point's derivatives cannot be trusted. Remove the "
            "cost's symmetry, as by fixed= or by mo.Grassmann for a subspace, or "
            "lower min_gradient_norm.",
            RuntimeWarning,
        )
    velocity = map_leaves(lambda leaf: leaf * spread_over(size, leaf), state.velocity)
    return velocity, plan.hessian.is_exact


def _last_state(call: Call, plan: Plan) -> Any:
    if not call.options.is_watched:
        return call.first_state(plan)
    state, seconds = _watched(call, plan), call.options.max_time
    if (is_late := ~state.search.done).any():
        warn_user(
            f"backward ran out of time after {seconds:g} seconds, with a relative residual of "
            f"{state.residual[is_late].max():.3g} in its linear system, so the point's derivatives "
            "are inexact. Raise max_time, or pass a preconditioner.",
            RuntimeWarning,
        )
    return state._replace(is_regular=state.is_regular | is_late)  # one warning is enough


def _watched(call: Call, plan: Plan) -> Any:
    """The outer loop's tests are of the point, which stays put. So the host asks for each step."""
    seconds = math.inf if call.options.max_time is None else call.options.max_time
    with contextlib.ExitStack() as stack:
        deadline, run = time.perf_counter() + seconds, call.begin(plan, stack)
        run.advance(0)
        displays = displays_for(
            call.options, call.instance.limits._replace(max_iterations=MAX_COUNT)
        )
        for display in displays:
            stack.callback(display.close, None)
        for step in itertools.count():
            progress = run.snapshot().state
            state, is_done = progress.state, progress.state.search.done
            row = torch.stack([state.iterate.cost, state.residual, state.step_size], -1)
            for display in displays:
                display.show(step, call.displayed(row[None]))
            if is_done.all() or time.perf_counter() >= deadline:
                return state
            run.load(progress._replace(outcome=progress.outcome * is_done), ~is_done)
            run.advance(1)


def _adjoint_request(solved: _Solved) -> Request:
    """From the cost alone, so that verification vouches for autograd's second derivatives."""
    task, given = solved.task, solved.task.functions

    def half_squares(point: Tree, *args: Any) -> Tensor:
        return LiveOracle(task.manifold, given, args, task.needs).cost(point)

    vars(half_squares)["__wrapped__"] = given.cost  # so that messages name the user's function
    functions = Functions(
        half_squares if Needs.RESIDUALS in task.needs else given.cost,
        hess=None if callable(given.hess) else given.hess,
        preconditioner=given.preconditioner,
    )
    options = dataclasses.replace(
        solved.options,
        args=solved.args,
        batch=solved.is_batched is not None and [0 if b else None for b in solved.is_batched],
        max_iterations=0,
        backend=task.backend,
        fuse=task.fuse,
        check=task.check,
    )
    method = Adjoint(_RESIDUAL, 10 * task.manifold.dim + 100, pauses=options.is_watched)
    if solved.is_sparse:
        functions = dataclasses.replace(given, jacobian=None)
        method = method._replace(linear_solver="sparse")
    return Request("adjoint", task.manifold, functions, method, options, (), solved.restriction)
