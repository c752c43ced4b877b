"""`PoincareBall` and `Lorentz`: two models of hyperbolic space, of any curvature κ < 0.

The formulas are those of curvature -1, with lengths in units of the radius R = 1/√-κ. Both models
compute the distance d through δ = sinh²(d/2R).
"""

import contextlib
import math
import numbers
from collections.abc import Hashable

import torch
from torch import Tensor
from torch.overrides import has_torch_function_unary

from .arcs import asinh_ratio, sinh_ratio
from .matrices import or_one
from .tensors import TensorManifold, copies, nan_unless, positive_sizes


def _dot(u: Tensor, v: Tensor) -> Tensor:
    return (u * v).sum(-1, keepdim=True)


def _checked_curvature(owner: object, curvature: object) -> float | Tensor:
    name = f"The curvature of {type(owner).__name__}"
    value = -1.0
    if isinstance(curvature, numbers.Real):
        checked: float | Tensor = (value := float(curvature))
    elif isinstance(curvature, Tensor) and curvature.is_floating_point() and curvature.numel() == 1:
        checked = curvature
        # A recorded cost must read no value, a GPU must not wait, and vmap refuses.
        if curvature.is_cpu and not has_torch_function_unary(None):
            with contextlib.suppress(RuntimeError):
                value = curvature.item()
    else:
        raise TypeError(
            f"{name} must be a number, or a floating-point tensor with one entry, but is "
            f"{curvature!r}. For several curvatures, use a Product."
        )
    if not -math.inf < value < 0:
        raise ValueError(
            f"{name} must be negative and finite, but is {value}. For geoopt's PoincareBall(c), "
            "pass curvature=-c, and for its Lorentz(k), curvature=-1/k."
        )
    return checked


def _is_lost(size: Tensor) -> Tensor:
    """Whether a difference of this size, between terms of size 1, has under three digits left."""
    return size < 1024 * torch.finfo(size.dtype).eps


class _Hyperbolic(TensorManifold):
    _has_units = False
    _rank = 1
    _curvature: float | Tensor = -1.0  # older pickles have none

    def __init__(self, n: int, k: int, entries: int, curvature: float | Tensor) -> None:
        shape, dim, arguments = copies(k, (entries,), n, str(n))
        self._curvature = _checked_curvature(self, curvature)
        if isinstance(self._curvature, Tensor):
            arguments += ", curvature=<tensor>"
        elif self._curvature != -1:
            arguments += f", curvature={self._curvature}"
        super().__init__(shape, dim, arguments)

    @property
    def curvature(self) -> float | Tensor:
        """The number or the very tensor that the constructor was given."""
        return self._curvature

    def _constructor_key(self) -> Hashable | None:
        key, tensor = super()._constructor_key(), self._curvature
        if not isinstance(tensor, Tensor):
            return key
        # A program holds this tensor and reads it on each run, so its value is no part of the key.
        return key, id(tensor), tensor.dtype, tensor.device

    def _squared_radius(self, like: Tensor) -> float | Tensor:
        curvature = self._curvature
        if isinstance(curvature, Tensor):
            dtype = like.dtype if like.is_floating_point() else curvature.dtype
            curvature = curvature.to(like.device, dtype).reshape(())
            # An optimizer may have moved it past 0, where the formulas give wrong numbers.
            curvature = torch.where(curvature < 0, curvature, math.nan)
        return -1 / curvature

    def _radius(self, like: Tensor) -> float | Tensor:
        return self._squared_radius(like) ** 0.5

    def _relative(self, square: Tensor) -> Tensor:
        """A product of two lengths, in units of R²."""
        unit = self._squared_radius(square)
        return square if isinstance(unit, float) and unit == 1 else square * (1 / unit)

    def _delta(self, a: Tensor, b: Tensor) -> Tensor:
        raise NotImplementedError

    def point_magnitude(self, point: Tensor) -> Tensor:
        # A large radius says nothing of the data, for which the space is then all but flat.
        return (super().point_magnitude(point) * self._radius(point)).clamp(max=1).detach()

    def inverse_retraction(self, point_a: Tensor, point_b: Tensor) -> Tensor:
        return self.log(point_a, point_b)

    def squared_dist(self, point_a: Tensor, point_b: Tensor) -> Tensor:
        delta = self._delta(point_a, point_b)
        return self._total(4 * self._squared_radius(delta) * delta * asinh_ratio(delta) ** 2)


