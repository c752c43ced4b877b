"""`mo.fit` gives what a training loop would, or says why it cannot."""

import contextlib
import random

import numpy
import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import manifold_opt as mo
from manifold_opt.fitting.examination import examine
from manifold_opt.fitting.in_place import InPlace
from manifold_opt.fitting.parameters import Parameters
from manifold_opt.problem import Needs

from ..support import training_idioms as idioms
from ..support.problems import normal
from ..support.solver_examples import ALL, DIRECT, cost_for, options_for

BACKENDS = ["native", "replay", "eager"]
SGD = {"solver": mo.stochastic_gradient, "learning_rate": 0.25, "max_iterations": 3}


def weight(*values, dtype=torch.float64):
    return torch.tensor(values, dtype=dtype, requires_grad=True)


def in_python(cause, backend="replay"):
    if backend == "eager":  # which was asked for
        return contextlib.nullcontext()
    return pytest.warns(mo.SlowPathWarning, match=cause)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("dtype", [torch.float64, torch.float32])
@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_gives_torchs_steps(reentrant, dtype, backend):
    w, one = weight(1, dtype=dtype), weight(1, dtype=dtype)
    w.grad = own = torch.full_like(w, 7)

    def loss():
        return checkpoint(lambda x: (x * w * w).sum(), one, use_reentrant=reentrant)

    with in_python("checkpointing", backend):
        result = mo.fit([w], loss, backend=backend, **SGD)
    assert (w.item(), result.backend) == (0.125, backend)
    assert w.grad is own and own.item() == 7 and one.grad is None
    if backend != "eager":
        assert [each.code for each in result.diagnostics] == ["plain_backward"]
        with pytest.raises(mo.SlowPathError, match="checkpointing"):
            mo.fit([w], loss, backend=backend, strict=True, **SGD)
        assert w.item() == 0.125


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize(
    "solver", [mo.trust_regions, mo.lbfgs, mo.levenberg_marquardt, mo.augmented_lagrangian]
)
def test_other_solvers_solve_a_checkpointed_loss(solver, reentrant):
    w, options = weight(1, 1), {"solver": solver, "backend": "replay"}

    def residuals():
        errors = checkpoint(lambda x: x * w - w.new_tensor([4, 9]), w, use_reentrant=reentrant)
        return errors if solver is mo.levenberg_marquardt else errors.square().sum()

    if solver is mo.augmented_lagrangian:
        options["equality"] = lambda: checkpoint(lambda x: x * w - 4, w, use_reentrant=reentrant)[0]
    with in_python("checkpointing|autograd.Function"):
        result = mo.fit([w], residuals, **options)
    assert result.converged and [each.code for each in result.diagnostics] == ["plain_backward"]
    assert w.tolist() == pytest.approx([2, 3], abs=1e-5)


def test_dropout_is_the_same_when_a_checkpoint_recomputes_it():
    w = weight(*[1] * 40)
    options = SGD | {"learning_rate": 0.125, "max_iterations": 1, "backend": "replay"}

    def loss():
        return checkpoint(
            lambda x: torch.dropout(x, 0.5, True) ** 2, 1 * w, use_reentrant=False
        ).sum()

    with in_python("draws random numbers again"):
        result = mo.fit([w], loss, **options)
    assert 4 * (w == 0).sum() == result.history.cost[0] > 0


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("method", ["register_hook", "register_post_accumulate_grad_hook"])
def test_a_hook_on_a_parameter_is_followed_even_after_calls_without_it(method, backend):
    w, other = weight(1), weight(1)
    options = {"solver": mo.adam, "max_iterations": 3, "backend": backend}

    def loss():
        return (w * w + other * other).sum()

    def zero(parameter):
        parameter.grad.zero_()

    for _ in range(3):  # the third skips the recording
        mo.fit([w, other], loss, strict=True, **options)
    getattr(w, method)(zero if "post" in method else lambda gradient: gradient * 0)
    before = w.item()
    with in_python(f"parameter 0, from {method}", backend):
        mo.fit([w, other], loss, **options)
    assert w.item() == before > other.item()


def test_a_repeated_fit_skips_the_recording_but_not_for_an_alias_of_a_parameter():
    w, runs = weight(1), []

    def fitted(factor):
        def loss():
            runs.append(None)
            return (w * factor).sum()

        w.data.fill_(1)
        runs.clear()
        return mo.fit([w], loss, backend="replay", **SGD)

    for factor in (4, 3, 2):
        fitted(torch.full_like(w, factor))
        assert w.item() == 1 - 0.75 * factor
    assert len(runs) <= 3
    with in_python("memory of the parameter 0"):
        fitted(w.detach())
    assert w.item() == 0.75**3


