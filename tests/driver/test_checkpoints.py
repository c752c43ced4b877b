"""Resuming, from results and from files."""

import errno
import itertools
import os
import pickle
import shutil

import pytest
import safetensors.torch
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import manifold_opt as mo
from manifold_opt.driver import checkpoint_format as files
from manifold_opt.driver.run import HostLoop

from ..support.forks import run_in_fork
from ..support.manifold_examples import assert_near, seeded
from ..support.problems import ROOT, normal, quadratic_form, symmetric, tensor, unit
from ..support.solver_examples import ALL, DIRECT, STOCHASTIC, cost_for, name_of

SPHERE, A, X0 = mo.Sphere(6), symmetric(6), unit(6)
VERSION_1 = ROOT / "tests" / "checkpoints_v1"


def eigenvector(x0=X0, matrix=A, solver=mo.lbfgs, M=SPHERE, **options):
    return solver(M, quadratic_form, None, x0, args=(matrix,), **options)


def curve_fit(solver, **options):
    """It draws no data, since the files of version 1 must match it on every platform."""
    t = torch.linspace(0, 1, 12, dtype=torch.float64)
    cost = cost_for(solver, lambda x, t: (x[0] * t + x[1] * t**2).exp() + x[2] - 1.5 - t.sin())
    if solver in STOCHASTIC:
        options |= {"batch_size": 5, "learning_rate": 0.02}
    if solver is mo.augmented_lagrangian:
        options["inequality"] = lambda x, _: x[0] - 0.3
    return solver(mo.Sphere(3), cost, None, tensor(0, -0.6, -0.8), args=(t,), **options)


def assert_identical(a, b):
    assert (a.message, repr(a)) == (b.message, repr(b))
    for name in ("point", "cost", "gradient_norm", "iterations", "evaluations"):
        torch.testing.assert_close(
            getattr(a, name), getattr(b, name), rtol=0, atol=0, equal_nan=True
        )
    assert torch.equal(a.history.cost, b.history.cost)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "run.safetensors"


@pytest.mark.parametrize("solver", ALL, ids=name_of)
def test_a_resumed_run_is_the_uninterrupted_one(solver, path):
    whole = curve_fit(solver, max_iterations=40, generator=seeded())
    part = curve_fit(solver, max_iterations=2, generator=seeded(), checkpoint=path)
    assert (part.status, part.backend) == (mo.Status.MAX_ITERATIONS, "native")
    for resume in (path, str(path), part, part, pickle.loads(pickle.dumps(part))):
        assert_identical(curve_fit(solver, max_iterations=40, resume=resume), whole)


@pytest.mark.parametrize("solver", ALL, ids=name_of)
def test_files_of_version_1_open(solver):
    """Made by `curve_fit` with `max_iterations=2`. They must never be made anew."""
    path = VERSION_1 / f"{solver.__name__}.safetensors"
    stored = safetensors.torch.load_file(path)
    opened = curve_fit(solver, max_iterations=2, resume=path)
    assert torch.equal(opened.point, stored["progress.state.iterate.point"])
    assert torch.equal(opened.history.cost, stored["history"][:, 0])
    later = curve_fit(solver, max_iterations=30, resume=path)
    assert later.iterations > 2
    assert later.gradient_norm < opened.gradient_norm or later.cost < opened.cost


@pytest.mark.parametrize("first", ["native", "replay", "eager"])
@pytest.mark.parametrize("second", ["native", "replay", "eager"])
def test_a_checkpoint_moves_between_back_ends(first, second, path):
    eigenvector(max_iterations=4, checkpoint=path, backend=first)
    resumed, whole = (
        eigenvector(max_iterations=8, backend=second, resume=resume) for resume in (path, None)
    )
    assert resumed.backend == second
    assert_near(resumed.history.cost, whole.history.cost, 1e-12)


