"""Kernels that are divided into parts, and the threads that run those."""

import itertools
import math

import pytest
import torch

import manifold_opt as mo
from manifold_opt.compiler.cpu import cholesky, executable, forms, parts, threads, toolchain
from manifold_opt.compiler.cpu.workspace import THREADS
from manifold_opt.helpers.derivatives import eigh_any_signs
from manifold_opt.helpers.trees import leaves
from manifold_opt.problem import linear_solvers

from ...support.manifold_examples import seeded
from ...support.problems import normal, run_python, script_in
from ...support.programs import FLOATS, Case, Compiled, Draw, check, closely
from ...support.sampling import sampled
from ...support.shared_kernels import compile_whole

floats = pytest.mark.parametrize("dtype", sampled(FLOATS, 2), ids=str)
with_openmp = pytest.mark.skipif(not threads.OPENMP, reason="torch has no OpenMP here")


@pytest.fixture
def divided(monkeypatch):
    """Small kernels have parts too, which three threads run."""
    monkeypatch.setattr(parts, "_CYCLES_PER_PART", 4)
    monkeypatch.setattr(executable, "thread_count", lambda: 3 if threads.OPENMP else 1)
    monkeypatch.setattr(forms, "known_forms", {})


def check_in_parts(cases, **options):
    """Each case must have a kernel of several parts."""
    cases = list(cases)
    plan = check(cases, **options).built("native").plan
    assert len({step.argument for step in plan.instructions if step.parts > 1}) >= len(cases)


@floats
def test_loops_and_reductions(divided, dtype):
    draw = Draw(dtype)
    functions = {
        "pointwise": lambda x: (2 * x + 1, x > 0),
        "totals": lambda x: (x.sum(), x.amax(), (x > 7).any(), (x > 0).sum()),
        "first axis": lambda x: (x.sum(0), x.amin(0)),
        "last axis": lambda x: (x.sum(-1), (x > -8).all(-1)),
    }
    shapes = [(1003,), (301, 7), (67, 45), (5, 40, 37)]
    pairs = itertools.product(functions.items(), shapes)
    cases = [Case((name, shape), f, [draw.whole(*shape)]) for (name, f), shape in pairs]
    cases[4].args[0][900] = math.nan
    check_in_parts(cases)


@floats
def test_products(divided, dtype):
    draw = Draw(dtype)
    shapes = [((603, 5), (5, 3)), ((3, 1003), (1003, 5)), ((40, 1003), (1003, 3))]
    shapes += [((9, 40, 40), (40, 3)), ((70, 6, 6), (70, 6, 6)), ((40, 9), (9, 700))]
    cases = [Case(s, torch.matmul, [draw.whole(*shape) for shape in s]) for s in shapes]
    cases.append(Case("gram", lambda x: -x.T @ -x, [draw.whole(1003, 4)]))
    sparse = draw.whole(53, 40).relu().to_sparse_csr()
    cases.append(Case("sparse", lambda x: sparse @ x, [draw.whole(40, 5)]))
    check_in_parts(cases, callbacks={"to_sparse_csr", "check_csr"})


@floats
def test_gathers_and_scatters(divided, dtype):
    draw, indices = Draw(dtype), torch.randint(11, (2, 1003), generator=seeded())

    def over_edges(x, i, j):
        terms = x[i] * x[j]
        return terms.sum(), torch.zeros_like(x).index_add(0, i, terms).index_add(0, j, -2 * terms)

    def in_rows(x, values, index):
        return x.scatter_add(1, index, values), x.gather(1, index)

    cases = [Case(w, over_edges, [draw.whole(11, w), *indices]) for w in (1, 3, 10, 70)]
    rows = [draw.whole(59, 11), draw.whole(59, 17), indices[0].view(59, 17)]
    check_in_parts([*cases, Case("rows", in_rows, rows)])


@floats
def test_stacks_of_factorisations(divided, dtype):
    def factorised(a, b):
        low = torch.linalg.cholesky_ex(a).L
        return low, torch.linalg.solve_triangular(low, b, upper=False), eigh_any_signs(a)[0]

    draw, cases = Draw(dtype), []
    for batch, sides in [((37,), 2), ((3, 5), 2), ((), 70)]:
        root = draw.normal(*batch, 4, 4)
        args = [root @ root.mT + 4 * torch.eye(4), draw.normal(*batch, 4, sides)]
        cases.append(Case(batch, factorised, args, closely))
    check_in_parts(cases)