def test_a_search_without_gradients_ignores_hooks():
    w = weight(1)
    w.register_hook(lambda gradient: gradient * 0)
    mo.fit([w], lambda: (w * w).sum(), solver=mo.nelder_mead, backend="replay", strict=True)
    assert abs(w.item()) < 1e-4


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32])
def test_a_difference_that_only_a_comparison_shows(dtype):
    model = nn.Linear(1, 1, bias=False, dtype=dtype)
    nn.init.ones_(model.weight)

    def loss():
        return sum(p.square().sum() for p in model.parameters() if isinstance(p, nn.Parameter))

    with in_python("another value or gradient"):
        mo.fit(model, lambda: loss() + 0 * model.weight.sum(), backend="replay", **SGD)
    assert model.weight.item() == 0.125


def test_the_examination_leaves_generators_buffers_and_gradients_alone():
    model, x = nn.BatchNorm1d(2).double(), normal(5, 2)

    def loss():
        model.zero_grad()
        noise = random.random() + numpy.random.rand() + torch.rand(())
        return model(x).square().sum() + noise

    def states():
        draws = torch.get_rng_state().tolist(), random.getstate(), numpy.random.get_state()[1:3]
        return repr([draws, model.state_dict(), model.weight.grad])

    model.weight.grad = torch.ones_like(model.weight)
    before = states()
    trained, needs = Parameters(model, {}), Needs.GRADIENT | Needs.NOISE
    assert not examine(InPlace(trained, model), loss, trained.start(), needs=needs, compare=True)
    assert states() == before


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("given", [lambda module: module, nn.Module.named_parameters])
@pytest.mark.parametrize("how", ["max_norm", "in place", "assigned", "in a hook"])
def test_a_loss_that_writes_a_parameter_is_refused_by_name(how, given, backend):
    table = nn.Embedding(3, 2, max_norm=1.0 if how == "max_norm" else None).double()
    nn.init.constant_(table.weight, 2)

    def step(parameter):
        parameter.data -= parameter.grad

    def loss():
        if how == "in place":
            table.weight.data.clamp_(max=10)
        if how == "assigned":
            table.weight.data = table.weight.data.clamp(max=10)
        return table(torch.arange(3)).sum()

    if how == "in a hook":
        table.weight.register_post_accumulate_grad_hook(step)
    with (
        in_python("hook", backend) if how == "in a hook" else contextlib.nullcontext(),
        pytest.raises(ValueError, match="writes to the parameter 'weight'"),
    ):
        mo.fit(given(table), loss, backend=backend, **SGD)
    assert (table.weight == 2).all()


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("feeding", ["all", "batch_size", "data"])
def test_a_callback_that_clamps_gives_torchs_steps(feeding, backend):
    targets, seen = normal(4, 2), []
    ours, theirs = (nn.Linear(2, 1).double() for _ in range(2))
    theirs.load_state_dict(ours.state_dict())

    def loss(model, rows):
        return (model.weight - model.bias * rows).square().mean()

    def edit(model):
        model.weight.data.clamp_(min=0.5)
        model.bias.data += 0.25

    for model in (ours, theirs):
        model.bias.requires_grad_(False)
    options = {"all": {"args": (targets,)}, "data": {"data": list(targets.split(3))}}
    options = options.get(feeding, {"args": (targets[:1].repeat(4, 1),), "batch_size": 2})
    batches = options.get("data") or options["args"]
    result = mo.fit(
        ours,
        lambda rows: loss(ours, rows),
        solver=mo.adam,
        learning_rate=0.3,
        max_iterations=5,
        callback=lambda _: seen.append(edit(ours)),
        backend=backend,
        **options,
    )
    optimizer = torch.optim.Adam([theirs.weight], 0.3)
    for step in range(5):
        optimizer.zero_grad()
        loss(theirs, batches[step % len(batches)]).backward()
        optimizer.step()
        edit(theirs)
    assert (result.backend, result.diagnostics, len(seen)) == (backend, (), 5)
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict())


