"""What the stochastic methods share: a step with no line search, onto the next minibatch."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ..helpers.control import accept_if
from ..helpers.trees import Tree, add_scaled, leaves, scale, select
from ..manifolds import Manifold
from ..method.settings import Setting, not_negative, positive
from ..problem import Evaluations, Iterate, Needs, Problem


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
    model: Tree = ()


class Decay(NamedTuple):
    """Weight decay, which follows the gradient of ½‖x‖². A weight that is not used is ()."""

    coupled: Setting = ()  # adds to the gradient
    decoupled: Setting = ()  # adds to the step

    @classmethod
    def of(cls, weight_decay: float | list[float], *, is_decoupled: bool = False) -> "Decay":
        """A list, which `fit` may pass, has a weight for each factor of a product."""
        if isinstance(weight_decay, list):
            weight: Setting = tuple(not_negative("weight_decay", each) for each in weight_decay)
        else:
            weight = not_negative("weight_decay", weight_decay) or ()
        return cls((), weight) if is_decoupled else cls(weight)

    def gradient(self, M: Manifold, x: Tree, gradient: Tree) -> Tree:
        return _decayed(M, x, gradient, self.coupled)

    def direction(self, M: Manifold, x: Tree, direction: Tree) -> Tree:
        return _decayed(M, x, direction, self.decoupled)

    @property
    def needs(self) -> Needs:
        is_used = bool(leaves(self))
        return Needs.GRADIENT | Needs.NOISE | (Needs.PENALTY if is_used else Needs.COST)


def _decayed(M: Manifold, x: Tree, vector: Tree, weight: Setting) -> Tree:
    if not leaves(weight):
        return vector
    slope = M.euclidean_to_riemannian_gradient(x, x)
    if isinstance(weight, tuple):
        return type(vector)(map(add_scaled, vector, weight, slope))
    return add_scaled(vector, weight, slope)


def checked_max_norm(max_grad_norm: float | None) -> Setting:
    return () if max_grad_norm is None else positive("max_grad_norm", max_grad_norm)


def clipped_gradient(at: Iterate, max_norm: Setting) -> Tree:
    """By the Euclidean gradient's norm, and with the constant of `clip_grad_norm_`."""
    if isinstance(max_norm, tuple):
        return at.gradient
    return scale((max_norm / (at.steepness + 1e-6)).clamp(max=1), at.gradient)


def checked_rate(M: Manifold, learning_rate: float | Sequence[float]) -> Setting:
    """One number, or one for each factor of a product."""
    if not isinstance(learning_rate, (list, tuple)):
        return positive("learning_rate", learning_rate)
    factors = getattr(M, "manifolds", None)
    if not isinstance(factors, (list, tuple)) or len(factors) != len(learning_rate):
        raise TypeError(
            f"learning_rate must be a number, or on a Product of a list one for each factor, but "
            f"{M} is given {len(learning_rate)}."
        )
    return tuple(not_negative("learning_rate", rate) for rate in learning_rate)


def move(M: Manifold, x: Tree, rate: Tensor, direction: Tree, momentum: Tree) -> tuple[Tree, Tree]:
    """Go against `direction`, and take the momentum along."""
    new = M.retraction(x, scale(-rate, direction))
    return new, M.transport(x, new, momentum)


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
    learning_rate: Setting,
    direction: Tree,
    momentum: Tree,
    squares: Tree = (),
) -> State:
    M, x = problem.manifold, state.iterate.point
    if isinstance(learning_rate, tuple):
        direction = type(direction)(map(scale, learning_rate, direction))
        learning_rate = torch.ones_like(state.damping)
    rate = learning_rate * state.damping * problem.schedule(state.steps.to(learning_rate.dtype))
    point, momentum = move(M, x, rate, direction, momentum)
    length = rate.abs() * M.norm(x, direction)  # here, so that the direction need not be stored
    candidate, batch = problem.sample(point, state.batch)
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
        step_size=torch.where(accept, length, 0.0),
        evaluations=state.evaluations.plus(1),
    )
