"""Adam and SGD: their steps, minibatches, schedules and DataLoaders."""

import math

import numpy
import pytest
import torch
import torch.nn.functional as F
from torch.utils.data import DataLoader, TensorDataset

import manifold_opt as mo
from manifold_opt.helpers import hashing
from manifold_opt.problem.minibatches import Minibatches

from ..support.manifold_examples import assert_near, seeded
from ..support.problems import normal, quadratic_form, symmetric, tensor, unit
from ..support.solver_examples import STOCHASTIC, name_of

SPACE, X, W = mo.Euclidean(4), normal(50, 4), tensor(1, -2, 3, 0.5)
Y, ORIGIN = X @ W, torch.zeros(4, dtype=torch.float64)
backends = pytest.mark.parametrize("backend", ["native", "replay", "eager"])
solvers = pytest.mark.parametrize("solver", STOCHASTIC, ids=name_of)


def loss(w, X, y):
    return F.mse_loss(X @ w, y)


def by_torch(optimizer, batches, factor=lambda step: 1, **options):
    w = ORIGIN.clone().requires_grad_()
    optimizer = optimizer([w], **options)
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, factor)
    for batch in batches:
        optimizer.zero_grad()
        loss(w, *batch).backward()
        optimizer.step()
        scheduler.step()
    return w.detach()


@pytest.mark.parametrize(
    ("solver", "optimizer", "options"),
    [
        (mo.adam, torch.optim.Adam, {}),
        (mo.adam, torch.optim.Adam, {"betas": (0.0, 0.9), "eps": 0.1}),
        (mo.stochastic_gradient, torch.optim.SGD, {}),
        (mo.stochastic_gradient, torch.optim.SGD, {"momentum": 0.8}),
        (mo.stochastic_gradient, torch.optim.SGD, {"momentum": 0.8, "nesterov": True}),
    ],
)
def test_on_flat_space_the_steps_are_those_of_torch(solver, optimizer, options):
    ours = {"args": (X, Y), "learning_rate": 0.05, "max_iterations": 20}
    result = solver(SPACE, loss, x0=ORIGIN, **ours, **options)
    assert result.backend == "native"
    assert_near(result.point, by_torch(optimizer, [(X, Y)] * 20, lr=0.05, **options), 1e-12)


def test_adam_scales_each_sphere_of_a_product_apart():
    M, weights = mo.Oblique(3, 2), tensor(1, 1000)
    x0 = torch.eye(3, 2, dtype=torch.float64)
    result = mo.adam(M, lambda x: x[2] @ weights, x0=x0, learning_rate=0.1, max_iterations=1)
    assert_near(result.point[2], tensor(-0.1, -0.1) / math.hypot(1, 0.1), 1e-8)


