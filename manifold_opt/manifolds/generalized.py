"""`GeneralizedStiefel` and `GeneralizedGrassmann`: matrices with XᵀBX = I, in the metric tr(UᵀBV).

With B = LLᵀ, the map X ↦ LᵀX takes them to the ordinary `Stiefel` and `Grassmann` manifolds.
"""

import torch
from torch import Tensor

from .grassmann import Grassmann
from .matrices import alike, symmetric_part
from .stiefel import OrthonormalColumns, Stiefel
from .tensors import TensorManifold, real_matrix


class _Generalized(TensorManifold):
    has_finite_diameter = True
    _has_units = False
    _rank = 2

    def __init__(self, plain: OrthonormalColumns, B: object) -> None:
        n, p = plain.shape[-2:]
        matrix = real_matrix(self, "B", B)
        if matrix.shape != (n, n):
            raise ValueError(f"B must have shape {(n, n)}, but has {tuple(matrix.shape)}.")
        self._B, self._plain = symmetric_part(matrix), plain
        low, failure = torch.linalg.cholesky_ex(self._B)
        if failure or (matrix - self._B).abs().max() > 1e-5 * matrix.abs().max():
            raise ValueError("B must be symmetric and positive definite.")
        self._root, self._inverse = low.mT.contiguous(), torch.cholesky_inverse(low).contiguous()
        self._inverse_root = torch.linalg.inv(self._root).contiguous()
        stack = f", k={plain.shape[0]}" * (len(plain.shape) == 3)
        super().__init__(plain.shape, plain.dim, f"{n}, {p}, <{n}×{n} matrix>{stack}")
        self._data_key = object()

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
        return self._mapped("retraction", point, tangent_vector)

    def inverse_retraction(self, point_a: Tensor, point_b: Tensor) -> Tensor:
        return self._mapped("inverse_retraction", point_a, point_b)

    def exp(self, point: Tensor, tangent_vector: Tensor) -> Tensor:
        return self._mapped("exp", point, tangent_vector)

    def project_point(self, point: Tensor) -> Tensor:
        return self._mapped("project_point", point)

    def _mapped(self, method: str, *tensors: Tensor) -> Tensor:
        result = getattr(self._plain, method)(*map(self._whitened, tensors))
        return self._inverse_root.to(result) @ result

    def _whitened(self, tensor: Tensor) -> Tensor:
        return self._root.to(tensor) @ tensor

    def _violation(self, point: Tensor) -> Tensor:
        return self._plain._violation(self._whitened(point))

    def point_invariants(self, point: Tensor) -> Tensor:
        return self._plain.point_invariants(self._whitened(point))

    def _in_closed_basis(self, point: Tensor, vector: Tensor) -> Tensor:
        return self._plain._in_closed_basis(self._whitened(point), self._whitened(vector))

    def _from_closed_basis(self, point: Tensor, coordinates: Tensor) -> Tensor:
        vector = self._plain._from_closed_basis(self._whitened(point), coordinates)
        return self._inverse_root.to(vector) @ vector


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

    def log(self, point_a: Tensor, point_b: Tensor) -> Tensor:
        return self._mapped("log", *alike(point_a, point_b))

    def squared_dist(self, point_a: Tensor, point_b: Tensor) -> Tensor:
        return self._plain.squared_dist(*map(self._whitened, alike(point_a, point_b)))
