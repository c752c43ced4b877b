"""`fixed=` and `bounds=` in the generated kernels."""

import pytest
import torch

import manifold_opt as mo

from ..support.solver_examples import cost_for


@pytest.mark.parametrize(
    ("solver", "backend"), [(mo.lbfgs, "cuda_kernel"), (mo.levenberg_marquardt, "cuda_graph")]
)
def test_fixed_and_bounded_entries(solver, backend):
    def rosenbrock(x):
        return torch.cat([10 * (x[1:] - x[:-1] ** 2), 1 - x[:-1]])

    x0 = torch.tensor([0.1, 1, 0.5], dtype=torch.float64)
    options = {"bounds": (-2, [0.4, 2, 2]), "fixed": [False, False, True], "strict": True}
    problem = mo.Euclidean(3), cost_for(solver, rosenbrock), None
    result = solver(*problem, x0.to("cuda"), backend=backend, **options)
    wanted = solver(*problem, x0, backend="eager", **options).point
    assert (result.backend, result.converged) == (backend, True)
    assert result.point.cpu()[[0, 2]].tolist() == [0.4, 0.5]
    torch.testing.assert_close(result.point.cpu(), wanted, rtol=0, atol=1e-6)
