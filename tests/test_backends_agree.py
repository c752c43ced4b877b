"""The compiled back ends against the solvers' own Python, for each manifold, solver and dtype."""

import pytest
import torch

import manifold_opt as mo

from .manifold_examples import DTYPES, EXAMPLES, assert_near, seeded

SOLVERS = [getattr(mo.solvers, name) for name in mo.solvers.__all__]


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("solver", SOLVERS, ids=lambda solver: solver.__name__)
@pytest.mark.parametrize("example", [example for example in EXAMPLES if example.compiled], ids=str)
def test_back_ends_agree(example, solver, dtype):
    M, cost = example.manifold, example.cost(dtype)
    x0 = M.random_point(generator=seeded(1), dtype=dtype)
    roundoff = 500 * torch.finfo(dtype).eps

    def early_and_final(backend):
        solve = mo.compile(solver, M, cost, None, x0, backend=backend)
        early, final = solve(max_iterations=3), solve()
        assert early.backend == final.backend == backend
        assert final.converged, final.message
        assert M.contains(final.point)
        return early, final

    expected_early, expected_final = early_and_final("eager")
    for backend in ("replay", "native"):
        early, final = early_and_final(backend)
        # The first steps agree to roundoff. Later ones may not, once it has tipped a comparison.
        assert_near(early.point, expected_early.point, roundoff)
        for column in ("cost", "gradient_norm", "step_size"):
            ours, expected = (getattr(r.history, column) for r in (early, expected_early))
            assert_near(ours, expected, roundoff)
        assert early.status is expected_early.status
        assert early.evaluations == expected_early.evaluations
        assert_near(final.cost, expected_final.cost, roundoff)
        assert_near(final.cost, cost(final.point), roundoff)
        assert_near(final.point, expected_final.point, roundoff**0.5)
