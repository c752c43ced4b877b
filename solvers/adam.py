"""Adam (Kingma and Ba, 2015) on a manifold (Bécigneul and Ganea, 2019)."""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from ..driver.entry import STOCHASTIC, solver
from ..helpers.trees import Tree, map_leaves
from ..manifolds import Manifold
from ..method.settings import Setting, below_one, positive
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


class Adam(NamedTuple):
    learning_rate: Setting
    beta1: Setting
    beta2: Setting
    eps: Setting
    decay: Decay = Decay()
    max_grad_norm: Setting = ()

    @property
    def needs(self) -> Needs:
        return self.decay.needs

    def init(self, problem: Problem, start: Tree) -> State:
        M = problem.manifold
        return first_state(problem, start, M.squared_component_norms(start, M.zero_vector(start)))

    def step(self, problem: Problem, state: State) -> State:
        M, x = problem.manifold, state.iterate.point
        gradient = self.decay.gradient(M, x, clipped_gradient(state.iterate, self.max_grad_norm))
        mean, squares = self.averages(M, x, gradient, state.momentum, state.squares)
        k = (state.steps + 1).to(self.eps.dtype)
        direction = self.direction(M, x, mean, squares, k, problem.sparse_factors)
        return stochastic_step(problem, state, self.learning_rate, direction, mean, squares)

    def averages(
        self, M: Manifold, x: Tree, gradient: Tree, mean: Tree, squares: Tree
    ) -> tuple[Tree, Tree]:
        # Only those parts of a tangent vector may be scaled apart that are manifolds themselves.
        newest = M.squared_component_norms(x, gradient)
        return _average(self.beta1, mean, gradient), _average(self.beta2, squares, newest)

    def direction(
        self, M: Manifold, x: Tree, mean: Tree, squares: Tree, k: Tensor, sparse: Sequence[int] = ()
    ) -> Tree:
        """In step k. `sparse` are the factors that are sparse embeddings."""
        biases, eps = (1 - self.beta1**k, 1 - self.beta2**k), map_leaves(lambda _: self.eps, mean)
        for factor in sparse:  # torch's SparseAdam adds it before it corrects the bias
            eps[factor] = self.eps / biases[1].sqrt()

        def normalised(m: Tensor, v: Tensor, eps: Tensor) -> Tensor:
            first_bias, second_bias = (bias.to(v.dtype) for bias in biases)
            return m / (first_bias * ((v / second_bias).sqrt() + eps))

        return self.decay.direction(M, x, map_leaves(normalised, mean, squares, eps))


def _average(beta: Tensor, old: Tree, new: Tree) -> Tree:
    return map_leaves(lambda a, b: beta * a + (1 - beta) * b, old, new)


@solver(*STOCHASTIC)
def adam(
    M: Manifold,
    *,
    learning_rate: float = 1e-3,
    betas: tuple[float, float] = (0.9, 0.999),
    eps: float = 1e-8,
    weight_decay: float = 0.0,
    decoupled_weight_decay: bool = False,
    max_grad_norm: float | None = None,
) -> Adam:
    """Minimise `cost(x, *args)` over the manifold `M` by Adam. The cost may be random.

    On flat space it takes the steps of `torch.optim.Adam`, and `learning_rate`, `betas`, `eps`,
    `weight_decay` and `decoupled_weight_decay` mean what they do there. Besides the options of
    every solver, it takes:

    max_grad_norm: a longer Euclidean gradient is scaled down to this, as by `clip_grad_norm_`.
    batch_size: each step sees this many rows of every tensor in `args`, shuffled on the device.
    data: a DataLoader. The entries of each batch are passed to the cost, before `args`.
    epochs: in place of `max_iterations`, the number of passes over the data.
    schedule: a function that takes the number of steps so far, as a tensor, and returns a factor on
        the learning rate.
    """
    rate, eps = checked_rate(M, learning_rate), positive("eps", eps)
    decay = Decay.of(weight_decay, is_decoupled=decoupled_weight_decay)
    return Adam(rate, *checked_betas(betas), eps, decay, checked_max_norm(max_grad_norm))


def checked_betas(betas: tuple[float, float]) -> tuple[float, float]:
    if not isinstance(betas, (tuple, list)) or len(betas) != 2:
        raise TypeError(f"betas must be a pair of numbers, but is {betas!r}.")
    return below_one("betas", betas[0]), below_one("betas", betas[1])
