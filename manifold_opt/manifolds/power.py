"""`Power`: n copies of one manifold, stacked along a first axis, with no loop over them."""

import math
from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor

from ..helpers.trees import Tree, scale
from .internal import keeps_retraction_of, manifold_key, restore_pickled
from .manifold import Device, Manifold
from .tensors import positive_sizes


def _as_the_base(name: str) -> Callable[..., Any]:
    """Leading axes broadcast, so the base's own method serves all copies at once."""

    def method(self: "Power", *args: Any, **kwargs: Any) -> Any:
        return getattr(self.manifold, name)(*args, **kwargs)

    method.__name__, method.__doc__ = name, getattr(Manifold, name).__doc__
    return method


class Power(Manifold):
    """The product of n copies of `manifold`. A point's tensors have a first axis of length n."""

    manifold: Manifold
    """The manifold of one copy."""
    n: int
    """The number of copies."""

    def __init__(self, manifold: Manifold, n: int) -> None:
        from .foreign import converted  # which imports this module

        manifold = converted(manifold)
        if not isinstance(manifold, Manifold):
            raise TypeError(f"Power takes a manifold and a count, but got {manifold!r}.")
        self.manifold, (self.n,) = manifold, positive_sizes(self, n)
        self.dim = self.n * manifold.dim
        self.has_complex_points = manifold.has_complex_points
        self.has_euclidean_metric = manifold.has_euclidean_metric
        self.has_finite_diameter = manifold.has_finite_diameter

    __setstate__ = restore_pickled

    def __repr__(self) -> str:
        return f"Power({self.manifold!r}, {self.n})"

    @property
    def typical_dist(self) -> float:
        return math.sqrt(self.n) * self.manifold.typical_dist

    projection = _as_the_base("projection")
    to_tangent_space = _as_the_base("to_tangent_space")
    embedding = _as_the_base("embedding")
    zero_vector = _as_the_base("zero_vector")
    euclidean_to_riemannian_gradient = _as_the_base("euclidean_to_riemannian_gradient")
    euclidean_to_riemannian_hessian = _as_the_base("euclidean_to_riemannian_hessian")
    retraction = _as_the_base("retraction")
    inverse_retraction = _as_the_base("inverse_retraction")
    transport = _as_the_base("transport")
    exp = _as_the_base("exp")
    log = _as_the_base("log")
    project_point = _as_the_base("project_point")
    squared_component_norms = _as_the_base("squared_component_norms")
    point_velocity = _as_the_base("point_velocity")
    point_as_tangent = _as_the_base("point_as_tangent")
    point_magnitude = _as_the_base("point_magnitude")
    _second_order_step = _as_the_base("_second_order_step")
    _falls_inward = _as_the_base("_falls_inward")
    point_invariants = _as_the_base("point_invariants")

    def _rigid_step(self, point: Tree, tangent_vector: Tree) -> Tree:
        move = self.manifold._rigid_step if keeps_retraction_of(Power, self) else self.retraction
        return move(point, tangent_vector)

    def inner_product(self, point: Tree, tangent_vector_a: Tree, tangent_vector_b: Tree) -> Tensor:
        return self.manifold.inner_product(point, tangent_vector_a, tangent_vector_b).sum(-1)

    def squared_dist(self, point_a: Tree, point_b: Tree) -> Tensor:
        return self.manifold.squared_dist(point_a, point_b).sum(-1)

    def contains(self, point: Tree) -> Tensor:
        each = self.manifold.contains(point)
        return each.all(-1) if each.shape[-1:] == (self.n,) else each.new_zeros(())

    def random_point(
        self,
        *,
        generator: torch.Generator | None = None,
        dtype: torch.dtype = torch.float64,
        device: Device = None,
    ) -> Tree:
        return self._random_points((), generator, dtype, device)

    def random_tangent_vector(
        self, point: Tree, *, generator: torch.Generator | None = None
    ) -> Tree:
        return scale(self.n**-0.5, self.manifold.random_tangent_vector(point, generator=generator))

    def _random_points(
        self,
        counts: tuple[int, ...],
        generator: torch.Generator | None,
        dtype: torch.dtype,
        device: Device,
    ) -> Tree:
        return self.manifold._random_points((*counts, self.n), generator, dtype, device)

    @property
    def _stack_shape(self) -> tuple[int, ...]:
        return (self.n,)

    def _in_closed_basis(self, point: Tree, vector: Tree) -> Tensor:
        return self.manifold.to_coordinates(point, vector)

    def _from_closed_basis(self, point: Tree, coordinates: Tensor) -> Tree:
        return self.manifold.from_coordinates(point, coordinates)

    def _conform(self, value: object, name: str, counts: tuple[int, ...] = ()) -> Tree:
        return self.manifold._conform(value, name, (*counts, self.n))

    def _conform_tangent(self, value: object, name: str, counts: tuple[int, ...] = ()) -> Tree:
        return self.manifold._conform_tangent(value, name, (*counts, self.n))

    @property
    def _has_components(self) -> bool:
        return self.manifold._has_components

    @property
    def _has_hessian(self) -> bool:
        return self.manifold._has_hessian

    def _constructor_key(self) -> Hashable | None:
        key = manifold_key(self.manifold)
        return None if key is None else (key, self.n)


def stacked(manifold: Manifold, counts: tuple[int, ...]) -> Manifold:
    """Copies of `manifold` along any number of leading axes."""
    return Power(stacked(manifold, counts[1:]), counts[0]) if counts else manifold