def test_limits_are_judged_anew_and_count_from_the_first_start():
    loose = eigenvector(min_gradient_norm=1e-2)
    assert_identical(eigenvector(min_gradient_norm=1e-2, resume=loose), loose)
    assert_identical(eigenvector(resume=loose), eigenvector())
    assert eigenvector(max_iterations=3, resume=loose).iterations == loose.iterations > 3


@pytest.mark.parametrize("solver", [*DIRECT, mo.levenberg_marquardt, mo.augmented_lagrangian])
def test_a_solvers_own_tolerance_is_judged_anew(solver, path):
    name = "max_violation" if solver is mo.augmented_lagrangian else "step_tolerance"
    loose = curve_fit(solver, generator=seeded(), checkpoint=path, **{name: 1e-2})
    assert loose.converged
    assert_identical(curve_fit(solver, resume=path, **{name: 1e-2}), loose)
    assert curve_fit(solver, resume=path, **{name: 1e-9}).iterations > loose.iterations


def test_a_resumed_solve_needs_no_start_and_ignores_changes_to_the_old_one(path):
    x0 = X0.float()
    part = eigenvector(x0, A.float(), max_iterations=2, checkpoint=path)
    whole = eigenvector(x0, A.float())
    x0.zero_(), part.point.zero_()
    for resume in (path, part):
        assert_identical(eigenvector(None, A.float(), resume=resume), whole)


def test_trees_with_complex_and_fixed_rank_parts(path):
    M = mo.Product({"a.b": mo.ComplexCircle(3), "a": [mo.FixedRankEmbedded(4, 3, 2)]})
    target = normal(4, 3)

    def solve(**options):
        def cost(x):
            u, s, vt = x["a"][0]
            return x["a.b"].real.sum() + (u * s @ vt - target).square().sum()

        return mo.conjugate_gradient(M, cost, **options)

    solve(max_iterations=3, checkpoint=path, generator=seeded())
    assert_identical(solve(resume=path), solve(generator=seeded()))


def test_a_compiled_solve_resumes(path):
    solve = mo.compile(mo.lbfgs, SPHERE, quadratic_form, None, X0, args=(A,))
    part = solve(max_iterations=3, checkpoint=path)
    assert_identical(solve(resume=part), solve())
    assert_identical(solve(resume=path), solve())


@pytest.mark.parametrize("backend", ["native", "replay", "eager"])
@pytest.mark.parametrize("keep_history", [False, True])
def test_a_batch_resumes(backend, keep_history, path):
    matrices = torch.stack([A, A @ A, A * torch.nan])
    options = {"batch": True, "backend": backend, "keep_history": keep_history}
    eigenvector(X0, matrices, max_iterations=3, checkpoint=path, **options)
    resumed, whole = (eigenvector(X0, matrices, resume=r, **options) for r in (path, None))
    assert resumed.converged.tolist() == [True, True, False]
    assert torch.equal(resumed.point, whole.point)
    assert torch.equal(resumed.history.cost[:, :2], whole.history.cost[:, :2])


@pytest.mark.parametrize("backend", ["native", "replay", "eager"])
def test_instances_that_had_ended_apart_go_on_with_their_own_histories(backend, path):
    matrices = torch.stack([A, A @ A, A / 1000])
    options = {"batch": True, "backend": backend, "keep_history": True}
    first = eigenvector(X0, matrices, min_gradient_norm=1e-1, **options)
    assert len(first.iterations.unique()) == 3
    eigenvector(X0, matrices, min_gradient_norm=1e-3, resume=first, checkpoint=path, **options)
    resumed, whole = (eigenvector(X0, matrices, resume=r, **options) for r in (path, None))
    assert_identical(resumed, whole)


