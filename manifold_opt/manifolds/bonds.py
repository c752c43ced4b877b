"""The pieces of a tensor network: an axis of one node, and the bond that joins two such axes.

tensor_networks.py builds its geometry from these. Leading axes broadcast in all that is here.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from .matrices import diagonal_of, or_one, whitening


class Axis(NamedTuple):
    """One of the `order` last axes of a tensor. Its `position` is negative."""

    position: int
    order: int

    def unfold(self, node: Tensor) -> Tensor:
        """The matrix with a column for each index of this axis."""
        if self.order == 1:
            return node[..., None, :]
        return node.movedim(self.position, -1).flatten(-self.order, -2)

    def fold(self, matrix: Tensor, like: Tensor) -> Tensor:
        """The inverse of `unfold`. The other axes get the sizes that they have in `like`."""
        others = list(like.shape[-self.order :])
        del others[self.position]
        *leading, _, columns = matrix.shape
        return matrix.reshape(*leading, *others, columns).movedim(-1, self.position)

    def times(self, node: Tensor, matrix: Tensor) -> Tensor:
        """Contract this axis with the rows of `matrix`."""
        return self.fold(self.unfold(node) @ matrix, node)

    def overlap(self, a: Tensor, b: Tensor) -> Tensor:
        """Contract two nodes along all the other axes."""
        return self.unfold(a).mT @ self.unfold(b)

    def padded(self, node: Tensor, before: int, after: int) -> Tensor:
        return pad(node, (0, 0) * (-self.position - 1) + (before, after))


class Bond(NamedTuple):
    """It joins the axis `lower` of node `child` to the axis `upper` of node `parent`."""

    child: int
    lower: Axis
    parent: int
    upper: Axis


class Dual(NamedTuple):
    """A dual number: a tensor, and its rate of change along a tangent vector."""

    value: Tensor
    rate: Tensor

    @property
    def mT(self) -> "Dual":
        return Dual(self.value.mT, self.rate.mT)


def product(
    bilinear: Callable[[Tensor, Tensor], Tensor], a: Dual | Tensor, b: Dual | Tensor
) -> Dual:
    """The product rule. One of the two may be a plain tensor, which is constant."""
    x, y = (factor.value if isinstance(factor, Dual) else factor for factor in (a, b))
    terms = [bilinear(a.rate, y)] if isinstance(a, Dual) else []
    terms += [bilinear(x, b.rate)] if isinstance(b, Dual) else []
    return Dual(bilinear(x, y), sum(terms[1:], terms[0]))


def damped_qr(matrix: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Q, R and R⁻¹, by two passes of shifted CholeskyQR (Fukaya et al., 2020).

    Where rank is lost to roundoff, the columns of Q shrink and R⁻¹ stays finite. A solve comes
    near such points whenever it is given a higher rank than its data have.
    """
    rows, columns = matrix.shape[-2:]
    roundoff = 2 * (columns + math.sqrt(rows)) * torch.finfo(matrix.dtype).eps

    def inverse_factor(q: Tensor) -> Tensor:
        gram = q.mT @ q
        return whitening(gram + (roundoff * diagonal_of(gram).clamp(min=1)).diag_embed()).mT

    sizes = or_one(matrix.abs().amax(-2, keepdim=True))
    q = matrix / sizes
    q = q @ (first := inverse_factor(q))
    q = q @ (second := inverse_factor(q))
    return q, q.mT @ matrix, first @ second / sizes.mT


def orthonormalised(bonds: Sequence[Bond], nodes: Sequence[Tensor]) -> list[Tensor]:
    """The same tensor, with orthonormal columns in every node but the root."""
    nodes = list(nodes)
    for child, lower, parent, upper in bonds:
        q, r = torch.linalg.qr(lower.unfold(nodes[child]))
        nodes[child], nodes[parent] = lower.fold(q, nodes[child]), upper.times(nodes[parent], r.mT)
    return nodes


def rounded(bonds: Sequence[Bond], nodes: Sequence[Tensor], ranks: Sequence[int]) -> list[Tensor]:
    """Truncate the SVD at each bond to its rank, and raise singular values that are 0."""
    nodes, limits = list(nodes), torch.finfo(nodes[-1].dtype)
    for (child, lower, parent, upper), rank in zip(bonds, ranks, strict=True):
        missing = max(rank - nodes[child].shape[-1], 0)
        nodes[child] = lower.padded(nodes[child], 0, missing)
        nodes[parent] = upper.padded(nodes[parent], 0, missing)
    # Truncating one bond can lower the rank of another, which the second pass restores.
    for _ in range(2):
        nodes, weights = orthonormalised(bonds, nodes), {}
        for child, lower, parent, upper in reversed(bonds):
            u, s, vt = torch.linalg.svd(upper.unfold(nodes[parent]), full_matrices=False)
            floor = 16 * limits.eps * s[..., :1] + limits.tiny**0.5
            rank = ranks[child]
            weights[child] = s = torch.maximum(s[..., :rank], floor)[..., None, :]
            nodes[parent] = upper.fold(u[..., :rank] * s, nodes[parent])
            nodes[child] = lower.times(nodes[child], vt[..., :rank, :].mT * s)
        for child, lower, _, _ in bonds:
            nodes[child] = lower.fold(lower.unfold(nodes[child]) / weights[child], nodes[child])
    return orthonormalised(bonds, nodes)
