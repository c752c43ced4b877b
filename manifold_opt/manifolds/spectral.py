"""Functions of symmetric matrices, for `log` and `dist`. Two derivatives are right, not a third.

Autodiff of `eigh` divides by the gaps between eigenvalues, and fails where those repeat. So the
eigenvectors are frozen, and the function is expanded around them by Daleckii and Krein's formula.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from ..helpers.derivatives import eigh_any_signs, frozen
from .matrices import diagonal_of, real_product, symmetric_part


class Smooth(NamedTuple):
    f: Callable[[Tensor], Tensor]
    slope: Callable[[Tensor], Tensor]
    curvature: Callable[[Tensor], Tensor]
    reach: Callable[[Tensor], Tensor] = torch.abs  # the distance to its nearest singularity


LOG = Smooth(torch.log, torch.reciprocal, lambda x: -1 / x / x)
EXP = Smooth(torch.exp, torch.exp, torch.exp, torch.ones_like)
SQRT = Smooth(torch.sqrt, lambda x: x.rsqrt() / 2, lambda x: -x.rsqrt() / (4 * x))
INVERSE_SQRT = Smooth(
    torch.rsqrt, lambda x: -x.rsqrt() / (2 * x), lambda x: 0.75 * x.rsqrt() / x / x
)
SQUARED_LOG = Smooth(
    lambda x: x.log() ** 2, lambda x: 2 * x.log() / x, lambda x: 2 * (1 - x.log()) / x / x
)


class DividedDifferences:
    """The divided differences of a function at each pair of eigenvalues."""

    def __init__(self, function: Smooth, eigenvalues: Tensor) -> None:
        self._function = function
        a, b = self._a, self._b = eigenvalues[..., None], eigenvalues[..., None, :]
        self._middle = (a + b) / 2
        # Each limit is where the roundoff of a quotient meets the error of what replaces it.
        eps, apart = torch.finfo(a.dtype).eps, (a - b).abs() / function.reach(self._middle)
        self._near, self._close = ~(apart > eps ** (1 / 7)), ~(apart > eps**0.3)
        self._gap = torch.where(self._close, 1.0, a - b)

    @property
    def first(self) -> Tensor:
        (f, slope, *_), a, b, middle = self._function, self._a, self._b, self._middle
        offset = (a - b) * 0.15**0.5  # Gauss's rule for the mean of the slope
        mean = (5 * (slope(middle - offset) + slope(middle + offset)) + 8 * slope(middle)) / 18
        return torch.where(self._near, mean, (f(a) - f(b)) / self._gap)

    @property
    def of_slope(self) -> Tensor:
        _, slope, curvature, _ = self._function
        quotient = (slope(self._a) - slope(self._b)) / self._gap
        return torch.where(self._close, curvature(self._middle), quotient)

    def second_order(self, u: Tensor, v: Tensor) -> Tensor:
        """Σₖ f[λᵢ, λₖ, λⱼ]·uᵢₖ·vₖⱼ, by products of matrices alone."""
        (_, slope, curvature, _), a, b, first = self._function, self._a, self._b, self.first
        twice = torch.where(
            self._close, curvature((2 * a + b) / 3) / 2, (slope(a) - first) / self._gap
        )
        together = ((twice * u) @ v + u @ (twice.mT * v)) / 2
        return torch.where(self._close, together, ((first * u) @ v - u @ (first * v)) / self._gap)


class Spectrum:
    """The eigenvalues and basis of a Hermitian matrix. A caller may put in better `eigenvalues`."""

    def __init__(self, matrix: Tensor) -> None:
        matrix = symmetric_part(matrix)
        finite = torch.where(frozen(matrix).isfinite(), frozen(matrix), 0.0)  # it raises on NaN
        self.eigenvalues, self.basis = eigh_any_signs(finite)
        self._change = self.basis.mH @ (matrix - frozen(matrix)) @ self.basis

    def apply(self, function: Smooth, values: Tensor | None = None) -> Tensor:
        """f(matrix). A caller that has more digits of f(eigenvalues) passes them as `values`."""
        values = function.f(self.eigenvalues) if values is None else values
        table, change = DividedDifferences(function, self.eigenvalues), self._change
        inside = (
            torch.diag_embed(values) + table.first * change + table.second_order(change, change)
        )
        return self.basis @ inside @ self.basis.mH

    def trace(self, function: Smooth, values: Tensor) -> Tensor:
        change = self._change
        linear = values + function.slope(self.eigenvalues) * diagonal_of(change).real
        quadratic = DividedDifferences(function, self.eigenvalues).of_slope * real_product(
            change, change
        )
        return linear.sum(-1) + quadratic.sum((-2, -1)) / 2