@pytest.mark.parametrize("feeding", ["batch_size", "loader", "loader with a generator"])
def test_a_fit_resumes_with_its_dropout_buffers_and_data(feeding, path):
    X, y = normal(20, 3), normal(20, 1, seed=1)

    def fit(seed, **options):
        torch.manual_seed(seed)
        layers = nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Dropout(0.3), nn.Linear(4, 1)
        model = nn.Sequential(*layers).double()
        if feeding == "batch_size":
            options |= {"args": (X, y), "batch_size": 5}
        else:
            generator = None if feeding == "loader" else seeded(seed)
            options["data"] = DataLoader(TensorDataset(X, y), 5, True, generator=generator)
        mo.fit(model, lambda X, y: (model(X) - y).square().mean(), solver=mo.adam, **options)
        return model.state_dict()

    fit(0, max_iterations=6, checkpoint=path)
    assert_near(fit(1, max_iterations=15, resume=path), fit(0, max_iterations=15), 0)


def test_one_path_serves_to_start_and_to_go_on(path):
    for limit in (2, 5):
        result = eigenvector(max_iterations=limit, checkpoint=path, resume=path)
    assert_identical(result, eigenvector(max_iterations=5))
    assert [file.name for file in path.parent.iterdir()] == [path.name]
    with pytest.raises(FileNotFoundError, match="no checkpoint at"):
        eigenvector(resume=path.with_name("other"))


@pytest.mark.parametrize("error", [KeyboardInterrupt, ZeroDivisionError])
def test_it_is_written_at_the_interval_and_when_interrupted(error, path):
    stored = []

    def callback(result):
        stored.append(int(files.read(path).tensors["progress.iterations"]))
        if result.iterations == 4:
            raise error

    with pytest.raises(error) as raised:
        eigenvector(checkpoint=path, checkpoint_interval=0, callback=callback)
    assert stored == [0, 1, 2, 3]
    assert eigenvector(resume=path, max_iterations=0).iterations == 4
    for resume in (path, raised.value.result):
        assert_identical(eigenvector(resume=resume), eigenvector())


@pytest.mark.parametrize(
    ("owner", "name", "call"),
    [(files, "write", 2), (HostLoop, "keep", 3)],
    ids=["in the last write", "as a row is handed over"],
)
def test_ctrl_c_at_an_awkward_moment_loses_nothing(owner, name, call, path, monkeypatch):
    real, calls = getattr(owner, name), itertools.count(1)

    def interrupted(*arguments):
        if next(calls) == call:
            raise KeyboardInterrupt
        return real(*arguments)

    monkeypatch.setattr(owner, name, interrupted)
    with pytest.raises(KeyboardInterrupt) as raised:
        eigenvector(checkpoint=path, checkpoint_interval=1000, callback=lambda _: None)
    assert eigenvector(resume=path, max_iterations=0).iterations == raised.value.result.iterations
    assert_identical(eigenvector(resume=path), eigenvector())


@pytest.mark.parametrize(
    ("changes", "text"),
    [
        ({"solver": mo.trust_regions}, "its solver is lbfgs, and not trust_regions"),
        ({"M": mo.Euclidean(6)}, r"its manifold is Sphere\(6\)"),
        ({"matrix": A + 1e-6}, "at its start the cost was"),
        ({"x0": X0.float(), "matrix": A.float()}, "its start is torch.float64"),
        ({"memory": 3}, "option memory"),
        ({"matrix": A[None], "batch": True}, "a single solve"),
    ],
)
def test_another_problem_is_refused(changes, text, path):
    eigenvector(max_iterations=2, checkpoint=path)
    before = path.read_bytes()
    with pytest.raises(ValueError, match=f"{path.name} is from another problem.*{text}"):
        eigenvector(resume=path, checkpoint=path, **changes)
    assert path.read_bytes() == before


@pytest.mark.parametrize("batch", [False, True])
def test_other_constraints_are_refused(batch):
    def solve(height, **options):
        options |= {"solver": mo.augmented_lagrangian, "batch": batch}
        matrix = torch.stack([A * torch.nan, A]) if batch else A
        return eigenvector(X0, matrix, equality=lambda x, _: x[0] - height, **options)

    first = solve(0.2)
    assert torch.equal(solve(0.2, resume=solve(0.2, max_iterations=2)).point, first.point)
    with pytest.raises(ValueError, match=r"another problem.*violation.*is now 0.1 "):
        solve(0.3, resume=first)


