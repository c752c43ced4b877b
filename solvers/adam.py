"""Adam (Kingma and Ba, 2015) on a manifold (Bécigneul and Ganea, 2019)."""

from typing import NamedTuple

from torch import Tensor

from ..driver.entry import STOCHASTIC, solver
from ..helpers.trees import Tree, map_leaves
from ..manifolds import Manifold
from ..method.settings import Setting, below_one, positive
from ..problem import Needs, Problem
from .stochastic import State, first_state, stochastic_step


class Adam(NamedTuple):
    learning_rate: Setting
    beta1: Setting
    beta2: Setting
    eps: Setting

    @property
    def needs(self) -> Needs:
        return Needs.GRADIENT | Needs.NOISE

    def init(self, problem: Problem, start: Tree) -> State:
        M = problem.manifold
        return first_state(problem, start, M.squared_component_norms(start, M.zero_vector(start)))

    def step(self, problem: Problem, state: State) -> State:
        M, current = problem.manifold, state.iterate
        mean = _average(self.beta1, state.momentum, current.gradient)
        # Only those parts of a tangent vector may be scaled apart that are manifolds themselves.
        newest = M.squared_component_norms(current.point, current.gradient)
        squares = _average(self.beta2, state.squares, newest)
        k = (state.steps + 1).to(current.cost.dtype)
        first_bias, second_bias = 1 - self.beta1**k, 1 - self.beta2**k

        def normalised(m: Tensor, v: Tensor) -> Tensor:
            return m / (first_bias * ((v / second_bias).sqrt() + self.eps))

        direction = map_leaves(normalised, mean, squares)
        return stochastic_step(problem, state, self.learning_rate, direction, mean, squares)


def _average(beta: Tensor, old: Tree, new: Tree) -> Tree:
    return map_leaves(lambda a, b: beta * a + (1 - beta) * b, old, new)


@solver(*STOCHASTIC)
def adam(
    M: Manifold,
    *,
    learning_rate: float = 1e-3,
    betas: tuple[float, float] = (0.9, 0.999),
    eps: float = 1e-8,
) -> Adam:
    """Minimise `cost(x, *args)` over the manifold `M` by Adam. The cost may be random.

    On flat space it takes the steps of `torch.optim.Adam`, and `learning_rate`, `betas` and `eps`
    mean what they do there. Besides the options of every solver, it takes:

    batch_size: each step sees this many rows of every tensor in `args`, shuffled on the device.
    data: a DataLoader. The entries of each batch are passed to the cost, before `args`.
    epochs: in place of `max_iterations`, the number of passes over the data.
    schedule: a function that takes the number of steps so far, as a tensor, and returns a factor on
        the learning rate.
    """
    if not isinstance(betas, (tuple, list)) or len(betas) != 2:
        raise TypeError(f"betas must be a pair of numbers, but is {betas!r}.")
    beta1, beta2 = (below_one("betas", beta) for beta in betas)
    return Adam(positive("learning_rate", learning_rate), beta1, beta2, positive("eps", eps))
