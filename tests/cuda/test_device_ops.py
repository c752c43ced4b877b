"""Ops that torch runs differently on CUDA, on a card or on the emulated one."""

import copy

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import manifold_opt as mo

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")


def normal(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0), dtype=torch.float64)


class LogSigmoid(nn.Linear):
    def forward(self, x):
        return F.logsigmoid(super().forward(x))


MODELS = {
    "logsigmoid": (lambda: LogSigmoid(2, 2), (4, 2)),
    "batch norm": (lambda: nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2)), (5, 2)),
    "batch norm in eval mode": (lambda: nn.BatchNorm1d(2).eval(), (5, 2)),
    "layer norm": (lambda: nn.Sequential(nn.Linear(3, 3), nn.LayerNorm(3)), (4, 3)),
    "rms norm": (lambda: nn.Sequential(nn.Linear(3, 3), nn.RMSNorm(3)), (4, 3)),
    "lstm": (lambda: nn.LSTM(2, 2), (3, 4, 2)),
    "lstm in eval mode": (lambda: nn.LSTM(2, 2).eval(), (3, 4, 2)),
    "gru": (lambda: nn.GRU(2, 1, bidirectional=True), (2, 4, 2)),
    "rnn": (lambda: nn.RNN(2, 2, num_layers=2), (3, 4, 2)),
    "lstm cell": (lambda: nn.LSTMCell(2, 2), (4, 2)),
    "gru cell": (lambda: nn.GRUCell(2, 2), (4, 2)),
}


@pytest.mark.parametrize("backend", ["auto", "eager"])
@pytest.mark.parametrize("name", MODELS)
def test_a_model_takes_the_same_newton_steps_as_on_the_cpu(name, backend):
    torch.manual_seed(0)
    make, shape = MODELS[name]
    original = make().double()

    def fit(device, **options):
        model, x = copy.deepcopy(original).to(device), normal(*shape).to(device)

        def loss():
            y = model(x)
            return ((y[0] if isinstance(y, tuple) else y) - x.sin()).square().sum()

        return mo.fit(model, loss, solver=mo.trust_regions, max_iterations=3, **options)

    found, expected = fit("cuda", backend=backend, strict=True), fit("cpu", backend="eager")
    torch.testing.assert_close(
        found.history.cost.cpu(), expected.history.cost, rtol=1e-7, atol=1e-9
    )


def test_tf32_leaves_a_point_on_its_manifold():
    M = mo.Stiefel(256, 8)
    target, x0 = (M.random_point(dtype=torch.float32, device="cuda") for _ in range(2))
    torch.backends.cuda.matmul.allow_tf32 = True
    try:
        result = mo.trust_regions(M, lambda x: (x - target).square().sum(), x0=x0)
        assert torch.backends.cuda.matmul.allow_tf32
    finally:
        torch.backends.cuda.matmul.allow_tf32 = False
    assert result.converged, result.message
    assert M.contains(result.point)
