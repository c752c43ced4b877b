"""From what a user passes as x0 to the point that a solve starts from."""

import contextlib
import dataclasses
from typing import Any

import numpy
import torch

from ...helpers.conversion import as_tensor
from ...helpers.precision import PRECISION
from ...helpers.trees import Tree, leaves, map_leaves
from ...manifolds import Manifold
from ...manifolds.real_view import RealView, split
from ..batches.axes import batch_size
from ..options import Options


def starting_point(
    manifold: Manifold,
    x0: Tree | None,
    options: Options,
    like: torch.Tensor | None = None,
    counts: tuple[int, ...] = (),
) -> Tree:
    """`x0` as contiguous tensors of one dtype and device, or else a random point.

    What has no float dtype of its own, as integers and lists, follows the other parts, or `like`.
    """
    manifold = manifold.complex if isinstance(manifold, RealView) else manifold
    if manifold._is_complex and options.dtype is not None:
        options = dataclasses.replace(options, dtype=options.dtype.to_real())
    if x0 is None:
        x0 = random_start(manifold, options, counts)
    start = map_leaves(_plain, manifold._conform(x0, "x0", counts))
    if not isinstance(x0, torch.Tensor) or not x0.is_floating_point():
        start = _with_common_type(start, x0, options, like)
    if manifold._is_complex:
        start = map_leaves(_plain, split(start))
    first, *others = leaves(start)
    if first.dtype not in PRECISION:
        raise TypeError(
            f"x0 must be float64 or float32, but is {first.dtype}. Convert it, as with .double()."
        )
    for other in others:
        if other.dtype != first.dtype or other.device != first.device:
            raise TypeError(
                f"The parts of x0 must share a dtype and a device, but one is {first.dtype} on "
                f"{first.device} and another {other.dtype} on {other.device}. "
                "Convert them with .to()."
            )
    wrong_device = (
        options.device is not None and torch.device(options.device).type != first.device.type
    )
    if options.dtype not in (None, first.dtype) or wrong_device:
        raise ValueError(
            f"x0 is {first.dtype} on {first.device}, and the solve follows x0. dtype= and device= "
            "are for a random start: leave them out, and convert x0 with .to()."
        )
    return start


def require_on_manifold(
    manifold: Manifold, start: Tree, name: str = "x0", *, is_off: bool = False
) -> None:
    """`is_off` says that the program's own test has found it so."""
    if not all(leaf.isfinite().all() for leaf in leaves(start)):
        raise ValueError(f"{name} has entries that are NaN or infinite. Pass a finite start.")
    if is_off or not manifold.contains(start):
        raise ValueError(
            f"{name} is not on {manifold}. Pass M.project_point(x0), the nearest point that is, "
            "or leave x0 out for a random start."
        )


def finite_instances(points: Tree) -> torch.Tensor:
    parts = [leaf.reshape(len(leaf), -1).isfinite().all(1) for leaf in leaves(points)]
    return torch.stack(parts).all(0)


def is_numpy(x0: Tree | None) -> bool:
    return not isinstance(x0, torch.Tensor) and isinstance(
        next(iter(leaves(x0)), None), numpy.ndarray
    )


def random_start(manifold: Manifold, options: Options, counts: tuple[int, ...]) -> Tree:
    dtype = options.dtype or torch.float64
    dtype = dtype.to_real() if manifold._is_complex else dtype
    if dtype not in PRECISION:
        raise TypeError(f"dtype must be torch.float64 or torch.float32, but is {dtype}.")
    if counts:
        return manifold._random_points(counts, options.generator, dtype, options.device)
    return manifold.random_point(generator=options.generator, dtype=dtype, device=options.device)


def starting_points(
    manifold: Manifold,
    x0: Tree | None,
    options: Options,
    like: torch.Tensor | None,
    sizes: dict[int, str],
) -> Tree:
    """One for each instance. `sizes` are those of the batch, as `args` have it."""
    if x0 is not None:
        if (size := leading_axis(manifold, x0)) is None:
            shared, size = starting_point(manifold, x0, options, like), batch_size(sizes)
            return map_leaves(lambda leaf: leaf.expand(size, *leaf.shape).contiguous(), shared)
        sizes = sizes | {size: "x0"}
    return starting_point(manifold, x0, options, like, (batch_size(sizes),))


def leading_axis(manifold: Manifold, x0: Tree) -> int | None:
    with contextlib.suppress(TypeError, ValueError):
        manifold._conform(x0, "x0")
        return None
    M = manifold.complex if isinstance(manifold, RealView) else manifold
    first = as_tensor(x0 if isinstance(M._example, torch.Tensor) else next(iter(leaves(x0)), None))
    return len(first) if first is not None and first.ndim else None


def _with_common_type(start: Tree, x0: Tree, options: Options, like: torch.Tensor | None) -> Tree:
    given = [leaf for leaf in leaves(x0) if isinstance(leaf, torch.Tensor)]
    floats = [x.dtype.to_real() for x in given if x.is_floating_point() or x.is_complex()]
    fallback = like.dtype if like is not None else options.dtype or torch.float64
    dtype = next(iter(floats), fallback)
    device = given[0].device if given else like.device if like is not None else options.device

    def converted(part: torch.Tensor, original: Any) -> torch.Tensor:
        has_own = hasattr(original, "dtype") and (part.is_floating_point() or part.is_complex())
        part = part if has_own else part.to(dtype.to_complex() if part.is_complex() else dtype)
        return part if isinstance(original, torch.Tensor) else part.to(device)

    return map_leaves(converted, start, x0)


def _plain(tensor: torch.Tensor) -> torch.Tensor:
    if tensor.requires_grad or not tensor.is_contiguous() or tensor.is_neg():
        return tensor.detach().resolve_neg().contiguous()
    return tensor
