"""The code that builds CUDA graphs, against a stand-in that needs no GPU."""

import gc
import itertools
import math
import warnings
from functools import partial

import pytest
import torch
from manifold_opt.compiler.cuda.ladder import Ladder

import manifold_opt as mo
from manifold_opt.compiler.cuda import conditional, executable, functions, memory
from manifold_opt.compiler.ir.passes import optimize
from manifold_opt.compiler.ir.translate import translate
from manifold_opt.compiler.trace.iteration import record_iteration
from manifold_opt.compiler.trace.recorder import Recorder
from manifold_opt.driver.building import programs
from manifold_opt.helpers.control import branch, while_loop

from .problems import normal, quadratic_form, symmetric, tensor, unit

pytest.importorskip("cuda.bindings")
from .stand_in_cuda import RuleBroken, StandInGpu, build_condition_kernel, driver

A, SPHERE, X0 = symmetric(6), mo.Sphere(6), unit(6)


@pytest.fixture(scope="module")
def kernel(tmp_path_factory):
    return build_condition_kernel(tmp_path_factory.mktemp("kernel"))


@pytest.fixture
def gpu(monkeypatch, kernel):
    monkeypatch.setattr(executable, "SECONDS_PER_LAUNCH", math.inf)
    programs.forget_programs()
    yield StandInGpu(monkeypatch, kernel)
    programs.forget_programs()


def compiled(cost=quadratic_form, solver=mo.trust_regions, M=SPHERE, x0=X0, args=(A,), **options):
    return mo.compile(solver, M, cost, None, x0, args=args, **options)


def assert_as_eager(result, backend, **problem):
    reference = compiled(**problem, backend="eager")()
    assert result.backend == backend
    assert (result.status, result.iterations) == (reference.status, reference.iterations)
    assert result.evaluations == reference.evaluations
    torch.testing.assert_close(result.point, reference.point, atol=1e-9, rtol=0)
    torch.testing.assert_close(result.history.cost, reference.history.cost, atol=1e-9, rtol=0)


@pytest.mark.parametrize("architecture", [(7, 5), (9, 0), (12, 0)])
def test_condition_kernel_compiles_with_nvrtc(architecture):
    binary = conditional.condition_kernel(*architecture)
    assert binary.startswith(b"\x7fELF")
    assert b"set_condition" in binary


def test_stand_in_rejects_a_call_that_the_bindings_would(gpu):
    if torch.cuda.is_available():
        pytest.skip("with a real driver, the GPU tests check the calls")
    with pytest.raises(RuleBroken, match="rejects"):
        driver.cuGraphCreate("flags")


@pytest.mark.parametrize("solver", [mo.trust_regions, mo.gradient_descent])
def test_nested_loops_run_in_one_launch(gpu, solver):
    M = mo.Product([mo.Grassmann(6, 2), SPHERE])
    problem = {
        "cost": lambda x, A: torch.trace(x[0].T @ A @ x[0]) + x[1] @ A @ x[1],
        "solver": solver,
        "M": M,
        "x0": M.random_point(generator=torch.Generator().manual_seed(0)),
        "max_iterations": 12,
    }
    solve = compiled(**problem, strict=True)
    gpu.launches.clear()
    gpu.stream.cuda_stream = 2**45
    result = solve()
    assert_as_eager(result, "cuda_graph", **problem)
    assert result.iterations > 5
    assert gpu.launches == [2**45] * 2  # the start, and all steps
    assert solve.explain().callbacks == ()


def test_new_values_need_no_new_capture(gpu):
    solve = compiled()
    first, captures = solve(), gpu.captures
    x0, matrix = unit(6, 5), symmetric(6, 5)
    assert_as_eager(solve(x0, matrix), "cuda_graph", x0=x0, args=(matrix,))
    plain = mo.trust_regions(SPHERE, quadratic_form, None, x0, args=(matrix,))
    assert_as_eager(plain, "cuda_graph", x0=x0, args=(matrix,))
    assert_as_eager(first, "cuda_graph")
    assert gpu.captures == captures


def test_zero_trips(gpu):
    minimiser = torch.linalg.eigh(A).eigenvectors[:, 0]
    solve = compiled(x0=minimiser)
    assert_as_eager(solve(), "cuda_graph", x0=minimiser)
    assert solve().iterations == 0
    assert_as_eager(solve(X0), "cuda_graph")
    assert solve(X0, max_time=0).status is mo.Status.MAX_TIME


