"""The geometry that solvers rely on."""

import math
from abc import ABC, abstractmethod
from collections.abc import Hashable

import torch
from torch import Tensor

from ..helpers.trees import Tree, map_leaves, scale

Device = torch.device | str | None


class Manifold(ABC):
    """A Riemannian manifold, whose points and tangent vectors are tensors or trees of them.

    Trailing axes belong to the manifold, and leading axes broadcast. The methods that solvers
    call on each step never read a tensor's value on the host; `exp`, `log`, `dist` and
    `project_point` may.
    """

    dim: int
    """The dimension."""

    _bounded = False
    """Whether `typical_dist` limits the length of a useful step."""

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
        return self.projection(point, vector)

    def embedding(self, point: Tree, tangent_vector: Tree) -> Tree:
        """A tangent vector as an ambient vector."""
        return tangent_vector

    def zero_vector(self, point: Tree) -> Tree:
        """The zero of the tangent space at `point`."""
        return map_leaves(torch.zeros_like, point)

    @abstractmethod
    def euclidean_to_riemannian_gradient(self, point: Tree, euclidean_gradient: Tree) -> Tree:
        """The Riemannian gradient of a cost, from its Euclidean one."""

    @abstractmethod
    def euclidean_to_riemannian_hessian(
        self, point: Tree, euclidean_gradient: Tree, euclidean_hessian: Tree, tangent_vector: Tree
    ) -> Tree:
        """The Riemannian Hessian along `tangent_vector`, from the Euclidean one along it."""

    @abstractmethod
    def retraction(self, point: Tree, tangent_vector: Tree) -> Tree:
        """Move along a tangent vector, as `exp` does to first order."""

    def inverse_retraction(self, point_a: Tree, point_b: Tree) -> Tree:
        """A tangent vector at `point_a` that leads to a near `point_b`, to first order."""
        return self.projection(point_a, map_leaves(torch.sub, point_b, point_a))

    @abstractmethod
    def transport(self, point_a: Tree, point_b: Tree, tangent_vector_a: Tree) -> Tree:
        """Carry a tangent vector at `point_a` to the tangent space at `point_b`."""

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

    @abstractmethod
    def contains(self, point: Tree) -> Tensor:
        """Whether `point` is finite and on the manifold, to 1e-5 (1e-4 in float32)."""

    @abstractmethod
    def project_point(self, point: Tree) -> Tree:
        """A point of the manifold that is nearest to an ambient point."""

    @abstractmethod
    def random_point(
        self,
        *,
        generator: torch.Generator | None = None,
        dtype: torch.dtype = torch.float64,
        device: Device = None,
    ) -> Tree:
        """A random point: uniform on a compact manifold, and standard normal on a flat one."""

    @abstractmethod
    def random_tangent_vector(
        self, point: Tree, *, generator: torch.Generator | None = None
    ) -> Tree:
        """A random tangent vector of unit length."""

    def _squared_components(self, point: Tree, tangent_vector: Tree) -> Tree:
        """The squared lengths of the parts that can be scaled apart, shaped to do so."""
        total = self.inner_product(point, tangent_vector, tangent_vector)
        return map_leaves(lambda _: total, tangent_vector)

    @abstractmethod
    def _conform(self, value: object, name: str) -> Tree:
        """`value` in the containers of a point. If it does not fit, the error calls it `name`."""

    @abstractmethod
    def _cache_key(self) -> Hashable | None:
        """Equal for manifolds that compute the same, or None if that cannot be known."""


def safe_sqrt(square: Tensor) -> Tensor:
    """The exact square root, with derivative 0 and not infinity at 0."""
    zero = square == 0
    return torch.where(zero, 0.0, torch.where(zero, 1.0, square).sqrt())
