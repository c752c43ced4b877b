"""Whole solves on a card, as one kernel and as a graph."""

import functools
import gc
import itertools

import pytest
import torch
import torch.nn.functional as F

import manifold_opt as mo
from manifold_opt.compiler.cuda import choice, runs, teams

from .. import emulator
from ..support.manifold_examples import DTYPES, seeded
from ..support.problems import normal, symmetric, tensor, unit
from .solving import A, assert_as_native, assert_lowest_eigenvector, compiled

# Gradient descent takes hundreds of steps on this.
SLOW = {"solver": mo.gradient_descent, "args": (torch.diag(tensor(0, 1, 3, 10, 100, 1000)),)}


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_eigenspace_is_lapacks(backend, dtype):
    matrix, M = 0.05 * symmetric(40) + torch.diag(torch.arange(40) >= 3), mo.Grassmann(40, 3)
    problem = {
        "cost": lambda X, A: torch.trace(X.T @ A @ X),
        "M": M,
        "x0": M.random_point(generator=seeded(), dtype=dtype),
        "args": (matrix.to(dtype),),
        "min_gradient_norm": (tolerance := 1e-7 if dtype == torch.float64 else 5e-3),
    }
    solve = compiled(backend, **problem, strict=True)
    result = solve()
    assert result.converged
    assert solve.explain().device_resident
    assert solve.explain().callbacks == ()
    found, lowest = result.point.cpu().double(), torch.linalg.eigh(matrix).eigenvectors[:, :3]
    torch.testing.assert_close(found @ found.T, lowest @ lowest.T, atol=10 * tolerance, rtol=0)
    assert_as_native(result, backend, **problem)


def test_auto_chooses_by_size_and_says_why():
    small = compiled("auto")
    assert_lowest_eigenvector(small(), "cuda_kernel")
    assert "suit one kernel" in str(small.explain())
    problem = {"M": mo.Euclidean(20_000), "x0": normal(20_000), "args": ()}
    large = compiled("auto", lambda x: x.cosh().sum(), **problem, strict=True)
    assert "20,000 entries" in large.explain().reason
    result = large()
    assert (result.backend, result.converged, result.cost.item()) == ("cuda_graph", True, 20_000)


def test_new_values_compile_nothing(backend):
    solve, other = compiled(backend, strict=True), symmetric(6, 5)
    first, before = solve(), mo.cache_info().compilations
    second = solve(unit(6, 5).cuda(), other.cuda())
    assert (second.compile_time, mo.cache_info().compilations) == (0, before)
    assert_lowest_eigenvector(first, backend)
    assert_lowest_eigenvector(second, backend, other)
    assert solve(first.point).iterations == 0
    assert solve(max_time=0).status is mo.Status.MAX_TIME


def test_kernels_are_cached_on_disk(backend):
    compiled(backend)
    mo.staging.cache.forget_programs()
    before = mo.cache_info()
    assert_lowest_eigenvector(compiled(backend)(), backend)
    after = mo.cache_info()
    assert (after.compilations, after.disk_hits) == (before.compilations, before.disk_hits + 1)


@pytest.mark.parametrize("layout", [torch.Tensor.to_dense, torch.Tensor.to_sparse_csr])
def test_one_program_serves_symmetric_matrices_and_others(backend, layout):
    problem = {"cost": lambda x, S: x @ (S @ x), "M": mo.Sphere(40), "x0": unit(40)}
    even, uneven = (x.where(x.abs() > 0.5, 0) for x in (symmetric(40), normal(40, 40)))
    solve = compiled(backend, **problem, args=(layout(even),), strict=True)
    for matrix in (even, uneven, 2 * even):
        result = solve(None, layout(matrix).cuda())
        assert_lowest_eigenvector(result, backend, (matrix + matrix.T) / 2)


def test_a_large_symmetric_matrix_is_multiplied_once_by_cublas(card, monkeypatch):
    monkeypatch.setattr("manifold_opt.compiler.cuda.products._LARGE", 50_000)
    M = mo.Grassmann(200, 2)
    problem = {"M": M, "x0": M.random_point(generator=seeded()), "args": (symmetric(200),)}
    problem |= {"cost": lambda X, A: -(X * (A @ X)).sum() / 2, "max_iterations": 4}
    solve = compiled("cuda_graph", **problem, strict=True)
    card.clear()
    result = solve()
    products = result.evaluations.hessian + result.evaluations.cost
    assert set(card.ops) == {"mm"}
    assert products <= card.ops["mm"] <= products + result.iterations + 2
    assert_as_native(result, "cuda_graph", **problem)


