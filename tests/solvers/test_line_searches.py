"""The solvers that search along lines."""

import itertools

import pytest
import torch

import manifold_opt as mo

from ..support.manifold_examples import assert_near
from ..support.problems import (
    assert_solved,
    lowest_eigenvalue,
    normal,
    quadratic_form,
    rosenbrock,
    symmetric,
    tensor,
    unit,
)
from ..support.solver_examples import WITH_LINE_SEARCH, name_of

RULES = "FletcherReeves", "PolakRibiere", "HestenesStiefel", "HagerZhang", "LiuStorey"
SPACE, ORIGIN = mo.Euclidean(6), torch.zeros(6, dtype=torch.float64)
CURVATURES, SLOPES = torch.logspace(0, 3, 6, dtype=torch.float64), normal(6)


def quadratic(x):
    return (CURVATURES * x**2 / 2 + SLOPES * x).sum()


@pytest.mark.parametrize("rule", RULES)
def test_with_exact_searches_each_rule_is_linear_cg(rule):
    options = {"beta_rule": rule, "curvature": 1e-10, "sufficient_decrease": 1e-11}
    result = mo.conjugate_gradient(SPACE, quadratic, x0=ORIGIN, max_iterations=7, **options)
    assert_solved(result, -SLOPES / CURVATURES)


@pytest.mark.parametrize(("rule", "search"), list(itertools.product(RULES, ["wolfe", "armijo"])))
def test_each_rule_on_a_sphere(rule, search):
    A, options = symmetric(40), {"beta_rule": rule, "line_search": search}
    result = mo.conjugate_gradient(mo.Sphere(40), quadratic_form, x0=unit(40), args=(A,), **options)
    assert (result.converged, result.backend) == (True, "native")
    assert_near(result.cost, lowest_eigenvalue(A), 1e-11)


def test_restarting_always_is_gradient_descent():
    options = {"x0": ORIGIN, "max_iterations": 2, "curvature": 0.5}
    one, two = (
        mo.conjugate_gradient(
            SPACE, quadratic, orth_value=1e-300, **options | {"max_iterations": n}
        )
        for n in (1, 2)
    )
    step, gradient = two.point - one.point, CURVATURES * one.point + SLOPES
    assert_near(step / step.norm(), -gradient / gradient.norm(), 1e-12)


@pytest.mark.parametrize("solver", [mo.conjugate_gradient, mo.lbfgs], ids=name_of)
def test_an_exact_preconditioner_leaves_few_steps(solver):
    result = solver(SPACE, quadratic, x0=ORIGIN, preconditioner=lambda x, v: 1e6 * v / CURVATURES)
    assert_solved(result, -SLOPES / CURVATURES)
    assert result.iterations <= 2


@pytest.mark.parametrize("first_step", [1e-9, 1e-3, 1, 1e6])
@pytest.mark.parametrize("curvature", [0.01, 0.9])
def test_a_wolfe_step_meets_both_conditions(first_step, curvature):
    x0 = tensor(-1.2, 1)
    options = {"line_search": "wolfe", "curvature": curvature, "sufficient_decrease": 1e-3}
    options |= {"x0": x0, "initial_step_size": first_step, "max_iterations": 1}
    x = mo.gradient_descent(mo.Euclidean(2), rosenbrock, **options).point
    before, after = (torch.func.grad(rosenbrock)(point) @ (x - x0) for point in (x0, x))
    assert rosenbrock(x) <= rosenbrock(x0) + 1e-3 * before < rosenbrock(x0)
    assert after.abs() <= -curvature * before


@pytest.mark.parametrize("search", ["wolfe", "armijo"])
@pytest.mark.parametrize("solver", WITH_LINE_SEARCH, ids=name_of)
def test_either_search_goes_on_where_the_cost_is_flat_to_roundoff(solver, search):
    options = {"x0": ORIGIN, "line_search": search, "max_iterations": 10**5}
    result = solver(SPACE, lambda x: quadratic(x) + 1e9, min_gradient_norm=1e-10, **options)
    assert_solved(result, -SLOPES / CURVATURES, atol=1e-10)


def test_barzilai_borwein_steps_save_most_evaluations():
    plain, spectral = (
        mo.gradient_descent(SPACE, quadratic, x0=ORIGIN, step_rule=rule, max_iterations=10**5)
        for rule in ("doubling", "barzilai_borwein")
    )
    assert_solved(spectral, -SLOPES / CURVATURES)
    assert spectral.evaluations.cost < plain.evaluations.cost / 10


@pytest.mark.parametrize("memory", [1, 3, 20])
def test_lbfgs_goes_along_the_direction_of_dense_bfgs(memory):
    solve = mo.compile(mo.lbfgs, SPACE, rosenbrock, None, ORIGIN, memory=memory)
    *points, last = (solve(max_iterations=steps).point for steps in range(9))
    gradients = torch.stack([torch.func.grad(rosenbrock)(x) for x in points])
    pairs = [*zip(torch.stack(points).diff(dim=0), gradients.diff(dim=0), strict=True)][-memory:]
    (s, y), identity = pairs[-1], torch.eye(6, dtype=torch.float64)
    H = (s @ y) / (y @ y) * identity
    for s, y in pairs:
        V = identity - torch.outer(s, y) / (s @ y)
        H = V @ H @ V.T + torch.outer(s, s) / (s @ y)
    step, direction = last - points[-1], -H @ gradients[-1]
    assert_near(step / step.norm(), direction / direction.norm(), 1e-10)


def test_lbfgs_skips_a_pair_without_curvature():
    options = {"x0": ORIGIN, "line_search": "armijo", "max_iterations": 4}
    result = mo.lbfgs(SPACE, lambda x: SLOPES @ x, **options)
    assert_near(result.history.step_size, tensor(0, 1, 2, 4, 8), 1e-13)
