"""Linear solvers for the sparse matrix JᵀJ of residuals, on the tangent space at one point.

A `LinearSolver` is prepared once for a point. `factorised` then gives, for a damping, what solves.
Levenberg-Marquardt steps by them, the derivatives of a solution are preconditioned by them, and
covariances are read from them. Their vectors are coordinates in a `Basis`.
"""

from collections.abc import Callable
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from ..compiler import (
    SPARSE_REFUSAL,
    SPARSE_SOLVER,
    NotSparse,
    PythonCode,
    RecordedFunction,
    Routine,
    Routines,
)
from ..helpers import control
from ..helpers.control import branch, while_loop
from ..helpers.trees import Tree, leaves, to_vector
from ..manifolds import Manifold
from ..manifolds.blocks import Blocks
from ..manifolds.restricted import Restricted
from .functions import COLOURS, FACTOR, Operator
from .problem import Problem
from .sparsity import blocks_of

# The least share of the diagonal that outweighs the roundoff along a null space of J.
_SHIFT = {torch.float64: 64 * 2.0**-52, torch.float32: 1e-10}
_DOUBTFUL_PIVOT, _GAUGE_PASSES = 1e-5, 3
_BLOCK_SHIFT = 1e-3  # as a share of the diagonal: a singular block must still bound a step


class Basis:
    """The basis of `to_coordinates` at one point, block by block."""

    def __init__(self, M: Manifold, x: Tree, blocks: Blocks | None = None) -> None:
        self._M, self._x, self.blocks = M, x, blocks or blocks_of(M, x)
        self._bases, self._zero, self._like = self.blocks.bases(x), M.zero_vector(x), leaves(x)[0]
        self.repeated = self.blocks.repeated

    def coordinates(self, vector: Tree) -> Tensor:
        return self.blocks.coordinates(self._bases, vector)

    def vector(self, coordinates: Tensor) -> Tree:
        """The tangent vector with these coordinates, and with 0 in the fixed parts."""
        vector = self.blocks.vector(self._bases, coordinates.to(self._like), self._zero)
        is_restricted = isinstance(self._M, Restricted)
        return self._M.to_tangent_space(self._x, vector) if is_restricted else vector

    def on_vectors(self, function: Callable[[Tensor], Tensor]) -> Operator:
        return lambda vector: self.vector(function(self.coordinates(vector)))

    def means(self, values: Tensor) -> Tree:
        """Each block's mean, shaped as `squared_component_norms` is. `repeated` leads back."""
        like = self._M.squared_component_norms(self._x, self._zero)
        return self.blocks.means(values.to(self._like), like)

    def shortened(self, step: Tensor, x: Tree) -> Tensor:
        """`step`, cut so that no Euclidean block moves by over half its own or a typical length."""
        blocks, parts = self.blocks, []
        position = self.coordinates(self._M.point_as_tangent(x))
        for is_flat, v, own in zip(
            blocks.are_flat, blocks.by_factor(step), blocks.by_factor(position), strict=True
        ):
            squares = own.square().sum(1, True)
            share = (torch.maximum(squares, squares.mean()) / v.square().sum(1, True)).sqrt() / 2
            parts.append(v * share.where(share < 1, 1) if is_flat else v)
        return blocks.of_factors(parts)


class Factorised(Protocol):
    def solve(self, b: Tensor) -> Tensor: ...


class LinearSolver(Protocol):
    basis: Basis
    diagonal: Tensor
    products: Tensor  # with J, that it has taken to prepare

    def factorised(self, damping: Tensor | None = None) -> Factorised:
        """JᵀJ, or an approximation, plus diag(damping)."""


class SparseCholesky(LinearSolver):
    """Forms and factorises JᵀJ in float64, in C. To prepare one point again is nearly free."""

    def __init__(self, problem: Problem, x: Tree, blocks: Blocks | None = None) -> None:
        M, self._dtype = problem.manifold, leaves(x)[0].dtype
        self.basis = Basis(M, x, blocks)
        self.handle, colours = problem.oracle.call(FACTOR, x)
        masks = M.is_fixed if isinstance(M, Restricted) else ()
        key = to_vector([part.double() for part in leaves([x, problem.least_curvature, masks])])
        zero = torch.zeros_like(self.handle)
        (self.products,) = self.call(Routines.BEGIN, [zero], key, zero + len(key))

        def store(colour: Tensor) -> Tensor:
            product = problem.split_push(x, [self.basis.vector(own == colour) for own in colours])
            return self.call(Routines.STORE, [colour], colour, product.double())[0]

        stored = while_loop(lambda colour: colour < self.products, store, zero)
        (self.diagonal,) = self.call(Routines.ASSEMBLE, [colours[0].double()], stored)

    def call(self, number: Routines, like: list[Tensor], *arguments: Tensor) -> list[Tensor]:
        """Call a C routine. Pass it a result of the one before, so that no pass reorders them."""
        routine = Routine(number, tuple((tuple(x.shape), x.dtype) for x in like))
        return _called(PythonCode(routine, SPARSE_SOLVER), like, self.handle, *arguments)

    def factorised(
        self, damping: Tensor | None = None, shift: float | None = None
    ) -> "SparseFactor":
        """Factorise JᵀJ + diag(damping), with its diagonal raised by the share `shift`.

        If the factorisation fails, the shift grows, unless it is 0.
        """
        share = self.diagonal.new_full((), _SHIFT[self._dtype] if shift is None else shift)
        added = torch.zeros_like(self.diagonal) if damping is None else damping.double()
        found = self.call(Routines.FACTORISE, [share, share], self.diagonal, share, added)
        return SparseFactor(self, *found)

    def image(self, v: Tensor) -> Tensor:
        """‖Jv‖², by J itself."""
        like = [self.diagonal.new_zeros(())]
        return self.call(Routines.SQUARES, like, self.diagonal, v.double())[0].to(v.dtype)

    def refuse(self, condition: Tensor, why: str) -> Tensor:
        """Raise `NotSparse` if `condition` holds. Use the result, or the test is optimised away."""

        def raising(holds: Tensor) -> list[Tensor]:
            raise NotSparse(why)

        code = PythonCode(raising, SPARSE_REFUSAL)
        return branch(condition, lambda: _called(code, [condition], condition)[0], condition.clone)


