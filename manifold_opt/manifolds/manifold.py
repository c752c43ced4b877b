"""`Manifold`, the base class: all that solvers may ask of the set that they optimise over.

Its public members are the interface that a user's manifold implements. Points and tangent vectors
go in and come out as tensors, or as lists, tuples and dicts of tensors.
"""

import functools
import inspect
import math
from abc import ABC, abstractmethod
from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor

from ..helpers.matmul_precision import in_full_precision
from ..helpers.trees import Tree, largest_entry, leaves, map_leaves, scale, to_vector
from .coordinates import GenericBasis, has_closed_basis, real_entries
from .internal import (
    Slope,
    conform_coordinates,
    conform_tree,
    converting_arguments,
    remember_members,
)
from .matrices import or_one, safe_sqrt
from .subclasses import is_built_in, require_declared_if_complex

Device = torch.device | str | None

# Besides the public methods, these multiply matrices and are called from outside a manifold.
_PRIVATE_GEOMETRY = {"__init__", "_random_points", "_second_order_step", "_rigid_step"}
# Users call these themselves, with arrays, or with a real point of a complex manifold.
_ON_POINTS = {
    *("inner_product", "norm", "projection", "to_tangent_space", "embedding", "zero_vector"),
    *("euclidean_to_riemannian_gradient", "euclidean_to_riemannian_hessian", "weingarten"),
    *("retraction", "inverse_retraction", "transport", "exp", "log", "squared_dist", "dist"),
    *("contains", "project_point", "random_tangent_vector", "to_coordinates"),
    *("compose", "inverse", "act", "to_matrix", "from_matrix", "group_exp", "group_log"),
}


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
    """The dimension, in real numbers: a complex entry counts as two."""

    has_complex_points: bool = False
    """Whether any tensor of a point is complex. `dim` counts real dimensions even so."""

    has_euclidean_metric: bool = False
    """Whether tangent vectors are ambient vectors, and the metric is that of the ambient space."""

    has_finite_diameter: bool = False
    """Whether distances are bounded. If so, solvers take no step much beyond `typical_dist`."""

    _has_components: Any = False
    _has_units = True  # whether lengths grow with a point's entries; see `point_magnitude`
    # A subclass that overrides one of these gets the generic basis, and not its base's closed form.
    _basis_rests_on = frozenset({"inner_product", "_terms", "projection", "embedding"})

    def __init_subclass__(cls, **options: Any) -> None:
        """Wrap a subclass's methods, so that they keep full precision when TF32 is on."""
        super().__init_subclass__(**options)
        for name, method in list(vars(cls).items()):
            is_entry = not name.startswith("_") or name in _PRIVATE_GEOMETRY
            if is_entry and inspect.isfunction(method):
                if name in _ON_POINTS and is_built_in(cls):
                    method = converting_arguments(method)
                setattr(cls, name, in_full_precision(method))
        remember_members(cls)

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

    @converting_arguments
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

    @converting_arguments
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

    @converting_arguments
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
        """A random point: uniform on a compact manifold, and standard normal on a flat one.

        `dtype` gives only the precision. Complex points have the dtype `dtype.to_complex()`.
        """

    @converting_arguments
    def random_tangent_vector(
        self, point: Tree, *, generator: torch.Generator | None = None
    ) -> Tree:
        """A random tangent vector of unit length."""
        require_declared_if_complex(self, point, "The point")
        zero = self.zero_vector(point)
        if self.dim == 0:
            return zero
        noise = map_leaves(lambda z: standard_normal(z.shape, generator, z.dtype, z.device), zero)
        # Twice, since a nearly normal draw leaves much roundoff.
        vector = self.to_tangent_space(point, self.to_tangent_space(point, noise))
        length = or_one(self.norm(point, vector))
        return map_leaves(lambda leaf: leaf / spread_over(length, leaf), vector)

    @in_full_precision
    @converting_arguments
    def to_coordinates(self, point: Tree, tangent_vector: Tree) -> Tensor:
        """The `dim` real coordinates of a tangent vector, in an orthonormal basis at `point`."""
        if not has_closed_basis(self):
            return GenericBasis(self, point).coordinates(tangent_vector)
        return self._in_closed_basis(point, tangent_vector).flatten(-len(self._stack_shape) - 1)

    @in_full_precision
    def from_coordinates(self, point: Tree, coordinates: Tensor) -> Tree:
        """The tangent vector at `point` that has these coordinates. It undoes `to_coordinates`."""
        point, coordinates = conform_coordinates(self, point, coordinates)
        if not has_closed_basis(self):
            return GenericBasis(self, point).vector(coordinates)
        by_copy = *self._stack_shape, self.dim // math.prod(self._stack_shape)
        return self._from_closed_basis(point, coordinates.unflatten(-1, by_copy))

    # Few manifolds need to override the next five methods. Solvers and checks call them.

    def point_velocity(self, point: Tree, tangent_vector: Tree) -> Tree:
        """How fast the tensors of `point` change along a tangent vector, in the shapes of `point`.

        The cost's Euclidean Hessian is applied to this. Override it if a point is stored as
        factors, so that `embedding` gives something else.
        """
        return self.embedding(point, tangent_vector)

    def point_as_tangent(self, point: Tree) -> Tree:
        """The sizes of the point's entries, in the shapes of a tangent vector.

        Solvers compare each entry of a step with these. Override it if tangent vectors do not have
        the shapes of points. `zero_vector(point)` will do where nothing better is known.
        """
        return point

    def point_magnitude(self, point: Tree) -> Tensor:
        """The size of `point` in the units of the metric: by default, its largest entry.

        A step that is shorter than eps times this is lost in roundoff. Return 1 if the metric
        measures relative changes, as that of `Positive` does.
        """
        return largest_entry(point) if self._has_units else leaves(point)[0].real.new_ones(())

    def point_invariants(self, point: Tree) -> Tensor:
        """A real vector that is equal for two sets of tensors only if they are the same point.

        `check_manifold` compares points by it, and builds its default cost on it. Override it on a
        quotient, where many tensors stand for one point.
        """
        # Not by `view_as_real`, whose derivative raises after an odd number of real entries.
        return to_vector([real_entries(x, 0) if x.is_complex() else x for x in leaves(point)])

    def squared_component_norms(self, point: Tree, tangent_vector: Tree) -> Tree:
        """The squared length of each part of a tangent vector that stays tangent if scaled alone.

        The result broadcasts against the vector. Adam and Levenberg-Marquardt give each part a
        scale of its own. By default the whole vector is one part; in a flat space each entry is.
        """
        total = self.inner_product(point, tangent_vector, tangent_vector)
        return map_leaves(lambda leaf: spread_over(total, leaf), tangent_vector)

    def geometry_key(self) -> object:
        """Every value that this class's methods read and that can change. It turns on caching.

        A solve is reused, with no new recording, while the class and this key stay the same.
        Return numbers, strings, tensors, arrays and manifolds, in tuples, lists or dicts. A change
        in place is seen. What was passed to a built-in base class is covered already. None turns
        caching off. A subclass that overrides a method must give its own key to be cached.
        """
        return ()

    # The rest is no part of the interface. Other folders reach it through internal.py.

    def _falls_inward(self, point: Tree, gradient: Tree, slope: Slope) -> Tensor | None:
        return None

    @property
    def _stack_shape(self) -> tuple[int, ...]:
        """The axes of the independent copies. The next two methods keep them before the last."""
        return ()

    def _in_closed_basis(self, point: Tree, vector: Tree) -> Tensor:
        raise NotImplementedError

    def _from_closed_basis(self, point: Tree, coordinates: Tensor) -> Tree:
        raise NotImplementedError

    def _second_order_step(self, point: Tree, tangent_vector: Tree) -> Tree:
        try:
            return self.exp(point, tangent_vector)
        except NotImplementedError:
            return self.retraction(point, tangent_vector)

    def _rigid_step(self, point: Tree, tangent_vector: Tree) -> Tree:
        """A retraction under which poses that start to move as one body stay one, if it has any."""
        return self.retraction(point, tangent_vector)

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
        require_declared_if_complex(self, self._example, "The result of random_point")
        point = conform_tree(value, self._example, counts, name, self)
        require_declared_if_complex(self, point, name)
        return point

    def _conform_tangent(self, value: object, name: str, counts: tuple[int, ...] = ()) -> Tree:
        return conform_tree(value, self.zero_vector(self._example), counts, name, self)

    @property
    def _has_hessian(self) -> bool:
        own = type(self).euclidean_to_riemannian_hessian
        return own is not Manifold.euclidean_to_riemannian_hessian

    def _constructor_key(self) -> Hashable | None:
        """What a built-in class was constructed with, or None if that cannot be compared."""
        return ()


remember_members(Manifold)


def spread_over(values: Tensor, leaf: Tensor) -> Tensor:
    """Add trailing axes to one value per point, so that it broadcasts against `leaf`."""
    return values.reshape(values.shape + (1,) * (leaf.ndim - values.ndim))


def standard_normal(
    shape: tuple[int, ...], generator: torch.Generator | None, dtype: torch.dtype, device: Device
) -> Tensor:
    # Drawn where the generator lives, so that one seed gives the same point on every device.
    source = generator.device if generator else device
    return torch.randn(shape, generator=generator, dtype=dtype, device=source).to(device)
