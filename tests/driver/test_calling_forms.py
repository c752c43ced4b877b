"""The ways to call a solver, and the errors for calling it wrongly."""

import inspect
import math

import pytest
import torch

import manifold_opt as mo

from ..support.problems import (
    assert_solved,
    lowest_eigenvalue,
    normal,
    quadratic_form,
    symmetric,
    tensor,
    unit,
)

BACKENDS = ["native", "replay", "eager"]
A, SPHERE = symmetric(6), mo.Sphere(6)


def rayleigh(x):
    return quadratic_form(x, A)


@pytest.mark.parametrize("dtype", [None, torch.float32])
def test_random_start_follows_generator_and_dtype(dtype):
    def start(seed):
        generator = torch.Generator().manual_seed(seed)
        result = mo.trust_regions(
            SPHERE, lambda x: x.sum(), generator=generator, dtype=dtype, max_iterations=0
        )
        assert result.backend == "native"
        return result.point

    assert start(0).dtype == (dtype or torch.float64)
    assert SPHERE.contains(start(0))
    assert torch.equal(start(0), start(0))
    assert not torch.equal(start(0), start(1))


def test_compiled_solve_without_a_start_draws_one_on_each_call():
    solve = mo.compile(mo.trust_regions, SPHERE, rayleigh, max_iterations=0)
    assert not torch.equal(solve().point, solve().point)


