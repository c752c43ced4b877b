"""Stochastic gradient descent on a manifold (Bonnabel, 2013), with Polyak's momentum."""

from typing import NamedTuple

from ..driver.entry import STOCHASTIC, solver
from ..helpers.trees import Tree, add_scaled
from ..manifolds import Manifold
from ..method.settings import Setting, below_one, positive
from ..problem import Needs, Problem
from .stochastic import State, first_state, stochastic_step


class StochasticGradient(NamedTuple):
    learning_rate: Setting
    momentum: Setting
    nesterov: bool

    @property
    def needs(self) -> Needs:
        return Needs.GRADIENT | Needs.NOISE

    def init(self, problem: Problem, start: Tree) -> State:
        return first_state(problem, start)

    def step(self, problem: Problem, state: State) -> State:
        gradient = state.iterate.gradient
        velocity = add_scaled(gradient, self.momentum, state.momentum)
        direction = add_scaled(gradient, self.momentum, velocity) if self.nesterov else velocity
        return stochastic_step(problem, state, self.learning_rate, direction, velocity)


@solver(*STOCHASTIC)
def stochastic_gradient(
    M: Manifold, *, learning_rate: float = 1e-2, momentum: float = 0.0, nesterov: bool = False
) -> StochasticGradient:
    """Minimise `cost(x, *args)` over the manifold `M` by stochastic gradient descent.

    On flat space it takes the steps of `torch.optim.SGD`, and `learning_rate`, `momentum` and
    `nesterov` mean what they do there. It takes random costs, minibatches and schedules as `adam`
    does.
    """
    return StochasticGradient(
        positive("learning_rate", learning_rate), below_one("momentum", momentum), bool(nesterov)
    )
