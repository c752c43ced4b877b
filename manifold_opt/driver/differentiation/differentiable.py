"""`differentiable=True`: a solve as a node of autograd's graph."""

import contextlib
import dataclasses
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from ...compiler import graph_leaves, inside_a_transform
from ...helpers.slow_path import warn_user
from ...helpers.trees import Tree, leaves, unflatten
from ...manifolds.real_view import joined, split
from ...problem.live import LiveOracle
from ..building.ready import Ready
from ..calls.call import Call, live_oracle
from ..result import Result, Status
from ..safety.concessions import Concessions
from ..task import Task
from .implicit import Solved, gradients_of_args


def require_differentiable(task: Task, call: Call) -> None:
    if task.functions.has_constraints:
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
    live = live_oracle(task, call, Concessions())
    with contextlib.suppress(torch.linalg.LinAlgError):  # type: ignore[attr-defined]
        if _captures_a_variable(live, call.inputs.start):
            raise ValueError(
                "The cost captures a tensor that requires grad, and differentiable=True gives "
                "derivatives only with respect to args. Pass the tensor in args, or detach it."
            )


def with_derivatives(task: Task, call: Call, ready: Ready, result: Result) -> Result:
    args = call.whole.arguments.given
    variables = [x for x in leaves(args) if isinstance(x, Tensor) and x.requires_grad]
    if not (variables and torch.is_grad_enabled()):
        return result
    if ready.concessions.differenced_gradient:
        raise ValueError(
            "differentiable=True needs a cost that autograd can follow. Use torch's functions "
            "throughout, with no detach, .data or no_grad."
        )
    if not torch.as_tensor(result.converged).all():
        warn_user(
            "The solve has not converged, and the derivatives of a solution are right only at a "
            f"minimiser. {result.message}",
            RuntimeWarning,
        )
    point, is_finite = split(result.point), result.status != Status.NONFINITE
    is_batched = call.many.args.is_batched if call.many else None
    solved = Solved(task, point, result.cost, tuple(args), is_batched, torch.as_tensor(is_finite))
    # Autograd notices when a saved tensor is changed in place, if it has a version.
    constants = [x for x in _dense(call) if not (x.requires_grad or x.is_inference())]
    cost, *parts = _Solution.apply(solved, constants, *variables)  # type: ignore[no-untyped-call]
    return dataclasses.replace(result, cost=cost, point=joined(unflatten(point, parts)))


def _dense(call: Call) -> list[Tensor]:
    given = leaves(call.whole.arguments.given)
    return [x for x in given if isinstance(x, Tensor) and x.layout is torch.strided]


def _captures_a_variable(live: LiveOracle, point: Tree) -> bool:
    """A cost may make variables of its own, but those are new on each call."""
    first, second = (graph_leaves(live.cost(point)) for _ in range(2))
    return not set(map(id, first)).isdisjoint(map(id, second))


class _Solution(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, solved: Solved, constants: list[Tensor], *variables: Tensor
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
    def forward(ctx: Any, solved: Solved, *tensors: Any) -> tuple[Tensor | None, ...]:
        count = len(tensors) - len(leaves([solved.cost, solved.point]))
        return tuple(gradients_of_args(solved, tensors[:count], *tensors[count:]))

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> None:
        raise RuntimeError(
            "differentiable=True gives first derivatives only. For second ones, take differences "
            "of the first."
        )
