"""The solvers without derivatives."""

import math

import numpy
import pytest
import torch

import manifold_opt as mo

from ..support.manifold_examples import assert_near, seeded
from ..support.problems import assert_solved, quadratic_form, rosenbrock, tensor
from ..support.solver_examples import DIRECT, name_of

PLANE, CENTRE, ORIGIN = mo.Euclidean(2), tensor(0.7, -1.3), tensor(0, 0)


@pytest.fixture(params=DIRECT, ids=name_of)
def solve(request):
    def solve(M, cost, x0, *args, **options):
        return request.param(M, cost, x0=x0, args=args, generator=seeded(), **options)

    return solve


def test_a_cost_with_a_kink(solve):
    result = solve(PLANE, lambda x: (x - CENTRE).abs().max(), ORIGIN)
    assert_solved(result, CENTRE)
    assert (result.evaluations.gradient, result.gradient_norm.isnan()) == (0, True)
    assert (result.history.cost.diff() <= 0).all()


def test_a_staircase_of_integers(solve):
    result = solve(PLANE, lambda x: (10 * (x - CENTRE).norm()).long(), ORIGIN)
    assert (result.converged, result.backend, result.cost) == (True, "native", 0)


def test_a_cost_outside_torch(solve):
    with pytest.warns(mo.SlowPathWarning, match="runs in Python"):
        result = solve(PLANE, lambda x: numpy.linalg.norm(x.numpy() - CENTRE.numpy()), ORIGIN)
    assert_solved(result, CENTRE)


def test_a_cost_for_numpy(solve):
    with pytest.warns(mo.SlowPathWarning, match="NumPy"):
        result = solve(PLANE, lambda x: numpy.sum((x - CENTRE.numpy()) ** 2), ORIGIN.numpy())
    assert result.point == pytest.approx(CENTRE.numpy())


def test_entries_of_very_different_sizes(solve):
    t, answer = torch.linspace(0, 1000, 30).double(), tensor(2e6, 3e-3)

    def cost(b):
        return (b[0] * torch.exp(-b[1] * t) - 2e6 * torch.exp(-3e-3 * t)).square().sum()

    result = solve(PLANE, cost, tensor(1e6, 1e-2))
    assert result.converged
    assert_near(result.point / answer, tensor(1, 1), 1e-5)


def test_rosenbrock(solve):
    assert_solved(solve(PLANE, rosenbrock, tensor(-1.2, 1)), tensor(1, 1), atol=1e-5)


def test_nan_at_a_trial_point(solve):
    result = solve(PLANE, lambda x: (100 * x - x.log()).sum(), tensor(1, 1))
    assert_solved(result, tensor(0.01, 0.01))
    assert solve(PLANE, lambda x: (100 * x - x.log()).sum(), -CENTRE).status is mo.Status.NONFINITE


def test_a_far_minimiser(solve):
    result = solve(mo.Euclidean(3), lambda x: ((x - 1e6) ** 2).sum(), tensor(0, 0, 0))
    assert_solved(result, tensor(1e6, 1e6, 1e6), atol=1)


def test_a_linear_cost_is_reported_as_unbounded(solve):
    result = solve(mo.Euclidean(1), torch.sum, tensor(0), max_iterations=10_000)
    assert "unbounded" in result.message
    assert result.point.isfinite().all()


@pytest.mark.parametrize("factor", [1e-12, 1, 1e12])
def test_the_scale_of_the_cost_does_not_matter(solve, factor):
    A, e1 = factor * tensor(1, 2, 5).diag(), tensor(1, 0, 0)
    result = solve(mo.Sphere(3), quadratic_form, tensor(0, 0.6, 0.8), A)
    assert result.converged
    assert_near(result.point.abs(), e1, 1e-6)
    assert torch.equal(solve(mo.Sphere(3), quadratic_form, e1, A).point, e1)


def test_no_dimensions(solve):
    assert_solved(solve(mo.Sphere(1), torch.sum, tensor(1)), tensor(1))


def test_evaluations_count_the_calls(solve):
    calls = []

    def cost(x):
        calls.append(x)
        return rosenbrock(x)

    result = solve(PLANE, cost, ORIGIN, backend="eager", check=False, max_iterations=60)
    assert result.evaluations.cost == len(calls)


def test_under_other_criteria_a_finished_search_stalls(solve):
    result = solve(PLANE, rosenbrock, ORIGIN, stop=mo.stop.cost_change(0))
    assert result.status is mo.Status.STALLED


def test_a_random_cost_is_refused(solve):
    with pytest.raises(ValueError, match="is random"):
        solve(PLANE, lambda x: (x + torch.randn(2)).square().sum(), ORIGIN)


def test_a_swarm_escapes_local_minima_and_repeats():
    def rastrigin(x):
        return (x**2 + 10 - 10 * torch.cos(2 * math.pi * x)).sum()

    def solve(seed):
        return mo.particle_swarm(PLANE, rastrigin, x0=tensor(3, 3), generator=seeded(seed))

    assert_solved(solve(0), ORIGIN)
    assert torch.equal(solve(0).history.cost, solve(0).history.cost)
    assert not torch.equal(solve(0).history.cost[:9], solve(1).history.cost[:9])


def test_a_simplex_in_many_dimensions_is_refused():
    with pytest.raises(ValueError, match="up to 500 dimensions"):
        mo.nelder_mead(mo.Euclidean(501), torch.sum)
