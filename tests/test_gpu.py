"""Solves on a GPU. Each test also runs on the stand-in, so that it is sound before it meets one."""

import gc
import math
import sys
import warnings
from functools import partial

import pytest
import torch

import manifold_opt as mo
from benchmarks import census
from manifold_opt.compiler.cuda import conditional, executable
from manifold_opt.driver.building import programs
from manifold_opt.helpers.trees import leaves, map_leaves

from .manifold_examples import DTYPES, KINDS, flatten, seeded
from .problems import normal, quadratic_form, symmetric, tensor, unit
from .solver_examples import ALL, STOCHASTIC, cost_for, name_of

SOLVERS = pytest.mark.parametrize("solver", [mo.trust_regions, mo.gradient_descent])
A, SPHERE, X0 = symmetric(6), mo.Sphere(6), unit(6)


@pytest.fixture(scope="module")
def kernel(tmp_path_factory):
    pytest.importorskip("cuda.bindings")
    from .stand_in_cuda import build_condition_kernel

    return build_condition_kernel(tmp_path_factory.mktemp("kernel"))


@pytest.fixture(params=["on_card", "stand_in"])
def device(request, monkeypatch):
    monkeypatch.setattr(executable, "SECONDS_PER_LAUNCH", math.inf)  # no count depends on a clock
    programs.forget_programs()
    request.addfinalizer(programs.forget_programs)
    if request.param == "on_card":
        if not torch.cuda.is_available():
            pytest.skip("needs a GPU")
        return torch.device("cuda", 0)
    kernel = request.getfixturevalue("kernel")
    from .stand_in_cuda import StandInGpu

    StandInGpu(monkeypatch, kernel)
    return torch.device("cpu")


def compiled(
    device, cost=quadratic_form, solver=mo.trust_regions, M=SPHERE, x0=X0, args=(A,), **options
):
    """The costs here capture no tensor, so this puts all of a problem on the device."""
    x0, args = map_leaves(lambda leaf: leaf.to(device), (x0, args))
    return mo.compile(solver, M, cost, None, x0, args=args, **options)


def assert_as_eager(device, result, backend="cuda_graph", **problem):
    reference = compiled(device, **problem, backend="eager")(generator=seeded())
    assert (result.backend, result.status) == (backend, reference.status)
    assert {leaf.device for leaf in (*leaves(result.point), result.cost)} == {device}
    # Sums on a GPU are rounded in another order, so paths may part once steps are tiny.
    close, near = (1e-9, 1e-4) if result.cost.dtype == torch.float64 else (1e-3, 5e-2)
    torch.testing.assert_close(result.point, reference.point, atol=near, rtol=0)
    for figure in (lambda r: r.cost, lambda r: r.history.cost[:3]):
        torch.testing.assert_close(figure(result), figure(reference), atol=close, rtol=close)
    assert len(result.history) == result.iterations + 1


def assert_lowest_eigenvector(result, matrix=A, backend="cuda_graph"):
    values, vectors = torch.linalg.eigh(matrix)
    assert (result.backend, result.converged) == (backend, True)
    assert result.cost.item() == pytest.approx(values[0].item(), abs=1e-9)
    assert (result.point.cpu() @ vectors[:, 0]).abs().item() == pytest.approx(1, abs=1e-9)


@SOLVERS
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_eigenspace_is_lapacks(device, solver, dtype):
    # A gap after the third eigenvalue keeps gradient descent short.
    matrix = 0.05 * symmetric(40) + torch.diag(torch.arange(40) >= 3)
    M = mo.Grassmann(40, 3)
    problem = {
        "cost": lambda X, A: torch.trace(X.T @ A @ X),
        "solver": solver,
        "M": M,
        "x0": M.random_point(generator=seeded(), dtype=dtype),
        "args": (matrix.to(dtype),),
        "min_gradient_norm": (tolerance := 1e-7 if dtype == torch.float64 else 5e-3),
    }
    solve = compiled(device, **problem, strict=True)
    result = solve()
    assert result.converged
    assert solve.explain().device_resident
    assert solve.explain().callbacks == ()
    found, lowest = result.point.cpu().double(), torch.linalg.eigh(matrix).eigenvectors[:, :3]
    torch.testing.assert_close(found @ found.T, lowest @ lowest.T, atol=10 * tolerance, rtol=0)
    assert_as_eager(device, result, **problem)


