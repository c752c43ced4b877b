"""A stochastic solver leaves long attention to torch's fused kernel, and others never do."""

import pytest
import torch
import torch.nn.functional as F

import manifold_opt as mo


@pytest.mark.parametrize(
    ("solver", "length", "is_fused"),
    [(mo.adam, 64, True), (mo.adam, 8, False), (mo.trust_regions, 64, False)],
)
def test_which_attention_is_recorded(solver, length, is_fused):
    X = torch.randn(2, length, 2, 4, generator=torch.Generator().manual_seed(0)).double()

    def cost(w):
        heads = (X * w).transpose(1, 2)
        return F.scaled_dot_product_attention(heads, key=heads, value=heads).sin().mean()

    problem, options = (mo.Euclidean(4), cost, None, X[0, 0, 0]), {"max_iterations": 2}
    backend = "native" if is_fused else "replay"
    solve = mo.compile(solver, *problem, backend=backend, strict=True, **options)
    assert ("flash_attention" in str(solve.explain())) == is_fused
    if is_fused:
        eager = solver(*problem, backend="eager", **options)
        torch.testing.assert_close(solve().point, eager.point)
