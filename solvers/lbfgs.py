"""Riemannian limited-memory BFGS with cautious updates (Huang, Absil and Gallivan, 2018)."""

from typing import NamedTuple

import torch
from torch import Tensor

from ..driver.entry import FIRST_ORDER, solver
from ..helpers.control import while_loop
from ..helpers.stacks import positions, repeated, row, select_rows, with_row
from ..helpers.trees import Tree, add_scaled, scale
from ..manifolds import Manifold
from ..method.settings import Fixed, Setting, copies, positive
from ..problem import Evaluations, Iterate, Needs, Problem
from .line_search import LineSearch, make_line_search


class Pair(NamedTuple):
    s: Tree  # a step
    y: Tree  # the change of the gradient along it
    s_y: Tensor  # their inner product, where they were made


class Ring(NamedTuple):
    pairs: Pair  # stacked, and tangent at the current point
    newest: Tensor
    stored: Tensor
    gamma: Tensor  # the scale of the inverse Hessian that the pairs correct


class State(NamedTuple):
    iterate: Iterate
    ring: Ring
    step_size: Tensor
    evaluations: Evaluations


class LBFGS(NamedTuple):
    memory: Fixed
    initial_step_size: Setting
    line_search: LineSearch

    @property
    def needs(self) -> Needs:
        return Needs.GRADIENT

    def init(self, problem: Problem, start: Tree) -> State:
        M, first = problem.manifold, problem.evaluate_start(start)
        zero, none = torch.zeros_like(first.cost), torch.zeros_like(first.cost, dtype=torch.int64)
        blank = Pair(M.zero_vector(start), M.zero_vector(start), zero)
        gamma = self.initial_step_size / M.norm(start, problem.precondition(start, first.gradient))
        ring = Ring(repeated(blank, self.memory), none, none, gamma)
        return State(first, ring, zero, Evaluations.of_start(first))

    def step(self, problem: Problem, state: State) -> State:
        M, old, ring = problem.manifold, state.iterate, state.ring
        line_search = self.line_search
        if problem.box:
            direction, reach = _within_bounds(problem, old, ring)
            longest = torch.fmin(line_search.max_step_size, reach * M.norm(old.point, direction))
            line_search = line_search._replace(max_step_size=longest)
        else:
            direction = _times_inverse_hessian(problem, old.point, ring, scale(-1, old.gradient))
        search = line_search.search(problem, old, direction, torch.ones_like(ring.gamma))
        new, x = search.iterate, search.iterate.point

        def carried(u: Tree) -> Tree:
            return M.transport(old.point, x, u)

        s = carried(scale(search.t, direction))
        y = add_scaled(
            problem.unprojected_gradient(new), -1, carried(problem.unprojected_gradient(old))
        )
        s_y = M.inner_product(x, s, y)
        # A pair without clear curvature would leave the approximation indefinite, or enormous.
        # The test is of the angle, so that the cost's scale plays no part.
        least_cosine = torch.finfo(s_y.dtype).eps ** 0.5
        is_kept = search.found & (s_y > least_cosine * M.norm(x, s) * M.norm(x, y))

        newest = torch.where(is_kept, _wrapped(ring.newest + 1, self.memory), ring.newest)
        pairs = ring.pairs._replace(s=carried(ring.pairs.s), y=carried(ring.pairs.y))
        pairs = select_rows(is_kept & (positions(pairs) == newest), Pair(s, y, s_y), pairs)
        optimism: Tensor | int = self.line_search.optimism
        if problem.box:
            # A bound may have cut the search short. The scale is that of the entries that move.
            optimism = torch.where(search.t >= 1, 4, optimism)
            y = problem.box.map(lambda _, __, y, s: y.where(s != 0, 0), y, s)
        gamma = s_y / M.inner_product(x, y, problem.precondition(x, y))
        gamma = torch.where(is_kept, gamma, optimism * search.t * ring.gamma)
        stored = torch.where(search.found, (ring.stored + is_kept).clamp(max=self.memory), 0)
        return State(
            iterate=new,
            ring=Ring(pairs, newest, stored, gamma),
            step_size=torch.where(search.found, search.t * M.norm(old.point, direction), 0.0),
            evaluations=state.evaluations.plus(search.trials),
        )


