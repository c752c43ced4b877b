"""The manifold proximal gradient method, ManPG (Chen, Ma, So and Zhang, 2020).

The paper's t is one over a Lipschitz constant. Here it follows the curvature along the last step,
under the nonmonotone test of Zhang and Hager (2004). After a failure the subproblem is solved again
with a smaller t, since a part of the old step would not end on zeros.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from ..driver.entry import FIRST_ORDER, solver
from ..helpers.control import accept_if
from ..helpers.precision import PRECISION, cost_noise, relative_noise
from ..helpers.trees import Tree, add_scaled, dot, scale, select
from ..manifolds import Manifold
from ..method.normal_spaces import Orthonormality
from ..method.outer_loop import PATIENCE, BestSoFar
from ..method.penalty_terms import GroupAxes, Term, Terms, group_axes
from ..method.settings import ByDtype, Setting, not_negative
from ..problem import Evaluations, Iterate, Needs, Problem
from .proximal_subproblem import (
    ProximalStep,
    first_multipliers,
    lagrangian_gradient,
    shortest_subgradient,
    solve_subproblem,
)
from .sparse_retraction import retract
from .spectral_steps import Secant, SpectralSteps

_SUFFICIENT_DECREASE = 1e-4
_MEMORY = 0.95  # of the average of past costs


class State(NamedTuple):
    iterate: Iterate  # its cost and its gradient include the penalty, but its Euclidean one not
    duals: list[Tensor]  # for each term, the multipliers that solve the next subproblem
    steps: SpectralSteps
    slack: Tensor  # by how much an average of past costs exceeds the cost
    best: BestSoFar
    longest_step: Tensor
    is_solved: Tensor
    step_size: Tensor
    evaluations: Evaluations


class ProximalGradient(NamedTuple):
    group_axes: GroupAxes
    step_tolerance: Setting

    @property
    def needs(self) -> Needs:
        return Needs.GRADIENT | Needs.NONSMOOTH | Needs.OWN_TEST

    def init(self, problem: Problem, start: Tree) -> State:
        terms = Terms(problem.manifold, self.group_axes, problem.given)
        first = _evaluate(problem, terms, start)
        size, slope, zero = _size(start), _slope(terms, first), torch.zeros_like(first.cost)
        t = torch.where(size > 0, size, 1.0) / torch.where(slope > 0, slope, 1.0) / 4
        guesses = list(map(first_multipliers, terms, *terms.parts(start, first.euclidean_gradient)))
        first, duals = _solve_subproblems(problem, terms, first, t, guesses)
        return State(
            iterate=first,
            duals=duals,
            steps=SpectralSteps.starting_at(t),
            slack=sum(map(_cost_of_violation, terms, *terms.parts(start), duals), zero),
            best=BestSoFar.of_start(first),
            longest_step=zero,
            is_solved=first.gradient_norm <= 2 * torch.finfo(t.dtype).eps * slope,
            step_size=zero,
            evaluations=Evaluations.of_start(first),
        )

    def step(self, problem: Problem, state: State) -> State:
        M, current, t = problem.manifold, state.iterate, state.steps.t
        terms = Terms(M, self.group_axes, problem.given)
        xs, gs = terms.parts(current.point, current.euclidean_gradient)
        us = list(map(lagrangian_gradient, terms, xs, gs, state.duals))
        proximal = [ProximalStep(*each, t) for each in zip(terms, xs, us, strict=True)]
        # A factor with no penalty takes a plain gradient step.
        v = scale(-t, terms.replace(current.gradient, [p.gradient_mapping for p in proximal]))
        length = M.norm(current.point, v)
        stretch, ys = _stretched(terms, xs, [p.point for p in proximal], state.steps.stretch)
        v = scale(stretch, v)
        point = terms.replace(M.retraction(current.point, v), list(map(retract, terms, xs, ys)))
        candidate = _evaluate(problem, terms, point)

        s, y = _secant(M, terms, current, candidate, v, state.duals, us, ys)
        ss, sy, yy = (M.inner_product(candidate.point, *pair) for pair in [(s, s), (s, y), (y, y)])
        bend = sum(map(_bend, terms, *terms.parts(point, s)), torch.zeros_like(t))
        change, promised = candidate.cost - current.cost, stretch * length * (length / t)
        # Where roundoff hides the change of the cost, the curvature along the step bounds it.
        size, bound = _size(current.point), (sy + bend) / 2 - bend / stretch - promised
        noise = cost_noise(current.cost, size * (current.steepness + size / state.steps.shortest))
        change = torch.where(change.abs() <= noise, bound, change)
        is_finite = candidate.cost.isfinite() & candidate.steepness.isfinite()
        accept = is_finite & (change <= state.slack - _SUFFICIENT_DECREASE * promised)

        new = accept_if(accept, candidate, current)
        size, slope = _size(new.point), _slope(terms, new)
        natural = torch.where(size > 0, size / slope, t)
        steps = state.steps._replace(stretch=stretch)
        steps = steps.after(accept, Secant(ss, sy, yy, bend), natural, state.best.age == 0)
        new, duals = _solve_subproblems(problem, terms, new, steps.t, state.duals)

        step_size = torch.where(accept, stretch * length, 0.0)
        state = state._replace(
            iterate=new,
            duals=duals,
            steps=steps,
            slack=torch.where(accept, _MEMORY * (state.slack - change), state.slack),
            best=state.best.after(new),
            longest_step=torch.maximum(state.longest_step, step_size),
            step_size=step_size,
            evaluations=state.evaluations.plus(1),
        )
        # A step is about as long as the way to the solution if its t suits the least curvature.
        distance = steps.longest * torch.minimum(new.gradient_norm, length / t)
        return state._replace(is_solved=accept & self._is_solved(terms, state, distance))

    def _is_solved(self, terms: Terms, state: State, distance: Tensor) -> Tensor:
        at, dtype = state.iterate, distance.dtype
        eps, noise = torch.finfo(dtype).eps, relative_noise(dtype)
        norm, limit = at.gradient_norm, PRECISION[dtype].min_gradient_norm
        slope, size = _slope(terms, at), _size(at.point)
        # A minimiser at 0 has no size of its own, and the steps towards it never stop gaining.
        has_vanished = size <= eps * state.longest_step
        size = torch.maximum(size, eps**0.5 * state.longest_step)
        is_near = distance <= self.step_tolerance * size
        is_small = norm <= torch.maximum(limit * slope.clamp(max=1), noise * slope)

        is_stuck = ((state.best.age >= PATIENCE) | has_vanished) & (distance <= eps**0.4 * size)
        is_roundoff = norm <= 4 * noise * (slope + size / state.steps.shortest)
        # The roundoff of one steep direction may hide all the others, and the penalty too.
        is_telling = norm <= limit**0.5 * (slope + at.cost.abs() / size)
        is_roundoff = is_roundoff & (is_telling | (terms.value(at.point) == 0))
        return (is_near & is_small) | (is_stuck & is_roundoff) | (norm <= 2 * eps * slope)


def _evaluate(problem: Problem, terms: Terms, point: Tree) -> Iterate:
    smooth = problem.evaluate(point)
    return smooth._replace(cost=smooth.cost + terms.value(point))


def _solve_subproblems(
    problem: Problem, terms: Terms, at: Iterate, t: Tensor, guesses: list[Tensor]
) -> tuple[Iterate, list[Tensor]]:
    """Gives `at` with a Riemannian subgradient as its gradient, and the multipliers.

    Any multipliers give a subgradient, so poor ones cannot feign convergence.
    """
    duals, subgradients = [], []
    parts = terms.parts(at.point, at.euclidean_gradient)
    for term, x, g, guess in zip(terms, *parts, guesses, strict=True):
        duals.append(solve_subproblem(term, x, g, t, guess))
        u = lagrangian_gradient(term, x, g, duals[-1])
        subgradients.append(_tangent_part(term, x, shortest_subgradient(term, x, u)))
    gradient = terms.replace(at.gradient, subgradients)
    norm = problem.manifold.norm(at.point, gradient)
    return at._replace(gradient=gradient, gradient_norm=norm), duals


def _stretched(
    terms: Terms, xs: list[Tensor], ys: list[Tensor], stretch: Tensor
) -> tuple[Tensor, list[Tensor]]:
    """The factor and the ends of a step that goes on beyond `ys`, unless it would meet a kink."""
    if not any(map(_bends, terms)):
        return torch.ones_like(stretch), ys
    ends = [y + (stretch - 1) * (y - x) for x, y in zip(xs, ys, strict=True)]
    is_smooth = stretch > 1
    for term, x, end in zip(terms, xs, ends, strict=True):
        stays_0 = (term.norms(x) == 0) & (term.norms(end) == 0)
        is_smooth = (
            is_smooth & ((term.group_sums(x * end) > 0) | stays_0 | (term.weight == 0)).all()
        )
    return torch.where(is_smooth, stretch, 1.0), select(is_smooth, ends, ys)


def _bends(term: Term) -> bool:
    """Whether the penalty has a curvature, which that of the manifold may cancel."""
    return bool(term.axes) and term.normals is not None


def _bend(term: Term, x: Tensor, s: Tensor) -> Tensor:
    """⟨s, Hs⟩, for the Hessian H of such a penalty on the groups that are not 0."""
    if not _bends(term):
        return x.new_zeros(())
    norms = term.norms(x)
    across = term.group_sums(s * s) - term.group_sums(term.directions(x) * s) ** 2
    return torch.where(norms > 0, term.weight * across / norms, 0.0).sum()


def _secant(
    M: Manifold,
    terms: Terms,
    old: Iterate,
    new: Iterate,
    v: Tree,
    duals: list[Tensor],
    old_us: list[Tensor],
    ys: list[Tensor],
) -> tuple[Tree, Tree]:
    """The step, and the change of the Lagrangian's gradient on the entries that are not 0."""

    def change(
        term: Term, x: Tensor, g: Tensor, multipliers: Tensor, old_u: Tensor, end: Tensor
    ) -> Tensor:
        y, is_kept = lagrangian_gradient(term, x, g, multipliers) - old_u, term.is_kept(end)
        return term.where_free(is_kept * _tangent_part(term, x, is_kept * y), 0.0)

    old_xs, xs, gs = terms.parts(old.point, new.point, new.euclidean_gradient)
    s = M.transport(old.point, new.point, v)
    y = add_scaled(new.gradient, -1, M.transport(old.point, new.point, old.gradient))
    return (
        terms.replace(s, list(map(torch.sub, xs, old_xs))),
        terms.replace(y, list(map(change, terms, xs, gs, duals, old_us, ys))),
    )


