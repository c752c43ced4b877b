"""Functions with many values, such as residuals and constraints, and their derivatives.

The live oracle wraps the user's functions in a `VectorFunction`, and asks it for their values and
for products with their Jacobian.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..compiler import active_recorder, pull_back
from ..helpers.sparse import as_coo, is_sparse
from ..helpers.trees import (
    Tree,
    as_tensor,
    from_vector,
    leaves,
    map_leaves,
    to_vector,
    unflatten,
    variable,
)
from .differences import EntryLimits, jacobian


class VectorFunction:
    """c(x): the values of the named functions, flat and end to end. Derivatives are Euclidean."""

    def __init__(self, functions: dict[str, Callable[[Tree], Any] | None]) -> None:
        self._functions = functions
        self.shapes: list[tuple[int, ...]] = []
        """The shapes of the latest results, after a first axis for real and imaginary parts."""

    @property
    def follows_autograd(self) -> bool:
        return True

    def sparse_jacobian(self, point: Tree) -> Tensor | None:
        """The user's own Jacobian in COO form, if that is sparse."""
        return None

    def half_squares(self, point: Tree) -> Tensor:
        return self.differentiable_value(point).square().sum() / 2

    def parts(self, point: Tree) -> list[Tensor]:
        """The values of each function."""
        return [part.detach() for part in self._parts(point)]

    def differentiable_value(self, point: Tree) -> Tensor:
        with torch.enable_grad():
            return torch.cat(self._parts(point))

    def value(self, point: Tree) -> Tensor:
        return self.differentiable_value(point).detach()

    def pull(self, point: Tree, weights: Tensor) -> Tree:
        """Jᵀw"""
        return map_leaves(torch.Tensor.detach, self._pulled(variable(point), weights, False))

    def push(self, point: Tree, vector: Tree) -> Tensor:
        """Jv, as the derivative of Jᵀw with respect to w: reverse mode covers the most ops."""
        x = variable(point)
        values = self.differentiable_value(x)
        weights = variable(torch.zeros_like(values))
        pulled = pull_back([values], [weights], leaves(x), True)
        return pull_back(pulled, leaves(vector), [weights], False)[0].detach()

    def curvature(self, point: Tree, weights: Tensor, vector: Tree) -> Tree:
        """The Hessian of ⟨w, c⟩, times v."""
        x = variable(point)
        pulled = leaves(self._pulled(x, weights, True))
        return unflatten(point, pull_back(pulled, leaves(vector), leaves(x), False))

    def _pulled(self, x: Tree, weights: Tensor, differentiable: bool) -> Tree:
        values = self.differentiable_value(x)
        return unflatten(x, pull_back([values], [weights], leaves(x), differentiable))

    def _parts(self, point: Tree) -> list[Tensor]:
        like = leaves(point)[0]
        with torch.enable_grad():
            each = [
                _tensors(name, function(map_leaves(torch.clone, point)) if function else ())
                for name, function in self._functions.items()
            ]
            self.shapes = [(len(parts), *parts[0].shape) for tensors in each for parts in tensors]
            return [
                to_vector([like.new_zeros(0), *(x.to(like) for x in leaves(own))]) for own in each
            ]


def _tensors(name: str, returned: Any) -> list[list[Tensor]]:
    parts = []
    for leaf in leaves(returned):
        part = as_tensor(float(leaf) if type(leaf) is int else leaf)
        if part is None or not (part.is_floating_point() or part.is_complex()):
            hint = "" if name == "cost" else " For a constraint a = b or a ≤ b, return a - b."
            raise TypeError(
                f"{name} must return a tensor of floats, or a list of them, but returned "
                f"{type(leaf).__name__ if part is None else part.dtype}.{hint}"
            )
        if part.is_complex() and name == "inequality":
            raise TypeError("inequality must be real, but is complex. Take .real or .abs().")
        parts.append([part.real, part.imag] if part.is_complex() else [part])
    return parts


