"""`Box`: bounds on the Euclidean entries of a point.

`bounds_of` turns a user's `bounds=` into tensors. `Restricted` holds the box, so that a retraction
stays inside it, and the solvers that take bounds ask it which entries are active.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from ..helpers.trees import Tree, as_tensor, leaves, map_leaves, to_vector, unflatten
from .euclidean import Euclidean
from .factors import factors_of, for_each_factor
from .manifold import Device, Manifold

_ROUNDOFF = 8  # in units of eps times a step's length


class Box:
    """Points and vectors may have leading axes. Factors with no bounds are left as they are."""

    def __init__(self, M: Manifold, lower: Sequence[Tensor], upper: Sequence[Tensor]) -> None:
        """`lower` and `upper` have a tensor for each Euclidean factor of `M`."""
        self._factors, self._lower, self._upper = factors_of(M), lower, upper

    def map(self, function: Callable[..., Any], tree: Tree, *others: Tree) -> Tree:
        """`tree`, with `function(lower, upper, *leaves)` in the place of each bounded tensor."""
        ends = zip(self._lower, self._upper, strict=True)

        def of_factor(factor: Manifold, *parts: Tree) -> Tree:
            return function(*next(ends), *parts) if type(factor) is Euclidean else parts[0]

        return unflatten(tree, leaves(map_leaves(of_factor, self._factors, tree, *others)))

    def clipped(self, point: Tree) -> Tree:
        return self.map(lambda lower, upper, x: x.clamp(lower, upper), point)

    def landed(self, moved: Tree, step: Tree) -> Tree:
        """`moved`, clipped. An entry that `step` took to a bound but for roundoff is put on it."""

        def land(lower: Tensor, upper: Tensor, x: Tensor, v: Tensor) -> Tensor:
            further = x + _ROUNDOFF * torch.finfo(x.dtype).eps * v
            return lower.where(further <= lower, upper.where(further >= upper, x))

        return self.clipped(self.map(land, moved, step))

    def with_blocked(self, masks: Tree, point: Tree, direction: Tree) -> Tree:
        """`masks`, and the entries on a bound that `direction` does not take inward."""

        def is_blocked(lower: Tensor, upper: Tensor, mask: Tensor, x: Tensor, v: Tensor) -> Tensor:
            return mask | ((x <= lower) & (v <= 0)) | ((x >= upper) & (v >= 0))

        return self.map(is_blocked, masks, point, direction)

    def projected_gradient(self, point: Tree, gradient: Tree) -> Tree:
        """The gradient, with 0 in each entry on a bound beyond which the cost would fall."""

        def projected(lower: Tensor, upper: Tensor, g: Tensor, x: Tensor) -> Tensor:
            return torch.where(((x <= lower) & (g > 0)) | ((x >= upper) & (g < 0)), 0, g)

        return self.map(projected, gradient, point)

    def clipped_step(self, point: Tree, step: Tree) -> Tree:
        return self.map(lambda lower, upper, v, x: v.clamp(lower - x, upper - x), step, point)

    def breakpoints(self, point: Tree, direction: Tree, step: Tree) -> Tensor:
        """For each bounded entry, the t at which point + step + t·direction meets a bound."""
        found: list[Tensor] = []

        def reach(lower: Tensor, upper: Tensor, v: Tensor, x: Tensor, s: Tensor) -> Tensor:
            found.append(((upper.where(v > 0, lower) - x - s) / v).where(v != 0, math.inf))
            return v

        self.map(reach, direction, point, step)
        return to_vector(found)

    # For starts and probes.

    def random_inside(self, normal: Tree) -> Tree:
        """From a standard normal point: uniform between two bounds, and half normal beside one."""

        def inside(lower: Tensor, upper: Tensor, z: Tensor) -> Tensor:
            between = torch.lerp(lower, upper, torch.special.ndtr(z))
            beside = (lower + z.abs()).where(lower.isfinite(), upper - z.abs())
            # Bounds that are far off, as ±1e9 is, say nothing of where the solution lies.
            is_wide = (lower < -10) & (upper > 10)
            return z.where(is_wide, between.where(upper - lower <= 20, beside)).clamp(lower, upper)

        return self.map(inside, normal)

    def away_from_bounds(self, point: Tree, distance: float | Tensor) -> Tree:
        """`point`, moved at least `distance` inside, or a quarter of the width of a narrow box."""

        def inside(lower: Tensor, upper: Tensor, x: Tensor) -> Tensor:
            margin = ((upper - lower) / 4).clamp(max=distance)
            return x.clamp(lower + margin, upper - margin)

        return self.map(inside, point)

    def with_room(self, point: Tree, step: Tree) -> Tree:
        """The nearest point from which `step` can be taken both ways."""
        return self.map(lambda low, high, x, v: x.clamp(low + v.abs(), high - v.abs()), point, step)

    def just_inside(self, point: Tree) -> Tree:
        """`point`, moved just off the bounds, so that a root there has a finite derivative."""

        def inside(lower: Tensor, upper: Tensor, x: Tensor) -> Tensor:
            limits = torch.finfo(x.dtype)
            gap = (limits.eps * x.abs()).clamp(min=limits.tiny**0.5)
            return (x + gap * (x <= lower) - gap * (x >= upper)).clamp(lower, upper)

        return self.map(inside, point)

    def shortened(self, point: Tree, vector: Tree) -> Tree:
        """`vector`, cut so that differences along it meet no bound within a tenth of x's size."""
        size = max(1.0, *(x.abs().max().item() for x in leaves(point)))

        def short(lower: Tensor, upper: Tensor, v: Tensor, x: Tensor) -> Tensor:
            longest = torch.minimum(x - lower, upper - x) * (10 / size)
            return v.clamp(-longest, longest)

        return self.map(short, vector, point)


