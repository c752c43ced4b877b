"""Turns what a user passes as a manifold, ours or pymanopt's, into one of ours.

The solvers' entry, the checks, `Product` and `Power` call it. One of pymanopt's own manifolds
becomes our class of the same name. Any other pymanopt manifold becomes a `Wrapped`.
"""

import sys
from collections.abc import Callable
from typing import Any

import numpy

from .manifold import Manifold
from .power import Power
from .product import Product
from .real_view import RealView
from .wrapped import Wrapped


def as_manifold(given: object) -> Manifold:
    if isinstance(manifold := converted(given), Manifold):
        return manifold
    raise TypeError(
        f"The first argument must be a manifold such as mo.Sphere(3), but is {given!r}."
    )


def converted(given: Any) -> Any:
    """Our counterpart of one of pymanopt's manifolds. Anything else stays as it is."""
    if not is_pymanopts(given):
        return given
    ours, theirs = sys.modules[str(__package__)], sys.modules["pymanopt.manifolds"]
    known = (kind for kind in type(given).__mro__ if kind is getattr(theirs, kind.__name__, None))
    base = next((kind for kind in known if kind.__name__ in _BUILDERS), None)
    if base is None:
        return Wrapped(given)

    def counterpart() -> Manifold:
        return _BUILDERS[base.__name__](getattr(ours, base.__name__), given)

    # A subclass, or a method set on the instance, may change any part of the geometry.
    is_changed = type(given) is not base or any(hasattr(base, name) for name in vars(given))
    return Wrapped(given, counterpart) if is_changed else counterpart()


def is_pymanopts(given: object) -> bool:
    # Whoever has one has imported pymanopt already.
    module = sys.modules.get("pymanopt.manifolds.manifold")
    return module is not None and isinstance(given, module.Manifold)


def wrapped_part(manifold: Manifold) -> Wrapped | None:
    """The first part of `manifold` that computes in NumPy."""
    if isinstance(manifold, RealView):
        return wrapped_part(manifold.complex)
    if isinstance(manifold, Power):
        return wrapped_part(manifold.manifold)
    if isinstance(manifold, Product):
        return next(filter(None, map(wrapped_part, manifold._factors)), None)
    return manifold if isinstance(manifold, Wrapped) else None


def _retraction(M: Any) -> str:
    return M._retraction.__name__.removeprefix("_retraction_")


def _span(M: Any, *, is_inside: bool) -> numpy.ndarray:
    """A basis of the sphere's subspace, or of its complement. pymanopt keeps only a projector."""
    values, vectors = numpy.linalg.eigh(M._subspace_projector)
    return vectors[:, (values > 0.5) == is_inside]


def _copies(shape: tuple[int, ...]) -> int:
    return shape[0] if len(shape) == 3 else 1


def _is_parallel(M: Any) -> bool:
    return M._transport.__name__ == "_parallel_transport"


_BUILDERS: dict[str, Callable[[Any, Any], Manifold]] = {
    name: builder
    for names, builder in {
        "Euclidean ComplexEuclidean Sphere": lambda ours, M: ours(*M._shape),
        "Symmetric SkewSymmetric": lambda ours, M: ours(M._shape[-1], _copies(M._shape)),
        "ComplexCircle": lambda ours, M: ours(M._n),
        "Oblique": lambda ours, M: ours(M._m, M._n),
        "SphereSubspaceIntersection": lambda ours, M: ours(_span(M, is_inside=True)),
        "SphereSubspaceComplementIntersection": lambda ours, M: ours(_span(M, is_inside=False)),
        "Stiefel": lambda ours, M: ours(M._n, M._p, k=M._k, retraction=_retraction(M)),
        "Grassmann ComplexGrassmann": lambda ours, M: ours(M._n, M._p, k=M._k),
        "SpecialOrthogonalGroup UnitaryGroup": lambda ours, M: ours(
            M._n, k=M._k, retraction=_retraction(M)
        ),
        "SymmetricPositiveDefinite HermitianPositiveDefinite": lambda ours, M: ours(M._n, k=M._k),
        "SpecialHermitianPositiveDefinite PoincareBall": lambda ours, M: ours(M._n, k=M._k),
        "PSDFixedRank PSDFixedRankComplex Elliptope": lambda ours, M: ours(M._n, M._k),
        "FixedRankEmbedded": lambda ours, M: ours(M._m, M._n, M._k),
        "Positive": lambda ours, M: ours(
            M._m, M._n, k=M._k, use_parallel_transport=_is_parallel(M)
        ),
        "Product": lambda ours, M: ours(list(M.manifolds)),
    }.items()
    for name in names.split()
}
"""For each class name, a function that takes our class and pymanopt's instance, and makes ours."""
