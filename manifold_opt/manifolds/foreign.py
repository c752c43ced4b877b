"""Manifolds as users may pass them."""

from .manifold import Manifold


def as_manifold(given: object) -> Manifold:
    if isinstance(given, Manifold):
        return given
    raise TypeError(
        f"The first argument must be a manifold such as mo.Sphere(3), but is {given!r}."
    )
