"""The Gauss-Newton step within bounds, by any of the linear solvers (Lin and Moré, 1999).

levenberg_marquardt.py passes its subproblem and an iterate, and gets a `ModelStep` that stays in
the box. Each pass holds the entries that are on a bound, solves for the others, and searches the
model along the projection of that direction. Most steps meet no new bound, and take one pass.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..helpers.control import branch, while_loop
from ..helpers.trees import Tree, add_scaled, map_leaves, select, to_vector
from ..problem import Iterate, Problem
from .gauss_newton import ModelStep

_MAX_PASSES = 12
_MAX_TRIALS = 8  # of a search, before it stops at the first bound
_SUFFICIENT_DECREASE = 0.01


class _Pass(NamedTuple):
    model: ModelStep  # the first pass's, with the step, length and decrease of all so far
    is_held: Tree
    slope: Tree  # the model's Euclidean gradient at the end of the step
    is_done: Tensor
    number: Tensor


def bounded_step(
    subproblem: Any, problem: Problem, at: Iterate, scales: Tree, radius: Tensor, is_near: Tensor
) -> ModelStep:
    box, x = problem.box, at.point
    assert box is not None
    inside = box.just_inside(x)

    def improve(old: _Pass) -> _Pass:
        is_first, before = old.number == 0, old.model
        face = problem.holding(old.is_held)
        there = face.without_bounds().iterate(inside, at.cost, old.slope)
        new = subproblem.solve(face, there, before.scales, before.radius, is_near)
        search = _projected_search(problem, inside, x, before.step, there, new)

        def with_reached(lower: Tensor, upper: Tensor, held: Tensor, *parts: Tensor) -> Tensor:
            x, step, direction = parts
            return held | (step <= lower - x).where(
                direction < 0, (step >= upper - x) & (direction > 0)
            )

        # The test of convergence needs the first pass, which alone frees all that may move.
        model = select(is_first, new._replace(products=before.products), before)._replace(
            step=search.step,
            length=before.length + search.share * new.length,
            decrease=before.decrease + search.decrease,
            scales=select(is_first, _of_free(old.is_held, at, scales, new.scales), before.scales),
            products=before.products + new.products + search.products,
        )
        is_held = box.map(with_reached, old.is_held, x, search.step, new.step)
        is_done = (to_vector(is_held) == to_vector(old.is_held)).all()
        is_done = is_done | (model.length >= model.radius) | (old.number + 1 >= _MAX_PASSES)

        def next_slope() -> Tree:
            bend = problem.pull(inside, problem.push(inside, search.step))
            return add_scaled(at.euclidean_gradient, 1, bend)

        slope = branch(is_done, lambda: map_leaves(torch.clone, old.slope), next_slope)
        return _Pass(model, is_held, slope, is_done, old.number + 1)

    zero = torch.zeros_like(at.cost)
    no, none = zero.bool(), zero.long()
    blank = ModelStep._make(zero for _ in ModelStep._fields)._replace(
        step=problem.manifold.zero_vector(x),
        scales=scales,
        radius=radius,
        products=none,
        is_accurate=no,
        is_level=no,
        last=getattr(subproblem, "last", ()),
    )
    first = _Pass(blank, problem.active(at), at.euclidean_gradient, no, none)
    return while_loop(lambda state: ~state.is_done, improve, first).model


class _Search(NamedTuple):
    step: Tree  # from x, with that of earlier passes
    share: Tensor  # of the direction
    decrease: Tensor
    is_done: Tensor
    products: Tensor


def _projected_search(
    problem: Problem, inside: Tree, x: Tree, so_far: Tree, there: Iterate, new: ModelStep
) -> _Search:
    """Halves the direction `new.step` until its projection lowers the model enough."""
    M, box, gradient = problem.flat, problem.box, problem.flat_gradient(there)
    assert box is not None
    reach = box.breakpoints(x, new.step, so_far)
    is_inside, first_bound = ~(reach < 1).any(), reach.where(reach > 0, 1.0).amin()
    first_bound = first_bound * (1 + 4 * torch.finfo(reach.dtype).eps)

    def attempt(old: _Search) -> _Search:
        share = torch.where(
            old.products == _MAX_TRIALS, first_bound, 0.5 ** old.products.to(reach.dtype)
        )
        share = torch.maximum(share, first_bound).clamp(max=1)
        step = box.clipped_step(x, add_scaled(so_far, share, new.step))
        change = add_scaled(step, -1, so_far)
        gain = -M.inner_product(x, gradient, change)
        decrease = gain - problem.push(inside, change).square().sum() / 2
        is_enough = (gain > 0) & (decrease >= _SUFFICIENT_DECREASE * gain)
        is_done = is_enough | (share <= first_bound)
        found = select(is_enough, (step, share, decrease), (old.step, old.share, old.decrease))
        return _Search(*found, is_done, old.products + 1)

    zero = torch.zeros_like(new.decrease)
    whole = add_scaled(so_far, 1, new.step), zero + 1, new.decrease
    start = _Search(*select(is_inside, whole, (so_far, zero, zero)), is_inside, zero.long())
    return while_loop(lambda state: ~state.is_done, attempt, start)


def _of_free(is_held: Tree, at: Iterate, old: Tree, new: Tree) -> Tree:
    """A solver does not see the columns of held entries, and may have made up their scales."""
    if isinstance(old, Tensor) and old.ndim == 1:  # the dense solver's are one vector
        is_held = to_vector(map_leaves(Tensor.expand_as, is_held, at.gradient))
        if is_held.shape != old.shape:
            return new
    return map_leaves(lambda new, old, held: old.where(held, new), new, old, is_held)