class PoincareBall(_Hyperbolic):
    """Vectors in Rⁿ of norm below 1/√-curvature, with the hyperbolic metric; for k > 1, k rows.

    `curvature` is a negative number, or a tensor with one entry, which may require grad.
    """

    def __init__(self, n: int, *, k: int = 1, curvature: float | Tensor = -1.0) -> None:
        n, k = positive_sizes(self, n, k)
        super().__init__(n, k, n, curvature)

    def _dot(self, u: Tensor, v: Tensor) -> Tensor:
        """The dot product, scaled as in the ball of radius 1."""
        return self._relative(_dot(u, v))

    def conformal_factor(self, point: Tensor) -> Tensor:
        """The length of a Euclidean unit vector at `point`."""
        return 2 / (1 - self._dot(point, point))

    def mobius_addition(self, point_a: Tensor, point_b: Tensor) -> Tensor:
        """Where `point_b` goes under the translation that takes the origin to `point_a`."""
        # In terms of a + b, which keeps the digits of a short result.
        total, room = point_a + point_b, 1 - self._dot(point_a, point_a)
        square = self._dot(total, total)
        # A long step of `exp` may round to a point_b beyond the rim, and the sum below to 0.
        room_b = (1 - self._dot(point_b, point_b)).clamp(min=0)
        return (room * total + square * point_a) / (square + room * room_b)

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
        christoffel = self._dot(x, v) * g + self._dot(g, v) * x - self._dot(g, x) * v
        return (euclidean_hessian / factor - christoffel) / factor

    def retraction(self, point: Tensor, tangent_vector: Tensor) -> Tensor:
        return self.exp(point, tangent_vector)

    def exp(self, point: Tensor, tangent_vector: Tensor) -> Tensor:
        half = tangent_vector * (self.conformal_factor(point) / 2)
        square = self._dot(half, half)
        root = or_one(square).sqrt()
        step = half * torch.where(square < 1e-8, 1 - square / 3, root.tanh() / root)
        return self.project_point(self.mobius_addition(point, step))

    def log(self, point_a: Tensor, point_b: Tensor) -> Tensor:
        delta = self._delta(point_a, point_b)
        factor = (1 + delta).sqrt() * asinh_ratio(delta) * (1 - self._dot(point_a, point_a))
        return factor * self.mobius_addition(-point_a, point_b)

    def transport(self, point_a: Tensor, point_b: Tensor, tangent_vector_a: Tensor) -> Tensor:
        """Parallel transport along the geodesic: a gyration, and a change of scale."""
        a, b, v, d = point_a, point_b, tangent_vector_a, point_b - point_a
        aa, bb, dd, av = self._dot(a, a), self._dot(b, b), self._dot(d, d), self._dot(a, v)
        ab, bv, room = self._dot(a, b), self._dot(b, v), 1 - aa
        turn, scale = (2 * ab * av - av - aa * bv) * b + (bv - bb * av) * a, dd + room * (1 - bb)
        # Beside the rim `turn` is mere roundoff, and a momentum would grow on each step. In terms
        # of d, nothing cancels.
        ad, dv, is_lost = self._dot(a, d), self._dot(d, v), _is_lost(scale)
        by_d = (room * dv - av * dd) * a - (av * (room - 2 * ad) + aa * dv) * d
        turn = torch.where(is_lost, by_d, turn)
        scale = torch.where(is_lost, room * (room - 2 * ad) + aa * dd, scale)
        return (v + 2 * turn / scale) * ((1 - bb) / room)

    def project_point(self, point: Tensor) -> Tensor:
        # The rim is infinitely far, and a long step rounds onto it.
        limit = 1 - 8 * torch.finfo(point.dtype).eps
        return point * (limit * self._dot(point, point).clamp(min=limit**2).rsqrt()).clamp(max=1)

    def _delta(self, a: Tensor, b: Tensor) -> Tensor:
        return self._dot(a - b, a - b) / ((1 - self._dot(a, a)) * (1 - self._dot(b, b)))

    def _from_noise(self, noise: Tensor) -> Tensor:
        step = noise * self._radius(noise) / (2 * noise.shape[-1] ** 0.5)
        return self.exp(torch.zeros_like(noise), step).detach()

    def _violation(self, point: Tensor) -> Tensor:
        return nan_unless(self._dot(point, point) < 1)

    def _in_closed_basis(self, point: Tensor, vector: Tensor) -> Tensor:
        return vector * self.conformal_factor(point)

    def _from_closed_basis(self, point: Tensor, coordinates: Tensor) -> Tensor:
        return coordinates / self.conformal_factor(point)


def _flipped(vector: Tensor) -> Tensor:
    is_time = torch.arange(vector.shape[-1], device=vector.device) == 0
    return torch.where(is_time, -vector, vector)


def _minkowski(u: Tensor, v: Tensor) -> Tensor:
    return _dot(_flipped(u), v)


