"""`GeneralizedStiefel` and `GeneralizedGrassmann`: matrices with XᵀBX = I, in the metric tr(UᵀBV).

With B = LLᵀ, the map X ↦ LᵀX takes them to the ordinary `Stiefel` and `Grassmann` manifolds.
A sparse B stays sparse, and so do its factors.
"""

import math
from typing import Any

import torch
from torch import Tensor

from ..helpers.diagnostics import SlowPathWarning, warn_user
from ..helpers.sparse import CannotFactorise, Cholesky, SparseProduct, as_coo, is_sparse, merged
from .grassmann import Grassmann
from .matrices import cholesky, identity_like, in_one_dtype, symmetric_part
from .orthonormal import polar_factor
from .stiefel import OrthonormalColumns, Stiefel
from .tensors import TensorManifold, real_matrix

_ALWAYS_DENSE, _MAX_DENSE = 64, 10_000  # rows of a sparse B
_ASYMMETRY = 1e-5  # as a share of the largest entry
_SINGULAR_PIVOT = 1e-14  # near roundoff, since a dense B is refused no sooner


class _Generalized(TensorManifold):
    has_finite_diameter = True
    _has_units = False
    _rank = 2
    _B: Any  # these four are tensors, or for a sparse B each is a `SparseProduct`
    _root: Any
    _inverse: Any
    _inverse_root: Any

    def __init__(self, plain: OrthonormalColumns, B: object) -> None:
        n, p = plain.shape[-2:]
        self._plain = plain
        if not (is_sparse(B) and n > _ALWAYS_DENSE and self._take_sparse(as_coo(B), n)):
            self._take_dense(real_matrix(self, "B", B), n)
        stack = f", k={plain.shape[0]}" * (len(plain.shape) == 3)
        super().__init__(plain.shape, plain.dim, f"{n}, {p}, <{n}×{n} matrix>{stack}")
        self._data_key = object()

    def _take_dense(self, matrix: Tensor, n: int) -> None:
        _require_shape(matrix, n)
        self._B = symmetric_part(matrix)
        low, failure = torch.linalg.cholesky_ex(self._B)
        if failure or (matrix - self._B).abs().max() > _ASYMMETRY * matrix.abs().max():
            raise ValueError("B must be symmetric and positive definite.")
        self._root, self._inverse = low.mT.contiguous(), torch.cholesky_inverse(low).contiguous()
        self._inverse_root = torch.linalg.inv(self._root).contiguous()

    def _take_sparse(self, matrix: Tensor, n: int) -> bool:
        """Factorise a sparse B. With WᵀW = B⁻¹, its root is WB. False if B must be made dense."""
        _require_shape(matrix, n)
        if matrix.is_complex():
            raise TypeError(f"B of {type(self).__name__} must be a real matrix, with two axes.")
        matrix = matrix.to("cpu", torch.float64)
        B = ((matrix + matrix.t()) / 2).coalesce()
        errors = (matrix - B).coalesce().values().abs()
        if len(errors) and errors.max() > _ASYMMETRY * matrix.values().abs().max():
            raise ValueError("B must be symmetric. Pass the mean of it and its transpose.")
        try:
            W = SparseProduct(merged(Cholesky.inverse_root(B, "B", _SINGULAR_PIVOT)))
        except CannotFactorise as why:
            if n > _MAX_DENSE:
                raise ValueError(f"{why} It is too large to be made dense.") from None
            warn_user(f"{why} Meanwhile, it is made dense.", SlowPathWarning)
            return False
        self._B = SparseProduct([B])
        self._root, self._inverse_root = W.after(self._B), W.transposed()
        self._inverse = self._inverse_root.after(W)
        return True

    @property
    def typical_dist(self) -> float:
        return self._plain.typical_dist

    def _along_point(self, overlap: Tensor) -> Tensor:
        """The part of XᵀBV that a tangent vector V lacks."""
        return overlap

    def _terms(self, point: Tensor, u: Tensor, v: Tensor) -> Tensor:
        return u * (self._B.to(v) @ v)

    def projection(self, point: Tensor, vector: Tensor) -> Tensor:
        return vector - point @ self._along_point((self._B.to(point) @ point).mT @ vector)

    def euclidean_to_riemannian_gradient(self, point: Tensor, euclidean_gradient: Tensor) -> Tensor:
        return self.projection(point, self._inverse.to(point) @ euclidean_gradient)

    def euclidean_to_riemannian_hessian(
        self,
        point: Tensor,
        euclidean_gradient: Tensor,
        euclidean_hessian: Tensor,
        tangent_vector: Tensor,
    ) -> Tensor:
        curvature = tangent_vector @ self._along_point(point.mT @ euclidean_gradient)
        return self.projection(point, self._inverse.to(point) @ euclidean_hessian - curvature)

    def retraction(self, point: Tensor, tangent_vector: Tensor) -> Tensor:
        if isinstance(self._B, SparseProduct):
            return self._polar_factor(point + tangent_vector)
        return self._mapped("retraction", point, tangent_vector)

    def _polar_factor(self, matrix: Tensor) -> Tensor:
        """The polar factor in B's metric, by shifted CholeskyQR3 (Fukaya et al., 2020)."""
        B, identity = self._B.to(matrix), identity_like(matrix)
        roundoff = 4 * math.sqrt(matrix.shape[-2]) * torch.finfo(matrix.dtype).eps
        q, r = matrix, identity
        for shift in (roundoff, 0, 0):
            gram = q.mT @ (B @ q)
            low = cholesky(gram + shift * (gram * identity).sum((-2, -1), keepdim=True) * identity)
            q, r = torch.linalg.solve_triangular(low.mT, q, upper=True, left=False), low.mT @ r
        return q @ polar_factor(r)

    def inverse_retraction(self, point_a: Tensor, point_b: Tensor) -> Tensor:
        return self._mapped("inverse_retraction", point_a, point_b)

    def exp(self, point: Tensor, tangent_vector: Tensor) -> Tensor:
        return self._mapped("exp", point, tangent_vector)

    def log(self, point_a: Tensor, point_b: Tensor) -> Tensor:
        return self._mapped("log", *in_one_dtype(point_a, point_b))

    def squared_dist(self, point_a: Tensor, point_b: Tensor) -> Tensor:
        return self._plain.squared_dist(*map(self._whitened, in_one_dtype(point_a, point_b)))

    def project_point(self, point: Tensor) -> Tensor:
        return self._mapped("project_point", point)

    def _mapped(self, method: str, *tensors: Tensor) -> Tensor:
        result = getattr(self._plain, method)(*map(self._whitened, tensors))
        return self._inverse_root.to(result) @ result

    def _whitened(self, tensor: Tensor) -> Tensor:
        return self._root.to(tensor) @ tensor

    def _violation(self, point: Tensor) -> Tensor:
        if isinstance(self._B, SparseProduct):
            return point.mT @ (self._B.to(point) @ point) - identity_like(point)
        return self._plain._violation(self._whitened(point))

    def point_invariants(self, point: Tensor) -> Tensor:
        return self._plain.point_invariants(self._whitened(point))

    def _in_closed_basis(self, point: Tensor, vector: Tensor) -> Tensor:
        return self._plain._in_closed_basis(self._whitened(point), self._whitened(vector))

    def _from_closed_basis(self, point: Tensor, coordinates: Tensor) -> Tensor:
        vector = self._plain._from_closed_basis(self._whitened(point), coordinates)
        return self._inverse_root.to(vector) @ vector


def _require_shape(matrix: Tensor, n: int) -> None:
    if matrix.shape != (n, n):
        raise ValueError(f"B must have shape {(n, n)}, but has {tuple(matrix.shape)}.")


class GeneralizedStiefel(_Generalized):
    """n×p matrices with XᵀBX = I, for a positive definite B; for k > 1, stacks of k of them."""

    def __init__(self, n: int, p: int, B: object, *, k: int = 1) -> None:
        super().__init__(Stiefel(n, p, k=k, retraction="polar"), B)

    def _along_point(self, overlap: Tensor) -> Tensor:
        return symmetric_part(overlap)


class GeneralizedGrassmann(_Generalized):
    """The spans of n×p matrices with XᵀBX = I. A cost must not depend on the choice of basis."""

    def __init__(self, n: int, p: int, B: object, *, k: int = 1) -> None:
        super().__init__(Grassmann(n, p, k=k), B)
