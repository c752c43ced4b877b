"""A curvature that is a tensor, on both CUDA back ends."""

import math

import pytest
import torch

import manifold_opt as mo


@pytest.mark.parametrize("device", ["cuda", "cpu"])
def test_a_change_in_place_is_seen_wherever_the_tensor_is(backend, device):
    value = torch.tensor(-1.0, dtype=torch.float64, device=device)
    x0 = torch.zeros(2, dtype=torch.float64, device="cuda")
    options = {"learning_rate": 4.0, "max_iterations": 1, "backend": backend}
    M = mo.PoincareBall(2, curvature=value)
    solve = mo.compile(mo.stochastic_gradient, M, lambda x: -x[0], None, x0, **options)
    for radius in (1.0, 0.5):
        value.fill_(-1 / radius**2)
        result = solve()
        assert result.backend == backend
        assert result.point[0].item() == pytest.approx(radius * math.tanh(1 / radius), abs=1e-12)
