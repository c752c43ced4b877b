"""What the rest of the package needs from a manifold beyond its public members.

The driver, the checks and the problem pass in a manifold. They get back a user's value in the
form of a point, random starts, or the key under which a compiled solve is cached. A user's manifold
gives none of this: it follows from the public members. Built-in manifolds override the underscore
methods behind these functions, and no code outside this folder calls those methods.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar, cast

import numpy
import torch
from torch import Tensor

from ..helpers.trees import Tree, as_tensor, leaves, map_leaves
from .subclasses import BUILT_IN, is_built_in, key_of_subclass

if TYPE_CHECKING:
    from .manifold import Device, Manifold

F = TypeVar("F", bound=Callable[..., Any])

_NAMES_IN_OLDER_PICKLES = {
    "_bounded": "has_finite_diameter",
    "_is_complex": "has_complex_points",
    "_is_embedded": "has_euclidean_metric",
}

# Each takes the arguments of its real class.
_COMPLEX_CLASSES = {
    "Euclidean": "ComplexEuclidean",
    "Sphere": "ComplexSphere",
    "Stiefel": "ComplexStiefel",
    "Grassmann": "ComplexGrassmann",
    "SpecialOrthogonalGroup": "UnitaryGroup",
    "SymmetricPositiveDefinite": "HermitianPositiveDefinite",
    "LogEuclidean": "HermitianPositiveDefinite",
    "BuresWasserstein": "HermitianPositiveDefinite",
    "PSDFixedRank": "PSDFixedRankComplex",
}

_original_members: dict[type, dict[str, Any]] = {}  # of each of our own classes


def conform_point(M: Manifold, value: object, name: str, counts: tuple[int, ...] = ()) -> Tree:
    """`value` as tensors, in the containers of a point, after leading axes of sizes `counts`.

    If it has other shapes, the error calls it `name`.
    """
    return M._conform(value, name, counts)


def conform_tangent(M: Manifold, value: object, name: str, counts: tuple[int, ...] = ()) -> Tree:
    """As `conform_point`, for a tangent vector."""
    return M._conform_tangent(value, name, counts)


def example_point(M: Manifold) -> Tree:
    """A fixed point in double precision, which shows the containers and shapes of all points."""
    return M._example


def random_points(
    M: Manifold,
    counts: tuple[int, ...],
    generator: torch.Generator | None,
    dtype: torch.dtype,
    device: Device,
) -> Tree:
    """A stack of random points, with leading axes of sizes `counts`."""
    return M._random_points(counts, generator, dtype, device)


def second_order_step(M: Manifold, point: Tree, tangent_vector: Tree) -> Tree:
    """Move along a curve with no acceleration. If `M` offers none, use its retraction."""
    return M._second_order_step(point, tangent_vector)


def rigid_step(M: Any, point: Tree, tangent_vector: Tree) -> Tree:
    """A retraction under which poses that start to move as one body stay one."""
    return M._rigid_step(point, tangent_vector)


def keeps_retraction_of(kind: Any, M: Any) -> bool:
    """Whether M's retraction is still that of the class `kind`, and not a user's own."""
    return getattr(M.retraction, "__func__", None) is kind.retraction


class Slope(NamedTuple):
    """Two limits for a Euclidean slope. It is steep if it exceeds either."""

    relative: Tensor  # over a distance as long as the point is large
    absolute: Tensor  # which tells a point near 0 from one in small units

    def at(self, size: Tensor) -> Tensor:
        return torch.minimum(self.relative / size, self.absolute)


def falls_inward(M: Manifold, point: Tree, euclidean_gradient: Tree, slope: Slope) -> Tensor | None:
    """Whether the cost falls away from M's boundary more steeply than `slope`.

    None if M has no boundary.
    """
    return M._falls_inward(point, euclidean_gradient, slope)


def has_components(M: Manifold) -> bool:
    """Whether M holds square orthogonal matrices, whose determinant no solver can change."""
    return M._has_components


def converts_hessians(M: Manifold) -> bool:
    """Whether `M`, and each of its factors, gives `euclidean_to_riemannian_hessian`."""
    return M._has_hessian


def manifold_key(M: Manifold) -> Hashable | None:
    """Equal for two manifolds only if they compute the same. None if that cannot be known."""
    kind = type(M)
    for name, value in vars(M).items():
        if callable(value) and hasattr(kind, name):
            return None  # a method was replaced on this instance, and may read anything
    if _is_patched(kind):  # or on one of our classes
        return None
    theirs = () if kind.__module__.startswith(BUILT_IN) else key_of_subclass(M, manifold_key)
    if theirs is None or (ours := M._constructor_key()) is None:
        return None
    flags = M.has_complex_points, M.has_euclidean_metric, M.has_finite_diameter
    # The class itself, since another class may have the same name.
    return kind, M.dim, flags, ours, theirs


def remember_members(kind: type) -> None:
    """Note a built-in class's members as it is defined, so that `_is_patched` can compare."""
    if is_built_in(kind):
        _original_members[kind] = dict(vars(kind))