def test_tf32_reaches_the_costs_products_and_not_the_geometrys(card, monkeypatch):
    monkeypatch.setattr("manifold_opt.compiler.cuda.products._LARGE", 1000)
    M, modes, multiply = mo.Stiefel(64, 8), {}, torch.matmul

    def watched(a, b, **options):
        if options:  # as only a captured product has
            is_costs = a.shape == (64, 64) or b.shape == (64, 64)
            modes.setdefault(is_costs, set()).add(torch.get_float32_matmul_precision())
        return multiply(a, b, **options)

    monkeypatch.setattr(torch, "matmul", watched)
    problem = {"M": M, "x0": M.random_point(generator=seeded(), dtype=torch.float32)}
    problem |= {"cost": lambda X, A: (X * (A @ X)).sum(), "args": (symmetric(64).float(),)}
    torch.set_float32_matmul_precision("high")
    try:
        assert compiled("cuda_graph", **problem, strict=True)(max_iterations=2).iterations == 2
    finally:
        torch.set_float32_matmul_precision("highest")
    assert modes == {True: {"high"}, False: {"highest"}}


def test_explain_counts_the_launches_that_happen(card, spread):
    solve = compiled("cuda_graph", M=mo.Sphere(40), x0=unit(40), args=(symmetric(40),))
    near = solve(max_iterations=6).point

    def nodes_and_products(limit):
        options = {"M": mo.Sphere(40), "x0": near, "args": (symmetric(40),), "max_iterations": 1}
        limited = compiled("cuda_graph", **options, kappa=1e-9, max_inner_iterations=limit)
        card.clear()
        products = limited().evaluations.hessian.item()
        return card.nodes["KERNEL"], products

    (few, two), (many, five) = nodes_and_products(2), nodes_and_products(5)
    assert (two, five) == (2, 5)
    assert many - few == 3 * solve.explain().launches


def test_operands_on_the_cpu_do_not_split_the_solve(backend):
    def cost(x, A):
        z, diagonal = x.clone(), torch.arange(6)
        z[torch.tensor([1, 3])] = 0.0
        z[x > 0.9] = 0.9
        scaled = torch.tensor(0.5, dtype=x.dtype) * (A * x)[diagonal, diagonal]
        return x @ A @ x + z.square().sum() + scaled.sum() + x[A[0] > 0].sum()

    solve = compiled(backend, cost, strict=True)
    assert solve.explain().device_resident
    assert_as_native(solve(), backend, cost=cost)


def test_index_that_follows_from_the_point_is_right(backend):
    def cost(x, table):
        return (x - 1).square().sum() + table[((x.clamp(-1.9, 1.9) + 2) * 10).long()].sum()

    problem = {"cost": cost, "solver": mo.lbfgs, "M": mo.Euclidean(6), "args": (0 * normal(40),)}
    assert_as_native(compiled(backend, **problem, strict=True)(), backend, **problem)


def test_instance_that_has_ended_cannot_fail_the_batch_by_an_index(backend):
    def cost(x, table):
        return (
            x.square().sum() + x.pow(4).sum() + table[((x.clamp(-1.9, 1.9) + 2) * 10).long()].sum()
        )

    problem = {
        "M": mo.Euclidean(4),
        "x0": normal(3, 4) * tensor(1, 0, 1)[:, None],
        "batch": (None,),
    }
    result = compiled(backend, cost, mo.lbfgs, **problem, args=(0 * normal(41),), strict=True)()
    assert (result.backend, result.converged.tolist()) == (backend, [True] * 3)


LOOKUPS = {
    "ours": lambda table, i: table[i],
    "embedding": lambda table, i: F.embedding(i, table),
    "torch's": lambda table, i: table.index_fill(0, i, 1.0),
    "labels": lambda table, i: F.nll_loss(table.T, i),
}


@pytest.mark.parametrize(
    ("backend", "name"),
    [("cuda_kernel", "ours"), ("replay", "ours"), *(("cuda_graph", name) for name in LOOKUPS)],
)
def test_bad_index_ends_the_solve_with_its_last_iterate(backend, name, spread):
    def cost(x, table):
        return (x - 9).square().sum() + 0 * LOOKUPS[name](table, x.long().abs()).sum()

    problem = {"cost": cost, "M": mo.Euclidean(2), "x0": tensor(0.1, 0.2), "args": (normal(4, 2),)}
    solve = compiled(backend, **problem, strict=True, check=False)
    with pytest.raises(IndexError, match="out of bounds for an axis of size 4") as caught:
        solve()
    last = caught.value.result
    assert last.iterations > 1
    assert torch.equal(solve(max_iterations=int(last.iterations)).point, last.point)
    assert len(last.history) == last.iterations + 1


