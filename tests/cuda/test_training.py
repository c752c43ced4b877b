"""A fit with a sparse embedding and running statistics agrees with the CPU's."""

import torch
from torch import nn

import manifold_opt as mo

from ..support.manifold_examples import seeded
from ..support.problems import normal


def fitted(device, backend):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Embedding(40, 3, sparse=True), nn.BatchNorm1d(3)).double()
    mo.constrain(model, "0.weight", mo.Sphere).to(device)
    data = torch.randint(40, (24,), generator=seeded(1)).to(device), normal(24, 3).to(device)

    def loss(words, y):
        return (model(words) - y).square().mean()

    options = {"batch_size": 8, "max_iterations": 5, "generator": seeded(0), "strict": True}
    result = mo.fit(model, loss, solver=mo.adam, args=data, backend=backend, **options)
    assert result.backend == backend
    return {name: tensor.cpu() for name, tensor in model.state_dict().items()}


def test_it_agrees_with_the_cpu(backend):
    torch.testing.assert_close(
        fitted("cuda", backend), fitted("cpu", "replay"), rtol=1e-9, atol=1e-9
    )
