"""What the stochastic methods share: a step with no line search, onto the next minibatch."""

from typing import NamedTuple

import torch
from torch import Tensor

from ..helpers.control import accept_if
from ..helpers.trees import Tree, scale, select
from ..problem import Evaluations, Iterate, Problem


class State(NamedTuple):
    iterate: Iterate  # on `batch`
    batch: Tree
    momentum: Tree
    squares: Tree  # for a method that keeps a second moment
    steps: Tensor
    damping: Tensor  # below 1 only after a step has left the cost's domain
    is_accepted: Tensor  # which a step of length 0 may be, once a schedule has ended
    step_size: Tensor
    evaluations: Evaluations


def first_state(problem: Problem, start: Tree, squares: Tree = ()) -> State:
    first, batch = problem.sample(start)
    zero, rest = torch.zeros_like(first.cost), problem.manifold.zero_vector(start)
    return State(
        first,
        batch,
        rest,
        squares,
        zero.long(),
        zero + 1,
        zero.bool(),
        zero,
        Evaluations.of_start(first),
    )


def stochastic_step(
    problem: Problem,
    state: State,
    learning_rate: Tensor,
    direction: Tree,
    momentum: Tree,
    squares: Tree = (),
) -> State:
    """Go against `direction`, and take the moments along."""
    M, x = problem.manifold, state.iterate.point
    rate = learning_rate * state.damping * problem.schedule(state.steps.to(learning_rate.dtype))
    candidate, batch = problem.sample(M.retraction(x, scale(-rate, direction)), state.batch)
    momentum = M.transport(x, candidate.point, momentum)
    # A NaN would stay in the moments for ever. Without the momentum the next step may turn back.
    accept = candidate.is_finite
    return State(
        iterate=accept_if(accept, candidate, state.iterate),
        batch=batch,
        momentum=select(accept, momentum, M.zero_vector(x)),
        squares=squares,
        steps=state.steps + 1,
        damping=torch.where(accept, 1.1 * state.damping, state.damping / 2).clamp(max=1),
        is_accepted=accept,
        step_size=torch.where(accept, rate.abs() * M.norm(x, direction), 0.0),
        evaluations=state.evaluations.plus(1),
    )
