"""adam and stochastic_gradient follow autograd where a cost stops gradients on purpose."""

import copy
import math

import pytest
import torch
from torch import nn

import manifold_opt as mo

from ..support.problems import normal, tensor

ONE_STEP = {"learning_rate": 0.1, "max_iterations": 1}


class Same(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x.clone())
    backward = staticmethod(lambda ctx, gradient: gradient)


STOPS = {
    "detach": torch.Tensor.detach,
    "data": lambda w: w.data,
    "no_grad": torch.no_grad()(torch.clone),
    "beside a Function": lambda w: Same.apply(w).detach() + 0 * Same.apply(w),
}


def one_step(cost, dtype=torch.float64, **options):
    x0 = torch.ones(1, dtype=dtype)
    return mo.stochastic_gradient(mo.Euclidean(1), cost, None, x0, **ONE_STEP, **options)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("dtype", [torch.float64, torch.float32])
@pytest.mark.parametrize("backend", ["native", "replay", "eager"])
@pytest.mark.parametrize("stop", STOPS)
def test_a_step_follows_autograd(stop, backend, dtype):
    result = one_step(lambda w: (w * STOPS[stop](w)).sum(), dtype, backend=backend)
    assert (result.backend, result.diagnostics) == (backend, ())
    assert result.point.item() == pytest.approx(0.9)


def test_a_number_that_is_only_logged_changes_nothing():
    log = []

    def cost(w):
        log.append(w.item())
        return (w * w.detach()).sum()

    with pytest.warns(mo.SlowPathWarning, match="reads a value"):
        assert one_step(cost).point.item() == pytest.approx(0.9)


@pytest.mark.parametrize("read", [lambda w: w.detach().numpy()[0], lambda w: w.detach().item()])
def test_x_that_passes_through_python_is_still_differenced(read):
    with pytest.warns(mo.SlowPathWarning, match="outside autograd"):
        result = one_step(lambda w: w.sum() + math.exp(read(w)))
    assert result.point.item() == pytest.approx(0.9 - 0.1 * math.e)


def test_other_solvers_still_minimise_the_value():
    with pytest.warns(mo.SlowPathWarning, match="outside autograd"):
        result = mo.lbfgs(mo.Euclidean(1), lambda w: (w * w.detach() - w).sum(), None, tensor(2))
    assert result.point.item() == pytest.approx(0.5)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("solver", "optimizer"),
    [(mo.adam, torch.optim.Adam), (mo.stochastic_gradient, torch.optim.SGD)],
)
def test_consistency_loss_on_more_entries_than_differences_allow(solver, optimizer):
    ours, X = nn.Linear(46, 30).double(), normal(8, 46)
    theirs = copy.deepcopy(ours)

    def loss(model):
        return (model(X) - model(X.flip(0)).detach()).square().mean()

    steps = optimizer(theirs.parameters(), lr=0.01)
    for _ in range(3):
        steps.zero_grad()
        loss(theirs).backward()
        steps.step()
    result = mo.fit(ours, lambda: loss(ours), solver=solver, learning_rate=0.01, max_iterations=3)
    assert result.backend == "native"
    torch.testing.assert_close(ours.weight, theirs.weight)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("norm", [nn.utils.spectral_norm, nn.utils.parametrizations.spectral_norm])
def test_spectral_norm(norm):
    def layer():
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(0)
            return norm(nn.Linear(5, 4, bias=False).double())

    ours, theirs, X = layer(), layer(), normal(8, 5)
    theirs(X).sin().sum().backward()
    torch.optim.SGD(theirs.parameters(), lr=0.1).step()
    result = mo.fit(ours, lambda: ours(X).sin().sum(), solver=mo.stochastic_gradient, **ONE_STEP)
    assert result.backend == "native"
    torch.testing.assert_close(list(ours.parameters()), list(theirs.parameters()))
