"""`LogEuclidean` and `BuresWasserstein`: two more metrics on positive definite matrices."""

from collections.abc import Callable

import torch
from torch import Tensor

from ..helpers.derivatives import frozen
from .coordinates import symmetric_coordinates, symmetric_matrix
from .jacobi import semidefinite_eigh, solve_lyapunov, symmetric_eigh
from .matrices import cholesky, identity_like, in_one_dtype, matrix_exp, symmetric_part, whitening
from .positive_definite import PositiveDefinite
from .spectral import EXP, LOG, SQRT, DividedDifferences, Spectrum


class _Chart:
    """The derivative of the matrix logarithm at a point, which is entrywise in its eigenbasis."""

    def __init__(self, point: Tensor) -> None:
        eigenvalues, self._basis = semidefinite_eigh(point)
        self.logs = eigenvalues.log()
        self.exp = DividedDifferences(EXP, self.logs)
        self.stretch = self.exp.first  # of the way back

    def into(self, matrix: Tensor) -> Tensor:
        return self._basis.mT @ symmetric_part(matrix) @ self._basis

    def back(self, matrix: Tensor) -> Tensor:
        return symmetric_part(self._basis @ matrix @ self._basis.mT)


class LogEuclidean(PositiveDefinite):
    """Symmetric positive definite n×n matrices, as far apart as their logarithms are.

    This is the flat metric of Arsigny, Fillard, Pennec and Ayache. For k > 1, stacks of k.
    """

    _has_units = False

    def _terms(self, point: Tensor, u: Tensor, v: Tensor) -> Tensor:
        if point.requires_grad:
            return _log_derivative(point, u) * _log_derivative(point, v)
        chart = _Chart(point)
        return (chart.into(u) / chart.stretch) * (chart.into(v) / chart.stretch)

    def euclidean_to_riemannian_gradient(self, point: Tensor, euclidean_gradient: Tensor) -> Tensor:
        chart = _Chart(point)
        return chart.back(chart.into(euclidean_gradient) * chart.stretch**2)

    def euclidean_to_riemannian_hessian(
        self,
        point: Tensor,
        euclidean_gradient: Tensor,
        euclidean_hessian: Tensor,
        tangent_vector: Tensor,
    ) -> Tensor:
        chart = _Chart(point)
        w, g = chart.into(tangent_vector) / chart.stretch, chart.into(euclidean_gradient)
        flat = chart.stretch * chart.into(euclidean_hessian) + 2 * chart.exp.second_order(w, g)
        return chart.back(chart.stretch * flat)

    def exp(self, point: Tensor, tangent_vector: Tensor) -> Tensor:
        if point.requires_grad or tangent_vector.requires_grad:
            target = Spectrum(point).apply(LOG) + _log_derivative(point, tangent_vector)
            return symmetric_part(Spectrum(target).apply(EXP))
        chart = _Chart(point)
        moved = chart.logs.diag_embed() + chart.into(tangent_vector) / chart.stretch
        logs, basis = symmetric_eigh(symmetric_part(moved))
        return chart.back(basis * logs.exp()[..., None, :] @ basis.mT)

    retraction = exp

    def transport(self, point_a: Tensor, point_b: Tensor, tangent_vector_a: Tensor) -> Tensor:
        a, b = _Chart(point_a), _Chart(point_b)
        return b.back(b.stretch * b.into(a.back(a.into(tangent_vector_a) / a.stretch)))

    def log(self, point_a: Tensor, point_b: Tensor) -> Tensor:
        start = Spectrum(point_a).apply(LOG)
        return symmetric_part(_exp_derivative(start, Spectrum(point_b).apply(LOG) - start))

    def squared_dist(self, point_a: Tensor, point_b: Tensor) -> Tensor:
        return self._total((Spectrum(point_b).apply(LOG) - Spectrum(point_a).apply(LOG)) ** 2)

    def _in_closed_basis(self, point: Tensor, vector: Tensor) -> Tensor:
        if point.requires_grad:
            return symmetric_coordinates(_log_derivative(point, vector))
        chart = _Chart(point)
        return symmetric_coordinates(chart.back(chart.into(vector) / chart.stretch))

    def _from_closed_basis(self, point: Tensor, coordinates: Tensor) -> Tensor:
        change = symmetric_matrix(coordinates, self.shape[-1])
        if point.requires_grad:
            return symmetric_part(_exp_derivative(Spectrum(point).apply(LOG), change))
        chart = _Chart(point)
        return chart.back(chart.into(change) * chart.stretch)


def _refined(
    solve: Callable[[Tensor], Tensor], apply: Callable[[Tensor], Tensor], right_side: Tensor
) -> Tensor:
    """Inverts the linear map `apply`, where autodiff must not enter the eigenvectors in `solve`.

    Their derivatives are infinite where eigenvalues repeat. Each refinement restores one order.
    """
    solution = solve(right_side)
    for _ in range(2):
        solution = solution + solve(right_side - apply(solution))
    return solution


