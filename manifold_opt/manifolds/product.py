"""`Product`: a list, tuple or dict of manifolds as one. Each method goes to every factor."""

import functools
import math
import operator
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from ..helpers.trees import Tree, leaves, map_leaves, sequence_like, unflatten
from .coordinates import end_to_end
from .internal import Slope, keeps_retraction_of, manifold_key, restore_pickled
from .manifold import Device, Manifold
from .tangents import as_tangent


class Product(Manifold):
    """The product of a list, tuple or dict of manifolds, nested at will.

    Points and tangent vectors have the same structure as `manifolds`.
    """

    manifolds: Tree
    """The factors, in the structure that they were given in."""

    def __init__(self, manifolds: Sequence[Any] | Mapping[Any, Any]) -> None:
        from .foreign import converted  # which makes products itself

        manifolds = map_leaves(converted, manifolds)
        self._factors: list[Manifold] = leaves(manifolds)
        if isinstance(manifolds, Manifold) or not (
            self._factors and all(isinstance(factor, Manifold) for factor in self._factors)
        ):
            raise TypeError(
                "Product takes a list, tuple or dict of at least one manifold, "
                f"as in Product([Sphere(3), Euclidean(2)]), but got {manifolds!r}."
            )
        self.manifolds = map_leaves(lambda factor: factor, manifolds)
        self.dim = sum(factor.dim for factor in self._factors)
        self.has_complex_points = any(factor.has_complex_points for factor in self._factors)
        self.has_euclidean_metric = all(factor.has_euclidean_metric for factor in self._factors)
        self.has_finite_diameter = all(factor.has_finite_diameter for factor in self._factors)

    __setstate__ = restore_pickled

    def __repr__(self) -> str:
        return f"Product({self.manifolds!r})"

    @property
    def typical_dist(self) -> float:
        return math.hypot(*(factor.typical_dist for factor in self._factors))

    def _each(self, method: str, *trees: Tree, **options: Any) -> Tree:
        return map_leaves(
            lambda factor, *parts: getattr(factor, method)(*parts, **options),
            self.manifolds,
            *trees,
        )

    def _tangent(self, method: str, *trees: Tree) -> Tree:
        return as_tangent(self._each(method, *trees))

    def _sum(self, method: str, *trees: Tree) -> Tensor:
        return functools.reduce(operator.add, leaves(self._each(method, *trees)))

    def inner_product(self, point: Tree, tangent_vector_a: Tree, tangent_vector_b: Tree) -> Tensor:
        return self._sum("inner_product", point, tangent_vector_a, tangent_vector_b)

    def projection(self, point: Tree, vector: Tree) -> Tree:
        return self._tangent("projection", point, vector)

    def to_tangent_space(self, point: Tree, vector: Tree) -> Tree:
        return self._tangent("to_tangent_space", point, vector)

    def embedding(self, point: Tree, tangent_vector: Tree) -> Tree:
        return self._each("embedding", point, tangent_vector)

    def zero_vector(self, point: Tree) -> Tree:
        return self._tangent("zero_vector", point)

    def euclidean_to_riemannian_gradient(self, point: Tree, euclidean_gradient: Tree) -> Tree:
        return self._tangent("euclidean_to_riemannian_gradient", point, euclidean_gradient)

    def euclidean_to_riemannian_hessian(
        self, point: Tree, euclidean_gradient: Tree, euclidean_hessian: Tree, tangent_vector: Tree
    ) -> Tree:
        parts = point, euclidean_gradient, euclidean_hessian, tangent_vector
        return self._tangent("euclidean_to_riemannian_hessian", *parts)

    def retraction(self, point: Tree, tangent_vector: Tree) -> Tree:
        return self._each("retraction", point, tangent_vector)

    def inverse_retraction(self, point_a: Tree, point_b: Tree) -> Tree:
        return self._tangent("inverse_retraction", point_a, point_b)

    def transport(self, point_a: Tree, point_b: Tree, tangent_vector_a: Tree) -> Tree:
        return self._tangent("transport", point_a, point_b, tangent_vector_a)

    def exp(self, point: Tree, tangent_vector: Tree) -> Tree:
        return self._each("exp", point, tangent_vector)

    def log(self, point_a: Tree, point_b: Tree) -> Tree:
        return self._tangent("log", point_a, point_b)

    def squared_dist(self, point_a: Tree, point_b: Tree) -> Tensor:
        return self._sum("squared_dist", point_a, point_b)

    def contains(self, point: Tree) -> Tensor:
        return functools.reduce(operator.and_, leaves(self._each("contains", point)))

    def project_point(self, point: Tree) -> Tree:
        return self._each("project_point", point)

    def random_point(
        self,
        *,
        generator: torch.Generator | None = None,
        dtype: torch.dtype = torch.float64,
        device: Device = None,
    ) -> Tree:
        return self._each("random_point", generator=generator, dtype=dtype, device=device)

    def random_tangent_vector(
        self, point: Tree, *, generator: torch.Generator | None = None
    ) -> Tree:
        # Each factor's vector has unit length; its weight is its share of the dimension.
        def weighted(factor: Manifold, part: Tree) -> Tree:
            weight = math.sqrt(factor.dim / max(self.dim, 1))
            vector = factor.random_tangent_vector(part, generator=generator)
            return map_leaves(lambda leaf: weight * leaf, vector)

        return as_tangent(map_leaves(weighted, self.manifolds, point))

    def squared_component_norms(self, point: Tree, tangent_vector: Tree) -> Tree:
        return self._each("squared_component_norms", point, tangent_vector)

    def point_velocity(self, point: Tree, tangent_vector: Tree) -> Tree:
        return self._each("point_velocity", point, tangent_vector)

    def point_as_tangent(self, point: Tree) -> Tree:
        return self._each("point_as_tangent", point)

    def point_magnitude(self, point: Tree) -> Tensor:
        return functools.reduce(torch.maximum, leaves(self._each("point_magnitude", point)))

    def _second_order_step(self, point: Tree, tangent_vector: Tree) -> Tree:
        return self._each("_second_order_step", point, tangent_vector)

    def _rigid_step(self, point: Tree, tangent_vector: Tree) -> Tree:
        if not keeps_retraction_of(Product, self):
            return self.retraction(point, tangent_vector)
        return self._each("_rigid_step", point, tangent_vector)

    def _falls_inward(self, point: Tree, gradient: Tree, slope: Slope) -> Tensor | None:
        each = leaves(self._each("_falls_inward", point, gradient, slope=slope))
        known = [falls for falls in each if falls is not None]
        return functools.reduce(operator.or_, known) if known else None

    def point_invariants(self, point: Tree) -> Tensor:
        return torch.cat(leaves(self._each("point_invariants", point)))

    def _random_points(
        self,
        counts: tuple[int, ...],
        generator: torch.Generator | None,
        dtype: torch.dtype,
        device: Device,
    ) -> Tree:
        return self._each(
            "_random_points", counts=counts, generator=generator, dtype=dtype, device=device
        )

    def _in_closed_basis(self, point: Tree, vector: Tree) -> Tensor:
        return end_to_end(leaves(self._each("to_coordinates", point, vector)))

    def _from_closed_basis(self, point: Tree, coordinates: Tensor) -> Tree:
        parts = coordinates.split([factor.dim for factor in self._factors], -1)
        return self._tangent("from_coordinates", point, unflatten(self.manifolds, parts))

    def _conform(self, value: object, name: str, counts: tuple[int, ...] = ()) -> Tree:
        return _conform(self.manifolds, value, name, lambda M, *given: M._conform(*given, counts))

    def _conform_tangent(self, value: object, name: str, counts: tuple[int, ...] = ()) -> Tree:
        return _conform(
            self.manifolds, value, name, lambda M, *given: M._conform_tangent(*given, counts)
        )

    @property
    def _has_components(self) -> bool:
        return any(factor._has_components for factor in self._factors)

    @property
    def _has_hessian(self) -> bool:
        return all(factor._has_hessian for factor in self._factors)

    def _constructor_key(self) -> Hashable | None:
        keys = tuple(map(manifold_key, leaves(self.manifolds)))
        containers = repr(map_leaves(lambda _: None, self.manifolds))
        return None if None in keys else (containers, keys)


def _conform(factors: Tree, value: object, name: str, conform: Callable[..., Tree]) -> Tree:
    if isinstance(factors, Manifold):
        return conform(factors, value, name)
    if isinstance(factors, dict):
        if not isinstance(value, Mapping) or value.keys() != factors.keys():
            raise mismatch(name, f"a dict with keys {list(factors)}", factors, value)
        return {
            key: _conform(factors[key], value[key], f"{name}[{key!r}]", conform) for key in factors
        }
    if not isinstance(value, (list, tuple)) or len(value) != len(factors):
        raise mismatch(name, f"a list or tuple of {len(factors)} parts", factors, value)
    parts = [
        _conform(factor, value[i], f"{name}[{i}]", conform) for i, factor in enumerate(factors)
    ]
    return sequence_like(factors, parts)


def mismatch(name: str, wanted: str, factors: Tree, value: object) -> Exception:
    start = f"{name} must be {wanted}, one for each factor in {factors!r}, but"
    if isinstance(value, Mapping):
        return ValueError(f"{start} has keys {list(value)}.")
    if isinstance(value, (list, tuple)):
        return ValueError(f"{start} is a {type(value).__name__} of {len(value)}.")
    return TypeError(f"{start} is of type {type(value).__name__}.")
