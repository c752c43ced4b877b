"""Each way in which a card can let a solve down, given to the emulated one."""

import gc
import sys
import warnings

import pytest
import torch

import manifold_opt as mo
from manifold_opt.compiler.cuda import capture, nests
from manifold_opt.compiler.runtime import inductor
from manifold_opt.staging import cache as memory_cache

from ..support.problems import normal, quadratic_form, symmetric, unit
from ..support.solver_examples import cost_for
from .solving import assert_as_native, assert_lowest_eigenvector, compiled

pytestmark = pytest.mark.usefixtures("card", "spread")


def spectral(x, A):
    return torch.linalg.svdvals(A + torch.diag(x)).exp().sum()


def with_digamma(x, A):
    return quadratic_form(x, A) + torch.digamma(x + 3).sum()


# What is asked for, the card's fault, the cost, what runs, and what the warning says.
STEPS_DOWN = {
    "old driver": ("cuda_graph", {"driver_version": 12020}, quadratic_form, "_masked", "12.2"),
    "no NVRTC": ("auto", {"nvrtc_fails": True}, quadratic_form, "_masked", "NVRTC failed"),
    "wrong graph": ("cuda_graph", {"skips_loops": True}, quadratic_form, "_masked", "first step"),
    "call of torch": ("cuda_kernel", {}, with_digamma, "", r"one kernel.*digamma\)"),
    "known sync": ("auto", {}, spectral, "_split", r"_linalg_svd at .*py:\d"),
    "unknown sync": ("auto", {"syncing": {"digamma"}}, with_digamma, "_split", r"digamma at .*py"),
    "failed capture": ("auto", {"uncapturable": {"digamma"}}, with_digamma, "_split", "digamma at"),
    "allocation": (
        "auto",
        {"allocating": {"digamma"}},
        with_digamma,
        "_split",
        "digamma.*MEM_ALLOC",
    ),
    "no capture at all": (
        "auto",
        {"nvrtc_fails": True, "uncapturable": {"mul"}},
        quadratic_form,
        None,
        "NVRTC failed.*torch's ops cannot be used.*Meanwhile, the solve runs on the replay",
    ),
}


@pytest.mark.parametrize("name", STEPS_DOWN)
def test_each_fallback_is_right_and_says_so_once(card, name, monkeypatch, tmp_path):
    monkeypatch.setenv("MANIFOLD_OPT_CACHE", str(tmp_path))
    asked, faults, cost, suffix, words = STEPS_DOWN[name]
    backend = "replay" if suffix is None else f"cuda_graph{suffix}"
    for fault, value in faults.items():
        setattr(card, fault, value)
    with pytest.warns(mo.SlowPathWarning, match=words) as caught:
        solve = compiled(asked, cost)
    assert len(caught) == 1
    with warnings.catch_warnings(action="error"):
        result = solve()
    assert_as_native(result, backend, cost=cost)
    explanation = solve.explain()
    assert explanation.backend == backend
    assert explanation.notes[0] in str(caught[0].message)
    assert explanation.device_resident == (suffix != "_split")
    with pytest.raises(mo.SlowPathError, match=words.partition(".*Meanwhile")[0]):
        compiled(asked, cost, strict=True)


def test_one_kernel_needs_no_new_driver(card):
    card.driver_version = 12000
    assert_lowest_eigenvector(compiled("auto", strict=True)(), "cuda_kernel")


def test_wrong_kernel_is_caught_by_its_first_step(monkeypatch):
    real = nests.formula
    monkeypatch.setattr(nests, "formula", lambda op, dtype: real(op.replace("sub", "add"), dtype))
    with pytest.warns(mo.SlowPathWarning, match="One kernel .* its first step gave"):
        assert_lowest_eigenvector(compiled("auto")(), "cuda_graph_masked")
    with pytest.warns(mo.SlowPathWarning, match="One kernel .* its first step gave"):
        batch = compiled("auto", args=(torch.stack([symmetric(6)] * 2),), batch=True)()
    assert_lowest_eigenvector(batch.instance(1), "cuda_graph_masked")


def test_small_error_in_a_gradient_is_not_hidden_by_a_large_cost(monkeypatch):
    real = nests.libm_name
    monkeypatch.setattr(nests, "libm_name", lambda op: real(op.replace("cosh", "sinh")))
    with pytest.warns(mo.SlowPathWarning, match="first step gave"):
        compiled("auto", lambda x, A: 1e6 + x.sinh().sum(), solver=mo.gradient_descent)


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32], ids=str)
@pytest.mark.parametrize("solver", [mo.lbfgs, mo.trust_regions, mo.levenberg_marquardt])
def test_roundoff_at_a_solution_is_no_reason_to_fall_back(solver, dtype):
    A, x = normal(30, 5, dtype=dtype), normal(5, seed=1, dtype=dtype)
    problem = {
        "cost": cost_for(solver, lambda x, A, b: A @ x - b),
        "solver": solver,
        "strict": True,
    }
    problem |= {"M": mo.Euclidean(5), "args": (A, A @ x)}
    solve = compiled("auto", **problem, x0=x, min_gradient_norm=0, max_iterations=2)
    for distance in (0, 1e-14, 1e-6, 1):
        assert solve((x + distance).cuda()).backend == "cuda_kernel"
    batch = compiled("auto", **problem, x0=torch.stack([x, x + 1]), batch=(None, None))()
    assert batch.backend == "cuda_kernel"


