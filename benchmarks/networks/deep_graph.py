"""A residual network kept as a graph of mutable Python objects."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .base import Network, seeded


class Vertex:
    """Holds its inputs, the previous vertex first, and its value once that is known."""

    def __init__(self, inputs: list["Vertex"], linear: nn.Linear | None = None) -> None:
        self.inputs = inputs
        self.linear = linear
        self.value: Tensor | None = None

    def evaluate(self) -> Tensor:
        if self.value is None:
            assert self.linear is not None, "the source has not been given a value"
            values = [vertex.evaluate() for vertex in self.inputs]
            self.value = values[0] + 0.05 * torch.tanh(self.linear(sum(values)))
        return self.value


class Graph(nn.Module):
    def __init__(self, depth: int, width: int, recursive: bool) -> None:
        super().__init__()
        self.recursive = recursive
        self.linears = nn.ModuleList(nn.Linear(width, width) for _ in range(depth))
        self.vertices = [Vertex([])]
        for i, linear in enumerate(self.linears, start=1):
            skip = [self.vertices[i - 4]] if i % 4 == 0 else []
            self.vertices.append(Vertex([self.vertices[i - 1], *skip], linear))

    def forward(self, x: Tensor) -> Tensor:
        for vertex in self.vertices:
            vertex.value = None
        self.vertices[0].value = x
        if not self.recursive:
            # In topological order each vertex finds the values of its inputs ready.
            for vertex in self.vertices:
                vertex.evaluate()
        return self.vertices[-1].evaluate()


def build(
    *,
    recursive: bool,
    depth: int = 2000,
    width: int = 16,
    batch: int = 32,
    dtype: torch.dtype = torch.float32,
    seed: int = 0,
) -> Network:
    with seeded(seed):
        model = Graph(depth, width, recursive).to(dtype)
    with seeded(seed + 1), torch.no_grad():
        teacher = Graph(depth, width, recursive=False).to(dtype)
        training, held_out = [(x, teacher(x)) for x in torch.randn(2, batch, width).to(dtype)]

    def loss(x: Tensor, y: Tensor) -> Tensor:
        return F.mse_loss(model(x), y)

    return Network(model, lambda: loss(*training), lambda: loss(*held_out))