def test_solve_goes_on_over_many_launches(gpu, monkeypatch):
    monkeypatch.setattr(executable, "SECONDS_PER_LAUNCH", 0)
    assert_as_eager(compiled()(), "cuda_graph")


def test_graphs_are_freed(gpu):
    gc.disable()
    try:
        solve = compiled()
        solve()
        assert gpu.held
        programs.forget_programs()
        del solve
        assert not gpu.held
    finally:
        gc.enable()


def test_constant_masks_and_sparse_matrices_stay_in_the_graph(gpu):
    def cost(x, matrix):
        y = x.clone()
        y[x > 0.5] = 0.5
        return x @ (matrix @ x) + y[A[0] > 0].sum()

    first, second = (A.where(A.abs() > cut, 0).to_sparse() for cut in (0.2, 0.6))
    solve = compiled(cost, args=(first,), strict=True)
    for matrix in (first, 2 * first, second):
        assert_as_eager(solve(X0, matrix), "cuda_graph", cost=cost, args=(matrix,))


def test_failed_factorisation_ends_the_solve_with_torchs_error(gpu):
    def cost(x):
        return torch.linalg.cholesky(torch.diag(x)).square().sum()

    solve = compiled(cost, M=mo.Euclidean(2), x0=tensor(3, 3), args=(), strict=True)
    with pytest.raises(torch.linalg.LinAlgError, match="not positive-definite"):
        solve()
    assert solve(max_iterations=1).backend == "cuda_graph"


def test_every_loop_is_capped(gpu, monkeypatch):
    monkeypatch.setattr(conditional, "MAX_TRIPS", 3)
    with pytest.raises(RuntimeError, match="stopped after 3 trips"):
        compiled()()


def spectral(x, A):
    return torch.linalg.eigvalsh(A + torch.diag(x)).exp().sum()


def with_digamma(x, A):
    return quadratic_form(x, A) + torch.digamma(x + 3).sum()


STEPS_DOWN = {
    "old driver": ("driver_version", 12020, quadratic_form, "cuda_graph_masked", "12.2"),
    "forbidden node": ("allocating", {"digamma"}, with_digamma, "cuda_graph_masked", "MEM_ALLOC"),
    "wrong graph": ("skips_loops", True, quadratic_form, "cuda_graph_masked", "first step"),
    "known sync": (
        "driver_version",
        13000,
        spectral,
        "cuda_graph_split",
        r"_linalg_eigh at .*py:\d",
    ),
    "unknown sync": (
        "syncing",
        {"digamma"},
        with_digamma,
        "cuda_graph_split",
        r"digamma at .*py:\d",
    ),
    "failed capture": ("uncapturable", {"digamma"}, with_digamma, "cuda_graph_split", "digamma at"),
    "no capture at all": ("uncapturable", {"mul"}, quadratic_form, "replay", "not permitted"),
}


@pytest.mark.parametrize("name", STEPS_DOWN)
def test_each_step_down_is_right_and_says_so_once(gpu, name):
    attribute, value, cost, backend, words = STEPS_DOWN[name]
    setattr(gpu, attribute, value)
    with pytest.warns(mo.SlowPathWarning, match=words) as caught:
        solve = compiled(cost)
    assert len(caught) == 1
    with warnings.catch_warnings(action="error"):
        assert_as_eager(solve(), backend, cost=cost)
    explanation = solve.explain()
    assert explanation.backend == backend
    assert explanation.notes[0] in str(caught[0].message)
    assert explanation.device_resident == (backend != "cuda_graph_split")
    with pytest.raises(mo.SlowPathError, match=words):
        compiled(cost, strict=True)


def test_only_the_op_that_syncs_leaves_the_graph(gpu):
    with pytest.warns(mo.SlowPathWarning):
        solve = compiled(spectral)
    assert {call.op for call in solve.explain().callbacks} == {"_linalg_eigh"}
    gpu.launches.clear()
    result = solve()
    assert result.evaluations.hessian > result.iterations
    # One launch on either side of that op, however long the inner loop, and four for the start.
    assert len(gpu.launches) <= 3 * result.iterations + 4


def test_masked_graph_takes_several_trips_per_launch(gpu):
    gpu.driver_version = 12000
    with pytest.warns(mo.SlowPathWarning):
        solve = compiled(x0=unit(40), M=mo.Sphere(40), args=(symmetric(40),))
    gpu.launches.clear()
    result = solve()
    assert len(gpu.launches) - 2 * result.iterations < result.evaluations.hessian / 2