class _WithMatrix(VectorFunction):
    """Its derivatives come from the whole Jacobian, with a column for each entry of the point."""

    _latest: tuple[Tensor, Tensor] | None = None

    @property
    def follows_autograd(self) -> bool:
        return False

    def _jacobian_at(self, point: Tree) -> Tensor:
        raise NotImplementedError

    def _matrix(self, point: Tree) -> Tensor:
        if active_recorder.get():  # the compiler shares the matrix among products
            return self._jacobian_at(point)
        x = to_vector(point)
        if self._latest is None or not torch.equal(self._latest[0], x):
            self._latest = x, self._jacobian_at(point)
        return self._latest[1]

    def pull(self, point: Tree, weights: Tensor) -> Tree:
        matrix = self._matrix(point)
        return from_vector(point, matrix.t() @ weights if matrix.is_sparse else weights @ matrix)

    def push(self, point: Tree, vector: Tree) -> Tensor:
        return self._matrix(point) @ to_vector(vector)


class WithJacobian(_WithMatrix):
    def __init__(self, residuals: Callable[[Tree], Any], jacobian: Callable[[Tree], Any]) -> None:
        super().__init__({"cost": residuals})
        self._jacobian = jacobian
        self._rows: int | None = None

    def sparse_jacobian(self, point: Tree) -> Tensor | None:
        return matrix.coalesce() if (matrix := self._matrix(point)).is_sparse else None

    def _jacobian_at(self, point: Tree) -> Tensor:
        with torch.enable_grad():
            returned = self._jacobian(map_leaves(torch.clone, point))
        if isinstance(returned, dict):
            returned = map_leaves(lambda _, block: block, point, returned)  # in the point's order
        whole = _as_block(returned) if isinstance(point, Tensor) else None
        blocks = [whole] if whole is not None else list(map(_as_block, leaves(returned)))
        rows = self._rows = self._rows or len(self.value(point))
        like = [to_vector(point)] if len(blocks) == 1 else leaves(point)
        found = [None if block is None else tuple(block.shape) for block in blocks]
        matrices = [
            _as_matrix(block.detach().to(part), rows)
            for block, part in zip(blocks, like, strict=False)
            if block is not None
            and block.numel() == rows * part.numel()
            and (rows == 1 or block.shape[:1] == (rows,) or block.shape[-1:] != (rows,))
        ]
        if not len(matrices) == len(blocks) == len(like):
            raise ValueError(
                f"jacobian must give a row for each of the {rows} residuals, with shapes "
                f"{[(rows, *part.shape) for part in leaves(point)]}, but gave {found}."
            )
        if len(matrices) > 1 and any(matrix.is_sparse for matrix in matrices):
            matrices = list(map(as_coo, matrices))
        return torch.cat(matrices, 1) if len(matrices) > 1 else matrices[0]


def _as_block(returned: Any) -> Tensor | None:
    return as_coo(returned) if is_sparse(returned) else as_tensor(returned)


def _as_matrix(block: Tensor, rows: int) -> Tensor:
    if not block.is_sparse or block.dense_dim() or len(block) != rows:
        return block.to_dense().reshape(rows, -1)
    if block.ndim == 2:
        return block
    indices, width = (block := block.coalesce()).indices(), block.numel() // rows
    strides = [math.prod(block.shape[axis + 1 :]) for axis in range(1, block.ndim)]
    columns = (indices[1:] * indices.new_tensor(strides)[:, None]).sum(0)
    flat = torch.stack([indices[0], columns])
    return torch.sparse_coo_tensor(flat, block.values(), (rows, width), check_invariants=False)


class Differenced(_WithMatrix):
    """Takes central differences, at two evaluations for each entry of the point."""

    limits: EntryLimits = None

    def _jacobian_at(self, point: Tree) -> Tensor:
        return jacobian(self.value, point, 1e-3, self.limits)
