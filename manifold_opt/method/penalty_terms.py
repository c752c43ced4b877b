"""A user's `penalty=`, as one term for each factor of the manifold.

`group_axes` gives what shapes the program, and `weights_of` the tensors that it takes as
`Problem.given`, so that new weights compile nothing. `Terms` joins the two inside the program.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, TypeAlias

import torch
from torch import Tensor

from ..helpers.trees import Tree, leaves, map_leaves, unflatten
from ..manifolds import Manifold
from ..manifolds.factors import factors_of, for_each_factor
from ..manifolds.restricted import Restricted, unrestricted
from .normal_spaces import PENALISABLE, NormalSpace, normal_space
from .penalties import Penalty
from .settings import Fixed

GroupAxes: TypeAlias = tuple[tuple[int, ...] | None, ...]
"""For each factor the axes of its groups, counted from the last, or None if it has no penalty."""


@dataclass(frozen=True)
class Term:
    """Σ weight·‖x‖ on one factor, with each norm taken along `axes`."""

    weight: Tensor  # with length 1 along `axes`
    axes: tuple[int, ...]
    normals: NormalSpace | None
    is_fixed: Tensor | None

    def group_sums(self, v: Tensor) -> Tensor:
        return v.sum(self.axes, keepdim=True) if self.axes else v

    def norms(self, v: Tensor) -> Tensor:
        return self.group_sums(v * v).sqrt() if self.axes else v.abs()

    def directions(self, v: Tensor) -> Tensor:
        """Each group that is not 0, scaled to length 1. The others are finite."""
        if not self.axes:
            return torch.where(v < 0, -1.0, torch.ones_like(v))
        norms = self.norms(v)
        return v / torch.where(norms > 0, norms, 1.0)

    def value(self, x: Tensor) -> Tensor:
        return (self.weight * self.norms(x)).sum()

    def is_kept(self, x: Tensor) -> Tensor:
        """For each group, whether the penalty is smooth there."""
        return ((self.norms(x) if self.axes else x) != 0) | (self.weight == 0)

    def where_free(self, new: Tensor, otherwise: Tensor | float) -> Tensor:
        return new if self.is_fixed is None else torch.where(self.is_fixed, otherwise, new)


class Terms:
    """The `Term` of each factor that has a penalty, in the order of the factors."""

    def __init__(self, M: Manifold, axes: GroupAxes, weights: list[Tensor]) -> None:
        remaining_axes, remaining_weights = iter(axes), iter(weights)

        def term(factor: Manifold, is_fixed: Tensor | None = None) -> Term | None:
            if (own := next(remaining_axes)) is None:
                return None
            weight = next(remaining_weights)
            return Term(weight, tuple(map(int, own)), normal_space(factor), is_fixed)

        masks = [M.is_fixed] if isinstance(M, Restricted) else []
        self._tree = map_leaves(term, factors_of(unrestricted(M)), *masks)

    def __iter__(self) -> Iterator[Term]:
        return filter(None, leaves(self._tree))

    def parts(self, *trees: Tree) -> list[list[Tensor]]:
        """Of each point or vector, the tensors that these terms apply to."""
        kept = (map_leaves(lambda term, x: x if term else (), self._tree, tree) for tree in trees)
        return list(map(leaves, kept))

    def replace(self, tree: Tree, parts: list[Tensor]) -> Tree:
        """`tree`, with these in the places of its `parts`."""
        new = iter(parts)
        mixed = map_leaves(lambda term, old: next(new) if term else old, self._tree, tree)
        return unflatten(tree, leaves(mixed))

    def value(self, point: Tree) -> Tensor | int:
        return sum(map(Term.value, self, *self.parts(point)))


def group_axes(M: Manifold, penalty: Tree) -> GroupAxes:
    return tuple(tuple(map(Fixed, part.axes)) if part else None for part in _parts(M, penalty))


def weights_of(
    M: Manifold, penalty: Tree, like: Tensor, instances: tuple[int, ...]
) -> list[Tensor]:
    """A weight for each group, whatever shape the user gave. `instances` is a batch's shape."""
    return [part.weights(like, instances) for part in _parts(M, penalty) if part]


@dataclass(frozen=True)
class _Part:
    """The penalty of one factor, whose tensor has this shape."""

    penalty: Penalty
    shape: tuple[int, ...]
    name: str

    @property
    def axes(self) -> tuple[int, ...]:
        rank, dim = len(self.shape), self.penalty.dim
        axes = {axis % rank - rank for axis in dim if -rank <= axis < rank}
        if len(axes) != len(dim):
            raise ValueError(
                f"{self.name} is {self.penalty}, but dim must name distinct axes of x, which has "
                f"shape {self.shape}."
            )
        return tuple(sorted(axes))

    def weights(self, like: Tensor, instances: tuple[int, ...]) -> Tensor:
        weight, rank, axes = self.penalty.checked_weight(), len(self.shape), self.axes
        of_norms = [n for axis, n in enumerate(self.shape, -rank) if axis not in axes]
        kept = [1 if axis in axes else n for axis, n in enumerate(self.shape, -rank)]
        try:
            weight = weight.expand(of_norms).reshape(kept) if weight.ndim < rank else weight
            weight = weight.expand((*instances, *kept))
        except RuntimeError:
            of = "the groups' norms" if axes else "x"
            in_batch = f" For a weight per instance, give it the shape {(*instances, *[1] * rank)}."
            raise ValueError(
                f"{self.name} is {self.penalty}, which do not broadcast to the shape of {of}, "
                f"{tuple(of_norms)}.{in_batch * bool(instances)}"
            ) from None
        return weight.to(like.device, like.dtype, copy=True, memory_format=torch.contiguous_format)


def _parts(M: Manifold, penalty: Tree) -> list[_Part | None]:
    def of_factor(factor: Any, counts: tuple[int, ...], value: Any, name: str) -> _Part | None:
        if value is None:
            if not factor.has_euclidean_metric:
                raise ValueError(
                    f"proximal_gradient does not work on {factor}, even with no penalty on it. "
                    "Smooth the penalty, add it to the cost, and use another solver."
                )
            return None
        if not isinstance(value, Penalty):
            raise TypeError(
                f"{name} must come from mo.penalties, as mo.penalties.l1(0.1) does, but is "
                f"{value!r}. Add any smooth penalty to the cost."
            )
        if type(factor) not in PENALISABLE:
            may_go_without = factor.has_euclidean_metric and factors_of(M) is not factor
            in_product = " Pass None as the penalty of that factor." * may_go_without
            raise ValueError(
                f"proximal_gradient takes no penalty on {factor}, but only on Euclidean, Sphere, "
                f"Oblique and Stiefel, and on products and powers of those.{in_product}"
            )
        return _Part(value, counts + factor.shape, name)

    def is_for_all(_: Manifold, __: tuple[int, ...], value: Any, ___: str) -> bool:
        return not isinstance(value, (list, tuple, dict))

    return leaves(for_each_factor(of_factor, M, penalty, "penalty", is_for_all))
