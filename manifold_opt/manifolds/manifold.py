"""The geometry that solvers rely on."""

import functools
import inspect
import math
from abc import ABC, abstractmethod
from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor

from ..helpers.conversion import as_tensor
from ..helpers.matmul_precision import in_full_precision
from ..helpers.trees import Tree, largest_entry, leaves, map_leaves, scale, to_vector
from .matrices import or_one, safe_sqrt

Device = torch.device | str | None

# The other methods that multiply matrices, and are called from outside a manifold.
_PRIVATE_GEOMETRY = {"__init__", "_invariants", "_random_points", "_second_order_step", "_velocity"}


class Manifold(ABC):
    """A Riemannian manifold, whose points and tangent vectors are tensors or trees of them.

    Trailing axes belong to the manifold, and leading axes broadcast. The methods that solvers
    call on each step never read a tensor's value on the host; `exp`, `log`, `dist` and
    `project_point` may.

    For a manifold with the metric of the space around it, subclass `EmbeddedManifold`. For another,
    set `dim`, and give `inner_product`, `projection`, `euclidean_to_riemannian_gradient`,
    `retraction` and `random_point`. `mo.check_manifold` tests either.
    """

    dim: int
    """The dimension."""

    _bounded = False
    """Whether `typical_dist` limits the length of a useful step."""
    _is_embedded = False
    """Whether tangents are ambient vectors, with the Euclidean metric."""
    _is_complex = False
    _has_units = True
    """Whether lengths grow with a point's entries."""

    def __init_subclass__(cls, **options: Any) -> None:
        """Geometry keeps full precision under TF32, whoever has written it and whoever calls it."""
        super().__init_subclass__(**options)
        for name, method in list(vars(cls).items()):
            is_entry = not name.startswith("_") or name in _PRIVATE_GEOMETRY
            if is_entry and inspect.isfunction(method):
                setattr(cls, name, in_full_precision(method))

    def __repr__(self) -> str:
        return f"{type(self).__name__}()"

    @property
    def typical_dist(self) -> float:
        """The scale of distances, from which solvers size their first step."""
        return math.sqrt(self.dim)

    @abstractmethod
    def inner_product(self, point: Tree, tangent_vector_a: Tree, tangent_vector_b: Tree) -> Tensor:
        """The Riemannian metric at `point`."""

    def norm(self, point: Tree, tangent_vector: Tree) -> Tensor:
        """The length of a tangent vector."""
        return self.inner_product(point, tangent_vector, tangent_vector).sqrt()

    @abstractmethod
    def projection(self, point: Tree, vector: Tree) -> Tree:
        """Project an ambient vector orthogonally onto the tangent space at `point`."""

    def to_tangent_space(self, point: Tree, vector: Tree) -> Tree:
        """Remove what roundoff has added to a tangent vector."""
        return self.projection(point, self.embedding(point, vector))

    def embedding(self, point: Tree, tangent_vector: Tree) -> Tree:
        """A tangent vector as an ambient vector."""
        return tangent_vector

    def zero_vector(self, point: Tree) -> Tree:
        """The zero of the tangent space at `point`."""
        return map_leaves(torch.zeros_like, point)

    @abstractmethod
    def euclidean_to_riemannian_gradient(self, point: Tree, euclidean_gradient: Tree) -> Tree:
        """The Riemannian gradient of a cost, from its Euclidean one."""

    def euclidean_to_riemannian_hessian(
        self, point: Tree, euclidean_gradient: Tree, euclidean_hessian: Tree, tangent_vector: Tree
    ) -> Tree:
        """The Riemannian Hessian along `tangent_vector`, from the Euclidean one along it."""
        raise NotImplementedError(f"{self} has no euclidean_to_riemannian_hessian")

    @abstractmethod
    def retraction(self, point: Tree, tangent_vector: Tree) -> Tree:
        """Move along a tangent vector, as `exp` does to first order."""

    def inverse_retraction(self, point_a: Tree, point_b: Tree) -> Tree:
        """A tangent vector at `point_a` that leads to a near `point_b`, to first order."""
        return self.projection(point_a, map_leaves(torch.sub, point_b, point_a))

    def transport(self, point_a: Tree, point_b: Tree, tangent_vector_a: Tree) -> Tree:
        """Carry a tangent vector at `point_a` to the tangent space at `point_b`."""
        return self.projection(point_b, self.embedding(point_a, tangent_vector_a))

    def exp(self, point: Tree, tangent_vector: Tree) -> Tree:
        """Follow the geodesic that starts with `tangent_vector` for unit time."""
        raise NotImplementedError(f"{self} has no closed form for exp. Use retraction.")

    def log(self, point_a: Tree, point_b: Tree) -> Tree:
        """A shortest tangent vector at `point_a` whose `exp` is `point_b`."""
        raise NotImplementedError(
            f"{self} has no closed form for log. For near points, projection(a, b - a) is close."
        )

    def squared_dist(self, point_a: Tree, point_b: Tree) -> Tensor:
        """The square of `dist`, which is smooth where the points coincide."""
        raise NotImplementedError(
            f"{self} has no closed form for the geodesic distance. Use the norm of a - b."
        )

    def dist(self, point_a: Tree, point_b: Tree) -> Tensor:
        """The geodesic distance."""
        return safe_sqrt(self.squared_dist(point_a, point_b))

    def pair_mean(self, point_a: Tree, point_b: Tree) -> Tree:
        """The midpoint of a shortest geodesic."""
        return self.exp(point_a, scale(0.5, self.log(point_a, point_b)))

    def contains(self, point: Tree) -> Tensor:
        """Whether `point` is finite and on the manifold, to 1e-5 (1e-4 in float32)."""
        tests = map_leaves(
            lambda like, leaf: leaf.isfinite()[..., None].flatten(-like.ndim - 1).all(-1),
            self._example,
            point,
        )
        return functools.reduce(torch.logical_and, leaves(tests))

    def project_point(self, point: Tree) -> Tree:
        """A point of the manifold that is nearest to an ambient point, or else is near it."""
        return self.retraction(point, self.zero_vector(point))

    @abstractmethod
    def random_point(
        self,
        *,
        generator: torch.Generator | None = None,
        dtype: torch.dtype = torch.float64,
        device: Device = None,
    ) -> Tree:
        """A random point: uniform on a compact manifold, and standard normal on a flat one."""

    def random_tangent_vector(
        self, point: Tree, *, generator: torch.Generator | None = None
    ) -> Tree:
        """A random tangent vector of unit length."""
        zero = self.zero_vector(point)
        if self.dim == 0:
            return zero
        noise = map_leaves(lambda z: standard_normal(z.shape, generator, z.dtype, z.device), zero)
        # Twice, since a nearly normal draw leaves much roundoff.
        vector = self.to_tangent_space(point, self.to_tangent_space(point, noise))
        length = or_one(self.norm(point, vector))
        return map_leaves(lambda leaf: leaf / spread_over(length, leaf), vector)

    # What follows is for the package's own use.

    def _squared_components(self, point: Tree, tangent_vector: Tree) -> Tree:
        """The squared lengths of the parts that can be scaled apart, shaped to do so."""
        total = self.inner_product(point, tangent_vector, tangent_vector)
        return map_leaves(lambda leaf: spread_over(total, leaf), tangent_vector)

    def _velocity(self, point: Tree, tangent_vector: Tree) -> Tree:
        """How the point's own tensors change along a tangent vector."""
        return self.embedding(point, tangent_vector)

    def _position(self, point: Tree) -> Tree:
        """The point's entries in the shape of a tangent vector, to compare a step with."""
        return point

    def _magnitude(self, point: Tree) -> Tensor:
        """The length beside which a step can vanish in roundoff."""
        return largest_entry(point) if self._has_units else leaves(point)[0].real.new_ones(())

    def _second_order_step(self, point: Tree, tangent_vector: Tree) -> Tree:
        """Along a curve with no acceleration, if the manifold has one."""
        try:
            return self.exp(point, tangent_vector)
        except NotImplementedError:
            return self.retraction(point, tangent_vector)

    def _invariants(self, point: Tree) -> Tensor:
        """A real vector that tells points apart, whichever tensors stand for them."""
        return to_vector([torch.view_as_real(x) if x.is_complex() else x for x in leaves(point)])

    def _random_points(
        self,
        counts: tuple[int, ...],
        generator: torch.Generator | None,
        dtype: torch.dtype,
        device: Device,
    ) -> Tree:
        points = [
            self.random_point(generator=generator, dtype=dtype, device=device)
            for _ in range(math.prod(counts))
        ]
        return map_leaves(lambda *rows: torch.stack(rows).unflatten(0, counts), *points)

    @functools.cached_property
    def _example(self) -> Tree:
        return self.random_point(generator=torch.Generator().manual_seed(0))

    def _conform(self, value: object, name: str, counts: tuple[int, ...] = ()) -> Tree:
        """`value` in the containers of a point. If it does not fit, the error calls it `name`."""
        return conform_tree(value, self._example, counts, name, self)

    def _conform_tangent(self, value: object, name: str, counts: tuple[int, ...] = ()) -> Tree:
        return conform_tree(value, self.zero_vector(self._example), counts, name, self)

    @property
    def _has_hessian(self) -> bool:
        own = type(self).euclidean_to_riemannian_hessian
        return own is not Manifold.euclidean_to_riemannian_hessian

    @property
    def _is_built_in(self) -> bool:
        """A subclass from elsewhere may read any state at all."""
        return type(self).__module__.startswith(f"{__package__}.")

    def _cache_key(self) -> Hashable | None:
        """Equal for manifolds that compute the same, or None if that cannot be known."""
        return None