def test_cost_in_python_has_one_warning():
    with pytest.warns(mo.SlowPathWarning, match="runs in Python") as caught:
        result = compiled("auto", lambda x, A: x @ A @ x if x[0] < 2 else x.sum())()
    assert len(caught) == 1
    assert_lowest_eigenvector(result, "cuda_graph_split")


def test_graph_is_checked_on_its_first_real_step(card):
    card.skips_loops = True
    solve = compiled("cuda_graph", max_iterations=0)
    with pytest.warns(mo.SlowPathWarning, match="first step"):
        assert_lowest_eigenvector(solve(max_iterations=1000), "cuda_graph_masked")


def test_without_cuda_bindings_torch_captures_the_graphs(monkeypatch):
    for name in ("driver", "nvrtc"):
        monkeypatch.setitem(sys.modules, f"cuda.bindings.{name}", None)
    monkeypatch.setattr(capture, "_idle_streams", {torch.device("cuda", 0): []})
    with pytest.warns(mo.SlowPathWarning, match="cuda-bindings is missing"):
        assert_lowest_eigenvector(compiled("auto")(), "cuda_graph_masked")


def test_use_of_the_default_stream_does_not_spoil_a_capture():
    x = torch.ones(3, device="cuda")

    def function():
        with torch.cuda.stream(torch.cuda.default_stream()):  # as another thread may
            torch.zeros(3, device="cuda")
        x.add_(1)

    capturer = capture.Capturer(x.device)
    capturer.capture(function, x.zero_).replay()
    assert x.tolist() == [2, 2, 2]  # the last warm-up, and the graph


def test_only_the_op_that_syncs_leaves_the_graph(card):
    with pytest.warns(mo.SlowPathWarning):
        solve = compiled("auto", spectral)
    assert {call.op for call in solve.explain().callbacks} == {"_linalg_svd"}
    card.clear()
    result = solve()
    assert result.evaluations.hessian > result.iterations
    assert card.eager_ops["_linalg_svd"] <= 2 * result.iterations + 2
    # A few launches around that op, however long the inner loop.
    assert len(card.launches) <= 8 * result.iterations + 4


def test_masked_graph_takes_several_trips_per_launch(card):
    card.driver_version = 12000
    with pytest.warns(mo.SlowPathWarning):
        solve = compiled("cuda_graph", x0=unit(40), M=mo.Sphere(40), args=(symmetric(40),))
    card.clear()
    result = solve()
    assert_lowest_eigenvector(result, "cuda_graph_masked", symmetric(40))
    assert len(card.launches) - 3 * result.iterations < result.evaluations.hessian / 2


def test_masked_graph_serves_sparse_data_checks_and_draws(card):
    def cost(x, S):
        noise = 0 * torch.rand_like(x).sum()
        return x @ (S @ x) + torch.linalg.cholesky(torch.diag(x + 2)).sum() + noise

    card.driver_version = 12000
    problem = {"cost": cost, "solver": mo.adam, "args": (symmetric(6).to_sparse(),)}
    with pytest.warns(mo.SlowPathWarning):
        result = compiled("cuda_graph", **problem, max_iterations=5)()
    assert_as_native(result, "cuda_graph_masked", **problem, max_iterations=5)


def test_fuse_compiles_the_masked_graphs_steps(card, monkeypatch):
    """Inductor needs a real card, so its place is taken by the function that it would compile."""
    card.driver_version, stretches = 12000, []
    monkeypatch.setattr(inductor, "compile_with_inductor", lambda f, _: stretches.append(f) or f)
    with pytest.warns(mo.SlowPathWarning, match="12.0"):
        solve = compiled("cuda_graph", fuse=True)
    assert_lowest_eigenvector(solve(), "cuda_graph_masked")
    assert len(stretches) == 3  # before, inside and after the inner loop


@pytest.mark.parametrize("backend", ["cuda_kernel", "cuda_graph"])
def test_out_of_memory_is_reported_as_itself(card, backend):
    matrices = torch.stack([symmetric(6)] * 3000).cuda()
    gc.collect()
    card.memory_limit = torch.cuda.memory_allocated() + 400_000
    with pytest.raises(torch.OutOfMemoryError):
        compiled(backend, args=(matrices,), batch=True)


@pytest.mark.parametrize("backend", ["cuda_kernel", "cuda_graph"])
def test_modules_and_graphs_are_freed(card, backend):
    gc.collect()
    before = set(card.handles)
    gc.disable()
    try:
        solve = compiled(backend)
        solve()
        assert set(card.handles) > before
        memory_cache.forget_programs()
        del solve
        assert set(card.handles) == before
    finally:
        gc.enable()
