"""A network shapes a nuclear optical potential, and is fitted to neutron cross-sections.

Lengths are in fm and energies in MeV.
"""

import math
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .base import Network, seeded

R_MAX = 12.5
TWO_M_OVER_HBAR2 = 0.0483
REAL_DEPTH, IMAGINARY_DEPTH = 45.0, 8.0
RADIUS, DIFFUSENESS = 1.25, 0.65
# Of the isotopes A - 1, A and A + 1 in a natural target.
ABUNDANCES = (0.2, 0.5, 0.3)


@dataclass
class Experiment:
    energy: float
    mass: int
    charge: int
    natural: bool
    # P_l(cos θ), with a row for each of this experiment's angles.
    legendre: Tensor


def legendre(x: Tensor, waves: int) -> Tensor:
    P = [torch.ones_like(x), x]
    for n in range(1, waves - 1):
        P.append(((2 * n + 1) * x * P[n] - n * P[n - 1]) / (n + 1))
    return torch.stack(P[:waves], dim=-1)


def outgoing_wave(x: Tensor, waves: int) -> Tensor:
    """The Riccati-Hankel functions that tend to exp(i(x - lπ/2))."""
    H = [torch.exp(1j * x), (1 / x - 1j) * torch.exp(1j * x)]
    for n in range(1, waves - 1):
        H.append((2 * n + 1) / x * H[n] - H[n - 1])
    return torch.stack(H[:waves], dim=-1)


class OpticalModel(nn.Module):
    """Integrates the radial equation of every target of every experiment at once."""

    def __init__(self, width: int, steps: int, waves: int) -> None:
        super().__init__()
        self.net = nn.Sequential(
            nn.Linear(4, width),
            nn.LeakyReLU(),
            nn.Linear(width, width),
            nn.LeakyReLU(),
            nn.Linear(width, width),
            nn.LeakyReLU(),
            nn.Linear(width, 3),
        ).double()
        self.dr = R_MAX / (steps + 1)
        self.register_buffer("r", self.dr * torch.arange(1, steps + 2, dtype=torch.float64))
        self.register_buffer("l", torch.arange(waves, dtype=torch.float64))

    def potential(self, E: Tensor, A: Tensor, Z: Tensor) -> Tensor:
        """A Woods-Saxon well along `r`; the network corrects its two depths and its radius."""
        r, E, A, Z = torch.broadcast_tensors(self.r, E[..., None], A[..., None], Z[..., None])
        real, imaginary, radius = self.net(
            torch.stack([r / 10, E / 30, A / 100, Z / 50], dim=-1)
        ).unbind(-1)
        edge = RADIUS * A ** (1 / 3) * (1 + 0.2 * radius)
        depth = torch.complex(REAL_DEPTH * (1 + 0.5 * real), IMAGINARY_DEPTH * imaginary.exp())
        return -depth * torch.sigmoid((edge - r) / DIFFUSENESS)

    def partial_amplitudes(self, E: Tensor, A: Tensor, Z: Tensor) -> Tensor:
        """(2l + 1)(S_l - 1) / 2ik, by Numerov's method."""
        k = torch.sqrt(TWO_M_OVER_HBAR2 * E)
        kinetic = TWO_M_OVER_HBAR2 * (E[..., None] - self.potential(E, A, Z))
        barrier = self.l * (self.l + 1) / self.r[:, None] ** 2
        w = (1 + self.dr**2 / 12 * (kinetic[..., None] - barrier)).unbind(-2)

        previous = torch.zeros_like(w[0])
        u = previous + self.dr ** (self.l + 1)
        for n in range(len(w) - 1):
            # At n = 0 `previous` is the wave at the origin, which is zero whatever its weight.
            previous, u = u, ((12 - 10 * w[n]) * u - w[n - 1] * previous) / w[n + 1]

        inner = outgoing_wave(k * self.r[-2], len(self.l))
        outer = outgoing_wave(k * self.r[-1], len(self.l))
        S = (previous * outer.conj() - u * inner.conj()) / (previous * outer - u * inner)
        return (2 * self.l + 1) * (S - 1) / (2j * k[..., None])

    def amplitudes(self, targets: list[tuple[float, int, int]]) -> list[Tensor]:
        return list(self.partial_amplitudes(*self.r.new_tensor(targets).T))

    def forward(self, experiments: list[Experiment]) -> Tensor:
        """The cross-sections at all angles of all experiments, end to end."""
        targets = [
            (e.energy, mass, e.charge)
            for e in experiments
            for mass in ((e.mass - 1, e.mass, e.mass + 1) if e.natural else (e.mass,))
        ]
        amplitudes = iter(self.amplitudes(targets))
        sigma = self.r.new_zeros(sum(len(e.legendre) for e in experiments))
        start = 0
        for e in experiments:
            stop = start + len(e.legendre)
            if e.natural:
                for abundance in ABUNDANCES:
                    sigma[start:stop] += abundance * (e.legendre @ next(amplitudes)).abs() ** 2
            else:
                sigma[start:stop] = (e.legendre @ next(amplitudes)).abs() ** 2
            start = stop
        return sigma


class LoopedOpticalModel(OpticalModel):
    """Integrates for one target at a time."""

    def amplitudes(self, targets: list[tuple[float, int, int]]) -> list[Tensor]:
        return [self.partial_amplitudes(*self.r.new_tensor(target)) for target in targets]


def random_experiments(count: int, angles: int, waves: int) -> list[Experiment]:
    """Experiments with ragged lists of angles, `count * angles` in all."""
    # Each takes from one neighbour what it gives to the other, which keeps the total.
    given = torch.randint(angles // 2 + 1, (count,))
    experiments = []
    for i, size in enumerate((angles + given - given.roll(1)).tolist()):
        mass = int(torch.randint(40, 120, ()))
        theta = math.pi * (0.05 + 0.85 * torch.rand(size, dtype=torch.float64)).sort().values
        experiments.append(
            Experiment(
                energy=5 + 25 * torch.rand(()).item(),
                mass=mass,
                charge=round(0.45 * mass),
                natural=i % 4 == 3,
                legendre=legendre(theta.cos(), waves).to(torch.complex128),
            )
        )
    return experiments


def build(
    *,
    looped: bool,
    experiments: int = 200,
    angles: int = 150,
    steps: int = 124,
    waves: int = 16,
    width: int = 16,
    seed: int = 0,
) -> Network:
    with seeded(seed):
        model = (LoopedOpticalModel if looped else OpticalModel)(width, steps, waves)
    with seeded(seed + 1), torch.no_grad():
        teacher = OpticalModel(width, steps, waves)
        sets = [random_experiments(experiments, angles, waves) for _ in range(2)]
        training, held_out = [(chosen, teacher(chosen)) for chosen in sets]

    def loss(chosen: list[Experiment], measured: Tensor) -> Tensor:
        return F.mse_loss(model(chosen).log(), measured.log())

    return Network(model, lambda: loss(*training), lambda: loss(*held_out))