def _log_derivative(point: Tensor, along: Tensor) -> Tensor:
    chart, log = _Chart(frozen(point)), Spectrum(point).apply(LOG)
    return _refined(
        lambda matrix: chart.back(chart.into(matrix) / chart.stretch),
        lambda matrix: _exp_derivative(log, matrix),
        along,
    )


def _exp_derivative(at: Tensor, along: Tensor) -> Tensor:
    """The corner of exp([[A, E], [0, A]]), which autodiff can follow to any order."""
    at, along = torch.broadcast_tensors(at, along)
    top, bottom = torch.cat([at, along], -1), torch.cat([torch.zeros_like(at), at], -1)
    return matrix_exp(torch.cat([top, bottom], -2))[..., : at.shape[-1], at.shape[-1] :]


class BuresWasserstein(PositiveDefinite):
    """Symmetric positive definite n×n matrices, with the Wasserstein distance of their Gaussians.

    Singular matrices are at a finite distance, where geodesics end. For k > 1, stacks of k.
    """

    def _terms(self, point: Tensor, u: Tensor, v: Tensor) -> Tensor:
        return _lyapunov(point, u) * v / 2

    def euclidean_to_riemannian_gradient(self, point: Tensor, euclidean_gradient: Tensor) -> Tensor:
        return 4 * symmetric_part(symmetric_part(euclidean_gradient) @ point)

    def euclidean_to_riemannian_hessian(
        self,
        point: Tensor,
        euclidean_gradient: Tensor,
        euclidean_hessian: Tensor,
        tangent_vector: Tensor,
    ) -> Tensor:
        # A geodesic accelerates by 2LXL, and ⟨G, 2LXL⟩ is a form in V = LX + XL.
        L, G = solve_lyapunov(point, tangent_vector), symmetric_part(euclidean_gradient)
        own = self.euclidean_to_riemannian_gradient(point, euclidean_hessian)
        return own + 4 * symmetric_part(G @ L @ point)

    def exp(self, point: Tensor, tangent_vector: Tensor) -> Tensor:
        stretch = identity_like(point) + _lyapunov(point, symmetric_part(tangent_vector))
        return symmetric_part(stretch @ point @ stretch)

    retraction = exp

    def log(self, point_a: Tensor, point_b: Tensor) -> Tensor:
        point_a, point_b = in_one_dtype(point_a, point_b)
        return 2 * symmetric_part(_displacement(point_a, point_b) @ cholesky(point_a).mT)

    def squared_dist(self, point_a: Tensor, point_b: Tensor) -> Tensor:
        return self._total(_displacement(*in_one_dtype(point_a, point_b)) ** 2)

    def point_magnitude(self, point: Tensor) -> Tensor:
        return super().point_magnitude(point).sqrt()

    def _in_closed_basis(self, point: Tensor, vector: Tensor) -> Tensor:
        return symmetric_coordinates(_times_pair_sums(point, vector, -0.5))

    def _from_closed_basis(self, point: Tensor, coordinates: Tensor) -> Tensor:
        return _times_pair_sums(point, symmetric_matrix(coordinates, self.shape[-1]), 0.5)


def _times_pair_sums(point: Tensor, matrix: Tensor, power: float) -> Tensor:
    """In the eigenbasis of `point`, each entry times a power of 2(λᵢ + λⱼ)."""
    eigenvalues, basis = semidefinite_eigh(point)
    factors = (2 * (eigenvalues[..., None] + eigenvalues[..., None, :])) ** power
    return symmetric_part(basis @ (basis.mT @ matrix @ basis * factors) @ basis.mT)


def _lyapunov(point: Tensor, right_side: Tensor) -> Tensor:
    if not point.requires_grad:
        return solve_lyapunov(point, right_side)
    return _refined(
        lambda matrix: solve_lyapunov(frozen(point), matrix),
        lambda matrix: point @ matrix + matrix @ point,
        right_side,
    )


def _displacement(a: Tensor, b: Tensor) -> Tensor:
    """(T - I)L, for a = LLᵀ and the optimal map T. The formula in traces would cancel."""
    low = cholesky(a)
    root_a, root_b = (_square_root(low.mT @ x @ low) for x in (a, b))
    return whitening(a).mT @ (root_b - root_a)


def _square_root(semidefinite: Tensor) -> Tensor:
    """Roundoff can leave an eigenvalue just below 0, which then counts as 0."""
    spectrum = Spectrum(semidefinite)
    found = spectrum.eigenvalues
    noise = found.shape[-1] * torch.finfo(found.dtype).eps * found[..., -1:]
    is_lost = (found <= 0) & (found >= -noise)
    spectrum.eigenvalues = torch.where(is_lost, noise, found)  # where the slope is finite
    return spectrum.apply(SQRT, torch.where(is_lost, 0.0, found).sqrt())