class SparseFactor(NamedTuple):
    matrix: SparseCholesky
    shift: Tensor  # the share of the diagonal that was added to it
    least_pivot: Tensor  # as a share of its entry in JᵀJ, or 0 if the factorisation has failed

    def solve(self, b: Tensor) -> Tensor:
        like = [self.matrix.diagonal]
        return self.matrix.call(Routines.SOLVE, like, self.least_pivot, b.double())[0].to(b.dtype)

    def solve_without_gauge(self, b: Tensor, noise: Tensor) -> Tensor:
        """Solve, and drop the part along J's null space, where roundoff is divided by the shift.

        A direction that is merely weak adds more than `noise` to ⟨b, solution⟩, and is kept.
        """

        def filtered(state: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
            """Multiplies the part with eigenvalue λ by λ/(λ + shift)."""
            y, passes = state
            part = self.solve(self.shift * self.matrix.diagonal * y)
            return y - part, (passes - 1) * (part.norm() > y.norm() / 1000)

        solution = self.solve(wide := b.double())
        passes = _GAUGE_PASSES * (self.least_pivot < _DOUBTFUL_PIVOT)
        shorter, _ = while_loop(lambda state: state[1] > 0, filtered, (solution, passes))
        before, after = wide @ solution, wide @ shorter
        return shorter.where(before - after <= noise + before / 1000, solution).to(b.dtype)


def _called(code: PythonCode, like: list[Tensor], *arguments: Tensor) -> list[Tensor]:
    function = RecordedFunction(code, like) if control.recording.get() else code.function
    results: list[Tensor] = function(*arguments)
    return results


class BlockDiagonal(LinearSolver):
    """Only the blocks on the diagonal of JᵀJ, as a preconditioner. It stays on the device."""

    def __init__(self, problem: Problem, x: Tree) -> None:
        M, colours = problem.manifold, problem.oracle.call(COLOURS, x)[0][0]
        self.basis = basis = Basis(M, x)
        self.products, own = colours.amax() + 1, basis.blocks.by_factor(colours)

        def add_columns(state: tuple[Tensor, list[Tensor]]) -> tuple[Tensor, list[Tensor]]:
            """No neighbour of a block has its colours, so there JᵀJv is the block's own column."""
            colour, blocks = state
            pulled = problem.pull(x, problem.push(x, basis.vector(colours == colour)))
            image = basis.coordinates(M.euclidean_to_riemannian_gradient(x, pulled))
            triples = zip(own, basis.blocks.by_factor(image), blocks, strict=True)
            return colour + 1, [
                torch.where(of_columns[:, None] == colour, column[..., None], block)
                for of_columns, column, block in triples
            ]

        empty = [leaves(x)[0].new_zeros(*each.shape, each.shape[1]) for each in own]
        start = torch.zeros_like(self.products), empty
        _, self._blocks = while_loop(lambda state: state[0] < self.products, add_columns, start)
        diagonals = [block.diagonal(0, 1, 2) for block in self._blocks]
        self.diagonal = basis.blocks.of_factors(diagonals).clamp(min=0)

    def factorised(self, damping: Tensor | None = None) -> "BlockFactor":
        blocks, matrices, inverses = self.basis.blocks, [], []
        added = _BLOCK_SHIFT * blocks.units(self.diagonal) + (0 if damping is None else damping)
        diagonals = blocks.by_factor(added.where(added > 0, 1))
        for block, diagonal in zip(self._blocks, diagonals, strict=True):
            unit = torch.eye(block.shape[-1], dtype=block.dtype, device=block.device)
            matrices.append(block + unit * diagonal[:, None])
            low, _ = torch.linalg.cholesky_ex(matrices[-1])
            half = torch.linalg.solve_triangular(low, unit.expand_as(low), upper=False)
            inverses.append(half.mT @ half)
        return BlockFactor(blocks, matrices, inverses)


class BlockFactor(NamedTuple):
    blocks: Blocks
    matrices: list[Tensor]  # a stack for each factor of the manifold
    inverses: list[Tensor]

    def solve(self, b: Tensor) -> Tensor:
        return self._product(self.inverses, b)

    def times(self, v: Tensor) -> Tensor:
        return self._product(self.matrices, v)

    def _product(self, stacks: list[Tensor], v: Tensor) -> Tensor:
        pairs = zip(stacks, self.blocks.by_factor(v), strict=True)
        return self.blocks.of_factors([(stack * rows[:, None]).sum(-1) for stack, rows in pairs])