def bounds_of(
    M: Manifold, bounds: object, dtype: torch.dtype, device: Device
) -> tuple[tuple[Tensor, ...], tuple[Tensor, ...]]:
    """A user's `bounds=` as the `lower` and `upper` of `Box`. Their shapes depend only on `M`."""
    if hasattr(bounds, "lb") and hasattr(bounds, "ub"):  # SciPy's Bounds
        bounds = bounds.lb, bounds.ub
    if not isinstance(bounds, (tuple, list)) or len(bounds) != 2:
        found = (
            f"has {len(bounds)} entries" if isinstance(bounds, (tuple, list)) else f"is {bounds}"
        )
        raise TypeError(
            f"bounds must be a pair (lower, upper), each a number, None or in the form of x, but "
            f"{found}. For a list with a pair for each entry, pass tuple(zip(*pairs))."
        )
    if not any(type(factor) is Euclidean for factor in leaves(factors_of(M))):
        raise ValueError(
            f"bounds= bounds the entries of mo.Euclidean, and {M} has none. For other limits, use "
            "mo.augmented_lagrangian with inequality=."
        )
    lower, upper = (
        tuple(end.to(device) for end in _ends(M, bounds[side], side, dtype)) for side in (0, 1)
    )
    for low, high in zip(lower, upper, strict=True):
        if not (is_valid := (low <= high) & (low < math.inf) & (high > -math.inf)).all():
            index = tuple((~is_valid).nonzero()[0].tolist())
            raise ValueError(
                f"No number lies within the bounds at index {index}, where lower is "
                f"{low[index]:g} and upper is {high[index]:g}. Pass bounds=(lower, upper), with "
                "None or inf for a side that is open."
            )
    return lower, upper


def _ends(M: Manifold, given: object, side: int, dtype: torch.dtype) -> list[Tensor]:
    """The lower bounds for side 0, and the upper for side 1."""
    infinite, found = (-math.inf, math.inf)[side], []
    is_one_number = _is_number(given)

    def of_factor(factor: Manifold, counts: tuple[int, ...], value: object, name: str) -> None:
        value = map_leaves(lambda end: infinite if end is None else end, value)
        end = as_tensor(value)
        if type(factor) is not Euclidean:
            parts = map(as_tensor, leaves(value))
            if not (is_one_number or all(x is not None and (x == infinite).all() for x in parts)):
                raise ValueError(
                    f"{name} bounds {factor}, but only the entries of mo.Euclidean can have "
                    "bounds. Pass None for that factor."
                )
            return
        shape = counts + factor.shape
        if end is None or end.is_complex() or end.dtype == torch.bool:
            raise TypeError(f"{name} must be a number, None or a real tensor of shape {shape}.")
        if end.requires_grad and torch.is_grad_enabled():
            raise ValueError(f"{name} requires grad, but bounds get no derivative. Detach it.")
        try:
            end = end.detach().expand(shape)
        except RuntimeError:
            raise ValueError(
                f"{name} has shape {tuple(end.shape)}, which does not broadcast to the shape of "
                f"x, {shape}."
            ) from None
        found.append(end.to(dtype, copy=True, memory_format=torch.contiguous_format))

    for_each_factor(of_factor, M, given, f"bounds[{side}]", lambda _, __, x, ___: _is_number(x))
    return found


def _is_number(value: object) -> bool:
    tensor = None if isinstance(value, (list, tuple, Mapping)) else as_tensor(value)
    return tensor is not None and tensor.ndim == 0