def _tangent_part(term: Term, x: Tensor, v: Tensor) -> Tensor:
    if term.normals is None:
        return v
    return v - term.normals.vector(x, term.normals.components(x, v))


def _cost_of_violation(term: Term, x: Tensor, multipliers: Tensor) -> Tensor:
    """A start may be a little off the manifold, and so cost less than any point on it."""
    if term.normals is None:
        return x.new_zeros(())
    return (multipliers * term.normals.violation(x)).abs().sum()


def _size(point: Tree) -> Tensor:
    return dot(point, point).sqrt()


def _slope(terms: Terms, at: Iterate) -> Tensor:
    """The size of the terms that cancel in the gradient at a solution."""

    def acting(term: Term, x: Tensor, g: Tensor) -> Tensor:
        """Without the groups that the penalty holds at 0, unless the multipliers mix them in."""
        if isinstance(term.normals, Orthonormality):
            return g
        return torch.where(term.is_kept(x) | (term.norms(g) > term.weight), g, 0.0)

    parts = list(map(acting, terms, *terms.parts(at.point, at.euclidean_gradient)))
    at = at._replace(euclidean_gradient=terms.replace(at.euclidean_gradient, parts))
    size = _size(at.point)  # which may underflow
    return at.steepness + torch.where(size > 0, terms.value(at.point) / size, 0.0)


@solver(*FIRST_ORDER, "penalty")
def proximal_gradient(
    M: Manifold, *, penalty: Tree = None, step_tolerance: float | None = None
) -> ProximalGradient:
    """Minimise a smooth `cost(x, *args)` plus a penalty that makes x sparse, over the manifold `M`.

    The solution has exact zeros, and the result's cost includes the penalty. Its gradient norm is
    that of a Riemannian subgradient of the sum, which is 0 at a solution. `max_iterations` is
    10,000 by default. Besides the options of every solver, it takes:

    penalty: `mo.penalties.l1(weight)` or `mo.penalties.group_l1(weight, dim)`, on `Euclidean`,
        `Sphere`, `Oblique` or `Stiefel`. On a `Product` it may be a list, tuple or dict with one
        for each factor, and None for a factor that has none.
    step_tolerance: it has converged when the estimated distance to the solution is this fraction of
        the norm of x, and the gradient norm is small. By default 1e-9, and 1e-5 in float32.
    """
    tolerance: Setting = ByDtype(1e-9, 1e-5)
    if step_tolerance is not None:
        tolerance = not_negative("step_tolerance", step_tolerance)
    return ProximalGradient(group_axes(M, penalty), tolerance)
