"""What the default linear solver is, beyond 64 parameters, for residuals that are not sparse."""

import pickle

import pytest
import torch

import manifold_opt as mo
from manifold_opt.compiler.cpu import panels
from manifold_opt.helpers.trees import to_vector
from manifold_opt.solvers import chosen_gauss_newton as chosen
from manifold_opt.solvers import dense_gauss_newton
from manifold_opt.solvers.dense_gauss_newton import Dense
from manifold_opt.solvers.gauss_newton import MatrixFree

BOTH = "iterative, or dense where that fails"


def matrix(n, decades):
    entries = torch.randn(n, n, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    return torch.logspace(0, -decades, n, dtype=torch.float64)[:, None] * torch.linalg.qr(entries).Q


def compiled(A, **options):
    problem = mo.Euclidean(A.shape[-1]), lambda x, A: A @ (x - 1)
    x0 = A.new_zeros(A.shape[:-1])
    return mo.compile(mo.levenberg_marquardt, *problem, x0=x0, args=(A,), strict=True, **options)


def assert_exact(result):
    assert torch.as_tensor(result.converged).all() and (result.point - 1).abs().max() < 1e-8


@pytest.fixture
def nothing_is_cheap(monkeypatch):
    monkeypatch.setattr(chosen, "_CHEAP", 0)


@pytest.mark.parametrize(("n", "backend"), [(65, "eager"), (500, "native")])
def test_an_ill_conditioned_linear_problem_is_solved_exactly(n, backend):
    solve = compiled(matrix(n, 6), backend=backend)
    assert_exact(result := solve())
    assert result.iterations < 20 and result.backend == backend
    assert solve.explain().linear_solver == "dense"


@pytest.mark.parametrize("decades", [1, 6])
def test_with_fewer_residuals_than_parameters_conjugate_gradients_go_first(decades):
    A, x0 = matrix(100, decades)[::2], torch.zeros(100, dtype=torch.float64)
    solve = mo.compile(
        mo.levenberg_marquardt, mo.Euclidean(100), lambda x, A: A @ (x - 1), x0=x0, args=(A,)
    )
    assert solve.explain().linear_solver == BOTH
    assert (result := solve()).converged and result.backend == "native"
    assert (A @ (result.point - 1) / A.norm(dim=1)).abs().max() < 1e-8


@pytest.mark.parametrize("batch", [False, True])
def test_a_dense_step_is_taken_only_where_conjugate_gradients_fail(
    batch, nothing_is_cheap, monkeypatch
):
    easy, hard = matrix(70, 0.3), matrix(70, 6)
    if batch:
        easy, hard = torch.stack([easy, easy]), torch.stack([easy, hard])
    grams, matmul = [], torch.matmul

    def counting(a, b, **out):
        grams.append(a.shape[-2:] == b.shape[-2:] == (70, 70))
        return matmul(a, b, **out)

    monkeypatch.setattr(torch, "matmul", counting)
    solve = compiled(hard, backend="replay", batch=batch)
    assert solve.explain().linear_solver == BOTH
    for A, is_hard in ((hard, True), (easy, False)):
        grams.clear()
        assert_exact(result := solve(None, A))
        assert result.backend == "replay" and any(grams) == is_hard


def test_the_choice_follows_cost_and_memory():
    assert chosen.choose(500, 2000, 1) is chosen.ChosenDense
    assert chosen.choose(3000, 10_000, 1) is chosen.DenseIfNeeded
    assert chosen.choose(3000, 10**6, 1) is chosen.choose(500, 2000, 1000) is MatrixFree


def test_a_solve_by_conjugate_gradients_resumes_at_the_defaults(tmp_path):
    M, A = mo.Product([mo.Sphere(4), mo.Positive(3, 1), mo.Euclidean(63)]), matrix(70, 1)
    x0, target = (M.random_point(generator=torch.Generator().manual_seed(i)) for i in range(2))

    def solve(**options):
        def residuals(x):
            return A @ (to_vector(x) - to_vector(target))

        return mo.levenberg_marquardt(M, residuals, x0=x0, **options)

    solve(dense=False, backend="eager", max_iterations=2, checkpoint=tmp_path / "saved")
    result = solve(backend="replay", resume=tmp_path / "saved")
    assert result.converged and result.iterations < 60
    torch.testing.assert_close(result.point, target, rtol=0, atol=1e-7)


def test_a_large_system_does_not_drift_along_a_gauge(monkeypatch):
    monkeypatch.setattr(dense_gauss_newton, "_COSTLY_ORDER", 0)
    J = matrix(40, 3)[:35]
    J, b = torch.cat([J, J]), torch.linspace(0, 1, 70, dtype=J.dtype)
    norms = J.norm(dim=0)
    problem = mo.Euclidean(40), lambda x: J @ x - b
    result = mo.levenberg_marquardt(*problem, x0=J.new_zeros(40), backend="replay")
    assert result.converged
    shortest = torch.linalg.pinv(J / norms) @ b / norms
    assert (result.point - shortest).norm() < 1e-7 * shortest.norm()


def test_panels_factorise_as_torch_does():
    a = matrix(300, 2)
    gram, low, info = torch.empty_like(a), torch.empty_like(a), torch.ones((), dtype=torch.int32)
    panels._gram(a, gram)
    panels._cholesky(gram, low, info)
    torch.testing.assert_close((gram, low), (a @ a.T, torch.linalg.cholesky(a @ a.T)))
    assert info == 0
    gram[200, 200] = -1
    panels._cholesky(gram, low, info)
    assert info == torch.linalg.cholesky_ex(gram).info == 201


def test_old_pickles_find_the_dense_solver():
    assert pickle.loads(b"cmanifold_opt.solvers.gauss_newton\nDense\n.") is Dense


def test_recording_a_step_that_may_never_run_factorises_nothing(nothing_is_cheap, monkeypatch):
    factors, cholesky_ex = [], torch.linalg.cholesky_ex

    def of_indefinite(a):
        factors.append(cholesky_ex(a - torch.inf))
        return factors[-1]

    monkeypatch.setattr(torch.linalg, "cholesky_ex", of_indefinite)
    assert_exact(compiled(matrix(520, 0.3), backend="replay")())
    assert factors and not any(factor.info for factor in factors)