def test_failed_cholesky_raises_and_spoils_nothing(backend):
    def cost(x):
        return torch.linalg.cholesky(torch.diag(x)).square().sum()

    problem = {"cost": cost, "M": mo.Euclidean(2), "x0": tensor(3, 3), "args": ()}
    solve = compiled(backend, **problem, strict=True)
    with pytest.raises(torch.linalg.LinAlgError, match="not positive-definite"):
        solve()
    assert_as_native(solve(max_iterations=1), backend, **problem, max_iterations=1)


@pytest.mark.parametrize("name", ["solve", "slogdet"])
def test_factorisation_that_the_audit_allows_is_captured(name):
    def cost(x, S):
        S = S + torch.outer(x, x)
        return x @ torch.linalg.solve(S, x) if name == "solve" else torch.linalg.slogdet(S)[1]

    problem = {"cost": cost, "args": (A @ A + torch.eye(6),)}
    assert_as_native(compiled("auto", **problem, strict=True)(), "cuda_graph", **problem)


def test_loop_stops_at_its_cap(backend, monkeypatch):
    monkeypatch.setattr(teams, "MAX_TRIPS", 5)
    with pytest.raises(RuntimeError, match="stopped after 5 trips"):
        compiled(backend, **SLOW, strict=True)()


def test_side_stream_is_honoured(backend):
    solve, data, other = compiled(backend, strict=True), A.cuda(), symmetric(6, 5)
    new = other.cuda()
    assert_lowest_eigenvector(solve(), backend)
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(10**8)  # a launch on any other stream would overtake the new data
        assert_lowest_eigenvector(solve(None, data.copy_(new)), backend, other)
    assert_lowest_eigenvector(solve(), backend)


def test_launches_grow_by_doubling_until_one_takes_all_steps(backend, card):
    solve, seen = compiled(backend, **SLOW, max_iterations=60, strict=True), []
    starts = backend == "cuda_graph"
    for _ in range(2):
        card.clear()
        with torch.cuda.stream(stream := torch.cuda.Stream()):
            assert solve().iterations == 60
        assert {launch.stream for launch in card.launches} == {stream.cuda_stream}
        seen.append(len(card.launches) - starts)
    assert seen == [5, 1]  # 2 + 4 + 8 + 16 + 30 steps, after the one that was checked


def test_host_does_no_more_for_more_steps(backend, card):
    solve = compiled(backend, **SLOW, max_iterations=60, strict=True)
    solve()

    def host_work(steps):
        card.clear()
        assert solve(max_iterations=steps).iterations == steps
        return card.syncs, len(card.launches), card.eager_ops.total(), card.captures

    assert host_work(5) == host_work(50)


def test_result_does_not_depend_on_where_launches_end(backend, monkeypatch):
    solve = compiled(backend, strict=True)
    whole = solve()
    monkeypatch.setattr(runs, "SECONDS_PER_LAUNCH", 0)
    for result in (solve(), solve(resume=solve(max_iterations=2))):
        assert torch.equal(result.point, whole.point)
        assert torch.equal(result.history.cost, whole.history.cost)


def test_callback_sees_each_step_and_can_stop(backend):
    seen = []
    result = compiled(backend, **SLOW, callback=lambda r: seen.append(r.cost) or len(seen) == 7)()
    assert (result.backend, result.iterations) == (backend, 7)
    assert torch.equal(torch.stack(seen).cpu(), result.history.cost[1:].cpu())


@pytest.mark.parametrize("when", ["_launch", "_status"])
def test_ctrl_c_around_a_launch_leaves_a_whole_step(backend, monkeypatch, when):
    solve = compiled(backend, **SLOW, max_iterations=12, strict=True)
    monkeypatch.setattr(runs, "SECONDS_PER_LAUNCH", 0)
    whole, calls = solve(), itertools.count()

    def interrupted(run, real, *args):
        if next(calls) == 4:
            raise KeyboardInterrupt
        return real(run, *args)

    with monkeypatch.context() as patch:
        for kind in runs.DeviceRun.__subclasses__():
            patch.setattr(kind, when, functools.partialmethod(interrupted, getattr(kind, when)))
        with pytest.raises(KeyboardInterrupt) as caught:
            solve()
    part = caught.value.result
    assert part.iterations == 4 + (when == "_status")
    assert torch.equal(part.history.cost, whole.history.cost[: int(part.iterations) + 1])
    assert torch.equal(solve(resume=part).point, whole.point)


