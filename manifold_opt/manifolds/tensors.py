"""`TensorManifold`, the internal base of all manifolds whose point is one tensor.

From a shape and a few formulas it derives the inner product, `contains` and random points. The
functions below it check the arguments of the built-in manifolds' constructors.
"""

import operator
from abc import abstractmethod
from collections.abc import Hashable

import numpy
import torch
from torch import Tensor

from ..helpers.precision import PRECISION
from ..helpers.trees import as_tensor
from .internal import conform_coordinates, conform_tensor, made_complex, not_real
from .manifold import Device, Manifold, standard_normal
from .matrices import in_one_dtype, real_product
from .subclasses import require_declared_if_complex


class TensorManifold(Manifold):
    """A manifold of tensors of one shape. `arguments` is the text that `repr` shows."""

    shape: tuple[int, ...]
    """The shape of one point."""

    _rank: int | None = None
    """If a point is a stack of independent copies, how many axes one copy has. None means all."""

    def __init__(self, shape: tuple[int, ...], dim: int, arguments: str = "") -> None:
        if isinstance(shape, int):
            raise TypeError(f"shape must be a tuple, but is {shape}. For vectors, pass ({shape},).")
        self.shape = tuple(shape)
        self.dim = dim
        self._arguments = arguments
        self._axes = tuple(range(-len(shape), 0))
        self._data_key: object = None  # unique to an instance that holds a matrix

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self._arguments})"

    @abstractmethod
    def _violation(self, point: Tensor) -> Tensor:
        """How far `point` is from the manifold; 0 if it lies on it. It keeps the point's axes."""

    def _terms(self, point: Tensor, u: Tensor, v: Tensor) -> Tensor:
        """The terms whose sum is the inner product, with as many axes as the point."""
        return real_product(u, v)

    def inner_product(
        self, point: Tensor, tangent_vector_a: Tensor, tangent_vector_b: Tensor
    ) -> Tensor:
        return self._total(self._terms(point, tangent_vector_a, tangent_vector_b))

    def contains(self, point: Tensor) -> Tensor:
        has_shape = point.shape[point.ndim - len(self.shape) :] == self.shape
        if not has_shape or (point.is_complex() and not self.has_complex_points):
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
        """The dtype of points at this precision. A product passes one dtype to all its factors."""
        return dtype.to_complex() if self.has_complex_points else dtype.to_real()

    def _from_noise(self, noise: Tensor) -> Tensor:
        return self.project_point(noise)

    def squared_component_norms(self, point: Tensor, tangent_vector: Tensor) -> Tensor:
        terms = self._terms(point, tangent_vector, tangent_vector)
        axes = self._axes if self._rank is None else tuple(range(-self._rank, 0))
        return terms.sum(axes, keepdim=True) if axes else terms

    def to_coordinates(self, point: Tensor, tangent_vector: Tensor) -> Tensor:
        if tangent_vector.shape[tangent_vector.ndim - len(self.shape) :] != self.shape:
            raise ValueError(
                f"The tangent vector has shape {tuple(tangent_vector.shape)}, but {self} needs "
                f"last axes of shape {self.shape}. For some copies of a stack, use the manifold "
                "of one copy."
            )
        if tangent_vector.is_complex() and not self.has_complex_points:
            require_declared_if_complex(self, tangent_vector, "The tangent vector")
            raise not_real(self, "The tangent vector", self._arguments)
        point, vector = in_one_dtype(self._promoted(point), tangent_vector)
        return self._at_each(point, super().to_coordinates(point, vector), (self.dim,))

    def from_coordinates(self, point: Tensor, coordinates: Tensor) -> Tensor:
        point, coordinates = conform_coordinates(self, point, coordinates)
        point = self._promoted(point)
        return self._at_each(point, super().from_coordinates(point, coordinates), self.shape)

    def _at_each(self, point: Tensor, result: Tensor, shape: tuple[int, ...]) -> Tensor:
        """`result` with the leading axes of `point` too, which a constant basis has ignored."""
        leading = point.shape[: max(point.ndim - len(self.shape), 0)]
        whole = numpy.broadcast_shapes(result.shape, (*leading, *shape))
        return result if result.shape == whole else result.expand(whole).clone()

    @property
    def _stack_shape(self) -> tuple[int, ...]:
        return () if self._rank is None else self.shape[: len(self.shape) - self._rank]

    def _total(self, entries: Tensor) -> Tensor:
        # torch reads an empty tuple of axes as all of them.
        return entries.sum(self._axes) if self._axes else entries

    def _promoted(self, tensor: Tensor) -> Tensor:
        return made_complex(tensor) if self.has_complex_points else tensor

    def _conform(self, value: object, name: str, counts: tuple[int, ...] = ()) -> Tensor:
        # Before the shape, since a batch takes any value that is no point for a stack of points.
        tensor = as_tensor(value)
        if tensor is not None and tensor.is_complex() and not self.has_complex_points:
            require_declared_if_complex(self, tensor, name)
            raise not_real(self, name, self._arguments)
        given = value if tensor is None else tensor
        return self._promoted(conform_tensor(given, counts + self.shape, name, self))

    def _conform_tangent(self, value: object, name: str, counts: tuple[int, ...] = ()) -> Tensor:
        return self._conform(value, name, counts)

    def _constructor_key(self) -> Hashable | None:
        return tuple(self.shape), self._arguments, self._data_key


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
    """The shape, dimension and `repr` arguments of a stack of k copies. k = 1 adds no axis."""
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


def nan_unless(holds: Tensor) -> Tensor:
    """A condition as a term of `_violation`: 0 where it holds, and NaN where it does not."""
    return torch.where(holds, 0.0, torch.nan)