@pytest.mark.parametrize("solver", ALL, ids=name_of)
def test_every_solver_runs_as_one_graph(device, solver):
    options = {"max_iterations": 8, "cost": cost_for(solver, lambda x, A: A @ x), "solver": solver}
    if solver in STOCHASTIC:
        options["batch_size"] = 4
    if solver is mo.augmented_lagrangian:
        options |= {"inequality": lambda x, A: -x, "max_iterations": 2}
    solve = compiled(device, **options, strict=True)
    assert solve.explain().callbacks == ()
    assert_as_eager(device, solve(generator=seeded()), **options)


MANIFOLDS = [
    mo.Euclidean(3, 2),
    mo.Sphere(7),
    mo.Oblique(3, 5),
    mo.Stiefel(6, 3),
    mo.Stiefel(4, 2, k=3, retraction="polar"),  # batches go to other routines of cuSOLVER
    mo.Grassmann(5, 2, k=3),
    mo.Product({"w": mo.Stiefel(4, 2), "b": mo.Euclidean(2)}),
]


def test_every_manifold_class_is_tried():
    abstract = {"Manifold", "EmbeddedManifold"}
    assert {type(M).__name__ for M in MANIFOLDS + KINDS} == set(mo.manifolds.__all__) - abstract


@pytest.mark.parametrize("M", KINDS, ids=lambda M: type(M).__name__)
def test_further_manifold_runs_as_one_graph(device, M):
    x0, target = (M.random_point(generator=seeded(seed)) for seed in range(2))
    problem = {"M": M, "x0": x0, "args": (M._invariants(target),), "max_iterations": 2}
    problem["cost"] = lambda x, wanted: (M._invariants(x) - wanted).square().sum()
    solve = compiled(device, **problem, strict=True, check=False)
    assert solve.explain().device_resident
    assert_as_eager(device, solve(), **problem)


@SOLVERS
@pytest.mark.parametrize("M", MANIFOLDS, ids=lambda M: type(M).__name__)
def test_manifold_leads_to_a_known_point(device, solver, M):
    def features(x):
        return flatten(x @ x.mT if isinstance(M, mo.Grassmann) else x)

    x0, target = (M.random_point(generator=seeded(seed)) for seed in range(2))
    problem = {
        "cost": lambda x, wanted: (features(x) - wanted).square().sum(),
        "solver": solver,
        "M": M,
        "x0": x0,
        "args": (features(target),),
    }
    result = compiled(device, **problem, strict=True)()
    assert result.converged
    torch.testing.assert_close(features(result.point).cpu(), features(target), atol=1e-5, rtol=0)
    assert_as_eager(device, result, **problem)


def test_new_values_reach_the_same_graph(device):
    solve, other = compiled(device, strict=True), symmetric(6, 5)
    first, second = solve(), solve(unit(6, 5).to(device), other.to(device))
    assert second.compile_time == 0
    assert_lowest_eigenvector(first)
    assert_lowest_eigenvector(second, other)
    assert solve(first.point).iterations == 0


@pytest.mark.parametrize("layout", [torch.sparse_coo, torch.sparse_csr], ids=str)
def test_sparse_product(device, layout):
    first, second = (A.where(A.abs() > cut, 0) for cut in (0.1, 0.3))
    assert first.count_nonzero() > second.count_nonzero()
    args = (first.to_sparse(layout=layout),)
    solve = compiled(device, lambda x, S: x @ (S @ x), args=args, strict=True)
    for matrix in (first, 2 * first, second):
        result = solve(X0.to(device), matrix.to_sparse(layout=layout).to(device))
        assert_lowest_eigenvector(result, matrix)


FACTORISATIONS = {
    "cholesky": lambda S, x: torch.linalg.cholesky(S).diagonal().log().sum(),
    "solve": lambda S, x: x @ torch.linalg.solve(S, x),
    "slogdet": lambda S, x: torch.linalg.slogdet(S)[1],
}


@pytest.mark.parametrize("name", FACTORISATIONS)
def test_factorisation_that_the_audit_allows_is_captured(device, name):
    problem = {
        "cost": lambda x, S: FACTORISATIONS[name](S + torch.outer(x, x), x),
        "args": (A @ A + torch.eye(6),),
    }
    assert_as_eager(device, compiled(device, **problem, strict=True)(), **problem)


def test_side_stream_is_honoured(device):
    solve, data, other = compiled(device, strict=True), A.clone().to(device), symmetric(6, 5)
    new = other.to(device)
    assert_lowest_eigenvector(solve())
    with torch.cuda.stream(torch.cuda.Stream(device)):
        if device.type == "cuda":
            torch.cuda._sleep(10**8)  # a graph on any other stream would overtake the new data
        assert_lowest_eigenvector(solve(None, data.copy_(new)), other)
    assert_lowest_eigenvector(solve())


