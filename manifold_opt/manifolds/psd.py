"""`PSDFixedRank`, its complex form and `Elliptope`: matrices YYᵀ, given by the n×k factor Y.

Y and YQ stand for the same matrix if Q is orthogonal, so tangent vectors are those that do not
turn it: YᵀV is symmetric (Journée, Bach, Absil and Sepulchre, 2010).
"""

from collections.abc import Callable

import torch
from torch import Tensor

from ..helpers.derivatives import frozen, with_derivatives_of
from .coordinates import Complement, of_real_entries, real_entries, skew_matrix
from .embedded import EmbeddedManifold
from .jacobi import solve_lyapunov
from .matrices import identity_like, in_one_dtype, real_product, skew_part
from .spectral import INVERSE_SQRT, Spectrum
from .spheres import Oblique
from .tensors import positive_sizes


class _Factors(EmbeddedManifold):
    def __init__(self, n: int, k: int, dim: int) -> None:
        if k > n:
            raise ValueError(f"{type(self).__name__}(n, k) needs n >= k, since k is the rank.")
        super().__init__((n, k), dim, f"{n}, {k}")

    def projection(self, point: Tensor, vector: Tensor) -> Tensor:
        return vector - point @ solve_lyapunov(point.mH @ point, 2 * skew_part(point.mH @ vector))

    def inverse_retraction(self, point_a: Tensor, point_b: Tensor) -> Tensor:
        # From the change of YYᵀ, which does not depend on the factor of b.
        gram = point_a.mH @ point_a
        change = point_b @ (point_b.mH @ point_a) - point_a @ gram
        turn = solve_lyapunov(gram, point_a.mH @ change)
        inverse = solve_lyapunov(gram, 2 * identity_like(gram).to(gram.dtype))
        return self.projection(point_a, (change - point_a @ inverse @ turn @ gram) @ inverse)

    def point_invariants(self, point: Tensor) -> Tensor:
        return super().point_invariants(point @ point.mH)

    def _horizontal(self, point: Tensor, coordinates_of: Callable[[Tensor], Tensor]) -> Complement:
        """What is orthogonal to all turns YΩ, in some coordinates of the factor Y."""
        k = self.shape[-1]
        count = k * k if self.has_complex_points else k * (k - 1) // 2
        units = torch.eye(count, dtype=point.dtype.to_real(), device=point.device)
        units = units.view(count, *[1] * (point.ndim - 2), count)
        turns = point @ skew_matrix(units, k, self.has_complex_points)
        return Complement(coordinates_of(turns).movedim(0, -1))


class PSDFixedRank(_Factors):
    """Positive semidefinite n×n matrices YYᵀ of rank k, each given by its n×k factor Y.

    A cost must depend only on YYᵀ.
    """

    def __init__(self, n: int, k: int) -> None:
        n, k = positive_sizes(self, n, k)
        super().__init__(
            n, k, 2 * n * k - k * k if self.has_complex_points else n * k - k * (k - 1) // 2
        )

    def euclidean_to_riemannian_hessian(
        self,
        point: Tensor,
        euclidean_gradient: Tensor,
        euclidean_hessian: Tensor,
        tangent_vector: Tensor,
    ) -> Tensor:
        return self.projection(point, euclidean_hessian)

    def project_point(self, point: Tensor) -> Tensor:
        return self._promoted(point)

    def exp(self, point: Tensor, tangent_vector: Tensor) -> Tensor:
        return point + tangent_vector

    def log(self, point_a: Tensor, point_b: Tensor) -> Tensor:
        point_a, point_b = in_one_dtype(point_a, point_b)
        overlap = point_b.mH @ point_a
        u, _, vt = torch.linalg.svd(frozen(overlap))
        is_same = (point_a == point_b).all(dim=(-2, -1), keepdim=True)
        value = torch.where(is_same, identity_like(overlap), u @ vt)
        spectrum = Spectrum(overlap.mH @ overlap)
        # Where the nearest factor is not unique there is no derivative, but there is a value.
        limits = torch.finfo(spectrum.eigenvalues.dtype)
        floor = limits.eps * spectrum.eigenvalues[..., -1:] + limits.tiny**0.25
        spectrum.eigenvalues = torch.maximum(spectrum.eigenvalues, floor)
        return (
            point_b @ with_derivatives_of(value, overlap @ spectrum.apply(INVERSE_SQRT)) - point_a
        )

    def squared_dist(self, point_a: Tensor, point_b: Tensor) -> Tensor:
        log = self.log(point_a, point_b)
        return self._total(real_product(log, log))

    def _in_closed_basis(self, point: Tensor, vector: Tensor) -> Tensor:
        horizontal = self._horizontal(point, lambda turns: real_entries(turns, 2))
        return horizontal.of_vector(real_entries(vector, 2))

    def _from_closed_basis(self, point: Tensor, coordinates: Tensor) -> Tensor:
        horizontal = self._horizontal(point, lambda turns: real_entries(turns, 2))
        entries = horizontal.vector(coordinates)
        return of_real_entries(entries, self.shape, self.has_complex_points)


class PSDFixedRankComplex(PSDFixedRank):
    """As `PSDFixedRank`, for Hermitian matrices YYᴴ."""

    has_complex_points = True


class Elliptope(_Factors):
    """Correlation matrices YYᵀ of size n and rank k, each given by its factor Y, with unit rows.

    A cost must depend only on YYᵀ.
    """

    has_finite_diameter = True

    def __init__(self, n: int, k: int) -> None:
        n, k = positive_sizes(self, n, k)
        super().__init__(n, k, n * (k - 1) - k * (k - 1) // 2)
        self._spheres = Oblique(k, n)

    @property
    def typical_dist(self) -> float:
        return self._spheres.typical_dist

    def projection(self, point: Tensor, vector: Tensor) -> Tensor:
        return super().projection(point, self._spheres.projection(point.mT, vector.mT).mT)

    def euclidean_to_riemannian_hessian(
        self,
        point: Tensor,
        euclidean_gradient: Tensor,
        euclidean_hessian: Tensor,
        tangent_vector: Tensor,
    ) -> Tensor:
        multipliers = (point * euclidean_gradient).sum(-1, keepdim=True)
        return self.projection(point, euclidean_hessian - multipliers * tangent_vector)

    def project_point(self, point: Tensor) -> Tensor:
        return self._spheres.project_point(point.mT).mT

    def exp(self, point: Tensor, tangent_vector: Tensor) -> Tensor:
        return self._spheres.exp(point.mT, tangent_vector.mT).mT

    def _in_closed_basis(self, point: Tensor, vector: Tensor) -> Tensor:
        horizontal = self._horizontal(point, lambda turns: self._of_rows(point, turns))
        return horizontal.of_vector(self._of_rows(point, vector))

    def _from_closed_basis(self, point: Tensor, coordinates: Tensor) -> Tensor:
        horizontal = self._horizontal(point, lambda turns: self._of_rows(point, turns))
        of_rows = horizontal.vector(coordinates)
        return self._spheres.from_coordinates(point.mT, of_rows).mT

    def _of_rows(self, point: Tensor, vector: Tensor) -> Tensor:
        return self._spheres.to_coordinates(point.mT, vector.mT)