def test_memory_is_flat(backend):
    solve, starts = compiled(backend, strict=True), [unit(6, seed).cuda() for seed in range(5)]

    def after(solves):
        for index in range(solves):
            assert solve(starts[index % 5]).converged
        gc.collect()
        return torch.cuda.memory_allocated()

    assert after(5) == after(15)


def test_fuse_changes_nothing_where_kernels_are_ours(backend):
    solve = compiled(backend, fuse=True, strict=True)
    assert solve.explain().source == compiled(backend).explain().source
    assert_lowest_eigenvector(solve(), backend)


MATRICES = torch.stack([A, A * torch.nan, A @ A])


@pytest.mark.parametrize("keep_history", [False, True])
def test_batch_spares_the_rest_and_resumes(backend, keep_history):
    options = {"args": (MATRICES,), "batch": True, "keep_history": keep_history}
    solve = compiled(backend, **options, strict=True)
    result, reference = solve(), compiled("native", **options)()
    assert result.status[1] == mo.Status.NONFINITE
    for index in (0, 2):
        assert_lowest_eigenvector(result.instance(index), backend, MATRICES[index])
    torch.testing.assert_close(result.history.cost.cpu(), reference.history.cost, equal_nan=True)
    resumed = solve(resume=solve(max_iterations=2))
    for figure in (lambda r: r.point, lambda r: r.history.cost):
        torch.testing.assert_close(figure(resumed), figure(result), atol=0, rtol=0, equal_nan=True)


@pytest.mark.parametrize(("n", "threads"), [(4, 1), (40, 32), (600, 128)])
def test_each_instance_has_a_team_and_ends_when_it_is_done(n, threads, monkeypatch):
    monkeypatch.setattr("manifold_opt.compiler.cuda.kernel_run.THREADS_PER_PROCESSOR", 128)
    count = 1100 // threads
    problem = {"M": mo.Sphere(n), "x0": unit(n), "args": (normal(count, n),), "batch": True}
    problem["cost"] = lambda x, b: (x - b).square().sum() + x.pow(4).sum()
    solve = compiled("auto", **problem, strict=True)
    result, reference = solve(), compiled("native", **problem)()
    assert f"next_instance<{threads}>(status" in solve.explain().source
    assert (result.backend, bool(result.converged.all())) == ("cuda_kernel", True)
    assert torch.equal(result.iterations.cpu(), reference.iterations)
    torch.testing.assert_close(result.point.cpu(), reference.point, atol=1e-9, rtol=0)


def test_batch_with_shared_sparse_data_and_a_call_before_its_loop(backend):
    def cost(x, S, B):
        return x @ (S @ x) + x @ torch.linalg.eigh(B).eigenvalues

    args = A.to_sparse(), torch.stack([symmetric(6, seed) for seed in range(3)])
    problem = {"cost": cost, "args": args, "batch": (None, 0)}
    result, reference = compiled(backend, **problem, strict=True)(), compiled("native", **problem)()
    assert result.backend == backend
    torch.testing.assert_close(result.cost.cpu(), reference.cost, atol=1e-9, rtol=0)


def test_a_batchs_memory_counts_in_the_cache(monkeypatch):
    programs = mo.staging.cache
    first = compiled("cuda_graph", args=(MATRICES,), batch=True)
    monkeypatch.setattr(programs, "MAX_BYTES", first.explain().memory)
    compiled("cuda_graph", lambda x, A: -x @ A @ x, args=(MATRICES,), batch=True)
    before = mo.cache_info().memory_hits
    compiled("cuda_graph", args=(MATRICES,), batch=True)
    assert mo.cache_info().memory_hits == before


@pytest.mark.parametrize("batch", [False, True])
def test_checkpoint_moves_between_devices(backend, batch, tmp_path):
    path, problem = tmp_path / "run", {"args": (A[None] if batch else A,), "batch": batch}
    there, here = compiled(backend, **problem), compiled("native", **problem)
    for first, second in ((there, here), (here, there)):
        part, whole = first(max_iterations=2, checkpoint=path), second()
        for resume in (path, part):
            assert torch.equal(
                second(max_iterations=0, resume=resume).point.cpu(), part.point.cpu()
            )
            torch.testing.assert_close(second(resume=resume).cost, whole.cost, atol=1e-9, rtol=0)


