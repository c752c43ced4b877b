"""Blocks on the diagonal of a sparse (JᵀJ)⁻¹, with nothing dense but those blocks.

covariance.py passes the residuals, a point and groups of coordinates, and gets a matrix for each.
"""

import contextlib
import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import numpy
import torch
from torch import Tensor

from ..compiler import Elimination, Factor, Graph, Lists, NotSparse, cliques_of
from ..driver.options import Request
from ..driver.solve import prepare
from ..helpers.hashing import normal_like
from ..helpers.trees import Tree, leaves
from ..manifolds import Manifold
from ..manifolds.blocks import Blocks
from ..manifolds.real_view import joined
from ..manifolds.restricted import unrestricted
from ..problem import Problem
from ..problem.functions import FACTOR, Hessian, Operator
from ..problem.linear_solvers import SparseCholesky, SparseFactor
from ..problem.sparsity import collecting_factors, pattern_at
from ..problem.vector_functions import VectorFunction
from ..staging.cache import ShortcutEntry
from .jacobian import Jacobian

# How far the factor may misjudge the weakest direction of J.
_TOLERANCE = 1e-2
_FEW_COLUMNS = 18  # of the inverse, which as many solves give sooner than the tree does


class Singular(Exception):
    def __init__(self, coordinates: Tensor, *, is_unused: bool) -> None:
        """`coordinates` marks those that are involved."""
        self.coordinates, self.is_unused = coordinates, is_unused


class _Oracle(NamedTuple):
    factor: list[Tensor]
    push: Callable[[list[Tensor]], Tensor]

    def call(self, name: str, *arguments: Tree) -> Tree:
        return self.factor if name == FACTOR else self.push(leaves(arguments[1]))

    def hessian_at(self, point: Tree) -> Operator:
        raise NotImplementedError


def by_solvers_program(
    request: Request, M: Manifold, x: Tree, is_free: Tensor, groups: list[Tensor]
) -> list[Tensor] | None:
    """If the solve of `request` has been compiled, its first step gives J far sooner than autograd.

    Gives None if it has not, or if anything is amiss, which `by_autograd` then finds too.
    """

    def push(vector: list[Tensor]) -> Tensor:
        raise NotSparse

    call = prepare(request, joined(x))
    plan = ShortcutEntry(call.task, call.instance).get()
    if plan is None or plan.linear_solver != "sparse":
        return None
    with contextlib.ExitStack() as stack, contextlib.suppress(NotSparse):
        factors = stack.enter_context(collecting_factors())
        call.begin(plan, stack).advance(1)
        problem = Problem(M, _Oracle(factors[0], push), Hessian.GAUSS_NEWTON)
        least = (call.instance.like.new_ones(()),) * (request.functions.robust is not None)
        gram = SparseCholesky(dataclasses.replace(problem, least_curvature=least), x)
        found = _marginals(gram, is_free, groups, call.instance.like.dtype)
        return found if all(each.isfinite().all() for each in found) else None
    return None


def by_autograd(
    M: Manifold, residuals: VectorFunction, x: Tree, is_free: Tensor, groups: list[Tensor]
) -> list[Tensor]:
    """The marginals, with J from eager autograd. Raises `NotSparse` if J is not sparse."""
    if (blocks := Blocks.of(M, x, may_be_open=True)) is None:
        raise NotSparse(f"{M} is not made of small blocks")
    pattern, sizes = pattern_at(residuals, x, blocks), blocks.sizes.numpy()
    cliques = cliques_of(pattern, len(sizes))
    # As cliques with no rows, the groups get their entries in the factor.
    owners = Lists.of_rows(numpy.repeat(numpy.arange(len(sizes)), sizes)[:, None])
    for group in groups:
        cliques = cliques.followed_by(
            Lists.of_rows(group.cpu().numpy()).composed(owners, len(sizes))
        )
    graph = Graph(cliques, pattern.first_rows, sizes)
    handle, colours = Factor(graph, Elimination(graph)).handle(), torch.from_numpy(graph.colours)
    push = Jacobian(unrestricted(M), residuals, x, is_free.nonzero()[:, 0]).checked_push()
    oracle = _Oracle([handle, colours], push)
    gram = SparseCholesky(Problem(M, oracle, Hessian.GAUSS_NEWTON), x, blocks)
    return _marginals(gram, is_free, groups, leaves(x)[0].dtype)


def _marginals(
    gram: SparseCholesky, is_free: Tensor, groups: list[Tensor], dtype: torch.dtype
) -> list[Tensor]:
    is_free, groups = is_free.cpu(), [group.cpu() for group in groups]
    factor = _regular_factor(gram, is_free, dtype)

    def by_columns(group: Tensor) -> Tensor:
        units = (torch.arange(len(is_free)) == group[..., None]).double()
        columns = torch.stack([*map(factor.solve, units.flatten(0, 1))]).view_as(units)
        stack = columns.gather(2, group[:, None].expand(-1, group.shape[1], -1))
        return (stack + stack.mT) / 2

    if all(map(Tensor.numel, groups)) and sum(map(Tensor.numel, groups)) <= _FEW_COLUMNS:
        found = list(map(by_columns, groups))
    else:
        entries = Factor.of(gram.handle).marginals([group.numpy() for group in groups])
        found = list(map(torch.from_numpy, entries))
    masks = (is_free[group][:, :, None] & is_free[group][:, None, :] for group in groups)
    return list(map(torch.mul, found, masks))


def _regular_factor(gram: SparseCholesky, is_free: Tensor, dtype: torch.dtype) -> SparseFactor:
    """The factor of JᵀJ with no shift. Raises `Singular` if J has a null space.

    Along a null space the factor's pivots are roundoff, while J itself gives 0.
    """
    if not gram.diagonal.isfinite().all():
        raise NotSparse("their derivatives are not all finite")
    if (is_unused := is_free & (gram.diagonal == 0)).any():
        raise Singular(is_unused, is_unused=True)
    norms, start = gram.diagonal.sqrt(), normal_like(torch.tensor(1), gram.diagonal)[1]

    def weakest(shift: float) -> tuple[Tensor, Tensor]:
        """The direction v that J shrinks most, by inverse iteration, and ‖Jv‖² by the factor."""
        factor, v = gram.factorised(shift=shift), start / norms.where(is_free, 1)
        for _ in range(2):
            b = gram.diagonal * v / (norms * v).norm()
            v = factor.solve(b)
        return v, b @ v

    v, predicted = weakest(0)
    found, noise = gram.image(v), torch.finfo(dtype).eps ** 1.5
    if not ((found / predicted - 1).abs() < _TOLERANCE and found > noise * (norms * v).norm() ** 2):
        shares = (norms * weakest(1e-13)[0]).abs()
        raise Singular(shares > shares.max() / 1000, is_unused=False)
    return gram.factorised(shift=0)
