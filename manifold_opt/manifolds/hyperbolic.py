"""`PoincareBall` and `Lorentz`: two models of hyperbolic space, of curvature -1.

Both compute the distance d through δ = sinh²(d/2).
"""

import torch
from torch import Tensor

from .arcs import asinh_ratio, sinh_ratio
from .matrices import or_one
from .tensors import TensorManifold, copies, positive_sizes, unless


def _dot(u: Tensor, v: Tensor) -> Tensor:
    return (u * v).sum(-1, keepdim=True)


class _Hyperbolic(TensorManifold):
    _has_units = False
    _rank = 1

    def _delta(self, a: Tensor, b: Tensor) -> Tensor:
        raise NotImplementedError

    def retraction(self, point: Tensor, tangent_vector: Tensor) -> Tensor:
        return self.exp(point, tangent_vector)

    def inverse_retraction(self, point_a: Tensor, point_b: Tensor) -> Tensor:
        return self.log(point_a, point_b)

    def squared_dist(self, point_a: Tensor, point_b: Tensor) -> Tensor:
        delta = self._delta(point_a, point_b)
        return self._total(4 * delta * asinh_ratio(delta) ** 2)


class PoincareBall(_Hyperbolic):
    """Vectors in Rⁿ of norm below 1, with the hyperbolic metric; for k > 1, k rows of them."""

    def __init__(self, n: int, *, k: int = 1) -> None:
        n, k = positive_sizes(self, n, k)
        super().__init__(*copies(k, (n,), n, str(n)))

    def conformal_factor(self, point: Tensor) -> Tensor:
        """The length of a Euclidean unit vector at `point`."""
        return 2 / (1 - _dot(point, point))

    def mobius_addition(self, point_a: Tensor, point_b: Tensor) -> Tensor:
        """Where `point_b` goes under the translation that takes the origin to `point_a`."""
        # In terms of a + b, which keeps the digits of a short result.
        total, room = point_a + point_b, 1 - _dot(point_a, point_a)
        square = _dot(total, total)
        return (room * total + square * point_a) / (square + room * (1 - _dot(point_b, point_b)))

    def _terms(self, point: Tensor, u: Tensor, v: Tensor) -> Tensor:
        return self.conformal_factor(point) ** 2 * u * v

    def projection(self, point: Tensor, vector: Tensor) -> Tensor:
        return vector

    def euclidean_to_riemannian_gradient(self, point: Tensor, euclidean_gradient: Tensor) -> Tensor:
        return euclidean_gradient / self.conformal_factor(point) ** 2

    def euclidean_to_riemannian_hessian(
        self,
        point: Tensor,
        euclidean_gradient: Tensor,
        euclidean_hessian: Tensor,
        tangent_vector: Tensor,
    ) -> Tensor:
        x, g, v, factor = point, euclidean_gradient, tangent_vector, self.conformal_factor(point)
        christoffel = _dot(x, v) * g + _dot(g, v) * x - _dot(g, x) * v
        return (euclidean_hessian / factor - christoffel) / factor

    def exp(self, point: Tensor, tangent_vector: Tensor) -> Tensor:
        half = tangent_vector * (self.conformal_factor(point) / 2)
        square = _dot(half, half)
        root = or_one(square).sqrt()
        step = half * torch.where(square < 1e-8, 1 - square / 3, root.tanh() / root)
        return self.project_point(self.mobius_addition(point, step))

    def log(self, point_a: Tensor, point_b: Tensor) -> Tensor:
        delta = self._delta(point_a, point_b)
        factor = (1 + delta).sqrt() * asinh_ratio(delta) * (1 - _dot(point_a, point_a))
        return factor * self.mobius_addition(-point_a, point_b)

    def transport(self, point_a: Tensor, point_b: Tensor, tangent_vector_a: Tensor) -> Tensor:
        """Parallel transport along the geodesic: a gyration, and a change of scale."""
        a, b, v = point_a, point_b, tangent_vector_a
        aa, bb, ab, av, bv = _dot(a, a), _dot(b, b), _dot(a, b), _dot(a, v), _dot(b, v)
        turn = (2 * ab * av - av - aa * bv) * b + (bv - bb * av) * a
        scale = _dot(b - a, b - a) + (1 - aa) * (1 - bb)
        return (v + 2 * turn / scale) * ((1 - bb) / (1 - aa))

    def project_point(self, point: Tensor) -> Tensor:
        # The rim is infinitely far, and a long step rounds onto it.
        limit = 1 - 8 * torch.finfo(point.dtype).eps
        return point * (limit * _dot(point, point).clamp(min=limit**2).rsqrt()).clamp(max=1)

    def _delta(self, a: Tensor, b: Tensor) -> Tensor:
        return _dot(a - b, a - b) / ((1 - _dot(a, a)) * (1 - _dot(b, b)))

    def _from_noise(self, noise: Tensor) -> Tensor:
        return self.exp(torch.zeros_like(noise), noise / (2 * noise.shape[-1] ** 0.5))

    def _violation(self, point: Tensor) -> Tensor:
        return unless(_dot(point, point) < 1)


