"""`Simplex` and `DoublyStochastic`: positive numbers that sum to 1.

The metric is Fisher's, Σ uv/x (Douik and Hassibi, 2019). In it the faces, where an entry is 0, are
at a finite distance, and a solver converges onto one geometrically.
"""

import math

import torch
from torch import Tensor

from ..helpers.control import while_loop
from .coordinates import Complement, coordinates_across, vector_across
from .internal import Slope
from .matrices import identity_like, largest_magnitude, whitening
from .positive import made_positive
from .spheres import Oblique
from .tensors import TensorManifold, copies, nan_unless, positive_sizes

_MAX_BALANCING_STEPS = 100


class _Fisher(TensorManifold):
    has_finite_diameter = True

    @property
    def typical_dist(self) -> float:
        return math.pi * math.sqrt(math.prod(self.shape[:-1]))

    def _normalized(self, positive: Tensor) -> Tensor:
        raise NotImplementedError

    def _terms(self, point: Tensor, u: Tensor, v: Tensor) -> Tensor:
        return u * (v / point)

    def euclidean_to_riemannian_gradient(self, point: Tensor, euclidean_gradient: Tensor) -> Tensor:
        return self.projection(point, point * euclidean_gradient)

    def euclidean_to_riemannian_hessian(
        self,
        point: Tensor,
        euclidean_gradient: Tensor,
        euclidean_hessian: Tensor,
        tangent_vector: Tensor,
    ) -> Tensor:
        reduced = self.euclidean_to_riemannian_gradient(point, euclidean_gradient) / point
        return self.projection(point, point * euclidean_hessian + reduced * tangent_vector / 2)

    def retraction(self, point: Tensor, tangent_vector: Tensor) -> Tensor:
        # Both factors are (1 + z/2)² to second order, as on a geodesic, but neither reaches 0.
        z = tangent_vector / point
        factor = torch.where(z >= 0, (1 + z / 2) ** 2, 1 / (1 - z + 0.75 * z**2))
        return self._normalized((point * factor).clamp(min=torch.finfo(point.dtype).tiny ** 0.5))

    def transport(self, point_a: Tensor, point_b: Tensor, tangent_vector_a: Tensor) -> Tensor:
        return self.projection(point_b, tangent_vector_a * (point_b / point_a).sqrt())

    def project_point(self, point: Tensor) -> Tensor:
        return self._normalized(made_positive(point))

    def _falls_inward(self, point: Tensor, gradient: Tensor, slope: Slope) -> Tensor | None:
        return (
            self.euclidean_to_riemannian_gradient(point, gradient) < -slope.relative * point
        ).any()

    def _from_noise(self, noise: Tensor) -> Tensor:
        return self._normalized((noise / 2).exp())


class Simplex(_Fisher):
    """Vectors of n positive numbers that sum to 1; for k > 1, k rows of them.

    The metric is Fisher's, in which x ↦ 2√x maps them onto part of a sphere.
    """

    _rank = 1

    def __init__(self, n: int, *, k: int = 1) -> None:
        n, k = positive_sizes(self, n, k)
        super().__init__(*copies(k, (n,), n - 1, str(n)))
        self._sphere = Oblique(n, 1)

    def projection(self, point: Tensor, vector: Tensor) -> Tensor:
        return vector - vector.sum(-1, keepdim=True) * point

    def exp(self, point: Tensor, tangent_vector: Tensor) -> Tensor:
        root = point.sqrt()[..., None]
        return self._sphere.exp(root, tangent_vector[..., None] / (2 * root))[..., 0] ** 2

    def log(self, point_a: Tensor, point_b: Tensor) -> Tensor:
        a, b = point_a.sqrt()[..., None], point_b.sqrt()[..., None]
        return (2 * a * self._sphere.log(a, b))[..., 0]

    def squared_dist(self, point_a: Tensor, point_b: Tensor) -> Tensor:
        squares = self._sphere.squared_dist(point_a.sqrt()[..., None], point_b.sqrt()[..., None])
        return self._total(4 * squares[..., None])

    def _normalized(self, positive: Tensor) -> Tensor:
        return positive / positive.sum(-1, keepdim=True)

    def _violation(self, point: Tensor) -> Tensor:
        return point.sum(-1, keepdim=True) - 1 + nan_unless(point > 0)

    def _in_closed_basis(self, point: Tensor, vector: Tensor) -> Tensor:
        return coordinates_across(point.sqrt(), vector / point.sqrt())

    def _from_closed_basis(self, point: Tensor, coordinates: Tensor) -> Tensor:
        return point.sqrt() * vector_across(point.sqrt(), coordinates)


