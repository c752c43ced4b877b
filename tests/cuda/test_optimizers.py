"""The optimizers' step agrees with the CPU's, and never waits for the card."""

import pytest
import torch
from torch import nn

import manifold_opt as mo

from ..support.problems import normal

WEIGHTS = [(mo.Stiefel, (3, 5)), (mo.Stiefel, (3, 5)), (mo.Sphere, (4, 3)), (None, (6,))]


def trained(kind, device, backend, **options):
    weights = [nn.Parameter(normal(*x[1], seed=i).to(device)) for i, x in enumerate(WEIGHTS)]
    module = nn.ParameterList(weights)
    for index, (manifold, _) in enumerate(WEIGHTS):
        if manifold:
            mo.constrain(module, str(index), manifold)
        weights[index].grad = normal(*weights[index].shape, seed=9).to(device)
    optimizer = kind(weights, 0.1, weight_decay=0.1, backend=backend, strict=True, **options)
    optimizer.step()  # which compiles, and checks the generated code
    torch.cuda.set_sync_debug_mode("error")
    try:
        for _ in range(3):
            optimizer.param_groups[0]["lr"] /= 2
            optimizer.step()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert optimizer.backend == backend
    return [weight.detach().cpu() for weight in weights]


@pytest.mark.parametrize(
    ("kind", "options"), [(mo.optim.AdamW, {}), (mo.optim.SGD, {"momentum": 0.9})]
)
def test_steps_agree_with_the_cpu_and_never_sync(backend, kind, options):
    ours, expected = (
        trained(kind, "cuda", backend, **options),
        trained(kind, "cpu", "native", **options),
    )
    torch.testing.assert_close(ours, expected, rtol=1e-10, atol=1e-10)


def embedded(manifold, device, backend):
    table = nn.Embedding.from_pretrained(normal(9, 3).to(device) / 8, freeze=False, sparse=True)
    mo.constrain(table, "weight", manifold)
    optimizer = mo.optim.Adam(table.parameters(), 0.1, backend=backend, strict=True)
    for step, rows in enumerate([[4, 1, 4], [7, 0, 7, 7, 1], [2, 4]]):
        optimizer.zero_grad()
        looked_up = table(torch.tensor(rows, device=device))
        looked_up.backward(normal(len(rows), 3, seed=step).to(device))
        torch.cuda.set_sync_debug_mode("error" if step else "default")
        try:
            optimizer.step()
        finally:
            torch.cuda.set_sync_debug_mode("default")
    assert optimizer.backend == backend
    return table.weight.detach().cpu()


@pytest.mark.parametrize("manifold", [mo.Euclidean, mo.PoincareBall])
def test_sparse_steps_agree_with_the_cpu_and_never_sync(backend, manifold):
    ours, expected = embedded(manifold, "cuda", backend), embedded(manifold, "cpu", "native")
    torch.testing.assert_close(ours, expected, rtol=1e-10, atol=1e-10)
