"""A tree embedded in the Poincaré ball (Nickel and Kiela, 2017), with sparse gradients."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .base import Training

DIMENSIONS, NEGATIVES, CHILDREN = 10, 10, 4


def tree(tiny: bool, nodes: int) -> Training:
    """A row of the data is a node, its parent, and ten nodes at random that should lie farther."""
    nodes //= 500 if tiny else 1
    model = nn.Embedding(nodes, DIMENSIONS, sparse=True)
    nn.init.uniform_(model.weight, -1e-3, 1e-3)
    children = torch.arange(1, nodes)[:, None]
    others = (children + torch.randint(1, nodes, (nodes - 1, NEGATIVES))) % nodes
    edges = torch.cat([children, (children - 1) // CHILDREN, others], 1)

    def loss(rows: Tensor) -> Tensor:
        points = model(rows)
        room = 1 - points.square().sum(-1)
        gaps = (points[:, :1] - points[:, 1:]).square().sum(-1)
        distances = torch.acosh(1 + 1e-6 + 2 * gaps / (room[:, :1] * room[:, 1:]))
        return -F.log_softmax(-distances, 1)[:, 0].mean()

    batch_size = 32 if tiny else 512
    return Training(model, loss, (edges,), 200, batch_size, 1e-2, {"weight": "PoincareBall"})
