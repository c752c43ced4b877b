"""`Layout`: how a weight, shaped as torch shapes it, is a point of a manifold.

`layout_for` takes a weight and what the user has given for it: a manifold, a class of manifolds,
or one of geoopt's. `mo.constrain`, `mo.fit` and the optimizers call it.
"""

import math
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from .euclidean import Euclidean, SkewSymmetric, Symmetric
from .flag import Flag
from .foreign import converted
from .from_geoopt import converted_from_geoopt, is_geoopts
from .groups import SpecialOrthogonalGroup, UnitaryGroup
from .hyperbolic import Lorentz, PoincareBall
from .internal import manifold_key
from .manifold import Manifold
from .positive import Positive
from .positive_definite import PositiveDefinite
from .power import Power, stacked
from .probabilities import DoublyStochastic, Simplex
from .quaternions import UnitQuaternions
from .spheres import Oblique, Spheres
from .stiefel import OrthonormalColumns
from .tensors import TensorManifold

_SQUARE = (
    SpecialOrthogonalGroup,
    UnitaryGroup,
    Symmetric,
    SkewSymmetric,
    DoublyStochastic,
    PositiveDefinite,
)


@dataclass(frozen=True, eq=False)
class Layout:
    manifold: Manifold
    weight_shape: tuple[int, ...]
    point_shape: tuple[int, ...]
    is_transposed: bool = False  # then the point is the transpose of the weight as a matrix

    def point(self, weight: Tensor) -> Tensor:
        """A weight as a point or a tangent vector. Leading axes stay in front."""
        if self.is_transposed:
            return _reshaped(weight, self.weight_shape, self.point_shape[::-1]).mT
        return _reshaped(weight, self.weight_shape, self.point_shape)

    def weight(self, point: Tensor) -> Tensor:
        """The inverse of `point`."""
        if self.is_transposed:
            return _reshaped(point.mT, self.point_shape[::-1], self.weight_shape)
        return _reshaped(point, self.point_shape, self.weight_shape)

    @property
    def key(self) -> Hashable | None:
        """Equal for two layouts only if they compute the same. None if that cannot be known."""
        geometry = manifold_key(self.manifold)
        return geometry and (geometry, self.weight_shape, self.is_transposed)

    def holds(self, tensor: Tensor) -> bool:
        """Whether the manifold's geometry reads that tensor, as its curvature."""
        M = self.manifold
        while isinstance(M, Power):
            M = M.manifold
        return any(value is tensor for value in vars(M).values())

    def of_rows(self, count: int) -> "Layout | None":
        """The layout of any `count` rows of the weight, or None if rows constrain one another."""
        M, row = self.manifold, self.weight_shape[1:]
        if type(M) is Euclidean:
            return flat_layout((count, *row))
        if self.is_transposed or self.point_shape[0] != self.weight_shape[0]:
            return None
        if isinstance(M, Power):
            return Layout(Power(M.manifold, count), (count, *row), (count, *self.point_shape[1:]))
        if isinstance(M, TensorManifold) and M._rank == len(M.shape) - 1:
            # A stack's own methods take any number of copies.
            return Layout(M, (count, *row), (count, *self.point_shape[1:]))
        return None


def _reshaped(tensor: Tensor, old: tuple[int, ...], new: tuple[int, ...]) -> Tensor:
    return tensor if old == new else tensor.reshape(*tensor.shape[: tensor.ndim - len(old)], *new)


def flat_layout(shape: tuple[int, ...]) -> Layout:
    return Layout(Euclidean(*shape), shape, shape)


def layout_for(given: Any, weight: Tensor, name: str, *, for_optimizer: bool = False) -> Layout:
    """The layout of `weight` on what the user has given. Errors call the weight `name`."""
    shape = tuple(weight.shape)
    matrix = (shape[0], math.prod(shape[1:])) if shape else (1, 1)
    if isinstance(given, type) and issubclass(given, Manifold):
        return _of_class(given, shape, matrix, name)
    if is_geoopts(given):
        given = converted_from_geoopt(given, shape, name, for_optimizer=for_optimizer)
    M = converted(given)
    if not (isinstance(M, Manifold) and isinstance(M._example, Tensor)):
        raise TypeError(
            f"{name} needs a manifold of single tensors, such as mo.Stiefel or mo.Sphere(3), but "
            f"is given {given!r}."
        )
    # Any other shape is refused when the weight is checked as a point.
    return Layout(M, shape, matrix if len(shape) > 2 and M._example.shape == matrix else shape)


def _of_class(kind: Any, shape: tuple[int, ...], matrix: tuple[int, int], name: str) -> Layout:
    def of_rows(make: Callable[[int], Manifold]) -> Layout:
        rows = shape if len(shape) == 1 else matrix
        return Layout(stacked(make(rows[-1]), rows[:-1]), shape, rows)

    if issubclass(kind, Euclidean):
        return Layout(kind(*shape), shape, shape)
    if issubclass(kind, _SQUARE):
        if len(shape) < 2 or shape[-2] != shape[-1]:
            raise ValueError(
                f"{name} has shape {shape}, but {kind.__name__} needs its last two axes to be of "
                "one length. For orthonormal rows or columns, use mo.Stiefel."
            )
        return Layout(stacked(kind(shape[-1]), shape[:-2]), shape, shape)
    if issubclass(kind, (Oblique, Positive)):
        return Layout(kind(*matrix), shape, matrix)
    if issubclass(kind, OrthonormalColumns) and not issubclass(kind, Flag):
        n, p = sorted(matrix, reverse=True)
        return Layout(kind(n, p), shape, (n, p), is_transposed=matrix[0] < matrix[1])
    if issubclass(kind, UnitQuaternions):
        return of_rows(lambda _: kind())
    if issubclass(kind, Lorentz):
        return of_rows(lambda size: kind(size - 1))
    if issubclass(kind, (PoincareBall, Simplex, Spheres)):
        return of_rows(kind)
    raise TypeError(
        f"{name} is given the class {kind.__name__}, whose sizes a weight does not tell. Pass an "
        "instance of it."
    )