class DoublyStochastic(_Fisher):
    """Positive n×n matrices whose rows and columns each sum to 1; for k > 1, stacks of k."""

    _rank = 2

    def __init__(self, n: int, *, k: int = 1) -> None:
        n, k = positive_sizes(self, n, k)
        super().__init__(*copies(k, (n, n), (n - 1) ** 2, str(n)))

    def projection(self, point: Tensor, vector: Tensor) -> Tensor:
        return vector - point * _potentials(point, *_sums(vector))

    def _normalized(self, positive: Tensor) -> Tensor:
        """Scale rows and columns to sums of 1, or give NaN if that fails.

        It takes Newton steps, since Sinkhorn's iteration alone is slow near a face.
        """
        tolerance = 4 * positive.shape[-1] ** 0.5 * torch.finfo(positive.dtype).eps

        def sinkhorn(x: Tensor) -> Tensor:
            x = x / x.sum(-2, keepdim=True)
            return x / x.sum(-1, keepdim=True)

        def error(x: Tensor) -> Tensor:
            return (x.sum(-2, keepdim=True) - 1).abs().amax(-1, keepdim=True)

        def improve(state: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
            x, steps = state
            change = _potentials(x, *(total - 1 for total in _sums(x)))
            # One factor for all entries, so that it stays a scaling of rows and columns.
            change = change / largest_magnitude(change).clamp(min=1)
            return sinkhorn(x * (-change).exp()), steps + 1

        balanced, _ = while_loop(
            lambda state: (error(state[0]) > tolerance).any() & (state[1] < _MAX_BALANCING_STEPS),
            improve,
            (sinkhorn(positive), positive.new_zeros(())),
        )
        return torch.where(error(balanced) <= 100 * tolerance, balanced, torch.nan)

    def _violation(self, point: Tensor) -> Tensor:
        rows, columns = _sums(point)
        return (rows - 1).abs() + (columns.mT - 1).abs() + nan_unless(point > 0)

    def _in_closed_basis(self, point: Tensor, vector: Tensor) -> Tensor:
        scaled = (vector / point.sqrt()).flatten(-2)
        return _keeping_sums(point).of_vector(scaled)

    def _from_closed_basis(self, point: Tensor, coordinates: Tensor) -> Tensor:
        scaled = _keeping_sums(point).vector(coordinates)
        return point.sqrt() * scaled.unflatten(-1, self.shape[-2:])


def _keeping_sums(point: Tensor) -> Complement:
    """The matrices whose product with √point has rows and columns that sum to 0."""
    root, unit = point.sqrt()[..., None], identity_like(point)
    # The sum of the last column follows from the others.
    return Complement(torch.cat([root * unit[:, None], root * unit[:, :-1]], -1).flatten(-3, -2))


def _sums(matrix: Tensor) -> tuple[Tensor, Tensor]:
    return matrix.sum(-1, keepdim=True), matrix.mT.sum(-1, keepdim=True)


def _potentials(x: Tensor, rows: Tensor, columns: Tensor) -> Tensor:
    """The matrix αᵢ + βⱼ whose product with x, whose rows sum to 1, has the given sums."""
    n, links = x.shape[-1], x.mT @ x * (1 - identity_like(x))
    # As a Laplacian, whose diagonal does not cancel. It is singular along 1, and at a face.
    degrees = links.sum(-1, keepdim=True) + 4 * n * torch.finfo(x.dtype).eps
    W = whitening(degrees * identity_like(x) - links + 1 / n)
    beta = W.mT @ (W @ (columns - x.mT @ rows))
    return rows - x @ beta + beta.mT