@pytest.mark.parametrize("batch", [False, True])
def test_solution_has_the_derivatives_of_eigh(backend, batch):
    matrix = (MATRICES[::2] if batch else A).cuda().requires_grad_()
    options = {"batch": batch, "differentiable": True, "min_gradient_norm": 1e-10, "strict": True}
    result = compiled(backend, args=(matrix,), **options)()
    assert result.backend == backend
    values, vectors = torch.linalg.eigh((matrix + matrix.mT) / 2)
    ours, theirs = (
        torch.autograd.grad((x[..., 0].square() + value).sum(), matrix)
        for x, value in ((result.point, result.cost), (vectors[..., 0], values[..., 0]))
    )
    torch.testing.assert_close(ours, theirs, atol=1e-7, rtol=0)


def test_scan_and_its_hessian(backend):
    def cost(x, inputs):
        last, outputs = mo.scan(lambda h, u: ((h * x + u).tanh(),) * 2, x, inputs)
        return last.sum() + outputs.square().sum()

    problem = {"cost": cost, "args": (normal(9, 6),), "max_iterations": 3}
    assert_as_native(compiled(backend, **problem, strict=True)(), backend, **problem)


@pytest.mark.parametrize(
    ("draw", "mean", "deviation"),
    [
        (torch.rand_like, 0.5, 12**-0.5),
        (
            lambda x: torch.empty_like(x).uniform_(2, 4) + torch.empty_like(x).normal_(1, 2),
            4,
            2.0817,
        ),
        (lambda x: torch.randint(3, 6, x.shape, device=x.device) + torch.randn_like(x), 4, 1.2910),
        (
            lambda x: torch.bernoulli(torch.full_like(x, 0.2)) + F.dropout(x * 0 + 1, 0.2),
            1.2,
            0.6403,
        ),
    ],
)
def test_each_step_draws_fresh_numbers(backend, monkeypatch, draw, mean, deviation):
    """With a rate of 1, each step takes the point to the last draw."""
    monkeypatch.setattr(choice, "_TEAMS", {10**6: 64})
    problem = {"M": mo.Euclidean(2000), "x0": normal(2000), "args": (), "learning_rate": 1.0}
    problem |= {"solver": mo.stochastic_gradient, "max_iterations": 10, "momentum": 0}
    points = []
    solve = compiled(
        backend,
        lambda x: (x - draw(x.detach())).square().sum() / 2,
        **problem,
        callback=lambda result: points.append(result.point.cpu()),
    )

    def sample(seed):
        points.clear()
        with torch.random.fork_rng():
            torch.manual_seed(seed)
            assert solve().backend == backend
        return torch.stack(points)

    rows = sample(0)
    assert rows.mean().item() == pytest.approx(mean, abs=0.03 * deviation)
    assert rows.std().item() == pytest.approx(deviation, rel=0.03)
    assert (torch.corrcoef(rows) - torch.eye(10)).abs().max() < 0.1
    assert torch.equal(rows, sample(0))
    assert not torch.equal(rows, sample(1))


def test_group_of_one_rank(tmp_path, monkeypatch, spread):
    for variable in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
        monkeypatch.setenv(variable, "lo")
    if emulator.card:  # which has no NCCL; over one rank a sum changes nothing
        monkeypatch.setattr(torch.distributed, "all_reduce", lambda *args, **kwargs: None)
    transport, store = "gloo" if emulator.card else "nccl", f"file://{tmp_path}/store"
    torch.distributed.init_process_group(transport, store, world_size=1, rank=0)
    try:
        solve = compiled("auto", group=torch.distributed.group.WORLD)
        result = solve(resume=solve(max_iterations=2, checkpoint=tmp_path / "run"))
    finally:
        torch.distributed.destroy_process_group()
    assert_lowest_eigenvector(result, "cuda_graph_split")


def test_inductor_back_end():
    if emulator.card:
        pytest.skip("needs Triton, and so a real card")
    result = compiled("inductor", solver=mo.gradient_descent, strict=True)()
    assert_lowest_eigenvector(result, "inductor")


# Last, since it could end the process, and with it any test after it.
def test_graph_outlives_others_on_its_stream(monkeypatch):
    monkeypatch.setattr("manifold_opt.compiler.cuda.products._LARGE", 2**16)
    # cuBLAS splits so thin a product, and keeps the parts in its workspace for the stream.
    M, B = mo.Euclidean(8, 8), normal(5000, 8) / 50
    problem = {"M": M, "x0": normal(8, 8), "args": (B,)}
    solve = compiled("cuda_graph", lambda X, B: (B @ X - B).square().sum(), **problem, strict=True)
    for _ in range(32):  # torch has no more streams than this, and hands them out in turn
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), stream=torch.cuda.Stream()):
            torch.ones(1, device="cuda")
        graph.reset()
    torch.cuda.empty_cache()
    torch.testing.assert_close(solve().point.cpu(), torch.eye(8).double(), atol=1e-6, rtol=0)
