"""Submanifolds of a space of tensors, with the metric that they inherit from it."""

import operator
from abc import abstractmethod
from collections.abc import Hashable

import torch
from torch import Tensor

from ..helpers.conversion import as_tensor
from ..helpers.precision import PRECISION
from .manifold import Device, Manifold


class EmbeddedManifold(Manifold):
    """A subclass gives its two projections, its Weingarten map and its equations."""

    def __init__(self, shape: tuple[int, ...], dim: int, arguments: str) -> None:
        self.shape = shape
        self.dim = dim
        self._arguments = arguments
        self._axes = tuple(range(-len(shape), 0))

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self._arguments})"

    @abstractmethod
    def weingarten(self, point: Tensor, tangent_vector: Tensor, normal_vector: Tensor) -> Tensor:
        """How the tangent projection of a normal vector changes along `tangent_vector`."""

    @abstractmethod
    def _violation(self, point: Tensor) -> Tensor:
        """The residuals of the manifold's equations, with as many axes as the point."""

    def inner_product(
        self, point: Tensor, tangent_vector_a: Tensor, tangent_vector_b: Tensor
    ) -> Tensor:
        return self._total(tangent_vector_a * tangent_vector_b)

    def euclidean_to_riemannian_gradient(self, point: Tensor, euclidean_gradient: Tensor) -> Tensor:
        return self.projection(point, euclidean_gradient)

    def euclidean_to_riemannian_hessian(
        self,
        point: Tensor,
        euclidean_gradient: Tensor,
        euclidean_hessian: Tensor,
        tangent_vector: Tensor,
    ) -> Tensor:
        # The projected Euclidean Hessian misses how the tangent space turns.
        normal = euclidean_gradient - self.projection(point, euclidean_gradient)
        curvature = self.weingarten(point, tangent_vector, normal)
        return self.projection(point, euclidean_hessian) + curvature

    def retraction(self, point: Tensor, tangent_vector: Tensor) -> Tensor:
        return self.project_point(point + tangent_vector)

    def transport(self, point_a: Tensor, point_b: Tensor, tangent_vector_a: Tensor) -> Tensor:
        return self.projection(point_b, tangent_vector_a)

    def contains(self, point: Tensor) -> Tensor:
        if point.shape[point.ndim - len(self.shape) :] != self.shape:
            return torch.tensor(False, device=point.device)
        if not (point.is_floating_point() or point.is_complex()):
            point = point.double()
        tolerance = PRECISION[point.dtype].membership_tolerance
        return (self._violation(point).abs() <= tolerance).all(dim=self._axes)

    def random_point(
        self,
        *,
        generator: torch.Generator | None = None,
        dtype: torch.dtype = torch.float64,
        device: Device = None,
    ) -> Tensor:
        return self.project_point(_normal(self.shape, generator, dtype, device))

    def random_tangent_vector(
        self, point: Tensor, *, generator: torch.Generator | None = None
    ) -> Tensor:
        if self.dim == 0:
            return torch.zeros_like(point)
        vector = self.projection(point, _normal(point.shape, generator, point.dtype, point.device))
        vector = self.to_tangent_space(point, vector)  # a nearly normal draw leaves much roundoff
        return vector / self.norm(point, vector)[(..., *[None] * len(self.shape))]

    def _total(self, entries: Tensor) -> Tensor:
        # torch reads an empty tuple of axes as all of them.
        return entries.sum(self._axes) if self._axes else entries

    def _conform(self, value: object, name: str) -> Tensor:
        if (tensor := as_tensor(value)) is None:
            raise TypeError(
                f"{name} must be a tensor of shape {self.shape} for {self}, "
                f"but is of type {type(value).__name__}."
            )
        if tensor.shape != self.shape:
            raise ValueError(
                f"{name} has shape {tuple(tensor.shape)}, but {self} needs shape {self.shape}. "
                "Reshape it, or change the manifold's sizes."
            )
        return tensor

    def _cache_key(self) -> Hashable | None:
        # A subclass from elsewhere may read any state at all.
        built_in = type(self).__module__.startswith(f"{__package__}.")
        return (type(self), self._arguments) if built_in else None


def positive_sizes(owner: object, *sizes: int) -> tuple[int, ...]:
    """Check the sizes given to a manifold's constructor."""
    complaint = f"The sizes of {type(owner).__name__} must be positive integers, but are {sizes}."
    try:
        checked = tuple(map(operator.index, sizes))
    except TypeError:
        raise TypeError(f"{complaint} Pass each as an argument of its own.") from None
    if any(size < 1 for size in checked):
        raise ValueError(complaint)
    return checked


def _normal(
    shape: tuple[int, ...], generator: torch.Generator | None, dtype: torch.dtype, device: Device
) -> Tensor:
    # Drawn where the generator lives, so that one seed gives the same point on every device.
    source = generator.device if generator else device
    return torch.randn(shape, generator=generator, dtype=dtype, device=source).to(device)
