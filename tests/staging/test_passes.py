"""The checks run the user's functions a few times only, and what they share hides no fault."""

import itertools

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import manifold_opt as mo
from manifold_opt.compiler.trace import substitutes

from ..support.problems import normal

ONLY_STAGE = {"backend": "replay", "max_iterations": 0}
SGD = {"solver": mo.stochastic_gradient, "learning_rate": 0.25, "max_iterations": 1}


def passes_of_checks(solve):
    """`solve(calls, check)` appends to `calls` on each pass."""
    with_checks, without = [], []
    for calls in (with_checks, without):
        mo.clear_cache()
        result = solve(calls, calls is with_checks)
        assert (result.backend, result.diagnostics) == ("replay", ())
    return len(with_checks) - len(without)


def layer(dtype=torch.float64):
    model = nn.Linear(1, 1, bias=False, dtype=dtype)
    nn.init.ones_(model.weight)
    return model


# Python's state takes two passes here, since the list of calls grows, and the result takes one.
@pytest.mark.parametrize(("dtype", "passes"), [(torch.float64, 6), (torch.float32, 5)])
def test_passes_of_a_solver_on_a_cost_with_many_kinks(dtype, passes):
    A, x0 = normal(100_000, 3, dtype=dtype), normal(3, dtype=dtype)

    def solve(calls, check):
        def cost(x):
            calls.append(None)
            return F.leaky_relu(A @ x + 1).sub(1).square().mean()

        return mo.trust_regions(mo.Euclidean(3), cost, None, x0, check=check, **ONLY_STAGE)

    assert passes_of_checks(solve) == passes


@pytest.mark.parametrize("solver", [mo.trust_regions, mo.lbfgs, mo.adam])
def test_fit_adds_two_passes_to_those(solver):
    model, x = nn.Linear(3, 2), normal(5, 3, dtype=torch.float32)

    def solve(calls, check):
        def loss():
            calls.append(None)
            return F.dropout(model(x).tanh(), training=solver is mo.adam).square().mean()

        return mo.fit(model, loss, solver=solver, check=check, **ONLY_STAGE)

    assert passes_of_checks(solve) == 7 - (solver is mo.adam)  # which has no result to verify


def test_the_checks_run_a_long_scan_in_full_only_twice():
    model, steps, length = layer(), [], 500

    def step(position, _):
        steps.append(None)
        return model(position).tanh(), None

    def loss():
        return mo.scan(step, torch.ones(1, dtype=torch.float64), length=length)[0].sum()

    result = mo.fit(model, loss, strict=True, **ONLY_STAGE)
    assert result.backend == "replay"
    assert len(steps) // length == 3  # with stand-ins, on the model itself, and for the result


@pytest.mark.parametrize("first_step", [0, 20], ids=["in its first steps", "only later"])
def test_a_difference_in_a_long_scan_is_found(first_step):
    model = layer()

    def step(total, time):
        factor = 2 if isinstance(model.weight, nn.Parameter) else 1
        return total + (time >= first_step) * factor * model.weight.sum(), None

    def loss():
        return mo.scan(step, torch.zeros((), dtype=torch.float64), torch.arange(40))[0]

    with pytest.warns(mo.SlowPathWarning, match="another value or gradient"):
        mo.fit(model, loss, backend="replay", **SGD)
    assert model.weight.item() == 1 - 0.5 * (40 - first_step)


@pytest.mark.parametrize("solver", [mo.trust_regions, mo.adam])
@pytest.mark.parametrize("is_near", [True, False])
def test_a_difference_at_only_one_of_the_two_points_is_found(is_near, solver):
    model = layer()

    def loss():
        w = model.weight
        is_there = ((w - 1).abs() < 0.1) == is_near
        return (w * w).sum() + (is_there * w).sum() * isinstance(w, nn.Parameter)

    with pytest.warns(mo.SlowPathWarning, match="another value or gradient"):
        mo.fit(model, loss, solver=solver, **ONLY_STAGE)


