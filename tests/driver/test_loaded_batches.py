"""Batches of a DataLoader that differ in shape, in the branches they take, and in their class."""

from collections import UserDict

import pytest
import torch
from torch import nn

import manifold_opt as mo
from manifold_opt.driver import step_plans

GENERATOR = torch.Generator().manual_seed(0)


def rows(count):
    return torch.randn(count, 3, dtype=torch.float64, generator=GENERATOR)


def fit_beside_torch(loss, data, *, epochs=2, backend="replay", **options):
    """The result, and how often the loss ran. Both sides must reach the same weights."""
    ours, theirs = (nn.Linear(3, 1, dtype=torch.float64) for _ in range(2))
    theirs.load_state_dict(ours.state_dict())
    ours.register_buffer("positions", torch.arange(3))
    optimizer, calls = torch.optim.Adam(theirs.parameters(), lr=0.1), []
    for batch in data * epochs:
        optimizer.zero_grad()
        loss(theirs, *(batch if isinstance(batch, tuple) else [batch.copy()])).backward()
        optimizer.step()

    def counted(*batch):
        calls.append(None)
        return loss(ours, *batch)

    options |= {"data": data, "epochs": epochs, "learning_rate": 0.1, "backend": backend}
    result = mo.fit(ours, counted, solver=mo.adam, **options)
    assert result.backend == backend
    torch.testing.assert_close(ours.weight, theirs.weight, rtol=1e-10, atol=1e-10)
    return result, len(calls)


def squares(model, X):
    return model(X).square().mean()


def masked(model, X, mask):
    return squares(model, X) if mask.all() else (model(X)[:, 0] * mask).sin().sum()


def test_each_branch_is_recorded_once():
    masks = torch.tensor([[1, 1, 1], [1, 0, 1], [1, 1, 1], [0, 1, 1], [1, 1, 0]])
    data = [(rows(3), mask) for mask in masks] + [(rows(2), torch.tensor([1, 0]))]
    _, calls = fit_beside_torch(masked, data, epochs=10, backend="native", strict=True)
    assert calls < 20


@pytest.mark.parametrize(("many_ops", "compiled"), [(step_plans.MANY_OPS, 4), (1, 2)])
def test_lengths_that_vary_are_not_recorded_without_bound(many_ops, compiled, monkeypatch):
    monkeypatch.setattr(step_plans, "MANY_OPS", many_ops)
    data = [(rows(count),) for count in range(1, 13)]
    with pytest.warns(mo.SlowPathWarning, match="each further kind of batch") as caught:
        result, calls = fit_beside_torch(squares, data)
    assert len(caught) == 1 and [each.code for each in result.diagnostics] == ["varied_batches"]
    with pytest.warns(mo.SlowPathWarning):
        assert fit_beside_torch(squares, data, epochs=3)[1] - calls == 12 - compiled


def test_a_shape_that_keeps_coming_is_compiled_after_all(monkeypatch):
    monkeypatch.setattr(step_plans, "USES_TO_COMPILE", 3)
    data = [(rows(count),) for count in range(1, 6)]
    with pytest.warns(mo.SlowPathWarning, match="each further kind of batch"):
        few, many = (fit_beside_torch(squares, data, epochs=epochs)[1] for epochs in (4, 8))
    assert few == many


def reads_x(model, X):
    return (value := squares(model, X)) * (1 if value > 0 else 2)


def checkpointed(model, X):
    return torch.utils.checkpoint.checkpoint(squares, model, X, use_reentrant=False)


@pytest.mark.parametrize("loss", [reads_x, checkpointed])
def test_a_loss_in_python_runs_once_a_step_whatever_the_shape(loss):
    data = [(rows(count),) for count in range(1, 9)]
    with pytest.warns(mo.SlowPathWarning, match="runs in Python on each step"):
        (first, few), (_, many) = (fit_beside_torch(loss, d, epochs=1) for d in (data[:2], data))
    assert many - few == 6 and len(first.diagnostics) == 1


class Encoding(UserDict):
    def __init__(self, data, weight=1):
        super().__init__(data)
        self.weight = weight


@pytest.mark.parametrize("kind", [dict, Encoding])
def test_a_mapping_keeps_its_class_and_may_be_popped(kind):
    def loss(model, batch):
        if not isinstance(batch, kind):
            raise TypeError
        return batch.pop("scale") * squares(model, **batch)

    data = [kind({"X": rows(4), "scale": torch.tensor(k)}) for k in range(1, 7)]
    assert fit_beside_torch(loss, data, epochs=5, strict=True)[1] < 20


def test_an_attribute_of_a_mapping_is_not_frozen():
    data = [Encoding({"X": rows(4)}, weight=k**2) for k in range(1, 8)]
    with pytest.warns(mo.SlowPathWarning):
        fit_beside_torch(lambda model, batch: batch.weight * squares(model, batch["X"]), data)
