"""What all manifolds share whose points are single tensors."""

import operator
from abc import abstractmethod
from collections.abc import Hashable

import torch
from torch import Tensor

from ..helpers.conversion import as_tensor
from ..helpers.precision import PRECISION
from .manifold import Device, Manifold, conform_tensor, standard_normal
from .matrices import real_product


class TensorManifold(Manifold):
    shape: tuple[int, ...]
    """Of one point."""

    _rank: int | None = None
    """How many of the last axes one copy takes. By default all."""

    def __init__(self, shape: tuple[int, ...], dim: int, arguments: str = "") -> None:
        if isinstance(shape, int):
            raise TypeError(f"shape must be a tuple, but is {shape}. For vectors, pass ({shape},).")
        self.shape = tuple(shape)
        self.dim = dim
        self._arguments = arguments
        self._axes = tuple(range(-len(shape), 0))
        self._data_key: object = None  # set by one that holds data, which `arguments` cannot show

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self._arguments})"

    @abstractmethod
    def _violation(self, point: Tensor) -> Tensor:
        """The residuals of the manifold's equations, with as many axes as the point."""

    def _terms(self, point: Tensor, u: Tensor, v: Tensor) -> Tensor:
        """Of the inner product, with as many axes as the point."""
        return real_product(u, v)

    def inner_product(
        self, point: Tensor, tangent_vector_a: Tensor, tangent_vector_b: Tensor
    ) -> Tensor:
        return self._total(self._terms(point, tangent_vector_a, tangent_vector_b))

    def contains(self, point: Tensor) -> Tensor:
        has_shape = point.shape[point.ndim - len(self.shape) :] == self.shape
        if not has_shape or (point.is_complex() and not self._is_complex):
            return torch.tensor(False, device=point.device)
        point = self._promoted(
            point if point.is_floating_point() or point.is_complex() else point.double()
        )
        tolerance = PRECISION[point.dtype.to_real()].membership_tolerance
        return (self._violation(point).abs() <= tolerance).all(dim=self._axes)

    def random_point(
        self,
        *,
        generator: torch.Generator | None = None,
        dtype: torch.dtype = torch.float64,
        device: Device = None,
    ) -> Tensor:
        return self._from_noise(standard_normal(self.shape, generator, self._own(dtype), device))

    def _random_points(
        self,
        counts: tuple[int, ...],
        generator: torch.Generator | None,
        dtype: torch.dtype,
        device: Device,
    ) -> Tensor:
        if type(self).random_point is not TensorManifold.random_point:
            return super()._random_points(counts, generator, dtype, device)
        shape = counts + self.shape
        return self._from_noise(standard_normal(shape, generator, self._own(dtype), device))

    def _own(self, dtype: torch.dtype) -> torch.dtype:
        """Only its precision counts, since one dtype serves all the factors of a product."""
        return dtype.to_complex() if self._is_complex else dtype.to_real()

    def _from_noise(self, noise: Tensor) -> Tensor:
        return self.project_point(noise)

    def _squared_components(self, point: Tensor, tangent_vector: Tensor) -> Tensor:
        terms = self._terms(point, tangent_vector, tangent_vector)
        axes = self._axes if self._rank is None else tuple(range(-self._rank, 0))
        return terms.sum(axes, keepdim=True) if axes else terms

    def _total(self, entries: Tensor) -> Tensor:
        # torch reads an empty tuple of axes as all of them.
        return entries.sum(self._axes) if self._axes else entries

    def _promoted(self, tensor: Tensor) -> Tensor:
        if tensor.is_complex() or not self._is_complex:
            return tensor
        return tensor.to(torch.complex64 if tensor.dtype == torch.float32 else torch.complex128)

    def _conform(self, value: object, name: str, counts: tuple[int, ...] = ()) -> Tensor:
        return self._promoted(conform_tensor(value, counts + self.shape, name, self))

    def _conform_tangent(self, value: object, name: str, counts: tuple[int, ...] = ()) -> Tensor:
        return self._conform(value, name, counts)

    def _cache_key(self) -> Hashable | None:
        return (type(self), self._arguments, self._data_key) if self._is_built_in else None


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


def copies(
    k: int, shape: tuple[int, ...], dim: int, arguments: str
) -> tuple[tuple[int, ...], int, str]:
    """The shape, the dimension and the arguments of k copies. One copy has no axis for that."""
    return (shape, dim, arguments) if k == 1 else ((k, *shape), k * dim, f"{arguments}, k={k}")


def real_matrix(owner: object, name: str, value: object) -> Tensor:
    """A copy, in float64, of data that a manifold is given."""
    matrix = as_tensor(value.toarray() if hasattr(value, "toarray") else value)  # SciPy's sparse
    if matrix is None or matrix.ndim != 2 or matrix.is_complex():
        raise TypeError(f"{name} of {type(owner).__name__} must be a real matrix, with two axes.")
    matrix = matrix.detach().to_dense().to("cpu", torch.float64, copy=True)
    if not matrix.isfinite().all():
        raise ValueError(f"{name} of {type(owner).__name__} has entries that are NaN or infinite.")
    return matrix


def unless(holds: Tensor) -> Tensor:
    """As a violation."""
    return torch.where(holds, 0.0, torch.nan)
