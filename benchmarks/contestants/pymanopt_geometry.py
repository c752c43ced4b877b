"""pymanopt's manifolds, each as a user who has profiled it would set it up."""

import math
from typing import Any

import numpy as np
from pymanopt import manifolds
from pymanopt.manifolds import (
    Euclidean,
    Grassmann,
    Oblique,
    Sphere,
    Stiefel,
    SymmetricPositiveDefinite,
)
from pymanopt.manifolds.fixed_rank import _FixedRankTangentVector as FixedRankTangent
from pymanopt.manifolds.product import _ProductTangentVector as ProductTangent

__all__ = [
    "Euclidean",
    "FixedRankEmbedded",
    "FixedRankTangent",
    "Grassmann",
    "Oblique",
    "ProductTangent",
    "SpecialEuclideanGroup",
    "SpecialOrthogonalGroup",
    "Sphere",
    "Stiefel",
    "SymmetricPositiveDefinite",
]


class SpecialOrthogonalGroup(manifolds.SpecialOrthogonalGroup):
    def retraction(self, point: np.ndarray, tangent_vector: np.ndarray) -> np.ndarray:
        # The same as pymanopt's, which loops over the copies in Python.
        q, r = np.linalg.qr(point + point @ tangent_vector)
        return q * np.sign(np.diagonal(r, 0, -2, -1))[..., None, :]


def SpecialEuclideanGroup(n: int, k: int) -> manifolds.Product:
    return manifolds.Product([SpecialOrthogonalGroup(n, k=k), Euclidean(k, n)])


class FixedRankEmbedded(manifolds.FixedRankEmbedded):
    @property
    def typical_dist(self) -> float:
        return math.sqrt(self.dim)

    def to_tangent_space(self, point: Any, vector: Any) -> Any:
        # pymanopt's forms the m×m matrix uuᵀ, on every step of CG.
        (u, _, vt), (Up, M, Vp) = point, vector
        return FixedRankTangent(Up - u @ (u.T @ Up), M, Vp - vt.T @ (vt @ Vp))