def _is_patched(kind: type) -> bool:
    """Whether a member of one of our classes, which `kind` is or inherits from, was replaced."""
    for base in kind.__mro__:
        original = _original_members.get(base)
        if original is not None and vars(base) != original:
            now = dict(vars(base))
            names = {name for name in now | original if not name.startswith(("__", "_abc_"))}
            if any(now.get(name) is not original.get(name) for name in names):
                return True
            _original_members[base] = now  # Python's own entries, such as that of pickle
    return False


def restore_pickled(M: Manifold, state: dict[str, Any]) -> None:
    """The `__setstate__` of those manifolds whose instances hold their own flags."""
    vars(M).update({_NAMES_IN_OLDER_PICKLES.get(name, name): state[name] for name in state})


def conform_tensor(value: object, shape: tuple[int, ...], name: str, owner: Manifold) -> Tensor:
    """`value` as a tensor, which must have the given shape."""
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
    """`value` as tensors with the containers and shapes of `like`, and complex where `like` is."""

    def conform(example: Tensor, leaf: object) -> Tensor:
        tensor = conform_tensor(leaf, counts + tuple(example.shape), name, owner)
        return made_complex(tensor) if example.is_complex() else tensor

    if isinstance(like, Tensor):
        return conform(like, value)
    kinds = dict if isinstance(like, dict) else (list, tuple)
    if not isinstance(value, kinds) or len(value) != len(like):
        shapes = map_leaves(lambda example: [*counts, *example.shape], like)
        raise TypeError(f"{name} must hold tensors of shapes {shapes} for {owner}.")
    return map_leaves(conform, like, value)


def conform_coordinates(M: Manifold, point: Tree, value: object) -> tuple[Tree, Tensor]:
    """The arguments of `from_coordinates` as tensors, in the precision of the point."""
    point, coordinates = map_leaves(_from_array, point), as_tensor(value)
    if coordinates is None or coordinates.is_complex():
        raise TypeError(f"The coordinates for {M} must be a real tensor, but are {value!r}.")
    if coordinates.shape[-1:] != (M.dim,):
        raise ValueError(
            f"The coordinates have shape {tuple(coordinates.shape)}, but {M} needs a last axis "
            f"of length {M.dim}, its dim."
        )
    like = leaves(point)[0]
    is_exact = not (like.is_floating_point() or like.is_complex())
    return point, coordinates.to(like.device, torch.float64 if is_exact else like.dtype.to_real())


def not_real(M: Manifold, name: str, arguments: str = "") -> TypeError:
    """The error for a complex value on a real built-in manifold, made with these `arguments`."""
    if kind := _COMPLEX_CLASSES.get(type(M).__name__):
        remedy = f"use mo.{kind}({arguments})"
    else:
        remedy = "choose a complex manifold, or write one that sets has_complex_points = True"
    return TypeError(
        f"{name} must be real for {M}, but is complex. For complex points, {remedy}. "
        "If the imaginary part does not matter, take .real."
    )


def converting_arguments(method: F) -> F:
    """Make a manifold's method take NumPy arrays, and real tensors beside complex ones."""

    @functools.wraps(method)
    def converting(M: Manifold, *args: Any, **kwargs: Any) -> Any:
        if kwargs or not all(type(arg) is Tensor for arg in args):
            args, kwargs = map_leaves(_from_array, (args, kwargs))
        if M.has_complex_points:
            args, kwargs = _promoted(args, kwargs)
        return method(M, *args, **kwargs)

    return cast(F, converting)


def _from_array(leaf: Any) -> Any:
    tensor = as_tensor(leaf) if isinstance(leaf, numpy.ndarray) else None
    return leaf if tensor is None else tensor


def _promoted(args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, Any]:
    """Give the tensors one dtype. Trees stay, since a product's parts may differ on purpose."""
    dtypes = {x.dtype for x in (*args, *kwargs.values()) if isinstance(x, Tensor)}
    if len(dtypes) < 2 or not any(dtype.is_complex for dtype in dtypes):
        return args, kwargs
    common = functools.reduce(torch.promote_types, dtypes)
    return map_leaves(lambda x: x.to(common) if isinstance(x, Tensor) else x, (args, kwargs))


def made_complex(tensor: Tensor) -> Tensor:
    """float32 becomes complex64, and any other real dtype complex128."""
    if tensor.is_complex():
        return tensor
    return tensor.to(torch.complex64 if tensor.dtype == torch.float32 else torch.complex128)
