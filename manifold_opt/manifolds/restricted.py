"""`Restricted`: a manifold with some of its independent parts held still, and perhaps with bounds.

`fixed_masks` turns a user's `fixed=` into masks. They are inputs of the program, so that new ones
compile nothing, and the outer loop wraps the manifold in them. A solver then sees only tangent
vectors whose fixed parts are 0.
"""

import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..helpers.trees import Tree, as_tensor, leaves, map_leaves
from .box import Box
from .euclidean import ComplexEuclidean, Euclidean, SkewSymmetric, Symmetric
from .factors import factors_of, for_each_factor
from .manifold import Device, Manifold
from .positive import Positive
from .product import Product
from .real_view import Parts, RealView
from .spheres import ComplexCircle, Spheres
from .tensors import TensorManifold


def _as_the_whole(name: str) -> Callable[..., Any]:
    def method(self: "Restricted", *args: Any, **kwargs: Any) -> Any:
        return getattr(self.whole, name)(*args, **kwargs)

    return method


def _of_free_parts(name: str) -> Callable[..., Any]:
    def method(self: "Restricted", *args: Any) -> Any:
        return _zeroed(getattr(self.whole, name)(*args), self.is_fixed)

    return method


def _moving_free_parts(name: str) -> Callable[..., Any]:
    def method(self: "Restricted", point: Tree, tangent_vector: Tree) -> Tree:
        moved = getattr(self.whole, name)(point, tangent_vector)
        moved = self.box.landed(moved, tangent_vector) if self.box else moved
        return map_leaves(lambda new, x, m: x.where(m, new), moved, point, self._in_points)

    return method