@pytest.mark.parametrize("read", [torch.Tensor.item, torch.Tensor.tolist, None])
def test_a_path_that_only_the_start_takes_is_watched(read):
    model = layer()

    def loss():
        is_start = model.weight.sum() == 1
        if read(is_start) if read else len(is_start.nonzero()):
            model.weight.data.clamp_(max=10)
        return model.weight.square().sum()

    with pytest.raises(ValueError, match="writes to the parameter"):
        mo.fit(model, loss, **ONLY_STAGE)


def test_the_first_call_of_a_loss_is_at_the_start():
    model, anchors = layer(), []

    def loss():
        if not anchors:
            anchors.append(model.weight.detach().clone())
        return (model.weight - anchors[0]).square().sum() + model.weight.square().sum()

    assert mo.fit(model, loss, backend="replay", **SGD).backend == "replay"
    assert (anchors[0].item(), model.weight.item()) == (1, 0.5)


def test_a_write_on_only_the_first_call_is_refused():
    model, pending = layer(), [3.0]

    def loss():
        if pending:
            model.weight.data.fill_(pending.pop())
        return model.weight.square().sum()

    with pytest.raises(ValueError, match="writes to the parameter"):
        mo.fit(model, loss, **ONLY_STAGE)


@pytest.mark.parametrize("way", ["tensor hook", "node hook", "saved tensor", "function"])
def test_every_way_into_the_backward_pass_is_watched_even_without_checks(way):
    model = layer()

    class Scaled(torch.autograd.Function):
        forward = staticmethod(lambda _, y: y.clone())
        backward = staticmethod(lambda _, gradient: gradient * model.weight)

    def loss():
        y = 1 * model.weight
        if way == "tensor hook":
            y.register_hook(lambda gradient: gradient * model.weight)
        elif way == "node hook":
            y.grad_fn.register_prehook(lambda gradients: (gradients[0] * model.weight,))
        elif way == "saved tensor":
            with torch.autograd.graph.saved_tensors_hooks(id, lambda _: model.weight.detach()):
                y = y * y
        return (Scaled.apply(y) if way == "function" else y).sum()

    with pytest.warns(mo.SlowPathWarning, match="again in its backward pass"):
        mo.fit(model, loss, backend="replay", check=False, **SGD)


def test_fit_refuses_a_loss_that_is_random_by_a_source_that_nothing_watches():
    model, source = layer(), itertools.cycle([1, 2, 3, 5, 7])
    with pytest.raises(ValueError, match="is random"):
        mo.fit(model, lambda: next(source) * model.weight.square().sum(), **ONLY_STAGE)


def test_fit_leaves_a_generator_of_the_loss_as_the_probe_found_it():
    model, generator = layer(), torch.Generator().manual_seed(0)

    def loss():
        return (model.weight - torch.rand((), generator=generator)).square().sum()

    assert mo.fit(model, loss, backend="replay", strict=True, **SGD).backend == "replay"


def test_a_gradient_that_rounds_otherwise_for_a_second_derivative_is_not_random():
    class Square(torch.autograd.Function):
        @staticmethod
        def forward(context, x):
            context.save_for_backward(x)
            return x * x

        @staticmethod
        def backward(context, gradient):
            return gradient * context.saved_tensors[0] * (2.0001 if torch.is_grad_enabled() else 2)

    result = mo.trust_regions(mo.Euclidean(2), lambda x: Square.apply(x).sum(), **ONLY_STAGE)
    assert (result.backend, result.diagnostics) == ("replay", ())


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32])
def test_a_substitute_with_a_wrong_second_derivative_is_found(dtype, monkeypatch):
    def trace(X):
        return X.diagonal().sum() + (X - X.detach()).square().sum()

    monkeypatch.setitem(substitutes.SUBSTITUTES, torch.trace, trace)
    x0 = normal(2, 2, dtype=dtype)
    with pytest.warns(mo.SlowPathWarning, match="The Hessian"):
        mo.trust_regions(mo.Euclidean(2, 2), lambda X: torch.trace(X @ X), None, x0, **ONLY_STAGE)
