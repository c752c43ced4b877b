"""`mo.fit` on modules and on loose tensors."""

import copy
import io

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import manifold_opt as mo

from ..support.problems import normal
from ..support.solver_examples import ALL, cost_for, name_of, options_for

X, Y = normal(30, 4), normal(30, 2, seed=1)


@pytest.fixture(autouse=True)
def seeded():
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        yield


def fitted(model, loss=None, **options):
    result = mo.fit(model, loss or (lambda: F.mse_loss(model(X), Y)), strict=True, **options)
    assert result.backend == options.get("backend", "native")
    return result


@pytest.mark.parametrize("backend", ["native", "replay", "eager"])
@pytest.mark.parametrize("solver", [mo.trust_regions, mo.gradient_descent])
def test_linear_model_matches_least_squares_and_stays_a_module(solver, backend):
    model = nn.Linear(4, 2).double()
    weight, address = model.weight, model.weight.data_ptr()

    def loss(x, y):
        return F.mse_loss(model(x), y)

    result = fitted(model, loss, args=(X, Y), solver=solver, backend=backend)
    expected = torch.linalg.lstsq(F.pad(X, (0, 1), value=1), Y).solution.T
    torch.testing.assert_close(model.weight.data, expected[:, :4], atol=1e-5, rtol=0)
    torch.testing.assert_close(result.point, dict(model.state_dict()))
    assert model.weight is weight
    assert (weight.data_ptr(), weight.grad, weight.is_leaf) == (address, None, True)
    torch.save(model, io.BytesIO())


def test_frozen_tied_and_unused_parameters():
    layers = [nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 2)]
    model = nn.Sequential(*layers).double()
    model[2].weight = model[0].weight
    model[0].bias.requires_grad_(False)
    model.unused = nn.Parameter(normal(3))
    before, parameters = (
        copy.deepcopy(model),
        [model[0].weight, model[2].bias, *model[4].parameters()],
    )

    def loss():
        return F.mse_loss(model(X), Y) + 0.01 * sum(p.square().sum() for p in parameters)

    result = fitted(model, loss)
    assert result.converged
    assert max(g.abs().max() for g in torch.autograd.grad(loss(), parameters)) < 1e-6
    assert model[2].weight is model[0].weight
    assert torch.equal(model[0].bias, before[0].bias)
    assert torch.equal(model.unused, before.unused)


@pytest.mark.parametrize(("dtype", "roundoff"), [(torch.float64, 1e-14), (torch.float32, 1e-6)])
def test_weight_on_stiefel_is_projected_and_stays_orthonormal(dtype, roundoff):
    model = nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, 2)).to(dtype)
    manifolds = {"*.weight": mo.Oblique(2, 6), "0.weight": mo.Stiefel(6, 4)}
    with pytest.warns(UserWarning, match="projected") as caught:
        result = fitted(
            model,
            lambda: F.mse_loss(model(X.to(dtype)), Y.to(dtype)),
            manifolds=manifolds,
            max_iterations=30,
        )
    assert len(caught) == 2
    assert result.cost < 0.8 * result.history.cost[0]
    weight = model[0].weight.data
    assert (weight.T @ weight - torch.eye(4)).abs().max() < roundoff
    assert (model[2].weight.norm(dim=0) - 1).abs().max() < roundoff


def test_many_loose_tensors():
    targets = normal(1500, 2)
    tensors = [torch.zeros(2, dtype=torch.float64, requires_grad=True) for _ in targets]
    assert fitted(tensors, lambda: (torch.stack(tensors) - targets).square().sum()).converged
    torch.testing.assert_close(torch.stack(tensors), targets)


@pytest.mark.parametrize("given", [lambda m: m, nn.Module.parameters, nn.Module.named_parameters])
def test_buffers_are_updated_once_per_accepted_step(given):
    model = nn.Sequential(nn.BatchNorm1d(4), nn.Linear(4, 3), nn.Tanh(), nn.Linear(3, 2)).double()

    def loss():
        model.zero_grad()
        return F.mse_loss(model(X), Y)

    result = fitted(given(model), loss, max_iterations=12, initial_radius=50)
    accepted = int((result.history.step_size > 0).sum())
    assert 0 < accepted < 12
    assert model[0].num_batches_tracked == accepted
    torch.testing.assert_close(model[0].running_mean, (1 - 0.9**accepted) * X.mean(0))