def test_graph_is_checked_on_its_first_real_step(gpu):
    gpu.skips_loops = True
    solve = compiled(max_iterations=0)
    with pytest.warns(mo.SlowPathWarning, match="first step"):
        assert_as_eager(solve(max_iterations=1000), "cuda_graph_masked")


def test_ctrl_c_between_any_two_copies_leaves_a_whole_step(gpu, monkeypatch):
    """With no graph of it, a step's results reach their buffers in several copies."""
    monkeypatch.setattr(functions, "fused", functions.plain)
    solve = compiled(solver=mo.adam, backend="inductor", max_iterations=3)
    whole, real, steps = solve(), memory.copy_all, set()

    def interrupted(calls, moment, *tensors):
        if next(calls) == moment:
            raise KeyboardInterrupt
        real(*tensors)

    for moment in itertools.count():
        monkeypatch.setattr(memory, "copy_all", partial(interrupted, itertools.count(), moment))
        try:
            solve(max_time=100)
            break
        except KeyboardInterrupt as error:
            if (part := getattr(error, "result", None)) is None:
                continue
        steps.add(int(part.iterations))
        resumed = solve(resume=part)
        assert torch.equal(resumed.point, whole.point)
        assert torch.equal(resumed.history.cost, whole.history.cost)
    assert steps == {0, 1, 2, 3}


def test_fused_blocks_are_captured(gpu):
    problem = {"solver": mo.gradient_descent, "max_iterations": 10}
    solve = compiled(**problem, fuse=True, strict=True)
    assert_as_eager(solve(), "cuda_graph", **problem)
    assert solve.explain().kernels == 3


class Repeating:
    """Applies `function` to a vector on each step, and logs it."""

    def __init__(self, function):
        self.function = function

    def init(self, inputs):
        return inputs[0]

    def step(self, inputs, state):
        return self.function(state)

    def running(self, state):
        return state.isfinite().all()

    def log_row(self, state):
        return state

    outputs = log_row


def log_of(function, start, steps):
    program = optimize(translate(record_iteration(Repeating(function), [start]), Recorder()))
    inputs = [start, tensor()]
    ladder = Ladder(program, inputs, graphs=True, fuse=False)
    run = ladder.start(inputs)
    rows = run.advance(steps)
    run.close()
    return ladder.name, rows


@pytest.mark.parametrize(
    ("version", "backend"), [(13000, "cuda_graph"), (12000, "cuda_graph_masked")]
)
def test_branches_and_loops_within_each_other(gpu, version, backend):
    def collatz(x):
        def halve(pair):
            return pair[1] / 2, pair[0] / 2  # the swap makes each carry the other's source

        def while_even():
            return while_loop(lambda pair: (pair[0] % 2 == 0).all(), halve, (x, x))[0]

        return branch((x % 2 == 0).all(), while_even, lambda: 3 * x + 1)

    gpu.driver_version = version
    name, rows = log_of(collatz, tensor(7), 8)
    assert name == backend
    assert rows.flatten().tolist() == [7, 22, 11, 34, 17, 52, 13, 40, 5]


@pytest.mark.parametrize(
    ("draw", "mean", "deviation"),
    [
        (torch.rand_like, 0.5, 12**-0.5),
        (torch.randn_like, 0, 1),
        (lambda x: torch.empty_like(x).uniform_(2, 4), 3, 3**-0.5),
        (lambda x: torch.empty_like(x).normal_(1, 2), 1, 2),
        (lambda x: torch.randint(3, 6, x.shape).double(), 4, (2 / 3) ** 0.5),
        (lambda x: torch.bernoulli(torch.full_like(x, 0.2)), 0.2, 0.4),
        (lambda x: torch.dropout(torch.ones_like(x), 0.2, True), 1, 0.5),
        (lambda x: torch.native_dropout(torch.ones_like(x), 0.2, True)[0], 1, 0.5),
    ],
)
def test_each_trip_draws_fresh_numbers(gpu, draw, mean, deviation):
    def sample(seed):
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seed)
            name, rows = log_of(draw, normal(2000), 20)
        assert name == "cuda_graph"
        return rows[1:]

    rows = sample(0)
    assert rows.mean().item() == pytest.approx(mean, abs=0.02 * deviation)
    assert rows.std().item() == pytest.approx(deviation, rel=0.02)
    assert (torch.corrcoef(rows) - torch.eye(20)).abs().max() < 0.1
    assert torch.equal(rows, sample(0))
    assert not torch.equal(rows, sample(1))