@pytest.mark.parametrize("backend", BACKENDS)
def test_point_keeps_the_structure_of_a_nested_product(backend):
    M = mo.Product({"u": mo.Sphere(2), "rest": [mo.Euclidean(3), (mo.Euclidean(1, 2),)]})
    x0 = {"rest": (normal(3), [normal(1, 2)]), "u": tensor(0, 1)}

    def cost(x, data):
        b, (c,) = x["rest"]
        return x["u"][0] + ((b - data["b"]) ** 2).sum() + ((c - data["shift"]) ** 2).sum()

    data = {"b": tensor(1, 2, 3), "shift": 4.0}
    result = mo.trust_regions(M, cost, None, x0, args=(data,), backend=backend)
    expected = {"u": tensor(-1, 0), "rest": [data["b"], (tensor(4, 4)[None],)]}
    assert_solved(result, expected, backend)
    assert type(result.point["rest"]) is list
    assert type(result.point["rest"][1]) is tuple


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("context", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_inputs_are_untouched_and_outputs_are_plain(backend, context):
    wide = normal(3, 2).requires_grad_()
    x0, target = wide[:, 0], tensor(1, 2, 3).requires_grad_()
    before = wide.detach().clone()

    def cost(x):
        x -= target
        return (x * x).sum().reshape(1)

    with context():
        result = mo.trust_regions(mo.Euclidean(3), cost, None, x0, backend=backend)
    assert_solved(result, target.detach(), backend)
    assert torch.equal(wide, before)
    assert wide.grad is None
    assert target.grad is None
    assert not result.point.requires_grad
    assert result.cost.shape == ()


@pytest.mark.parametrize("backend", BACKENDS)
def test_results_share_no_memory(backend):
    x0 = unit(6)
    solve = mo.compile(mo.trust_regions, SPHERE, rayleigh, None, x0, backend=backend)
    first = solve(max_iterations=0)
    solve()
    assert torch.equal(first.point, x0)
    assert first.history.cost.tolist() == [first.cost.item()]
    first.point.zero_()
    assert torch.equal(x0, unit(6))


@pytest.mark.parametrize("backend", BACKENDS)
def test_time_limit(backend):
    result = mo.trust_regions(SPHERE, rayleigh, None, unit(6), max_time=0, backend=backend)
    assert (result.status, result.iterations, result.backend) == (mo.Status.MAX_TIME, 0, backend)
    result = mo.trust_regions(SPHERE, rayleigh, None, unit(6), max_time=600, backend=backend)
    assert result.converged
    assert len(result.history) == result.iterations + 1


def test_history_outlasts_one_advance():
    weights = torch.logspace(-8, 0, 5, dtype=torch.float64)
    result = mo.gradient_descent(
        mo.Euclidean(5),
        lambda x: (weights * x * x).sum(),
        x0=normal(5),
        max_iterations=10_000,
        min_gradient_norm=0,
    )
    assert (result.status, result.backend) == (mo.Status.MAX_ITERATIONS, "native")
    assert len(result.history) == 10_001
    assert (result.history.cost.diff() < 0).all()


def test_compiled_call_takes_new_limits():
    solve = mo.compile(mo.trust_regions, SPHERE, quadratic_form, None, unit(6), args=(A,))
    assert solve(max_iterations=1).status is mo.Status.MAX_ITERATIONS
    assert solve(min_gradient_norm=1e3).iterations == 0
    assert solve(max_time=0).status is mo.Status.MAX_TIME
    torch.testing.assert_close(solve().cost, lowest_eigenvalue(A))


def test_signature_lists_the_options():
    names = list(inspect.signature(mo.trust_regions).parameters)
    assert names[:4] == ["M", "cost", "grad", "x0"]
    assert {"args", "hess", "kappa", "max_iterations"} <= set(names)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("cost", [lambda x: x.log().sum(), lambda x: (x + 1).sqrt().sum()])
def test_cost_or_gradient_that_is_not_finite_at_the_start(backend, cost):
    result = mo.trust_regions(mo.Euclidean(2), cost, None, tensor(-1, 1), backend=backend)
    assert (result.status, result.backend) == (mo.Status.NONFINITE, backend)
    assert not result.converged
    assert "At x0" in result.message
    assert torch.equal(result.point, tensor(-1, 1))


@pytest.mark.parametrize("backend", ["native", "eager"])
@pytest.mark.parametrize(
    ("changes", "error", "words"),
    [
        ({"x0": unit(5)}, ValueError, r"x0 has shape \(5,\), but Sphere\(6\) needs shape \(6,\)"),
        ({"x0": 2 * unit(6)}, ValueError, "not on Sphere.*project_point"),
        ({"x0": unit(6) * math.nan}, ValueError, "NaN"),
        ({"x0": unit(6).half()}, TypeError, "float64 or float32"),
        ({"dtype": torch.float32}, ValueError, "follows x0"),
        ({"cost": lambda x: x}, ValueError, r"real scalar.*\(6,\)"),
        ({"cost": lambda x: x.sum() * 1j}, TypeError, "real scalar.*complex"),
        ({"cost": lambda x: None}, TypeError, "real scalar.*NoneType"),
        ({"grad": lambda x: x[:2]}, ValueError, r"result of grad has shape \(2,\)"),
        ({"grad": unit(6)}, TypeError, "pass a start as x0="),
        ({"hess": lambda x, v: v.sum()}, ValueError, "result of hess has shape"),
        ({"grad": abs, "riemannian_gradient": abs}, TypeError, "only one"),
        ({"args": A}, TypeError, r"args=\(A,\)"),
        ({"max_iteration": 3}, TypeError, "Did you mean 'max_iterations'"),
        ({"max_iterations": -1}, ValueError, "max_iterations"),
        ({"min_gradient_norm": math.nan}, ValueError, "min_gradient_norm"),
        ({"initial_radius": 0}, ValueError, "initial_radius"),
        ({"backend": "fast"}, ValueError, "backend must be one of"),
        ({"M": "sphere"}, TypeError, "must be a manifold"),
    ],
)
def test_bad_input_is_named(backend, changes, error, words):
    call = {"M": SPHERE, "cost": rayleigh, "x0": unit(6), "backend": backend} | changes
    with pytest.raises(error, match=words):
        mo.trust_regions(**call)


def test_error_names_the_factor_of_a_product():
    M = mo.Product({"a": mo.Sphere(2), "b": [mo.Euclidean(3)]})
    with pytest.raises(ValueError, match=r"x0\['b'\]\[0\] has shape \(2,\)"):
        mo.trust_regions(M, lambda x: x["a"][0], x0={"a": tensor(1, 0), "b": [tensor(1, 0)]})


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        ((unit(5), A), ValueError, "x0 has shape"),
        ((2 * unit(6), A), ValueError, "not on Sphere"),
        ((unit(6).float(), A), ValueError, "compiled for"),
        ((unit(6), symmetric(5)), ValueError, r"args\[0\] has shape \(5, 5\)"),
        ((unit(6), A, A), TypeError, "compiled with 1 args"),
    ],
)
def test_compiled_call_checks_its_input(backend, call, error, words):
    solve = mo.compile(
        mo.trust_regions, SPHERE, quadratic_form, None, unit(6), args=(A,), backend=backend
    )
    with pytest.raises(error, match=words):
        solve(*call)
    assert solve().converged