def _times_inverse_hessian(problem: Problem, x: Tree, ring: Ring, q: Tree) -> Tree:
    """Nocedal's two loops, from the newest pair to the oldest and back."""
    M, memory = problem.manifold, len(ring.pairs.s_y)

    def pair(age: Tensor) -> Pair:
        return row(ring.pairs, _wrapped(ring.newest - age + memory, memory))

    def older(state: tuple[Tensor, Tree, Tensor]) -> tuple[Tensor, Tree, Tensor]:
        age, q, alphas = state
        s, y, s_y = pair(age)
        alpha = M.inner_product(x, s, q) / s_y
        return age + 1, add_scaled(q, -alpha, y), with_row(alphas, age, alpha)

    def newer(state: tuple[Tensor, Tree]) -> tuple[Tensor, Tree]:
        age, r = state[0] - 1, state[1]
        s, y, s_y = pair(age)
        return age, add_scaled(r, row(alphas, age) - M.inner_product(x, y, r) / s_y, s)

    start = torch.zeros_like(ring.stored), q, torch.zeros_like(ring.pairs.s_y)
    _, q, alphas = while_loop(lambda state: state[0] < ring.stored, older, start)
    r = scale(ring.gamma, problem.precondition(x, q))
    _, r = while_loop(lambda state: state[0] > 0, newer, (ring.stored, r))
    return M.to_tangent_space(x, r)


def _within_bounds(problem: Problem, at: Iterate, ring: Ring) -> tuple[Tree, Tensor]:
    """A direction that stays in the box, and the multiple of it that does, which is at least 1.

    Entries that a gradient step would take to a bound go there. The others take the quasi-Newton
    step of their own subspace (Bertsekas, 1982).
    """
    M, box, x = problem.manifold, problem.box, at.point
    assert box is not None
    plain = scale(-ring.gamma, at.gradient)
    is_held = box.with_blocked(problem.active(at), M.retraction(x, plain), plain)
    face = problem.holding(is_held)

    def free(u: Tree) -> Tree:
        return box.map(lambda _, __, u, held: u.where(~held, 0), u, is_held)

    s, y = free(ring.pairs.s), free(ring.pairs.y)
    s_y = M.inner_product(x, s, y)
    is_curved = s_y > torch.finfo(s_y.dtype).eps ** 0.5 * M.norm(x, s) * M.norm(x, y)
    ring = ring._replace(pairs=Pair(s, y, s_y.where(is_curved, torch.inf)))
    newton = _times_inverse_hessian(face, x, ring, scale(-1, free(at.gradient)))
    wanted = box.map(lambda _, __, a, b, held: b.where(held, a), newton, plain, is_held)

    def clipped(t: Tensor) -> Tree:
        return box.clipped_step(x, scale(t, wanted))

    def is_too_bent(t: Tensor) -> Tensor:
        slope = M.inner_product(x, at.gradient, clipped(t))
        return (slope > 0.1 * t * M.inner_product(x, at.gradient, newton)) & (t > 1e-12)

    direction = clipped(while_loop(is_too_bent, lambda t: t / 2, torch.ones_like(at.cost)))
    return direction, box.breakpoints(x, direction, M.zero_vector(x)).amin().clamp(min=1)


def _wrapped(index: Tensor, memory: int) -> Tensor:
    return torch.where(index >= memory, index - memory, index)


@solver(*FIRST_ORDER, "preconditioner", "bounds")
def lbfgs(
    M: Manifold,
    *,
    memory: int = 10,
    initial_step_size: float = 1.0,
    line_search: str = "wolfe",
    sufficient_decrease: float = 1e-4,
    contraction: float = 0.5,
    curvature: float = 0.9,
) -> LBFGS:
    """Minimise `cost(x, *args)` over the manifold `M` by limited-memory BFGS.

    Besides the options of every solver, and those of `gradient_descent`'s line search, it takes:

    bounds: a pair (lower, upper) for the Euclidean entries. Each is a number, None, or like x.
    memory: how many past steps shape the next. Each holds two tangent vectors.
    preconditioner: a function of `(x, v, *args)` that approximates Hess⁻¹ v. It must be symmetric
        and positive definite. The past steps then correct it.
    """
    return LBFGS(
        memory=Fixed(copies("memory", memory, M, 2, "Between 3 and 30 is usual.")),
        initial_step_size=positive("initial_step_size", initial_step_size),
        line_search=make_line_search(M, line_search, sufficient_decrease, contraction, curvature),
    )
