"""Stochastic gradient descent on a manifold (Bonnabel, 2013), with Polyak's momentum."""

from typing import NamedTuple

from ..driver.entry import STOCHASTIC, solver
from ..helpers.trees import Tree, add_scaled
from ..manifolds import Manifold
from ..method.settings import Setting, below_one
from ..problem import Needs, Problem
from .stochastic import (
    Decay,
    State,
    checked_max_norm,
    checked_rate,
    clipped_gradient,
    first_state,
    stochastic_step,
)


class StochasticGradient(NamedTuple):
    learning_rate: Setting
    momentum: Setting
    nesterov: bool
    decay: Decay = Decay()
    max_grad_norm: Setting = ()

    @property
    def needs(self) -> Needs:
        return self.decay.needs

    def init(self, problem: Problem, start: Tree) -> State:
        return first_state(problem, start)

    def step(self, problem: Problem, state: State) -> State:
        M, x = problem.manifold, state.iterate.point
        gradient = self.decay.gradient(M, x, clipped_gradient(state.iterate, self.max_grad_norm))
        direction, velocity = self.direction(gradient, state.momentum)
        return stochastic_step(problem, state, self.learning_rate, direction, velocity)

    def direction(self, gradient: Tree, velocity: Tree) -> tuple[Tree, Tree]:
        """Also gives the new velocity."""
        velocity = add_scaled(gradient, self.momentum, velocity)
        return add_scaled(
            gradient, self.momentum, velocity
        ) if self.nesterov else velocity, velocity


@solver(*STOCHASTIC)
def stochastic_gradient(
    M: Manifold,
    *,
    learning_rate: float = 1e-2,
    momentum: float = 0.0,
    nesterov: bool = False,
    weight_decay: float = 0.0,
    max_grad_norm: float | None = None,
) -> StochasticGradient:
    """Minimise `cost(x, *args)` over the manifold `M` by stochastic gradient descent.

    On flat space it takes the steps of `torch.optim.SGD`, and `learning_rate`, `momentum`,
    `nesterov` and `weight_decay` mean what they do there. It takes random costs, minibatches,
    schedules and `max_grad_norm` as `adam` does.
    """
    rate, momentum = checked_rate(M, learning_rate), below_one("momentum", momentum)
    decay, max_norm = Decay.of(weight_decay), checked_max_norm(max_grad_norm)
    return StochasticGradient(rate, momentum, bool(nesterov), decay, max_norm)
