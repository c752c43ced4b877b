"""Nelder and Mead's simplex search, with the coefficients of Gao and Han (2012).

Each step sees the simplex in the tangent space at its best vertex.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from ..driver.entry import solver
from ..helpers.control import accept_if, branch, while_loop
from ..helpers.hashing import normal_like
from ..helpers.stacks import (
    first_index,
    positions,
    repeated,
    row,
    scale_rows,
    select_rows,
    with_row,
)
from ..helpers.trees import Tree, add_scaled, map_leaves, scale, select
from ..manifolds import Manifold
from ..problem import Evaluations, Iterate, Needs, Problem
from .direct_search import (
    Points,
    Scales,
    distance,
    is_level,
    ranked_cost,
    relative_length,
    stretched,
)

MAX_DIM = 500


class State(NamedTuple):
    iterate: Iterate
    simplex: Points
    last_start: Iterate
    starts: Tensor
    spread: Tensor  # of the last start
    is_solved: Tensor
    step_size: Tensor
    evaluations: Evaluations


class NelderMead(NamedTuple):
    scales: Scales

    @property
    def needs(self) -> Needs:
        return Needs.OWN_TEST

    def init(self, problem: Problem, start: Tree) -> State:
        first = problem.evaluate(start)
        point = repeated(Points(start, first.cost), problem.manifold.dim + 1)  # a collapsed simplex
        zero = torch.zeros_like(first.cost)
        return State(
            first, point, first, zero.long(), zero, zero.bool(), zero, Evaluations.of_start(first)
        )

    def step(self, problem: Problem, state: State) -> State:
        M, best, simplex = problem.manifold, state.iterate, state.simplex
        x, dim = best.point, _dimension(problem, best.cost)
        if isinstance(dim, Tensor):  # the vertices that fixed parts leave over follow the best
            simplex = select_rows(positions(simplex) > dim, Points(x, best.cost), simplex)
        edges = M.inverse_retraction(x, simplex.points)
        size = relative_length(M, x, edges).amax()
        is_flat = is_level(simplex.costs.amax(), best.cost)
        has_collapsed = is_flat | (size <= self.scales.resolution(M, x))
        is_first = state.starts == 0

        simplex, trials, improved = branch(
            has_collapsed,
            lambda: (simplex, torch.zeros_like(state.starts), ~has_collapsed),
            lambda: _move_worst(problem, x, simplex, edges),
        )

        # Equal costs suggest a plateau, from which only a wide simplex sees a way down.
        first_spread = self.scales.first_spread(M, x, 0.1)
        ties = (simplex.costs == best.cost).sum()
        least = torch.where(ties > 1 + M.dim - dim, 4 * first_spread, 0.0)
        later = torch.maximum(self.scales.next_spread(M, x, size), least)
        spread = torch.where(is_first, first_spread, later)

        def fresh_edges() -> Tree:
            basis = _orthonormal_edges(M, x, dim, edges, state.starts)
            return stretched(M, x, scale(spread, basis))

        def anew() -> Points:
            shrinkage = 1 - 1 / _at_least(2, dim)
            new_edges = branch(has_collapsed, fresh_edges, lambda: scale(shrinkage, edges))
            new = Points.evaluated(problem, M.retraction(x, new_edges))
            # The best vertex stays as it is, which a retraction by 0 need not quite leave it.
            return with_row(new, _shortest(M.norm(x, new_edges)), Points(x, best.cost))

        simplex = branch(improved, lambda: simplex, anew)
        new = simplex.best()
        new = accept_if(new.cost < best.cost, new, best)
        is_confirmed = self.scales.is_confirmed(M, state.last_start, new)
        return State(
            iterate=new,
            simplex=simplex,
            last_start=select(has_collapsed, best, state.last_start),
            starts=state.starts + has_collapsed,
            spread=torch.where(has_collapsed, spread, state.spread),
            is_solved=has_collapsed & ~is_first & is_confirmed & (2 * state.spread >= least),
            step_size=torch.where(new.cost < best.cost, distance(M, x, new.point), 0.0),
            evaluations=state.evaluations.plus_costs(trials + ~improved * (M.dim + 1)),
        )


def _move_worst(
    problem: Problem, x: Tree, simplex: Points, edges: Tree
) -> tuple[Points, Tensor, Tensor]:
    """Reflect, and then expand or contract. Gives the trials, and whether any will do."""
    M, costs, dim = problem.manifold, simplex.costs, _dimension(problem, simplex.costs)
    n = _at_least(2, dim)
    worst = torch.where(costs == costs.amax(), positions(costs), 0).amax()
    second_worst = with_row(costs, worst, costs.amin()).amax()
    total = map_leaves(lambda leaf: leaf.sum(0), edges)
    centre = scale(1 / _at_least(1, dim), add_scaled(total, -1, row(edges, worst)))
    away = add_scaled(centre, -1, row(edges, worst))

    def at(t: Tensor | float) -> Points:
        point = M.retraction(x, add_scaled(centre, t, away))
        return Points(point, ranked_cost(problem, point))

    reflected = at(1)
    expands, contracts = reflected.costs < costs.amin(), reflected.costs >= second_worst
    outside = reflected.costs < costs.amax()
    one = torch.ones_like(second_worst)
    t = torch.where(expands, (1 + 2 / n) * one, (0.75 - 0.5 / n) * torch.where(outside, one, -one))
    other = branch(expands | contracts, lambda: at(t), lambda: reflected)
    new = select(other.costs < reflected.costs, other, reflected)
    improved = ~contracts | torch.where(
        outside, other.costs <= reflected.costs, other.costs < costs.amax()
    )
    return with_row(simplex, worst, new), 1 + (expands | contracts).long(), improved


def _dimension(problem: Problem, like: Tensor) -> Tensor | int:
    dim = problem.free_dim
    return dim.to(like.dtype) if isinstance(dim, Tensor) else dim


def _at_least(least: int, dim: Tensor | int) -> Tensor | int:
    return dim.clamp(min=least) if isinstance(dim, Tensor) else max(dim, least)


def _shortest(lengths: Tensor) -> Tensor:
    return first_index(lengths == lengths.amin())


def _orthonormal_edges(M: Manifold, x: Tree, dim: Tensor | int, like: Tree, key: Tensor) -> Tree:
    """A basis of the tangent space by Gram and Schmidt's method, and then zero vectors."""
    vectors = M.to_tangent_space(x, normal_like((key + 1) * 2**32, like)[1])
    order = positions(like)

    def orthonormalise(state: tuple[Tensor, Tree]) -> tuple[Tensor, Tree]:
        i, vectors = state
        q = M.to_tangent_space(x, row(vectors, i))
        q = scale(1 / M.norm(x, q), q)
        shares = torch.where(order > i, M.inner_product(x, vectors, q), 0.0)
        parts = scale_rows(shares, repeated(q, len(order)))
        return i + 1, with_row(add_scaled(vectors, -1, parts), i, q)

    _, vectors = while_loop(lambda s: s[0] < dim, orthonormalise, (torch.zeros_like(key), vectors))
    return select_rows(order >= dim, M.zero_vector(x), vectors)


@solver()
def nelder_mead(
    M: Manifold, *, initial_step_size: float | None = None, step_tolerance: float | None = None
) -> NelderMead:
    """Minimise `cost(x, *args)` over the manifold `M` by a simplex, with no derivatives.

    It suits problems of a few dimensions, and refuses more than 500. It ignores `grad` and
    `min_gradient_norm`. Along an entry of the point that is larger than 1, the lengths below are
    relative to that entry. Besides the options of every solver, it takes:

    initial_step_size: the size of the first simplex along the largest entry, by default a tenth.
    step_tolerance: it has converged when the simplex has shrunk to this size, and a fresh one has
        found nothing better. By default 1e-7, and 1e-4 in float32.
    """
    if M.dim > MAX_DIM:
        raise ValueError(
            f"nelder_mead takes up to {MAX_DIM} dimensions, but {M} has {M.dim:,}. Use a solver "
            "with gradients, such as mo.lbfgs, or else mo.particle_swarm."
        )
    return NelderMead(Scales.of(initial_step_size, step_tolerance))
