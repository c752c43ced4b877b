"""Turns one of geoopt's manifolds, and the shape of a weight on it, into one of ours.

layout.py calls it. The metric is geoopt's, but the retraction and the transport are our own.
"""

import sys
from collections.abc import Callable
from typing import Any

from torch import Tensor

from .euclidean import Euclidean
from .hyperbolic import Lorentz, PoincareBall
from .manifold import Manifold
from .positive_definite import SymmetricPositiveDefinite
from .power import stacked
from .probabilities import DoublyStochastic
from .spheres import Sphere
from .stiefel import Stiefel


class CanonicalStiefel(Stiefel):
    """With geoopt's default metric, in which a turn of the columns among themselves counts half."""

    has_euclidean_metric = False

    def _terms(self, point: Tensor, u: Tensor, v: Tensor) -> Tensor:
        return u * (v - point @ (point.mT @ v) / 2)

    def euclidean_to_riemannian_gradient(self, point: Tensor, euclidean_gradient: Tensor) -> Tensor:
        return euclidean_gradient - point @ (euclidean_gradient.mT @ point)

    def euclidean_to_riemannian_hessian(
        self,
        point: Tensor,
        euclidean_gradient: Tensor,
        euclidean_hessian: Tensor,
        tangent_vector: Tensor,
    ) -> Tensor:
        x, g, h, v = point, euclidean_gradient, euclidean_hessian, tangent_vector
        u = self.euclidean_to_riemannian_gradient(x, g)
        change = h - v @ (g.mT @ x) - x @ (h.mT @ x + g.mT @ v)
        # The Christoffel term of Edelman, Arias and Smith (1998), less its normal part.
        return self.projection(x, change + (u @ (v.mT @ x) + v @ (u.mT @ x)) / 2)

    def exp(self, point: Tensor, tangent_vector: Tensor) -> Tensor:
        return Manifold.exp(self, point, tangent_vector)


class _StiefelAsGeooptSteps(CanonicalStiefel):
    """geoopt's Cayley step takes such a turn twice over, and its users' rates are tuned to that."""

    def retraction(self, point: Tensor, tangent_vector: Tensor) -> Tensor:
        return super().retraction(point, tangent_vector + point @ (point.mT @ tangent_vector))


def is_geoopts(given: object) -> bool:
    # Whoever has one has imported geoopt already.
    module = sys.modules.get("geoopt")
    return module is not None and isinstance(given, module.Manifold)


def converted_from_geoopt(
    given: Any, shape: tuple[int, ...], name: str, *, for_optimizer: bool
) -> Manifold:
    kind = type(given).__name__
    # A subclass may change any part of the geometry.
    is_known = kind in _BUILDERS and type(given).__module__.startswith("geoopt.")
    if not is_known or getattr(given, "projector", None) is not None:
        raise TypeError(
            f"{name} is on geoopt's {kind}{' in a subspace' * is_known}, which manifold_opt does "
            "not have. Give it one of our manifolds with mo.constrain, or a geoopt optimizer."
        )
    if any(parameter.requires_grad for parameter in given.parameters()):
        raise TypeError(
            f"{name} is on geoopt's {kind} with a learnable curvature, which would move the "
            "manifold from under it. Pass learnable=False, or give it a geoopt optimizer."
        )
    if for_optimizer and kind == "CanonicalStiefel":  # a solver needs a true retraction
        return stacked(_StiefelAsGeooptSteps(*shape[-2:]), shape[:-2])
    axes, make = _BUILDERS[kind]
    axes = len(shape) if axes is None else axes
    return stacked(make(given, shape[len(shape) - axes :]), shape[: len(shape) - axes])


_BUILDERS: dict[str, tuple[int | None, Callable[[Any, tuple[int, ...]], Manifold]]] = {
    name: builder
    for names, builder in {
        "Euclidean": (None, lambda M, shape: Euclidean(*shape)),
        "Sphere SphereExact": (1, lambda M, shape: Sphere(*shape)),
        "CanonicalStiefel": (2, lambda M, shape: CanonicalStiefel(*shape)),
        "EuclideanStiefel EuclideanStiefelExact": (2, lambda M, shape: Stiefel(*shape)),
        "SymmetricPositiveDefinite": (2, lambda M, shape: SymmetricPositiveDefinite(shape[0])),
        "BirkhoffPolytope": (2, lambda M, shape: DoublyStochastic(shape[0])),
        "PoincareBall PoincareBallExact": (
            1,
            lambda M, shape: PoincareBall(shape[0], curvature=-float(M.c)),
        ),
        "Lorentz": (1, lambda M, shape: Lorentz(shape[0] - 1, curvature=-1 / float(M.k))),
    }.items()
    for name in names.split()
}
"""For each class name: the axes of one copy (None for all), and what makes our manifold of it."""