@with_openmp
def test_any_number_of_threads_gives_the_same_bits(monkeypatch):
    n, count = 2000, 30_000
    i, j = torch.randint(n, (2, count), generator=seeded())

    def function(X):
        terms = (X[i] - X[j]).sin()
        return terms.sum(), X.T @ X.index_add(0, i, terms), (X * X.exp()).sum(0)

    X, results = normal(n, 12), []
    native = (compiled := Compiled(function, [X])).built("native")
    for number in (1, 2, 5):
        monkeypatch.setattr(executable, "thread_count", lambda number=number: number)
        results.append(compiled.run_on("native", [X]))
        assert native.idle.pop().machine[THREADS] == number
    assert native.plan.has_parts
    torch.testing.assert_close(results[0], function(X))
    for other in results[1:]:
        assert all(map(torch.equal, leaves(results[0]), leaves(other)))


@with_openmp
def test_sparse_solver_gives_the_same_bits_on_any_number(monkeypatch):
    """With no anchor and so small a shift, factorisations fail, which all threads must notice."""
    monkeypatch.setitem(linear_solvers._SHIFT, torch.float64, 1e-30)
    i, j = torch.randint(300, (2, 1500), generator=seeded())
    truth, results = normal(300, 4), []

    def residuals(x, i, j, seen):
        return (x[i] - x[j]).sinh() - seen

    options = {"args": (i, j, (truth[i] - truth[j]).sinh()), "linear_solver": "sparse"}
    solve = mo.compile(
        mo.levenberg_marquardt, mo.Euclidean(300, 4), residuals, None, 0.9 * truth, **options
    )
    for number in (1, 2, 5):
        for module in (executable, cholesky):
            monkeypatch.setattr(module, "thread_count", lambda number=number: number)
        results.append(solve())
    assert {(result.backend, result.converged) for result in results} == {("native", True)}
    assert results[0].cost < 1e-18
    assert all(torch.equal(result.point, results[0].point) for result in results)


def test_several_compilers_share_one_source(monkeypatch, tmp_path):
    log = tmp_path / "log"
    monkeypatch.setenv("CC", str(script_in(tmp_path, f'echo "$@" >> {log}; exec cc "$@"')))
    monkeypatch.setattr(toolchain, "_compile", compile_whole)
    monkeypatch.setattr(toolchain, "_CHARACTERS_PER_UNIT", 100)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 3)
    before, x = mo.cache_info().compilations, normal(9, 5)
    check([Case("several", lambda x: ((x @ x.T).exp(), x.exp().sum(0)), [x], closely)])
    assert [line.count("-DUNIT=") for line in log.read_text().splitlines()] == [1, 1, 1, 0]
    assert log.read_text().count(" -x c ") == 3
    assert mo.cache_info().compilations == before + 1


def test_small_problem_has_no_parts():
    compiled = Compiled(lambda A, X: (X * (A @ X)).exp().sum(), [normal(100, 100), normal(100, 5)])
    assert not compiled.built("native").plan.has_parts


@pytest.mark.parametrize("columns", sampled([3, 1, 9], 3))
def test_large_symmetric_matrix(columns):
    def cost(X, A):
        return (X * (A @ X)).sum()

    M, G = mo.Euclidean(1501, columns), normal(1501, 1501)
    x0, options = M.random_point(generator=seeded()), {"max_iterations": 1, "learning_rate": 1.0}
    solve = mo.compile(mo.stochastic_gradient, M, cost, None, x0, args=(G,), momentum=0, **options)
    assert solve.explain().callbacks == ()
    for A in (G + G.T, G):
        result = solve(x0, A)
        assert result.backend == "native"
        torch.testing.assert_close(result.point, x0 - (A + A.T) @ x0)


@with_openmp
def test_solve_starts_torchs_threads_and_a_fork_can_solve_too():
    script = """
        import os, signal, torch, manifold_opt as mo
        M, options = mo.Euclidean(100_000), {"max_iterations": 2, "check": False}
        torch.set_num_threads(1)
        cost, x0 = lambda x: x.cosh().sum(), torch.ones(M.dim)
        solve = mo.compile(mo.gradient_descent, M, cost, None, x0, **options)
        alone = solve().cost
        torch.set_num_threads(3)
        assert solve().cost == alone
        before = len(os.listdir("/proc/self/task"))
        torch.ones(10**6).sum()
        assert len(os.listdir("/proc/self/task")) == before
        if not (child := os.fork()):
            signal.alarm(30)
            os._exit(int(solve().cost != alone))
        print(os.waitpid(child, 0)[1], solve().backend, torch.get_num_threads())
    """
    assert run_python(script) == "0 native 3"