def spread_over(values: Tensor, leaf: Tensor) -> Tensor:
    """A value for each point, ready to broadcast against one of its tensors."""
    return values.reshape(values.shape + (1,) * (leaf.ndim - values.ndim))


def standard_normal(
    shape: tuple[int, ...], generator: torch.Generator | None, dtype: torch.dtype, device: Device
) -> Tensor:
    # Drawn where the generator lives, so that one seed gives the same point on every device.
    source = generator.device if generator else device
    return torch.randn(shape, generator=generator, dtype=dtype, device=source).to(device)


def conform_tensor(value: object, shape: tuple[int, ...], name: str, owner: Manifold) -> Tensor:
    if (tensor := as_tensor(value)) is None:
        raise TypeError(
            f"{name} must be a tensor of shape {shape} for {owner}, "
            f"but is of type {type(value).__name__}."
        )
    if tensor.shape != shape:
        raise ValueError(
            f"{name} has shape {tuple(tensor.shape)}, but {owner} needs shape {shape}. "
            "Reshape it, or change the manifold's sizes."
        )
    return tensor


def conform_tree(
    value: object, like: Tree, counts: tuple[int, ...], name: str, owner: Manifold
) -> Tree:
    def conform(example: Tensor, leaf: object) -> Tensor:
        return conform_tensor(leaf, counts + tuple(example.shape), name, owner)

    if isinstance(like, Tensor):
        return conform(like, value)
    kinds = dict if isinstance(like, dict) else (list, tuple)
    if not isinstance(value, kinds) or len(value) != len(like):
        shapes = map_leaves(lambda example: [*counts, *example.shape], like)
        raise TypeError(f"{name} must hold tensors of shapes {shapes} for {owner}.")
    return map_leaves(conform, like, value)
