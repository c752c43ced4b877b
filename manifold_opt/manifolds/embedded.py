"""`EmbeddedManifold`, the base of sets of tensors that have the metric of the space around them.

A subclass, ours or a user's, gives two projections. This derives the rest of the geometry.
"""

from abc import abstractmethod

import torch
from torch import Tensor

from .matrices import real_product
from .subclasses import is_built_in, require_declared_if_complex
from .tensors import TensorManifold


class EmbeddedManifold(TensorManifold):
    """A smooth set of tensors of one shape, with the Euclidean metric.

    A subclass calls `super().__init__(shape, dim)`, and gives `projection` and `project_point`.
    The retraction, the transport and the Hessian's curvature term follow from those. For complex
    tensors, also set `has_complex_points = True`.
    """

    has_euclidean_metric = True

    @abstractmethod
    def project_point(self, point: Tensor) -> Tensor:
        """The nearest point of the manifold. Any smooth map onto it that fixes its points does."""

    def weingarten(self, point: Tensor, tangent_vector: Tensor, normal_vector: Tensor) -> Tensor:
        """How the tangent projection of a normal vector changes along `tangent_vector`."""
        # ⟨n, DP[u]v⟩ is symmetric in u and v, so one gradient gives the change along v.
        x, v, normal = torch.broadcast_tensors(point, tangent_vector, normal_vector)
        with torch.enable_grad():
            x = x.detach().clone().requires_grad_()
            height = real_product(normal.detach(), self.projection(x, v.detach())).sum()
            if not height.requires_grad:  # the manifold is flat
                return torch.zeros_like(v)
            return self.projection(point, torch.autograd.grad(height, x)[0])

    def euclidean_to_riemannian_gradient(self, point: Tensor, euclidean_gradient: Tensor) -> Tensor:
        return self.projection(point, euclidean_gradient)

    def euclidean_to_riemannian_hessian(
        self,
        point: Tensor,
        euclidean_gradient: Tensor,
        euclidean_hessian: Tensor,
        tangent_vector: Tensor,
    ) -> Tensor:
        # The projected Euclidean Hessian misses how the tangent space turns.
        normal = euclidean_gradient - self.projection(point, euclidean_gradient)
        curvature = self.weingarten(point, tangent_vector, normal)
        return self.projection(point, euclidean_hessian) + curvature

    def retraction(self, point: Tensor, tangent_vector: Tensor) -> Tensor:
        return self.project_point(point + tangent_vector)

    def _second_order_step(self, point: Tensor, tangent_vector: Tensor) -> Tensor:
        moved = self.project_point(point + tangent_vector)
        if is_built_in(type(self)):
            return moved
        # A map that does not find the nearest point also accelerates along the manifold.
        excess = self.projection(point, moved - point) - tangent_vector
        return self.project_point(point + tangent_vector - excess)

    def _violation(self, point: Tensor) -> Tensor:
        # Factorisations raise on NaN, and Cholesky's on a low rank too.
        stand_in = point.new_ones(self.shape[-2:])
        if stand_in.ndim == 2:
            m, n = stand_in.shape
            unit = torch.eye(m, n, dtype=point.dtype.to_real(), device=point.device)
            stand_in = unit + stand_in / max(m, n)
        is_finite = point.isfinite().all(dim=self._axes, keepdim=True)
        projected = self.project_point(torch.where(is_finite, point, stand_in))
        require_declared_if_complex(self, projected, "The result of project_point")
        return (point - projected) / point.abs().clamp(min=1)