class Restricted(Manifold):
    """`is_fixed` has a boolean tensor for each leaf of a tangent vector, which broadcasts to it.

    Nothing here reads a tensor's value, so a running program may compute the masks. `dim` is that
    of the whole manifold, since it gives the shapes of arrays.
    """

    def __init__(self, whole: Manifold, is_fixed: Tree, box: Box | None = None) -> None:
        self.whole, self.is_fixed, self.box, self.dim = whole, is_fixed, box, whole.dim
        self.has_complex_points = whole.has_complex_points
        self.has_euclidean_metric = whole.has_euclidean_metric
        self.has_finite_diameter = whole.has_finite_diameter

    def __repr__(self) -> str:
        return repr(self.whole)

    @property
    def typical_dist(self) -> float:
        return self.whole.typical_dist

    @property
    def free_dim(self) -> Tensor:
        """The dimension of what may move."""

        def of_factor(factor: Manifold, counts: tuple[int, ...], masks: Tree, _: str) -> Tensor:
            mask: Tensor = leaves(masks)[0]
            return (~mask).sum() * (math.prod(counts) * factor.dim // mask.numel())

        return torch.stack(leaves(for_each_factor(of_factor, self.whole, self.is_fixed))).sum()

    inner_product = _as_the_whole("inner_product")
    norm = _as_the_whole("norm")
    embedding = _as_the_whole("embedding")
    zero_vector = _as_the_whole("zero_vector")
    transport = _as_the_whole("transport")  # which is linear, so that 0 stays 0
    contains = _as_the_whole("contains")
    random_point = _as_the_whole("random_point")
    point_velocity = _as_the_whole("point_velocity")
    point_invariants = _as_the_whole("point_invariants")
    squared_component_norms = _as_the_whole("squared_component_norms")
    to_coordinates = _as_the_whole("to_coordinates")
    _falls_inward = _as_the_whole("_falls_inward")
    _conform = _as_the_whole("_conform")
    _conform_tangent = _as_the_whole("_conform_tangent")

    projection = _of_free_parts("projection")
    to_tangent_space = _of_free_parts("to_tangent_space")
    euclidean_to_riemannian_gradient = _of_free_parts("euclidean_to_riemannian_gradient")
    euclidean_to_riemannian_hessian = _of_free_parts("euclidean_to_riemannian_hessian")
    inverse_retraction = _of_free_parts("inverse_retraction")
    from_coordinates = _of_free_parts("from_coordinates")
    point_as_tangent = _of_free_parts("point_as_tangent")

    retraction = _moving_free_parts("retraction")
    _second_order_step = _moving_free_parts("_second_order_step")

    def _rigid_step(self, point: Tree, tangent_vector: Tree) -> Tree:
        """With bounds this is the retraction, since only a straight step is sure to stay inside."""
        move = _moving_free_parts("retraction" if self.box else "_rigid_step")
        return move(self, point, tangent_vector)

    def point_magnitude(self, point: Tree) -> Tensor:
        """The size of the free parts, since a large fixed part says nothing about their steps."""
        return torch.fmin(*map(self.whole.point_magnitude, (point, self.free_entries(point))))

    def random_tangent_vector(
        self, point: Tree, *, generator: torch.Generator | None = None
    ) -> Tree:
        vector = super().random_tangent_vector(point, generator=generator)
        return self.box.shortened(point, vector) if self.box else vector

    def free_entries(self, like_point: Tree) -> Tree:
        """A point or a Euclidean gradient, with 0 where x is fixed."""
        return _zeroed(like_point, self._in_points)

    def entry_limits(self, point: Tree) -> tuple[Tree, Tree]:
        """The least and the greatest value that each entry of `point` may be given."""
        upper = map_leaves(lambda x: torch.full_like(x, math.inf), point)
        lower = map_leaves(torch.neg, upper)
        ends = (self.box.clipped(lower), self.box.clipped(upper)) if self.box else (lower, upper)
        lower, upper = (map_leaves(torch.where, self._in_points, point, end) for end in ends)
        return lower, upper

    @property
    def _in_points(self) -> Tree:
        """The masks for the leaves of a point, which need not be those of a tangent vector."""

        def of_factor(factor: Manifold, counts: tuple[int, ...], masks: Tree, _: str) -> Tree:
            if isinstance(factor, TensorManifold):
                return masks
            return _spread(leaves(masks)[0].reshape(counts), factor._example, self.whole)

        return for_each_factor(of_factor, self.whole, self.is_fixed)

    @property
    def _has_components(self) -> bool:
        return self.whole._has_components

    @property
    def _has_hessian(self) -> bool:
        return self.whole._has_hessian

    def _constructor_key(self) -> None:
        return None


class Restriction(NamedTuple):
    """The tensors of a `Restricted`, as a program takes them."""

    is_fixed: Tree
    lower: tuple[Tensor, ...] = ()  # one for each Euclidean factor, if there are bounds
    upper: tuple[Tensor, ...] = ()

    def of(self, M: Manifold) -> Restricted:
        return Restricted(M, self.is_fixed, Box(M, self.lower, self.upper) if self.lower else None)

    def at_solution(self, M: Manifold, point: Tree) -> "Restriction":
        """Entries that have ended on a bound stay there if the data change a little."""
        if (box := self.of(M).box) is None:
            return self
        no_move = map_leaves(torch.zeros_like, point)
        return self._replace(is_fixed=box.with_blocked(self.is_fixed, point, no_move))


def unrestricted(M: Manifold) -> Manifold:
    return M.whole if isinstance(M, Restricted) else M


def _zeroed(tree: Tree, masks: Tree) -> Tree:
    # Not a product, since a derivative by a fixed part may be infinite.
    return map_leaves(lambda leaf, is_fixed: torch.where(is_fixed, 0, leaf), tree, masks)


def _spread(mask: Tensor, like: Tree, M: Manifold) -> Tree:
    """From a mask over the copies of a factor of `M` to one for each tensor in `like`."""

    def for_leaf(leaf: Tensor) -> Tree:
        own = mask.reshape(mask.shape + (1,) * leaf.ndim)
        return Parts(own, own) if isinstance(M, RealView) and leaf.is_complex() else own

    return map_leaves(for_leaf, like)


def fixed_masks(M: Manifold, fixed: object, device: Device = None) -> Tree:
    """A user's `fixed=` as the `is_fixed` of `Restricted`. Their shapes depend only on `M`."""

    def of_factor(factor: Manifold, counts: tuple[int, ...], value: object, name: str) -> Tree:
        if not isinstance(factor, TensorManifold):
            mask = _mask(value, counts, name, factor).to(device)
            return _spread(mask, factor.zero_vector(factor._example), M)
        axes, shape = _independent_axes(factor), factor.shape
        mask = _mask(value, counts + tuple(shape[axis] for axis in axes), name, factor).to(device)
        mask = mask.reshape(counts + tuple(n if i in axes else 1 for i, n in enumerate(shape)))
        return Parts(mask, mask) if isinstance(M, RealView) and factor.has_complex_points else mask

    masks = for_each_factor(of_factor, M, fixed, "fixed", _is_for_all_factors)
    return map_leaves(lambda mask: mask.clone(memory_format=torch.contiguous_format), masks)


def _independent_axes(M: TensorManifold) -> list[int]:
    """The axes along which one part of a point can move while the others stay."""
    if isinstance(M, Spheres):
        unit_axes = () if isinstance(M, ComplexCircle) else M._unit_axes
        return [i for i in range(len(M.shape)) if i - len(M.shape) not in unit_axes]
    rank = 2 if isinstance(M, (Symmetric, SkewSymmetric)) else M._rank
    if rank == 0 and type(M) not in (Euclidean, ComplexEuclidean, Positive):
        return []  # a subclass may well be a smaller set
    return [] if rank is None else list(range(len(M.shape) - rank))


def _is_for_all_factors(M: Product, counts: tuple[int, ...], value: object, name: str) -> bool:
    """Whether `value` is one mask for all factors, which stacks of the same copies may share."""
    is_stack = bool(counts) or type(M) is not Product
    if isinstance(value, Mapping) or (mask := as_tensor(value)) is None:
        return False
    if not isinstance(value, (list, tuple)):
        return mask.ndim == 0 or is_stack
    if not is_stack or any(not isinstance(each, bool) for each in value):
        return False
    if isinstance(M.manifolds, dict) or len(value) != len(M.manifolds):
        return True
    first = leaves(factors_of(M))[0]
    copies = counts[:1] or (first.shape[:1] if _independent_axes(first) else ())
    if isinstance(value, list) and copies == (len(value),) and len(set(value)) > 1:
        raise ValueError(
            f"{name}={value} could mean the copies of {M} or its factors. Pass a tensor for the "
            "copies, or a tuple for the factors."
        )
    return False


def _mask(value: object, sizes: tuple[int, ...], name: str, owner: Manifold) -> Tensor:
    """The user's mask, checked and expanded to `sizes`. One with fewer axes is over the first."""
    mask = as_tensor(False if value is None else value)
    if mask is None or mask.dtype != torch.bool:
        found = f"is of type {type(value).__name__}" if mask is None else f"holds {mask.dtype}"
        raise TypeError(
            f"{name} must be True, False or a boolean mask, but {found}. To fix the parts with "
            "indices i, set mask[i] = True in a mask of torch.zeros(n, dtype=torch.bool)."
        )
    pairs = zip(mask.shape, sizes, strict=False)
    if mask.ndim > len(sizes) or any(n != size and (n > 1 or mask.ndim < 2) for n, size in pairs):
        wanted = (
            f"a mask of shape {sizes}, or one over its first axes" if sizes else "True or False"
        )
        raise ValueError(
            f"{name} has shape {tuple(mask.shape)}, but for {owner} it must be {wanted}. Only "
            "Euclidean entries and whole copies of a manifold can be fixed."
        )
    return mask.reshape(mask.shape + (1,) * (len(sizes) - mask.ndim)).expand(sizes)