def test_dropout_is_refused_until_it_is_turned_off():
    model = nn.Sequential(nn.Linear(4, 2), nn.Dropout()).double()
    before = model[0].weight.clone()
    with pytest.raises(ValueError, match=r"random.*model\.eval\(\)"):
        fitted(model)
    assert torch.equal(model[0].weight, before)
    assert fitted(model.eval()).converged


@pytest.mark.parametrize("solver", ALL, ids=name_of)
def test_every_solver_fits(solver):
    model, y = nn.Linear(4, 1, bias=False).double(), X @ X.new_tensor([0.6, 0, 0.8, 0])
    nn.init.constant_(model.weight, 0.5)
    loss = cost_for(solver, lambda: (model(X)[:, 0] - y) / 30**0.5)
    options = options_for(solver) | {"solver": solver, "manifolds": {"weight": mo.Sphere(1, 4)}}
    assert fitted(model, loss, **options).converged
    torch.testing.assert_close(model(X)[:, 0], y, atol=1e-5, rtol=0)


def test_constraints_are_closures_and_a_callback_sees_the_model():
    model, seen = nn.Linear(4, 2).double(), []
    result = fitted(
        model,
        solver=mo.augmented_lagrangian,
        equality=lambda: model.bias.sum() - 1,
        inequality=lambda: -model.weight,
        callback=lambda r: seen.append(torch.equal(r.point["weight"], model.weight)),
    )
    assert result.converged
    assert model.bias.sum().item() == pytest.approx(1, abs=1e-8)
    assert model.weight.min().abs() <= 1e-8
    assert seen == [True] * result.iterations


@pytest.mark.parametrize("loader", [False, True])
def test_minibatches_with_batch_norm_and_dropout(loader):
    model = nn.Sequential(nn.BatchNorm1d(4, momentum=0.01), nn.Linear(4, 9), nn.Dropout(0.1))
    model = model.append(nn.Linear(9, 1)).double()
    y = X[:, :1] - X[:, 1:2]
    batches = torch.utils.data.DataLoader([*zip(X, y, strict=True)], batch_size=12)
    data = {"data": batches} if loader else {"args": (X, y), "batch_size": 10}
    options = {"solver": mo.adam, "epochs": 100, "learning_rate": 0.01}
    fitted(model, lambda x, y: F.mse_loss(model(x), y), **data, **options)
    assert model[0].num_batches_tracked == 300
    assert F.mse_loss(model.eval()(X), y) < 0.05 * y.var()


def test_recurrent_module():
    model, sequence = nn.GRU(4, 2).double(), X[:4, None]
    result = fitted(
        model, lambda: F.mse_loss(model(sequence)[0], 0.3 * Y[:4, None]), max_iterations=10
    )
    torch.testing.assert_close(
        F.mse_loss(model(sequence)[0], 0.3 * Y[:4, None]).detach(), result.cost
    )
    assert result.cost < 0.2 * result.history.cost[0]


@pytest.mark.parametrize("error", [KeyboardInterrupt, ZeroDivisionError])
def test_interruption_leaves_the_last_accepted_step(error):
    weight = torch.zeros(1, dtype=torch.float64, requires_grad=True)

    def loss():
        if weight > 3:
            raise error
        return -weight.sum()

    with pytest.raises(error) as caught, pytest.warns(mo.SlowPathWarning):
        mo.fit({"w": weight}, loss)
    assert weight.item() == -caught.value.result.cost.item() == 1.875


def test_bad_input_is_named():
    model = nn.Linear(4, 2).double()
    outside = model.weight.T
    for words, call in {
        "Nearest: .'weight'": lambda: fitted(model, manifolds={"wieght": mo.Sphere(2, 4)}),
        r"'weight' has shape \(2, 4\)": lambda: fitted(
            model, manifolds={"weight": mo.Stiefel(4, 2)}
        ),
        "must not call backward": lambda: fitted(model, lambda: model(X).sum().backward()),
        "outside the loss": lambda: fitted(model, lambda: (X @ outside).sum()),
        "must be a function": lambda: mo.fit(model, model(X).sum()),
        "requires grad": lambda: mo.fit([X], X.sum),
        "computed from others": lambda: mo.fit([outside], X.sum),
        "is torch.float32": lambda: mo.fit([model.bias, nn.Parameter(torch.ones(1))], X.sum),
    }.items():
        with pytest.raises((TypeError, ValueError), match=words):
            call()