def masked(device, monkeypatch, **problem):
    monkeypatch.setattr(conditional, "_OLDEST_DRIVER", math.inf)
    with pytest.warns(mo.SlowPathWarning, match="The driver is of CUDA"):
        return compiled(device, **problem)


@SOLVERS
def test_masked_graphs(device, monkeypatch, solver):
    result = masked(device, monkeypatch, solver=solver)()
    assert_lowest_eigenvector(result, backend="cuda_graph_masked")
    assert_as_eager(device, result, "cuda_graph_masked", solver=solver)


def test_eigvalsh_runs_split(device):
    def cost(x, A):
        return torch.linalg.eigvalsh(A + torch.diag(x)).exp().sum()

    with pytest.warns(mo.SlowPathWarning, match="_linalg_eigh"):
        solve = compiled(device, cost)
    assert {blocker.op for blocker in solve.explain().blockers} == {"_linalg_eigh"}
    assert_as_eager(device, solve(), "cuda_graph_split", cost=cost)


def test_failed_cholesky_raises_and_spoils_nothing(device):
    def cost(x):
        return torch.linalg.cholesky(torch.diag(x)).square().sum()

    problem = {"cost": cost, "M": mo.Euclidean(2), "x0": tensor(3, 3), "args": ()}
    solve = compiled(device, **problem, strict=True)
    with pytest.raises(torch.linalg.LinAlgError, match="not positive-definite"):
        solve()
    assert_as_eager(device, solve(max_iterations=1), **problem, max_iterations=1)


def test_loop_stops_at_its_cap(device, monkeypatch):
    monkeypatch.setattr(conditional, "MAX_TRIPS", 5)
    solve = compiled(device, solver=mo.gradient_descent, strict=True)
    with pytest.raises(RuntimeError, match="stopped after 5 trips"):
        solve()


def test_launch_does_not_sync(device, monkeypatch):
    def forbid_syncs_in_launches(solve):
        (instance,) = solve._latest[1].executable._rung.idle
        launch = instance._launch

        def guarded():
            with warnings.catch_warnings(action="ignore"):  # the mode calls itself a prototype
                torch.cuda.set_sync_debug_mode("error")
            try:
                launch()
            finally:
                torch.cuda.set_sync_debug_mode("default")

        instance._launch = guarded
        return solve

    assert_lowest_eigenvector(forbid_syncs_in_launches(compiled(device, strict=True))())
    # The guard does catch a host that reads flags.
    reads_flags = forbid_syncs_in_launches(masked(device, monkeypatch, solver=mo.gradient_descent))
    with pytest.raises(RuntimeError, match="synchronizing"):
        reads_flags()


# Gradient descent takes hundreds of steps on this.
SLOW = {"solver": mo.gradient_descent, "args": (torch.diag(tensor(0, 1, 3, 10, 100, 1000)),)}


def test_launches_are_far_fewer_than_steps(device):
    with census.graph_launches() as launched:
        solve = compiled(device, **SLOW, max_iterations=100, strict=True)
        launched.clear()
        assert solve().iterations == 100
    assert len(launched) == 2  # the start, and all steps


def memory_in_use(device):
    gc.collect()
    if device.type == "cuda":
        return torch.cuda.memory_allocated(device), torch.cuda.memory_reserved(device)
    return sum(type(thing) is torch.Tensor for thing in gc.get_objects())


def test_memory_is_flat(device):
    solve, starts = compiled(device, strict=True), [unit(6, seed).to(device) for seed in range(5)]

    def after(solves):
        for index in range(solves):
            assert solve(starts[index % 5]).converged
        return memory_in_use(device)

    assert after(5) == after(1000 if device.type == "cuda" else 10)


def test_fused_blocks_are_captured(device):
    solve = compiled(device, fuse=True, strict=True)
    assert solve.explain().kernels > 0
    assert_lowest_eigenvector(result := solve())
    assert_as_eager(device, result)


def test_inductor_back_end(device):
    result = compiled(device, solver=mo.gradient_descent, backend="inductor", strict=True)()
    assert_lowest_eigenvector(result, backend="inductor")
    assert_as_eager(device, result, "inductor", solver=mo.gradient_descent)


MATRICES = torch.stack([A, A * torch.nan, A @ A])


