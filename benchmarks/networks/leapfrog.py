"""A recurrent classifier whose state follows Hamilton's equations, by leapfrog steps."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .base import Network, seeded

DT = 0.1
BATCH = 16
INPUTS = 4
HIDDEN = 32
CLASSES = 3

State = tuple[Tensor, Tensor]


class Leapfrog(nn.Module):
    """The steps as a Python loop."""

    def __init__(self, hidden: int, dropout: float = 0.0) -> None:
        super().__init__()
        # A spring that is stiff beside the coupling keeps a thousand steps from being chaotic.
        self.alpha = nn.Parameter(torch.tensor(1.0))
        self.beta = nn.Parameter(torch.tensor(1.0))
        self.W = nn.Parameter(0.2 * torch.randn(hidden, hidden) / hidden**0.5)
        self.W_in = nn.Parameter(0.2 * torch.randn(INPUTS, hidden))
        self.b = nn.Parameter(0.1 * torch.randn(hidden))
        self.epsilon = nn.Parameter(0.01 * torch.randn(hidden))
        self.dropout = nn.Dropout(dropout)
        self.readout = nn.Linear(INPUTS + hidden, CLASSES)

    def step(self, state: State, u: Tensor) -> tuple[State, Tensor]:
        phi, pi = state
        h = phi + DT * pi / 2
        t = torch.tanh(self.beta * h)
        g = (
            self.alpha * h
            + (1 - t**2) * (t @ self.W + t @ self.W.T) / (2 * self.beta)
            + (self.b + u @ self.W_in) * (1 - torch.tanh(h) ** 2)
        )
        pi = pi - DT * g
        phi = h + DT * pi / 2
        return (phi, pi + self.epsilon), phi

    def trajectory(self, state: State, inputs: Tensor) -> Tensor:
        positions = []
        for u in inputs:
            state, phi = self.step(state, u)
            positions.append(phi)
        return torch.stack(positions)

    def forward(self, inputs: Tensor) -> Tensor:
        rest = inputs.new_zeros(inputs.shape[1], len(self.b))
        phi = self.dropout(self.trajectory((rest, rest), inputs))
        return self.readout(torch.cat([inputs, phi], dim=-1).mean(0))


class ScannedLeapfrog(Leapfrog):
    """The steps with `mo.scan`."""

    def trajectory(self, state: State, inputs: Tensor) -> Tensor:
        import manifold_opt as mo  # Here, so that the other forms need only torch.

        return mo.scan(self.step, state, inputs)[1]


def examples(
    steps: int,
    batch: int = BATCH,
    hidden: int = HIDDEN,
    dtype: torch.dtype = torch.float32,
    seed: int = 0,
) -> list[tuple[Tensor, Tensor]]:
    """Inputs and class probabilities: one pair to train on, and one to hold out."""
    with seeded(seed + 1), torch.no_grad():
        teacher = Leapfrog(hidden).to(dtype)
        # Each sequence has a level of its own, or all long ones would have the same time mean.
        inputs = torch.randn(2, 1, batch, INPUTS) + torch.randn(2, steps, batch, INPUTS)
        # Probabilities, since a model of this size learns sixteen hard labels by heart.
        return [(u, (4 * teacher(u)).softmax(-1)) for u in inputs.to(dtype)]


def build(
    *,
    scan: bool,
    steps: int = 1000,
    batch: int = BATCH,
    hidden: int = HIDDEN,
    dropout: float = 0.0,
    dtype: torch.dtype = torch.float32,
    seed: int = 0,
) -> Network:
    with seeded(seed):
        model = (ScannedLeapfrog if scan else Leapfrog)(hidden, dropout).to(dtype)
    training, held_out = examples(steps, batch, hidden, dtype, seed)

    def loss(inputs: Tensor, targets: Tensor) -> Tensor:
        return F.cross_entropy(model(inputs), targets)

    return Network(model, lambda: loss(*training), lambda: loss(*held_out))
