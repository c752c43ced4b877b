"""For each manifold, a point's distance from it and the gradient's norm, without the library."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

# Each takes the point's tensors and then the cost's derivatives by them. It gives what is zero on
# the manifold, and the Riemannian gradient in orthonormal coordinates, each in one or more parts.
Parts = tuple[Sequence[Tensor], Sequence[Tensor]]


def _unconstrained(x: Tensor, gradient: Tensor) -> Parts:
    return [x.new_zeros(())], [gradient]


def _unit_columns(x: Tensor, gradient: Tensor) -> Parts:
    return [x.norm(dim=0) - 1], [gradient - x * (x * gradient).sum(0)]


def _orthonormal_columns(x: Tensor, gradient: Tensor) -> Parts:
    inner = x.mT @ gradient
    return [_gram_error(x)], [gradient - x @ (inner + inner.mT) / 2]


def _rotations(x: Tensor, gradient: Tensor) -> Parts:
    errors, parts = _orthonormal_columns(x, gradient)
    return [*errors, x.det() - 1], parts


def _motions(R: Tensor, t: Tensor, dR: Tensor, dt: Tensor) -> Parts:
    errors, parts = _rotations(R, dR)
    return errors, [*parts, dt]


def _positive_definite(x: Tensor, gradient: Tensor) -> Parts:
    low, failed = torch.linalg.cholesky_ex(x)
    return [x - x.T, failed.to(x)], [low.T @ (gradient + gradient.T) @ low / 2]


def _fixed_rank(u: Tensor, s: Tensor, vt: Tensor, du: Tensor, ds: Tensor, dvt: Tensor) -> Parts:
    # For a cost of u·s·vt with the gradient G, these are GV and UᵀG.
    left, right = du / s, dvt / s[:, None]
    return [_gram_error(u), _gram_error(vt.T)], [left, right - right @ vt.T @ vt]


def _gram_error(x: Tensor) -> Tensor:
    return x.mT @ x - torch.eye(x.shape[-1]).to(x)


_CONSTRAINTS: dict[str, Callable[..., Parts]] = {
    "Euclidean": _unconstrained,
    "Sphere": _unit_columns,
    "Oblique": _unit_columns,
    "Stiefel": _orthonormal_columns,
    "Grassmann": _orthonormal_columns,  # XᵀG is symmetric if the basis does not matter.
    "SpecialOrthogonalGroup": _rotations,
    "SpecialEuclideanGroup": _motions,
    "SymmetricPositiveDefinite": _positive_definite,
    "FixedRankEmbedded": _fixed_rank,
}


def violation_and_gradient_norm(
    manifold: str, point: Sequence[Tensor], gradient: Sequence[Tensor]
) -> tuple[float, float]:
    errors, parts = (
        torch.cat([part.flatten() for part in group])
        for group in _CONSTRAINTS[manifold](*point, *gradient)
    )
    return errors.abs().max().item(), parts.norm().item()
