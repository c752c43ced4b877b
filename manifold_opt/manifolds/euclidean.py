"""Flat space."""

import math

import torch
from torch import Tensor

from .embedded import EmbeddedManifold, positive_sizes


class Euclidean(EmbeddedManifold):
    """All real tensors of one shape: `Euclidean(3)` holds vectors, `Euclidean(3, 2)` matrices."""

    def __init__(self, *shape: int) -> None:
        shape = positive_sizes(self, *shape)
        super().__init__(shape, math.prod(shape), ", ".join(map(str, shape)))

    def projection(self, point: Tensor, vector: Tensor) -> Tensor:
        return vector

    def project_point(self, point: Tensor) -> Tensor:
        return point

    def weingarten(self, point: Tensor, tangent_vector: Tensor, normal_vector: Tensor) -> Tensor:
        return torch.zeros_like(tangent_vector)

    def exp(self, point: Tensor, tangent_vector: Tensor) -> Tensor:
        return point + tangent_vector

    def log(self, point_a: Tensor, point_b: Tensor) -> Tensor:
        return point_b - point_a

    def squared_dist(self, point_a: Tensor, point_b: Tensor) -> Tensor:
        return self._total((point_b - point_a) ** 2)

    def _squared_components(self, point: Tensor, tangent_vector: Tensor) -> Tensor:
        return tangent_vector**2

    def _violation(self, point: Tensor) -> Tensor:
        return point - point  # NaN for an entry that is not finite
