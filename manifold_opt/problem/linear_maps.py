"""A matrix that is known by its products, so that its multiples, sums and products stay unformed.

stand_ins.py makes one of each sparse matrix and `LinearOperator`, and multiplies tensors by it.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..helpers.sparse import on_columns
from .linear_operators import operator_product

Multiply = Callable[[Tensor], Tensor]


class LinearMap(NamedTuple):
    shape: tuple[int, ...]
    forward: Multiply  # which multiplies a matrix by it
    backward: Multiply  # and by its transpose

    @staticmethod
    def of_tensor(matrix: Tensor) -> "LinearMap":
        def forward(x: Tensor) -> Tensor:
            return matrix.to(x.dtype) @ x

        def backward(x: Tensor) -> Tensor:
            return matrix.to(x.dtype).t() @ x

        return _over_both_fields(matrix.shape, forward, backward, matrix.is_complex())

    @staticmethod
    def of_operator(handle: Tensor, shape: tuple[int, ...], is_complex: bool) -> "LinearMap":
        def forward(x: Tensor) -> Tensor:
            return operator_product(handle, x, shape[0], adjoint=False)

        def adjoint(x: Tensor) -> Tensor:
            return operator_product(handle, x, shape[1], adjoint=True)

        return _over_both_fields(shape, forward, _conjugated(adjoint), is_complex)

    def transposed(self) -> "LinearMap":
        return LinearMap(self.shape[::-1], self.backward, self.forward)

    def conjugated(self) -> "LinearMap":
        return LinearMap(self.shape, _conjugated(self.forward), _conjugated(self.backward))

    def scaled(self, op: Callable[[Tensor, Any], Tensor], number: Any) -> "LinearMap":
        shape, f, ft = self
        return LinearMap(shape, lambda x: op(f(x), number), lambda x: op(ft(x), number))

    def summed(self, op: Callable[[Tensor, Tensor], Tensor], other: "LinearMap") -> "LinearMap":
        (shape, f, ft), (other_shape, g, gt) = self, other
        if shape != other_shape:
            raise ValueError(f"Shapes {shape} and {other_shape} cannot be added.")
        return LinearMap(shape, lambda x: op(f(x), g(x)), lambda x: op(ft(x), gt(x)))

    def after(self, first: "LinearMap") -> "LinearMap":
        (shape, f, ft), (first_shape, g, gt) = self, first
        if shape[1] != first_shape[0]:
            raise _mismatch(shape, first_shape)
        return LinearMap((shape[0], first_shape[1]), lambda x: f(g(x)), lambda x: gt(ft(x)))

    def times(self, x: Tensor, is_reflected: bool) -> Tensor:
        """`self @ x` or `x @ self`, with the shapes of `torch.matmul`."""
        shape, product = tuple(x.shape), self.backward if is_reflected else self.forward
        inner = shape[-1:] if is_reflected or len(shape) == 1 else shape[-2:-1]
        if inner != (self.shape[0 if is_reflected else 1],):
            raise _mismatch(shape, self.shape) if is_reflected else _mismatch(self.shape, shape)
        if len(shape) == 1:
            return product(x[:, None])[:, 0]
        return on_columns(product, x.mT).mT if is_reflected else on_columns(product, x)


def _mismatch(left: tuple[int, ...], right: tuple[int, ...]) -> ValueError:
    return ValueError(f"Shapes {left} and {right} cannot be multiplied.")


def _conjugated(product: Multiply) -> Multiply:
    return lambda x: product(x.conj()).conj().resolve_conj()


def _over_both_fields(shape: Any, f: Multiply, ft: Multiply, is_complex: bool) -> LinearMap:
    """Extends the products with a real matrix to complex columns, and the other way round."""

    def extended(product: Multiply, x: Tensor) -> Tensor:
        if is_complex or not x.is_complex():
            return product(x.to(x.dtype.to_complex()) if is_complex else x)
        return torch.complex(*product(torch.cat([x.real, x.imag], 1)).chunk(2, 1))

    return LinearMap(tuple(shape), lambda x: extended(f, x), lambda x: extended(ft, x))
