"""The blocks that a GPU would run, fused by inductor, on the CPU."""

import pytest
import torch

import manifold_opt as mo
from manifold_opt.compiler.runtime import inductor

from ...support.problems import normal, symmetric, unit
from ...support.sampling import in_long_tail

SPARSE = symmetric(5).to_sparse()


def cost(x, weights):
    padded = torch.zeros(7, dtype=x.dtype)
    padded[1:6] = x
    return x @ (SPARSE @ x) + (weights * padded.diff()[::2].tanh()).sum()


@pytest.mark.parametrize("solver", [mo.trust_regions, in_long_tail(mo.gradient_descent)])
def test_inductor_matches_eager(solver):
    options = {"args": (normal(3),), "max_iterations": 15, "strict": True}
    solves = [
        mo.compile(solver, mo.Sphere(5), cost, None, unit(5), backend=backend, **options)
        for backend in ("inductor", "eager")
    ]
    assert solves[0].explain().kernels >= 3
    for seed in range(2):
        result, reference = (solve(unit(5, seed), normal(3, seed=seed)) for solve in solves)
        assert (result.backend, result.status) == ("inductor", reference.status)
        assert result.evaluations == reference.evaluations
        torch.testing.assert_close(result.point, reference.point, atol=1e-9, rtol=0)
        torch.testing.assert_close(result.history.cost, reference.history.cost, atol=1e-9, rtol=0)


def test_failing_inductor_steps_down_to_replay(monkeypatch):
    def fail(function, examples):
        raise OSError("no C++ compiler")

    monkeypatch.setattr(inductor, "compile_with_inductor", fail)
    with pytest.warns(mo.SlowPathWarning, match="no C.. compiler"):
        result = mo.trust_regions(mo.Sphere(2), lambda x: x[1], backend="inductor")
    assert (result.backend, result.converged) == ("replay", True)