class Lorentz(_Hyperbolic):
    """The hyperboloid x₀ = √(x₁² + … + xₙ² - 1/curvature) in Rⁿ⁺¹; for k > 1, k rows of its points.

    `curvature` is a negative number, or a tensor with one entry, which may require grad.
    """

    def __init__(self, n: int, *, k: int = 1, curvature: float | Tensor = -1.0) -> None:
        n, k = positive_sizes(self, n, k)
        super().__init__(n, k, n + 1, curvature)

    def _lift(self, point: Tensor) -> Tensor:
        """The divisor that takes a point's space part into the Poincaré ball of radius 1."""
        return self._radius(point) + point[..., :1]

    def _at_origin(self, point: Tensor, *vectors: Tensor) -> list[Tensor]:
        """The space parts of tangent vectors that have been carried to the origin."""
        x = point[..., 1:]
        return [v[..., 1:] - x * (v[..., :1] / self._lift(point)) for v in vectors]

    def _chord(self, a: Tensor, b: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """a - b in the Poincaré ball, where no large squares cancel; and the two lifts."""
        lift_a, lift_b = self._lift(a), self._lift(b)
        return a[..., 1:] / lift_a - b[..., 1:] / lift_b, lift_a, lift_b

    def _terms(self, point: Tensor, u: Tensor, v: Tensor) -> Tensor:
        # Minkowski's product of the vectors carried to the origin, where it cannot cancel.
        a, b = self._at_origin(point, u, v)
        return a * b

    def projection(self, point: Tensor, vector: Tensor) -> Tensor:
        return vector + self._relative(_minkowski(point, vector)) * point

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
        bend = self._relative(_dot(point, euclidean_gradient)) * tangent_vector
        return self.projection(point, _flipped(euclidean_hessian)) + bend

    def retraction(self, point: Tensor, tangent_vector: Tensor) -> Tensor:
        """`exp`, but it stops where the dtype can no longer tell neighbouring points apart."""
        # Roundoff moves a point sideways by eps times its entries.
        largest = 1 / (32 * torch.finfo(point.dtype).eps)
        moved = self.exp(point, tangent_vector)
        # The direction of `moved`, even where that has overflowed.
        length = or_one(self._relative(self.squared_component_norms(point, tangent_vector))).sqrt()
        ray = point + tangent_vector * (length.tanh() / length)
        size = or_one(self._relative(_dot(ray[..., 1:], ray[..., 1:])))
        edge = self.project_point(ray * (largest * size.rsqrt()))
        return torch.where(moved[..., :1] <= largest * self._radius(point), moved, edge)

    def exp(self, point: Tensor, tangent_vector: Tensor) -> Tensor:
        square = self._relative(self.squared_component_norms(point, tangent_vector))
        cosh = 1 + square / 2 * sinh_ratio(square / 4) ** 2
        return self.project_point(cosh * point + sinh_ratio(square) * tangent_vector)

    def log(self, point_a: Tensor, point_b: Tensor) -> Tensor:
        delta = self._delta(point_a, point_b)
        return (point_b - point_a - 2 * delta * point_a) * (
            asinh_ratio(delta) * (1 + delta).rsqrt()
        )

    def transport(self, point_a: Tensor, point_b: Tensor, tangent_vector_a: Tensor) -> Tensor:
        """Parallel transport along the geodesic."""
        a, b, v, delta = point_a, point_b, tangent_vector_a, self._delta(point_a, point_b)
        along = self._relative(_minkowski(b - a, v))
        # Far out that is mere roundoff, and a momentum would grow on each step. It is also the
        # slope of -2δ along v, in which nothing cancels.
        is_lost = _is_lost(1 / self._relative(a[..., :1] ** 2))
        chord, lift_a, lift_b = self._chord(a, b)
        across = self._relative(lift_b * _dot(chord, *self._at_origin(a, v)))
        along = torch.where(is_lost, -across - 2 * delta * v[..., :1] / lift_a, along)
        carried = v + along / (2 + 2 * delta) * (a + b)
        return torch.where(is_lost, self.to_tangent_space(b, carried), carried)

    def project_point(self, point: Tensor) -> Tensor:
        space = point[..., 1:]
        return torch.cat([(self._squared_radius(point) + _dot(space, space)).sqrt(), space], -1)

    def _delta(self, a: Tensor, b: Tensor) -> Tensor:
        chord, lift_a, lift_b = self._chord(a, b)
        return self._relative(_dot(chord, chord) * lift_a * lift_b) / 4

    def _from_noise(self, noise: Tensor) -> Tensor:
        return self.project_point(noise * self._radius(noise) / noise.shape[-1] ** 0.5).detach()

    def _violation(self, point: Tensor) -> Tensor:
        return point[..., :1] / self.project_point(point)[..., :1] - 1

    def _in_closed_basis(self, point: Tensor, vector: Tensor) -> Tensor:
        return self._at_origin(point, vector)[0]

    def _from_closed_basis(self, point: Tensor, coordinates: Tensor) -> Tensor:
        time = _dot(point[..., 1:], coordinates) / self._radius(point)
        return torch.cat([time, coordinates + point[..., 1:] * (time / self._lift(point))], -1)
