"""A particle swarm on a manifold (Borckmans, Ishteva and Absil, 2010).

Its default weights are the constriction of Clerc and Kennedy (2002).
"""

from typing import NamedTuple

import torch
from torch import Tensor

from ..driver.entry import solver
from ..helpers.control import accept_if, branch, while_loop
from ..helpers.hashing import normal_like, uniform_like
from ..helpers.stacks import repeated, select_rows
from ..helpers.trees import Tree, leaves, map_leaves, scale, select
from ..manifolds import Manifold
from ..method.settings import Fixed, Setting, below_one, copies, not_negative
from ..problem import Evaluations, Iterate, Needs, Problem
from .direct_search import Points, Scales, distance, is_level, relative_length, stretched


class Swarm(NamedTuple):
    positions: Tree
    velocities: Tree
    counter: Tensor  # of the random numbers


class State(NamedTuple):
    iterate: Iterate
    swarm: Swarm
    bests: Points  # of each particle
    last_start: Iterate
    starts: Tensor
    is_solved: Tensor
    step_size: Tensor
    evaluations: Evaluations


class ParticleSwarm(NamedTuple):
    population_size: Fixed
    inertia: Setting
    nostalgia: Setting
    social: Setting
    scales: Scales

    @property
    def needs(self) -> Needs:
        return Needs.SEED | Needs.OWN_TEST

    def init(self, problem: Problem, start: Tree) -> State:
        first = problem.evaluate(start)
        bests = repeated(Points(start, first.cost), self.population_size)  # a collapsed swarm
        rest = repeated(problem.manifold.zero_vector(start), self.population_size)
        swarm, zero = Swarm(bests.points, rest, problem.seed), torch.zeros_like(first.cost)
        evaluations = Evaluations.of_start(first)
        return State(first, swarm, bests, first, zero.long(), zero.bool(), zero, evaluations)

    def step(self, problem: Problem, state: State) -> State:
        M, best, bests = problem.manifold, state.iterate, state.bests
        x, is_first = best.point, state.starts == 0
        # Some particles may for ever remember another valley, so half of them decide.
        distances = relative_length(M, x, M.inverse_retraction(x, bests.points))
        is_there = (distances <= self.scales.resolution(M, x)) | is_level(bests.costs, best.cost)
        has_collapsed = 2 * is_there.sum() >= self.population_size

        later = self.scales.next_spread(M, x, torch.where(is_there, distances, 0.0).amax())
        spread = torch.where(is_first, self.scales.first_spread(M, x, M.typical_dist), later)
        swarm = branch(
            has_collapsed,
            lambda: _scattered(M, x, spread, state.swarm),
            lambda: self._flown(M, state.swarm, bests.points, x),
        )
        now = Points.evaluated(problem, swarm.positions)
        bests = select_rows(has_collapsed | (now.costs < bests.costs), now, bests)
        new = bests.best()
        new = accept_if(new.cost < best.cost, new, best)
        return State(
            iterate=new,
            swarm=swarm,
            bests=bests,
            last_start=select(has_collapsed, best, state.last_start),
            starts=state.starts + has_collapsed,
            is_solved=has_collapsed
            & ~is_first
            & self.scales.is_confirmed(M, state.last_start, new),
            step_size=torch.where(new.cost < best.cost, distance(M, x, new.point), 0.0),
            evaluations=state.evaluations.plus_costs(int(self.population_size)),
        )

    def _flown(self, M: Manifold, swarm: Swarm, own_bests: Tree, best: Tree) -> Swarm:
        x = swarm.positions
        counter, shares = uniform_like(swarm.counter, [swarm.velocities] * 2)

        def velocity(old: Tensor, own: Tensor, common: Tensor, a: Tensor, b: Tensor) -> Tensor:
            return self.inertia * old + self.nostalgia * a * own + self.social * b * common

        pulls = M.inverse_retraction(x, own_bests), M.inverse_retraction(x, best)
        v = M.to_tangent_space(x, map_leaves(velocity, swarm.velocities, *pulls, *shares))
        moved = M.retraction(x, v)
        v = M.transport(x, moved, v)
        # A particle that has overflowed would never come back.
        is_lost = ~M.norm(moved, v).isfinite()
        return Swarm(*select_rows(is_lost, (own_bests, M.zero_vector(x)), (moved, v)), counter)


def _scattered(M: Manifold, centre: Tree, spread: Tensor, swarm: Swarm) -> Swarm:
    """By a random walk, since on a sphere no single retraction reaches the far side."""
    steps = 3 if M.has_finite_diameter else 1

    def walk(state: tuple[Tensor, Swarm]) -> tuple[Tensor, Swarm]:
        taken, (x, rest, counter) = state
        counter, v = normal_like(counter, rest)
        v = scale(spread / max(M.dim, 1) ** 0.5, M.to_tangent_space(x, stretched(M, centre, v)))
        return taken + 1, Swarm(M.retraction(x, v), rest, counter)

    size = len(leaves(swarm.positions)[0])
    gathered = Swarm(repeated(centre, size), repeated(M.zero_vector(centre), size), swarm.counter)
    return while_loop(lambda s: s[0] < steps, walk, (torch.zeros_like(swarm.counter), gathered))[1]


@solver()
def particle_swarm(
    M: Manifold,
    *,
    population_size: int = 40,
    inertia: float = 0.7298,
    nostalgia: float = 1.4962,
    social: float = 1.4962,
    initial_step_size: float | None = None,
    step_tolerance: float | None = None,
) -> ParticleSwarm:
    """Minimise `cost(x, *args)` over the manifold `M` by a swarm of points, with no derivatives.

    It searches far from `x0`, and so may escape a local minimum. Pass `generator` to make a run
    reproducible. It ignores `grad` and `min_gradient_norm`. Besides the options of every solver, it
    takes:

    population_size: the number of particles, and of evaluations in a step.
    inertia, nostalgia, social: the weights of a particle's velocity, of its attraction to its own
        best point, and of its attraction to the swarm's best point.
    initial_step_size: how far from `x0` the particles start. By default `M.typical_dist`, times
        the largest entry of `x0` if that exceeds 1.
    step_tolerance: as for `nelder_mead`, with half the swarm in the place of the simplex.
    """
    size = copies("population_size", population_size, M, 3, "Use fewer particles.", least=3)
    return ParticleSwarm(
        population_size=Fixed(size),
        inertia=below_one("inertia", inertia),
        nostalgia=not_negative("nostalgia", nostalgia),
        social=not_negative("social", social),
        scales=Scales.of(initial_step_size, step_tolerance),
    )
