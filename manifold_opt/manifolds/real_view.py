"""`RealView`: a complex manifold as solvers see it, with each complex tensor as two real ones.

The driver wraps a complex manifold by `real_view`. It converts the user's points by `split` on the
way in, and by `joined` on the way out.
"""

from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..helpers.trees import Tree, map_branches, map_leaves
from .internal import Slope, manifold_key, restore_pickled
from .manifold import Manifold


class Parts(NamedTuple):
    re: Tensor
    im: Tensor


def split(tree: Tree) -> Tree:
    """Replace each complex tensor by its real and imaginary parts."""
    return map_leaves(lambda z: Parts(z.real, z.imag) if z.is_complex() else z, tree)


def joined(tree: Tree) -> Tree:
    """The inverse of `split`."""
    return torch.complex(*tree) if type(tree) is Parts else map_branches(joined, tree)


def _on_parts(name: str) -> Callable[..., Any]:
    def method(self: "RealView", *trees: Tree, **options: Any) -> Any:
        return split(getattr(self.complex, name)(*map(joined, trees), **options))

    return method


class RealView(Manifold):
    def __init__(self, manifold: Manifold) -> None:
        self.complex, self.dim = manifold, manifold.dim
        self.has_euclidean_metric = manifold.has_euclidean_metric
        self.has_finite_diameter = manifold.has_finite_diameter

    __setstate__ = restore_pickled

    def __repr__(self) -> str:
        return repr(self.complex)

    @property
    def typical_dist(self) -> float:
        return self.complex.typical_dist

    inner_product = _on_parts("inner_product")
    projection = _on_parts("projection")
    to_tangent_space = _on_parts("to_tangent_space")
    embedding = _on_parts("embedding")
    zero_vector = _on_parts("zero_vector")
    euclidean_to_riemannian_gradient = _on_parts("euclidean_to_riemannian_gradient")
    euclidean_to_riemannian_hessian = _on_parts("euclidean_to_riemannian_hessian")
    retraction = _on_parts("retraction")
    inverse_retraction = _on_parts("inverse_retraction")
    transport = _on_parts("transport")
    exp = _on_parts("exp")
    log = _on_parts("log")
    squared_dist = _on_parts("squared_dist")
    dist = _on_parts("dist")
    norm = _on_parts("norm")
    contains = _on_parts("contains")
    project_point = _on_parts("project_point")
    random_point = _on_parts("random_point")
    random_tangent_vector = _on_parts("random_tangent_vector")
    to_coordinates = _on_parts("to_coordinates")
    from_coordinates = _on_parts("from_coordinates")
    point_velocity = _on_parts("point_velocity")
    point_as_tangent = _on_parts("point_as_tangent")
    point_magnitude = _on_parts("point_magnitude")
    _second_order_step = _on_parts("_second_order_step")
    _rigid_step = _on_parts("_rigid_step")
    point_invariants = _on_parts("point_invariants")

    def _falls_inward(self, point: Tree, gradient: Tree, slope: Slope) -> Tensor | None:
        return self.complex._falls_inward(joined(point), joined(gradient), slope)

    def squared_component_norms(self, point: Tree, tangent_vector: Tree) -> Tree:
        vector = joined(tangent_vector)
        squares = self.complex.squared_component_norms(joined(point), vector)
        return map_leaves(lambda v, s: Parts(s, s) if v.is_complex() else s, vector, squares)

    def _conform(self, value: object, name: str, counts: tuple[int, ...] = ()) -> Tree:
        return split(self.complex._conform(joined(value), name, counts))

    def _conform_tangent(self, value: object, name: str, counts: tuple[int, ...] = ()) -> Tree:
        return split(self.complex._conform_tangent(value, name, counts))

    @property
    def _has_components(self) -> bool:
        return self.complex._has_components

    @property
    def _has_hessian(self) -> bool:
        return self.complex._has_hessian

    def _constructor_key(self) -> Hashable | None:
        return manifold_key(self.complex)


def real_view(manifold: Manifold) -> Manifold:
    return RealView(manifold) if manifold.has_complex_points else manifold
