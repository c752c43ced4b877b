"""The augmented Lagrangian method."""

import math

import pytest
import torch

import manifold_opt as mo

from ..support.manifold_examples import assert_near, seeded
from ..support.problems import assert_solved, normal, symmetric, tensor
from ..support.solver_examples import SMOOTH, name_of

PLANE, ORIGIN = mo.Euclidean(2), tensor(0, 0)


@pytest.mark.parametrize("inner_solver", SMOOTH, ids=name_of)
def test_non_negative_pca_meets_the_kkt_conditions(inner_solver):
    M, spike = mo.Sphere(50), normal(50, seed=3).clamp(min=0)
    options = {"inequality": lambda x, A: -x, "inner_solver": inner_solver}
    for seed in range(3):
        A = symmetric(50, seed) / 50**0.5 + torch.outer(spike, spike) / (spike @ spike)
        result = mo.augmented_lagrangian(
            M, lambda x, A: -x @ A @ x, args=(A,), generator=seeded(seed), **options
        )
        x, mu = result.point, result.multipliers.inequality
        assert (result.converged, result.backend) == (True, "native"), result.message
        assert M.projection(x, -2 * A @ x - mu).norm() <= 1e-6
        assert x.clamp(max=0).norm() <= 1e-6
        assert (mu * x).norm() <= 1e-6
        assert mu.min() == 0 < mu.max()
        assert result.violation == (-x).max().clamp(min=0)
        assert (result.cost + x @ A @ x).abs() < 1e-12


def test_hock_and_schittkowskis_problem_71():
    result = mo.augmented_lagrangian(
        mo.Euclidean(4),
        lambda x: x[0] * x[3] * x[:3].sum() + x[2],
        x0=tensor(1, 5, 5, 1),
        equality=lambda x: x @ x - 40,
        inequality=lambda x: [25 - x.prod(), 1 - x, x - 5],
    )
    assert_solved(result, tensor(1, 4.7429996, 3.8211500, 1.3794083))
    assert result.cost.item() == pytest.approx(17.0140173, abs=1e-6)


@pytest.mark.parametrize("factor", [1e-12, 1, 1e12])
def test_multipliers_have_the_textbooks_signs_at_any_scale(factor):
    result = mo.augmented_lagrangian(
        PLANE,
        lambda x, factor: factor * (x @ x),
        x0=tensor(3, 4),
        args=(tensor(factor),),
        equality=lambda x, _: x[0] - 1,
        inequality=lambda x, _: torch.stack([2 - x[1], x[1] - 9]),
        min_gradient_norm=factor * 1e-6,
    )
    assert_solved(result, tensor(1, 2))
    assert_near(result.multipliers.equality / factor, tensor(-2), 2e-6)
    assert_near(result.multipliers.inequality / factor, tensor(4, 0), 2e-6)


def test_an_infeasible_minimiser_of_the_cost_is_not_converged():
    options = {"x0": ORIGIN, "equality": lambda x: x.sum() - 2}
    assert not mo.augmented_lagrangian(
        PLANE, lambda x: x @ x, max_iterations=0, **options
    ).converged
    assert_solved(mo.augmented_lagrangian(PLANE, lambda x: x @ x, **options), tensor(1, 1))


@pytest.mark.parametrize("stop", [None, mo.stop.gradient_norm(1e3)], ids=str)
def test_constraints_that_nothing_meets(stop):
    result = mo.augmented_lagrangian(
        mo.Sphere(3), lambda x: x[1], inequality=lambda x: 2 - x[0], generator=seeded(), stop=stop
    )
    assert result.status is mo.Status.STALLED
    assert result.violation.item() == pytest.approx(1, abs=1e-6)
    assert "infeasible" in result.message


def test_a_cost_that_only_the_constraints_bound():
    result = mo.augmented_lagrangian(
        PLANE, lambda x: -(x**3).sum(), x0=tensor(0.5, 0.5), inequality=lambda x: x - 3
    )
    assert_solved(result, tensor(3, 3))


def test_an_unbounded_problem_says_so():
    result = mo.augmented_lagrangian(PLANE, lambda x: x[0], x0=ORIGIN, equality=lambda x: x[1])
    assert "unbounded" in result.message
    assert result.point.isfinite().all()


def test_any_feasible_point_in_float32():
    result = mo.augmented_lagrangian(
        mo.Sphere(3), lambda x: 0, x0=torch.eye(3)[0], equality=lambda x: x[1:] - 0.5
    )
    assert_solved(result, torch.tensor([0.5**0.5, 0.5, 0.5]), atol=2e-4)


def test_a_constraint_outside_autograd_is_differenced():
    with pytest.warns(mo.SlowPathWarning, match="differences"):
        result = mo.augmented_lagrangian(
            PLANE,
            lambda x: (x - 3).square().sum(),
            x0=ORIGIN,
            equality=lambda x: math.exp(x[0]) - 2,
        )
    assert_solved(result, tensor(math.log(2), 3))


def test_a_constraint_whose_hessian_is_nan_at_the_start():
    with pytest.warns(mo.SlowPathWarning, match="Hessian"):
        result = mo.augmented_lagrangian(
            PLANE, lambda x: (x - 3).square().sum(), x0=ORIGIN, inequality=lambda x: x.norm() - 1
        )
    assert_solved(result, ORIGIN + 0.5**0.5)


def test_numpy_functions():
    options = {"x0": ORIGIN.numpy(), "equality": lambda x: x.sum() - 2}
    with pytest.warns(mo.SlowPathWarning, match="NumPy"):
        result = mo.augmented_lagrangian(PLANE, lambda x: x @ x, lambda x: 2 * x, **options)
    assert result.converged
    assert result.point == pytest.approx([1, 1])


def test_a_changed_constraint_is_seen_by_the_next_call():
    for bound in (1.0, 1.0, 1.0, 2.0):
        result = mo.augmented_lagrangian(
            PLANE, lambda x: x @ x, x0=ORIGIN, inequality=lambda x, bound=bound: bound - x
        )
        assert_solved(result, ORIGIN + bound)


def test_bad_constraints_are_named():
    def solve(**options):
        return mo.augmented_lagrangian(PLANE, lambda x: x @ x, x0=ORIGIN, **options)

    with pytest.raises(TypeError, match="return a - b"):
        solve(inequality=lambda x: x >= 0)
    with pytest.raises(TypeError, match="let it return a list"):
        solve(equality=[torch.sum, torch.prod])
    with pytest.raises(ValueError, match="is random"):
        solve(equality=lambda x: x - torch.rand(2))
    with pytest.raises(ValueError, match="inner_solver must be"):
        solve(inner_solver=mo.adam)
    assert solve(equality=lambda x: (x - 1).log()).status is mo.Status.NONFINITE
