"""`hessian_spectrum`: the least eigenvalues of the Riemannian Hessian, and their vectors.

A cost and a point go in. A small Hessian is written out in coordinates, for LAPACK. A large one is
only multiplied by, in the compiled runs of eigenpairs.py.
"""

import contextlib
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..driver.call import is_numpy
from ..driver.solve import isolated, with_inference_tensors
from ..helpers.diagnostics import warn_user
from ..helpers.matmul_precision import in_full_precision
from ..helpers.stacks import repeated
from ..helpers.trees import Tree, add_scaled, leaves, map_leaves, to_numpy
from ..manifolds import Manifold
from ..manifolds.foreign import as_manifold
from ..manifolds.real_view import joined, real_view
from ..method.settings import copies, count
from ..problem.functions import Function, Functions
from .eigenpairs import Eigenpairs, least_eigenpairs
from .hessian import HessianOperator
from .points import checked_point

_FEW_ENTRIES = 200  # of a tangent vector. So many eager products take less time than compiling
_QUICK_DENSE_ENTRIES, _MAX_DENSE_DIM = 3000, 10_000
_MAX_STEPS = 50_000  # of a run, beside two for each dimension


class Spectrum(NamedTuple):
    values: Tensor
    vectors: Tree


@isolated
@in_full_precision
@with_inference_tensors
def hessian_spectrum(
    M: Manifold,
    cost: Function,
    grad: Function | None,
    x: Tree,
    *,
    k: int | None = None,
    args: Sequence[Any] = (),
) -> Spectrum:
    """The `k` least eigenvalues of the Riemannian Hessian of `cost(x, *args)`, and their vectors.

    It gives a pair `(values, vectors)`. The values ascend, and each appears as often as it is
    repeated. The vectors are tangent at `x`, orthonormal in the metric of `M`, and stacked along a
    leading axis. Without `k` it gives all `M.dim` of them. `grad` is the Euclidean gradient, or
    None for autodiff.

    If the pairs have not converged, it gives a `RuntimeWarning`.
    """
    M, functions = as_manifold(M), Functions(cost, grad)
    k = _how_many(M, k)
    with torch.inference_mode(False), contextlib.ExitStack() as stack:
        point = checked_point(M, x)
        zero = real_view(M).zero_vector(point)
        entries = sum(leaf.numel() for leaf in leaves(zero))

        def hessian(rows: int) -> HessianOperator:
            backend = "eager" if entries <= _FEW_ENTRIES else "auto"
            choices: dict[str, Any] = {"backend": backend, "takes_numpy": is_numpy(x)}
            return HessianOperator(M, functions, point, args, rows=rows, stack=stack, **choices)

        if k:
            values, vectors = _least(hessian, real_view(M), point, k, entries)
        else:
            values, vectors = leaves(point)[0].new_zeros(0), repeated(zero, 0)
    found = Spectrum(values, joined(vectors))
    return to_numpy(found) if is_numpy(x) else found


def _how_many(M: Manifold, k: int | None) -> int:
    if k is None and M.dim > _MAX_DENSE_DIM:
        raise ValueError(
            f"A whole spectrum takes up to {_MAX_DENSE_DIM:,} dimensions, but {M} has {M.dim:,}. "
            "For the least few eigenvalues, pass k=."
        )
    if k is None:
        return M.dim
    if count("k", k) > M.dim:
        raise ValueError(
            f"k is {k}, but the Hessian on {M} has only {M.dim} eigenvalues. For all, leave k out."
        )
    return copies("k", k, M, 12, "Ask for fewer eigenvalues.")


def _least(
    make_hessian: Callable[[int], HessianOperator], M: Manifold, x: Tree, k: int, entries: int
) -> Spectrum:
    # A basis may cost the square of the entries, however small the dimension is.
    is_dense = entries <= _FEW_ENTRIES or (8 * k > M.dim and 100 * k > entries)
    if is_dense and M.dim <= _MAX_DENSE_DIM and (basis := _basis(M, x)) is not None:
        found = _dense(hessian := make_hessian(1), basis, k)
    else:
        is_small = entries <= _QUICK_DENSE_ENTRIES
        hessian = make_hessian(k)
        found = least_eigenpairs(hessian, 2 * M.dim + (1000 if is_small else _MAX_STEPS))
        if not found.has_converged and is_small and (basis := _basis(M, x)) is not None:
            found = _dense(hessian, basis, k)
    if not found.has_converged:
        warn_user(
            "hessian_spectrum has not converged: the residual ‖Hv − λv‖ is up to "
            f"{found.residual / hessian.gain:.3g}, and lower eigenvalues may be missing. If the "
            "least lie too close together beside the largest, scale the variables alike, and use "
            "float64. If not, see whether mo.check_hessian finds the Hessian symmetric.",
            RuntimeWarning,
        )
    values = hessian.like.new_tensor([value / hessian.gain for value in found.values])
    return Spectrum(values, found.vectors)


def _basis(M: Manifold, x: Tree) -> Tree | None:
    """An orthonormal basis as a stack, or None if the manifold's methods do not take stacks."""
    like = leaves(x)[0]
    try:
        basis = M.from_coordinates(x, torch.eye(M.dim, dtype=like.dtype, device=like.device))
    except (RuntimeError, ValueError, IndexError):
        return None
    weights = torch.arange(1, M.dim + 1).to(like).cos()
    mixed = _combined(weights / weights.norm(), basis)
    normal = add_scaled(mixed, -1, M.to_tangent_space(x, mixed))
    error = (M.norm(x, mixed) - 1).abs() + M.norm(x, normal)
    return basis if error <= torch.finfo(like.dtype).eps ** 0.5 else None


def _combined(weights: Tensor, stack: Tree) -> Tree:
    return map_leaves(lambda leaf: torch.tensordot(weights, leaf, 1), stack)


def _dense(hessian: HessianOperator, basis: Tree, k: int) -> Eigenpairs:
    M = hessian.manifold
    images = [hessian.times(map_leaves(operator.itemgetter(i), basis)) for i in range(M.dim)]
    stack = map_leaves(lambda *rows: torch.stack(rows), *images)
    matrix = M.to_coordinates(hessian.point, stack).double()
    values, weights = torch.linalg.eigh((matrix + matrix.T) / 2)
    weights = weights.T[:k]
    residual = (weights @ matrix - values[:k, None] * weights).norm(dim=1).max().item()
    is_accurate = hessian.is_accurate(residual, values.abs().max().item())
    vectors = _combined(weights.to(hessian.like), basis)
    return Eigenpairs(values[:k].tolist(), vectors, residual, is_accurate)