@pytest.mark.parametrize(
    ("schedule", "factor"),
    [
        (mo.schedules.cosine(20), lambda k: (1 + math.cos(math.pi * k / 20)) / 2),
        (mo.schedules.cosine(10**12, warmup=3), lambda k: min((k + 1) / 4, 1)),
        (mo.schedules.exponential(5), lambda k: 0.5 ** (k / 5)),
        (mo.schedules.inverse_sqrt(2), lambda k: (1 + k / 2) ** -0.5),
        (lambda k: 0.5 ** (k // 6), lambda k: 0.5 ** (k // 6)),
    ],
)
def test_schedule(schedule, factor):
    options = {"args": (X, Y), "learning_rate": 0.1, "max_iterations": 20, "strict": True}
    result = mo.adam(SPACE, loss, x0=ORIGIN, schedule=schedule, **options)
    assert_near(result.point, by_torch(torch.optim.Adam, [(X, Y)] * 20, factor, lr=0.1), 1e-12)


def test_a_schedule_with_an_if_is_not_frozen():
    def factor(step):
        return 1 if step < 5 else 0.1

    with pytest.warns(mo.SlowPathWarning, match="The schedule"):
        result = mo.adam(SPACE, loss, x0=ORIGIN, args=(X, Y), schedule=factor, max_iterations=9)
    assert_near(result.point, by_torch(torch.optim.Adam, [(X, Y)] * 9, factor), 1e-12)


@pytest.mark.parametrize(("total", "size"), [(2, 1), (7, 3), (50, 8), (1000, 999)])
def test_each_epoch_visits_each_sample_once(total, size):
    minibatches = Minibatches(total, size)
    batches = [minibatches.first(torch.tensor(5))]
    while len(batches) * size < 3 * total:
        batches.append(minibatches.after(batches[-1]))
    epochs = torch.cat([batch.indices for batch in batches])[: 3 * total].view(3, total)
    assert torch.equal(epochs.sort().values, torch.arange(total).expand(3, -1))
    assert total < 7 or not torch.equal(epochs[0], epochs[1])


def test_hashed_numbers_have_their_distributions():
    like, counter = torch.empty(100_000), torch.tensor(3)
    uniform, gaussian = (
        draw(counter, like)[1] for draw in (hashing.uniform_like, hashing.normal_like)
    )
    assert (uniform.sort().values - torch.linspace(0, 1, len(like))).abs().max() < 0.006
    assert (
        torch.special.ndtr(gaussian).sort().values - torch.linspace(0, 1, len(like))
    ).abs().max() < 0.006
    first = hashing.shuffled(torch.zeros(70_000, dtype=torch.int64), 7, torch.arange(70_000))
    assert (first.bincount() - 10_000).abs().max() < 400


@backends
def test_minibatches_of_an_epoch_add_up_to_the_data(backend):
    # The gradient is minus the batch's sum, so the point counts how often each row was seen.
    options = {"batch_size": 5, "epochs": 3, "learning_rate": 1, "backend": backend}
    rows, x0 = torch.eye(20, dtype=torch.float64), torch.zeros(20, dtype=torch.float64)
    result = mo.stochastic_gradient(
        mo.Euclidean(20), lambda x, rows: -(rows @ x).sum(), x0=x0, args=(rows,), **options
    )
    assert (result.backend, result.iterations) == (backend, 12)
    assert torch.equal(result.point, x0 + 3)
    assert result.cost == -60  # of all the data


@solvers
def test_minibatches_repeat_under_a_generator_on_every_back_end(solver):
    def solve(seed, backend="native"):
        options = {"batch_size": 8, "max_iterations": 15, "generator": seeded(seed)}
        return solver(SPACE, loss, x0=ORIGIN, args=(X, Y), backend=backend, **options).point

    state = torch.get_rng_state()
    assert torch.equal(solve(0), solve(0))
    assert not torch.equal(solve(0), solve(1))
    assert_near(solve(0, "eager"), solve(0), 1e-14)
    assert torch.equal(torch.get_rng_state(), state)


def test_whole_epochs_run_without_python():
    options = {"args": (X, Y), "batch_size": 8, "learning_rate": 0.1, "epochs": 200}
    solve = mo.compile(mo.stochastic_gradient, SPACE, loss, None, ORIGIN, **options)
    explanation = solve.explain()
    assert explanation.callbacks == ()
    assert explanation.device_resident
    result = solve(ORIGIN, X, 2 * Y)
    assert (result.converged, result.iterations) == (True, 1250)
    assert_near(result.point, 2 * W, 1e-9)


def test_labels_of_a_minibatch_compile():
    def cost(W, X, labels):
        squares = F.mse_loss(X @ W, F.one_hot(labels, 3).double())
        return squares + F.cross_entropy(X @ W, labels)

    options = {"args": (X, X[:, :3].argmax(1)), "batch_size": 8, "max_iterations": 9}
    native, eager = (
        mo.adam(mo.Euclidean(4, 3), cost, generator=seeded(), backend=backend, **options)
        for backend in ("native", "eager")
    )
    assert_near(native.point, eager.point, 1e-12)


def test_a_flat_minibatch_is_no_convergence():
    y = torch.cat([torch.ones(1), torch.zeros(49)]).double()
    options = {"args": (y,), "batch_size": 1, "epochs": 1, "generator": seeded()}
    result = mo.adam(mo.Euclidean(), lambda x, y: (y * (x - 1) ** 2).sum(), x0=0.0, **options)
    assert (result.status, result.iterations) == (mo.Status.MAX_ITERATIONS, 50)


@backends
def test_a_dataloader_with_a_short_last_batch(backend):
    loader = DataLoader(TensorDataset(X, Y), batch_size=16)
    options = {"data": loader, "epochs": 3, "learning_rate": 0.1, "backend": backend}
    expected = by_torch(torch.optim.Adam, [*loader] * 3, lr=0.1)
    solve = mo.compile(mo.adam, SPACE, loss, None, ORIGIN, **options)
    for result in (mo.adam(SPACE, loss, x0=ORIGIN, **options), solve(), again := solve()):
        assert (result.backend, len(result.history)) == (backend, 13)
        assert_near(result.point, expected, 1e-12)
    assert again.compile_time == 0


def test_a_batch_may_be_a_dict_and_args_follow_it():
    data = [{"X": X[i : i + 25], "y": Y[i : i + 25]} for i in (0, 25)]
    options = {"data": data, "args": (0.5,), "max_iterations": 4}
    result = mo.stochastic_gradient(SPACE, lambda w, b, c: c * loss(w, **b), x0=ORIGIN, **options)
    batches = [batch.values() for batch in data] * 2
    assert_near(result.point, by_torch(torch.optim.SGD, batches, lr=0.005), 1e-12)


def test_a_cost_that_reads_its_batch_is_recorded_anew_and_says_so():
    data = [(tensor(k),) for k in (1, 2, 4)]
    options = {"x0": 0.0, "data": data, "epochs": 1, "learning_rate": 1}
    with pytest.warns(mo.SlowPathWarning, match="each batch is recorded anew"):
        result = mo.stochastic_gradient(mo.Euclidean(), lambda x, k: -x * k.item(), **options)
    assert result.point == 7


def test_dropout_gets_a_new_mask_on_each_step():
    torch.manual_seed(0)
    x0, options = torch.zeros(100).double(), {"learning_rate": 0.5, "max_iterations": 400}
    result = mo.stochastic_gradient(
        mo.Euclidean(100), lambda x: -F.dropout(x).sum(), x0=x0, **options
    )
    assert result.backend == "native"
    assert 150 < result.point.min() < result.point.max() < 250


def test_numpy_noise_is_not_frozen():
    rng = numpy.random.default_rng(0)
    with pytest.warns(mo.SlowPathWarning):
        result = mo.stochastic_gradient(
            mo.Euclidean(), lambda x: x * rng.normal(), x0=0.0, max_iterations=9
        )
    assert len(result.history.gradient_norm.unique()) == 10


@solvers
def test_a_step_out_of_the_domain_is_rejected(solver):
    options = {
        "learning_rate": 2,
        "schedule": mo.schedules.exponential(200),
        "max_iterations": 9000,
    }
    result = solver(
        mo.Euclidean(2), lambda x: (100 * x - x.log()).sum(), x0=tensor(1, 1), **options
    )
    assert result.history.cost.isfinite().all()
    assert result.history.step_size[1] == 0
    assert result.cost.item() == pytest.approx(2 + 2 * math.log(100), abs=1e-9)


@solvers
def test_a_start_at_the_minimiser_takes_no_step(solver):
    e1, A = tensor(1, 0, 0), tensor(1, 2, 5).diag()
    result = solver(mo.Sphere(3), quadratic_form, x0=e1, args=(A,))
    assert (result.converged, result.iterations) == (True, 0)


def test_too_high_a_learning_rate_is_named():
    result = mo.stochastic_gradient(SPACE, loss, x0=ORIGIN, args=(X, Y), learning_rate=10)
    assert result.status is mo.Status.NONFINITE
    assert "learning_rate" in result.message
    assert result.point.isfinite().all()


def test_float32_stays_on_the_manifold():
    A, x0 = symmetric(6, dtype=torch.float32), unit(6, dtype=torch.float32)
    options = {"learning_rate": 0.3, "max_iterations": 20_000, "min_gradient_norm": 0}
    result = mo.adam(mo.Sphere(6), quadratic_form, x0=x0, args=(A,), **options)
    assert result.point.norm().item() == pytest.approx(1, abs=1e-6)


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"batch_size": 4}, ValueError, "there are none"),
        ({"batch_size": 4, "args": (X, Y[:9])}, ValueError, r"lengths are \[50, 9\]"),
        ({"batch_size": 0, "args": (X, Y)}, ValueError, "batch_size must be"),
        ({"data": iter([(X, Y)])}, TypeError, "anew in each epoch"),
        ({"data": []}, ValueError, "no batch"),
        ({"data": [(X, Y)], "batch_size": 4}, TypeError, "on the DataLoader"),
        ({"args": DataLoader(X)}, TypeError, "data="),
        ({"data": [(X, Y)], "stop": mo.stop.gradient_norm(1)}, ValueError, "all the data"),
        ({"epochs": 1, "max_iterations": 1}, TypeError, "only one"),
        ({"lr": 0.1}, TypeError, "Did you mean 'learning_rate'"),
        ({"betas": (0.9, 1)}, ValueError, "betas must be"),
    ],
)
def test_bad_options_are_named(options, error, words):
    with pytest.raises(error, match=words):
        mo.adam(SPACE, loss, x0=ORIGIN, **options)