def _flipped(vector: Tensor) -> Tensor:
    is_time = torch.arange(vector.shape[-1], device=vector.device) == 0
    return torch.where(is_time, -vector, vector)


def _minkowski(u: Tensor, v: Tensor) -> Tensor:
    return _dot(_flipped(u), v)


class Lorentz(_Hyperbolic):
    """The hyperboloid x₀ = √(1 + x₁² + … + xₙ²) in Rⁿ⁺¹; for k > 1, k rows of its points."""

    def __init__(self, n: int, *, k: int = 1) -> None:
        n, k = positive_sizes(self, n, k)
        super().__init__(*copies(k, (n + 1,), n, str(n)))

    def _terms(self, point: Tensor, u: Tensor, v: Tensor) -> Tensor:
        # Minkowski's product of the vectors carried to the origin, where it cannot cancel.
        x = point[..., 1:]
        a, b = (w[..., 1:] - x * (w[..., :1] / (1 + point[..., :1])) for w in (u, v))
        return a * b

    def projection(self, point: Tensor, vector: Tensor) -> Tensor:
        return vector + _minkowski(point, vector) * point

    def to_tangent_space(self, point: Tensor, vector: Tensor) -> Tensor:
        # Far from the origin a projection would add more roundoff than it removes.
        time = _dot(point[..., 1:], vector[..., 1:]) / point[..., :1]
        return torch.where(torch.arange(point.shape[-1], device=point.device) == 0, time, vector)

    def euclidean_to_riemannian_gradient(self, point: Tensor, euclidean_gradient: Tensor) -> Tensor:
        return self.projection(point, _flipped(euclidean_gradient))

    def euclidean_to_riemannian_hessian(
        self,
        point: Tensor,
        euclidean_gradient: Tensor,
        euclidean_hessian: Tensor,
        tangent_vector: Tensor,
    ) -> Tensor:
        curvature = _dot(point, euclidean_gradient) * tangent_vector
        return self.projection(point, _flipped(euclidean_hessian)) + curvature

    def exp(self, point: Tensor, tangent_vector: Tensor) -> Tensor:
        square = self.squared_component_norms(point, tangent_vector)
        cosh = 1 + square / 2 * sinh_ratio(square / 4) ** 2
        return self.project_point(cosh * point + sinh_ratio(square) * tangent_vector)

    def log(self, point_a: Tensor, point_b: Tensor) -> Tensor:
        delta = self._delta(point_a, point_b)
        return (point_b - point_a - 2 * delta * point_a) * (
            asinh_ratio(delta) * (1 + delta).rsqrt()
        )

    def transport(self, point_a: Tensor, point_b: Tensor, tangent_vector_a: Tensor) -> Tensor:
        """Parallel transport along the geodesic."""
        along = _minkowski(point_b - point_a, tangent_vector_a)
        share = along / (2 + 2 * self._delta(point_a, point_b))
        return tangent_vector_a + share * (point_a + point_b)

    def project_point(self, point: Tensor) -> Tensor:
        space = point[..., 1:]
        return torch.cat([(1 + _dot(space, space)).sqrt(), space], -1)

    def _delta(self, a: Tensor, b: Tensor) -> Tensor:
        # As in the Poincaré ball, where no difference of large squares occurs.
        lift_a, lift_b = 1 + a[..., :1], 1 + b[..., :1]
        change = a[..., 1:] / lift_a - b[..., 1:] / lift_b
        return _dot(change, change) * lift_a * lift_b / 4

    def _from_noise(self, noise: Tensor) -> Tensor:
        return self.project_point(noise / noise.shape[-1] ** 0.5)

    def _violation(self, point: Tensor) -> Tensor:
        return point[..., :1] / self.project_point(point)[..., :1] - 1
