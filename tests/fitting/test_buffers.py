"""Under a stochastic solver the compiled loop itself updates the buffers that the loss changes."""

import copy

import pytest
import torch
from torch import nn

import manifold_opt as mo

from ..support.manifold_examples import seeded
from ..support.problems import normal

X, Y = normal(12, 3), normal(12, 2, seed=1)


class Normed(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        first = nn.utils.parametrizations.spectral_norm(nn.Linear(3, 4, bias=False))
        self.layers = nn.Sequential(first, nn.BatchNorm1d(4), nn.Tanh(), nn.Linear(4, 2)).double()
        self.register_buffer("level", torch.zeros((), dtype=torch.float64))
        self.register_buffer("constant", torch.tensor(2))

    def forward(self, x, y):
        loss = (self.layers(x) - y - self.level).square().mean() * self.constant.item()
        self.level = 0.9 * self.level + 0.1 * loss.detach().tanh()
        return loss


def by_torch(model, data, after=lambda model: None):
    model = copy.deepcopy(model)
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.5)
    for batch in data:
        optimizer.zero_grad()
        model(*batch).backward()
        optimizer.step()
        after(model)
    return model


def by_fit(model, steps, loss=None, **options):
    options = {"learning_rate": 0.1, "momentum": 0.5, "max_iterations": steps} | options
    return mo.fit(model, loss or model, solver=mo.stochastic_gradient, **options)


def assert_same(model, expected):
    torch.testing.assert_close(model.state_dict(), expected.state_dict(), rtol=1e-10, atol=1e-10)


@pytest.mark.parametrize("backend", ["native", "replay", "eager"])
def test_they_follow_torch(backend):
    expected = by_torch(model := Normed(), [(X, Y)] * 7)
    assert by_fit(model, 7, args=(X, Y), backend=backend, strict=True).backend == backend
    assert_same(model, expected)


def test_more_steps_run_no_more_python():
    def calls(steps):
        model, log = Normed(), []

        def loss(x, y):
            log.append(0)
            return model(x, y)

        by_fit(model, steps, loss, args=(X, Y), batch_size=4, strict=True)
        assert model.layers[1].num_batches_tracked == steps
        return len(log)

    calls(1)
    assert calls(40) == calls(2)


def test_a_callback_sees_them_and_may_write_to_them():
    def halve(model):
        model.level.mul_(0.5)

    data = [(X[:6], Y[:6]), (X[6:], Y[6:])]
    expected = by_torch(model := Normed(), data * 3, halve)
    by_fit(model, 6, data=data, callback=lambda _: halve(model), backend="replay")
    assert_same(model, expected)


@pytest.mark.parametrize("is_older", [False, True])
def test_they_are_resumed(is_older):
    """An older checkpoint has no buffers in its state, and Python goes on updating them."""
    expected = by_torch(Normed(), [(X, Y)] * 6)
    first = by_fit(Normed(), 3, args=(X, Y))
    saved = first._saved()
    assert "progress.state.model.buffers.0" in saved.tensors
    if is_older:
        tensors = {name: x for name, x in saved.tensors.items() if ".model." not in name}
        first = copy.copy(first)
        vars(first)["_saved"] = lambda: saved._replace(tensors=tensors)
    by_fit(model := Normed(), 6, args=(X, Y), resume=first)
    assert_same(model, expected)


def test_a_loss_that_branches_on_its_minibatch():
    class Branching(Normed):
        def forward(self, x, y):
            return super().forward(x, y) * (2 if (x[:, 0] > 0).any() else 3)

    options = {"args": (X, Y), "batch_size": 2, "learning_rate": 0.01}
    by_fit(expected := Branching(), 30, backend="eager", generator=seeded(0), **options)
    result = by_fit(model := Branching(), 30, strict=True, generator=seeded(0), **options)
    assert result.backend == "native"
    assert_same(model, expected)


def test_a_buffer_that_only_a_later_batch_changes():
    class Counting(Normed):
        def forward(self, x, y):
            if len(x) < 6:
                self.short.add_(1)
            return super().forward(x, y)

    model, data = Counting(), [(X[:6], Y[:6])] * 2 + [(X[8:], Y[8:])]
    model.register_buffer("short", torch.zeros(()))
    expected = by_torch(model, data * 2)
    by_fit(model, 6, data=data, backend="replay")
    assert_same(model, expected)
    assert model.short == 2


def test_a_write_that_does_not_change_the_cost_counts_too():
    def reset(model):
        model.layers[1].reset_running_stats()

    expected = by_torch(model := Normed(), [(X, Y)] * 3, reset)
    by_fit(model, 3, args=(X, Y), callback=lambda _: reset(model), backend="replay")
    assert_same(model, expected)


def test_a_callback_that_changes_the_mode_is_told_that_the_loss_keeps_it():
    model = Normed()
    with pytest.warns(RuntimeWarning, match="eval"):
        by_fit(model, 2, data=[(X, Y)], callback=lambda _: model.eval() and None, backend="replay")