@pytest.mark.parametrize("keep_history", [False, True])
def test_batch_spares_the_rest_and_resumes(device, keep_history):
    solve = compiled(device, args=(MATRICES,), batch=True, keep_history=keep_history, strict=True)
    result = solve()
    assert result.status[1] == mo.Status.NONFINITE
    for index in (0, 2):
        assert_lowest_eigenvector(result.instance(index), MATRICES[index])
    assert len(result.history) == keep_history * (result.iterations.max() + 1)
    resumed = solve(resume=solve(max_iterations=2))
    for figure in (lambda r: r.point, lambda r: r.history.cost):
        torch.testing.assert_close(figure(resumed), figure(result), atol=0, rtol=0, equal_nan=True)


@pytest.mark.parametrize("batch", [False, True])
def test_checkpoint_moves_between_devices(device, batch, tmp_path):
    path, problem = tmp_path / "run", {"args": (A[None] if batch else A,), "batch": batch}
    there, here = compiled(device, **problem), compiled("cpu", **problem, backend="native")
    for first, second in ((there, here), (here, there)):
        part, whole = first(max_iterations=2, checkpoint=path), second()
        for resume in (path, part):
            assert torch.equal(
                second(max_iterations=0, resume=resume).point.cpu(), part.point.cpu()
            )
            torch.testing.assert_close(second(resume=resume).cost, whole.cost, atol=1e-9, rtol=0)


@pytest.mark.parametrize("batch", [False, True])
def test_solution_has_the_derivatives_of_eigh(device, batch):
    matrix = (MATRICES[::2] if batch else A).to(device, copy=True).requires_grad_()
    options = {"batch": batch, "differentiable": True, "min_gradient_norm": 1e-10, "strict": True}
    result = compiled(device, args=(matrix,), **options)()
    assert result.backend == "cuda_graph"
    values, vectors = torch.linalg.eigh((matrix + matrix.mT) / 2)
    ours, theirs = (
        torch.autograd.grad((x[..., 0].square() + value).sum(), matrix)
        for x, value in ((result.point, result.cost), (vectors[..., 0], values[..., 0]))
    )
    torch.testing.assert_close(ours, theirs, atol=1e-7, rtol=0)


def test_group_of_one_rank(device, tmp_path, monkeypatch):
    for variable in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
        monkeypatch.setenv(variable, "lo0" if sys.platform == "darwin" else "lo")
    transport = "nccl" if device.type == "cuda" else "gloo"
    torch.distributed.init_process_group(
        transport, f"file://{tmp_path}/store", world_size=1, rank=0
    )
    try:
        solve = compiled(device, group=torch.distributed.group.WORLD)
        result = solve(resume=solve(max_iterations=2, checkpoint=tmp_path / "run"))
    finally:
        torch.distributed.destroy_process_group()
    assert_lowest_eigenvector(result, backend="cuda_graph_split")


# The last two could end the process, and with it any test after them.
def test_graph_outlives_others_on_its_stream(device):
    # cuBLAS splits so thin a product, and keeps the parts in its workspace for the stream.
    M, B = mo.Euclidean(8, 8), normal(20_000, 8) / 100
    problem = {
        "cost": lambda X, B: (B @ X - B).square().sum(),
        "M": M,
        "x0": normal(8, 8),
        "args": (B,),
    }
    solve = compiled(device, **problem, strict=True)
    if device.type == "cuda":
        for _ in range(32):  # torch has no more streams than this, and hands them out in turn
            with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), stream=torch.cuda.Stream()):
                torch.ones(1, device=device)
            graph.reset()
        torch.cuda.empty_cache()
    torch.testing.assert_close(solve().point.cpu(), torch.eye(8).double(), atol=1e-6, rtol=0)


def test_profiler_sees_no_more_of_the_host_for_more_steps(device):
    def counts(solve, lengths):
        return [census.count(partial(solve, max_iterations=n), device) for n in lengths]

    # Build first: once attached, the profiler can crash the building of conditional nodes.
    graph, eager = (compiled(device, **SLOW, backend=b, strict=True) for b in ("auto", "eager"))
    assert graph(max_iterations=1).backend == "cuda_graph"
    # What the stand-in runs in a graph looks like the host's own work, apart from reads.
    kinds = ["scalar_reads"]
    if device.type == "cuda":
        kinds += ["syncs", "copies_to_host", "kernel_launches"]
    few, many = counts(eager, (2, 6))
    assert all(getattr(few, kind) < getattr(many, kind) for kind in kinds), (few, many)
    few, many = counts(graph, (2, 20))
    assert (few.steps, many.steps) == (2, 20)
    # The slack is for a record lost at either end of a trace.
    assert all(getattr(many, kind) <= getattr(few, kind) + 2 for kind in kinds), (few, many)