@pytest.mark.parametrize(
    ("spoil", "text"),
    [
        (lambda data: data[:-9], "truncated"),
        (lambda data: data[:40], "truncated"),
        (lambda data: data[:-1] + bytes([data[-1] ^ 1]), "damaged"),
        (lambda data: data.replace(b'"version":"1"', b'"version":"2"'), "newer format version 2"),
        (lambda _: safetensors.torch.save({"weight": X0}), "no checkpoint"),
        (lambda _: pickle.dumps(X0), "no checkpoint"),
    ],
)
def test_a_bad_file_is_refused_and_left_untouched(spoil, text, path):
    eigenvector(max_iterations=2, checkpoint=path)
    path.write_bytes(spoilt := spoil(path.read_bytes()))
    with pytest.raises(ValueError, match=f"{path.name}.*{text}"):
        eigenvector(resume=path, checkpoint=path)
    if text != "damaged":
        with pytest.raises(ValueError, match=text):
            eigenvector(checkpoint=path)
    assert path.read_bytes() == spoilt


def test_a_full_disk_leaves_the_last_checkpoint_and_the_solve_whole(path, monkeypatch):
    def fill_the_disk(result):
        if result.iterations == 3:
            monkeypatch.setattr(os, "fsync", no_space)

    def no_space(_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with pytest.warns(RuntimeWarning, match="No space left"):
        result = eigenvector(checkpoint=path, checkpoint_interval=0, callback=fill_the_disk)
    assert result.converged
    assert [file.name for file in path.parent.iterdir()] == [path.name]
    assert eigenvector(resume=path, max_iterations=0).iterations == 2
    with pytest.raises(OSError, match="cannot be written"):
        eigenvector(checkpoint=path)
    assert_identical(eigenvector(resume=path), result)


def test_a_folder_that_vanishes_is_made_again(tmp_path):
    path = tmp_path / "runs" / "run.safetensors"

    def remove(result):
        if result.iterations == 2:
            shutil.rmtree(path.parent)

    result = eigenvector(checkpoint=path, callback=remove)
    assert_identical(eigenvector(resume=path), result)
    with pytest.raises(NotADirectoryError, match="cannot be written"):
        eigenvector(checkpoint=path / "run")


@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="needs named pipes")
def test_a_special_file_is_not_replaced(path):
    os.mkfifo(path)
    with pytest.raises(ValueError, match="a device, a pipe"):
        eigenvector(checkpoint=path)
    assert path.is_fifo()


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_it_opens_after_kills_at_random_moments(path):
    script = f"""
        import os, random, signal, time, torch, manifold_opt as mo
        torch.set_num_threads(1)
        x0, path = torch.ones(2000, dtype=torch.float64), {str(path)!r}
        cost = lambda x: (x.cos() + x**2).sum()
        solve = mo.compile(mo.adam, mo.Euclidean(2000), cost, None, x0, min_gradient_norm=0,
                           learning_rate=1e-6, checkpoint=path, checkpoint_interval=0)
        last = solve(max_iterations=1)
        random.seed(0)
        for _ in range(50):
            began, begin = os.pipe()
            if not (child := os.fork()):
                solve(max_iterations=int(last.iterations) + 1, resume=path)
                os.write(begin, b".")
                solve(max_iterations=10**9, resume=path)
            os.close(begin)
            os.read(began, 1)  # On a busy machine a child may need longer than the sleep to start.
            os.close(began)
            time.sleep(random.uniform(0.01, 0.08))
            os.kill(child, signal.SIGKILL)
            os.waitpid(child, 0)
            last = solve(max_iterations=0, resume=path)
        whole = solve(max_iterations=int(last.iterations))
        print(int(last.iterations) > 1, torch.equal(whole.point, last.point))
    """
    assert run_in_fork(script) == "True True"
