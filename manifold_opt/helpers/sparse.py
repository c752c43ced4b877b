"""Converts users' sparse matrices, torch's or SciPy's, and multiplies by them.

The preconditioners, the NumPy stand-ins and the generalized manifolds call it.
"""

import warnings
from collections.abc import Callable, Iterable, Iterator
from typing import Any, ClassVar

import numpy
import torch
from torch import Tensor

from .arrays import array_as_tensor, is_scipy_sparse


def is_sparse(value: object) -> bool:
    if isinstance(value, Tensor):
        return value.layout is not torch.strided
    return is_scipy_sparse(value)


def as_coo(matrix: Any) -> Tensor:
    """A matrix of torch's or SciPy's as a coalesced COO tensor, detached from autograd."""
    if isinstance(matrix, Tensor):
        return matrix.detach().to_sparse_coo().coalesce()
    entries = matrix.tocoo()
    return from_entries(entries.row, entries.col, entries.data, entries.shape)


def from_entries(rows: Any, columns: Any, values: Any, shape: tuple[int, ...]) -> Tensor:
    """A COO tensor from three NumPy arrays. Entries in one place add up."""
    indices = torch.from_numpy(numpy.stack([rows, columns]).astype(numpy.int64))
    entries = torch.from_numpy(numpy.array(values))
    return torch.sparse_coo_tensor(
        indices, entries, shape, device="cpu", check_invariants=False
    ).coalesce()


def from_scipy(matrix: Any) -> Tensor:
    """A SciPy matrix as a CSR tensor. It shares the memory if it can, and never changes it."""
    matrix = matrix.tocsr()
    if not matrix.has_canonical_format:  # torch needs sorted indices, and each only once
        matrix = matrix.copy()
        matrix.sum_duplicates()
    starts, columns, values = map(array_as_tensor, (matrix.indptr, matrix.indices, matrix.data))
    with warnings.catch_warnings(action="ignore"):
        return torch.sparse_csr_tensor(
            starts.to(columns), columns, values, matrix.shape, device="cpu", check_invariants=False
        )


def on_columns(product: Callable[[Tensor], Tensor], stack: Tensor) -> Tensor:
    """Applies a product with one matrix to a stack of matrices, as `@` would broadcast it."""
    if stack.ndim == 2:
        return product(stack)
    moved = stack.movedim(-2, 0)
    return product(moved.flatten(1)).unflatten(1, moved.shape[1:]).movedim(0, -2)


class SparseProduct:
    """A product of sparse matrices, which is never formed. It has `@` and `to` as a tensor has."""

    def __init__(self, factors: Iterable[Tensor]) -> None:
        """`factors` run from the rightmost to the leftmost."""
        self.factors = list(map(as_csr, factors))

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle the factors in COO form, since torch cannot copy a CSR tensor."""
        return SparseProduct, (list(map(as_coo, self.factors)),)

    def transposed(self) -> "SparseProduct":
        return SparseProduct(as_csr(each, transpose=True) for each in reversed(self.factors))

    def after(self, first: "SparseProduct") -> "SparseProduct":
        """This times `first`."""
        return SparseProduct(first.factors + self.factors)

    def to(self, like: Tensor) -> "SparseProduct":
        return SparseProduct(each.to(like.device, like.dtype) for each in self.factors)

    def __matmul__(self, stack: Tensor) -> Tensor:
        for factor in self.factors:
            stack = on_columns(factor.matmul, stack)
        return stack


def merged(factors: Iterator[Tensor]) -> Iterator[Tensor]:
    """The same product of square COO matrices, with neighbours joined where that saves work."""
    product = next(factors)
    for factor in factors:
        rows, columns, size = product.indices()[0], factor.indices()[1], len(product)
        terms = rows.bincount(minlength=size) @ columns.bincount(minlength=size)
        if terms <= len(rows) + len(columns):
            with warnings.catch_warnings(action="ignore"):
                product = torch.sparse.mm(factor, product).coalesce()
        else:
            yield product
            product = factor
    yield product


class CannotFactorise(Exception):
    """A factorisation has failed for want of memory or a C compiler. The matrix is fine."""


class Cholesky:
    """How manifolds/generalized.py reaches the sparse factorisation.

    That is C in the compiler, which no manifold may import. So problem/preconditioners.py puts its
    `inverse_root` here as the package is imported.
    """

    inverse_root: ClassVar[Callable[[Tensor, str, float], Iterator[Tensor]]]


def as_csr(matrix: Tensor, transpose: bool = False) -> Tensor:
    with warnings.catch_warnings(action="ignore"):  # torch calls CSR a beta; the user chose none
        if matrix.layout is not torch.sparse_csr or transpose:
            matrix = matrix.to_sparse_coo()
        return (matrix.t() if transpose else matrix).to_sparse_csr()