@pytest.mark.parametrize(
    ("solver", "backend"),
    [(mo.lbfgs, "native"), (mo.lbfgs, "eager")]
    + [(solver, "replay") for solver in ALL if solver is not mo.lbfgs],
)
def test_every_solver_goes_on_from_a_callbacks_write_or_ends_there(solver, backend):
    w = weight(2)
    loss = cost_for(solver, lambda: (w * w - 1) / 4)
    options = options_for(solver) | {"solver": solver, "backend": backend}

    def jump(result):
        if result.iterations == 1:
            w.data.fill_(-1.001)

    def restore(result):
        w.data.fill_(3)
        return True

    if solver not in DIRECT:  # which may find either minimum from anywhere
        assert mo.fit([w], loss, callback=jump, **options).converged
        assert w.item() == pytest.approx(-1, abs=1e-4)
    w.data.fill_(2)
    result = mo.fit([w], loss, callback=restore, **options)
    assert (result.status, result.backend, result.iterations) == (mo.Status.STOPPED, backend, 1)
    assert w.item() == result.point[0].item() == 3
    assert result.cost == 2


@pytest.mark.parametrize("write", ["to the boundary", "a small factor"])
def test_convergence_is_judged_afresh_after_a_callbacks_write(write):
    model = nn.Module()
    model.w = nn.Parameter(torch.tensor([[3.0], [4.0]], dtype=torch.float64))
    model.register_buffer("factor", torch.ones((), dtype=torch.float64))

    def edit(result):
        if result.iterations == 2 and write == "to the boundary":
            model.w.data[:, 0] = torch.tensor([1, 1e-30])
        elif result.iterations == 2:
            model.factor.fill_(1e-12)

    def loss():
        return model.factor * (model.w - 1).square().sum()

    result = mo.fit(model, loss, manifolds={"w": mo.Positive(2, 1)}, callback=edit)
    assert result.converged
    assert (model.w - 1).abs().max() < 1e-5


@pytest.mark.parametrize("is_trained", [True, False])
def test_a_callback_that_freezes_or_unfreezes_is_warned(is_trained):
    model, rows = nn.Linear(2, 1).double(), normal(4, 2)
    model.bias.requires_grad_(is_trained)

    def switch(result):
        model.bias.requires_grad_(not is_trained)

    def loss():
        return model(rows).square().sum()

    with pytest.warns(RuntimeWarning, match="frozen or unfrozen"):
        mo.fit(model, loss, solver=mo.adam, max_iterations=3, callback=switch)


def test_a_callbacks_write_survives_its_exception_and_must_be_finite():
    w = weight(2)

    def leave(result):
        w.data.fill_(5)
        raise StopIteration

    with pytest.raises(StopIteration) as caught:
        mo.fit([w], lambda: (w * w).sum(), callback=leave, backend="eager")
    assert w.item() == caught.value.result.point[0].item() == 5
    with pytest.raises(ValueError, match="NaN or infinity to the parameter 0"):
        mo.fit(
            [w], lambda: (w * w).sum(), callback=lambda _: w.data.fill_(torch.nan), backend="eager"
        )


COMPILED = {
    *("checkpointed_activation", "forward_hooks", "symmetric_weight", "weight_norm"),
    *("tied_weights", "shared_layer", "frozen_weight", "constant_buffer", "batch_norm"),
    *("assigned_buffer", "custom_function", "gradient_reversal"),
    *("module_backward_hook", "module_backward_pre_hook"),
    *("spectral_norm", "running_centre", "counting_buffer"),
    *("activation_hook", "stop_gradient", "target_without_grad"),
}


@pytest.mark.parametrize("name", idioms.IDIOMS)
def test_each_idiom_trains_as_with_torch(name):
    seed = [*idioms.IDIOMS].index(name)
    dtype = torch.float32 if seed % 2 else torch.float64
    verdict = idioms.judge(idioms.Case(seed, (name,), dtype, "replay"))
    if name == "clamped_in_forward":
        assert verdict.kind == idioms.REFUSED, verdict.said
    else:
        kind = idioms.COMPILED if name in COMPILED else idioms.WARNED
        assert (verdict.kind, verdict.agrees) == (kind, True), verdict.said


@pytest.mark.parametrize("backend", ["native", "eager"])
def test_each_step_sees_the_buffers_of_the_last(backend):
    verdict = idioms.judge(idioms.Case(1, ("running_centre",), torch.float64, backend))
    assert (verdict.kind, verdict.agrees) == (idioms.COMPILED, True), verdict.said


@pytest.mark.parametrize("seed", range(1, 9))
def test_no_generated_case_is_silently_wrong(seed):
    verdict = idioms.judge(idioms.Case.drawn(seed))
    assert verdict.kind in (idioms.COMPILED, idioms.WARNED, idioms.REFUSED), verdict.said


def test_the_generator_reports_other_weights(monkeypatch):
    fit = mo.fit
    monkeypatch.setattr(
        mo, "fit", lambda *args, **options: fit(*args, **options | {"momentum": 0.1})
    )
    assert idioms.judge(idioms.Case(0, (), torch.float32, "eager")).kind == idioms.WRONG
