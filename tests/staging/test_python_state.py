"""State that a cost keeps in Python is never frozen in silence, and a mere log still compiles."""

import concurrent.futures
import dataclasses
import itertools
import random
import types

import numpy
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import manifold_opt as mo

from ..support.problems import normal, tensor

LINE, BACKENDS = mo.Euclidean(1), ["native", "replay", "eager"]
STEPS = 0


def descend(cost, steps=60, x0=1.0, **options):
    options = {"learning_rate": 0.1, "max_iterations": steps} | options
    return mo.stochastic_gradient(LINE, cost, None, tensor(x0), **options)


def by_torch(cost, steps=60):
    w = tensor(1).requires_grad_()
    for _ in range(steps):
        w = w - 0.1 * torch.autograd.grad(cost(w), w)[0]
    return w.detach()


def in_python(words, cost, backend="native", **options):
    if backend == "eager":
        return descend(cost, backend=backend, **options)
    with pytest.warns(mo.SlowPathWarning, match=words):
        result = descend(cost, backend=backend, **options)
    assert result.backend == backend
    assert [each.code for each in result.diagnostics] == ["unfaithful_recording"]
    return result


def bowl(w, centre):
    """With a draw from torch, which changes no value."""
    return (w - centre + 0 * torch.randn(1)).square().sum()


def seeded(module, draw):
    module.seed(0)
    return draw


DRAWS = {
    "numpy": lambda: seeded(numpy.random, numpy.random.randn),
    "mixup": lambda: seeded(numpy.random, lambda: numpy.random.beta(0.4, 0.4)),
    "rare": lambda: seeded(random, lambda: 5.0 if random.random() < 0.1 else 0.0),
    "own Random": lambda: lambda own=random.Random(0): float(own.random() < 0.1),  # noqa: B008
    "own Generator": lambda: lambda own=numpy.random.default_rng(0): float(own.random() < 0.1),  # noqa: B008
}


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("name", DRAWS)
def test_draws_outside_torch_are_those_of_a_training_loop(name, backend):
    draw = DRAWS[name]()
    expected = by_torch(lambda w: bowl(w, draw()))
    draw = DRAWS[name]()
    result = in_python("random numbers outside torch", lambda w: bowl(w, draw()), backend)
    torch.testing.assert_close(result.point, expected)


def by_closure():
    step = 0

    def cost(w):
        nonlocal step
        step += 1
        return bowl(w, 3.0 if step > 50 else 1.0)

    return cost


def by_global():
    global STEPS
    STEPS = 0

    def cost(w):
        global STEPS
        STEPS = STEPS + 1
        return bowl(w, 3.0 if STEPS == 55 else 1.0)

    return cost


def by_key():
    state = {"step": 0}

    def cost(w):
        step = state["step"] = state["step"] + 1
        return bowl(w, 3.0 if step > 50 else 1.0)

    return cost


def by_length():
    log = []

    def cost(w):
        log.append(w.detach())
        return bowl(w, 3.0 if len(log) > 50 else 1.0)

    return cost


def by_entry(count):
    def cost(w):
        count[0] += 1
        return bowl(w, 3.0 if count[0] > 50 else 1.0)

    return cost


@dataclasses.dataclass(slots=True)
class Clock:
    step: int = 0

    def centre(self):
        self.step += 1
        return 3.0 if self.step > 50 else 1.0


class Annealed(nn.Module):
    def __init__(self):
        super().__init__()
        self.clock = Clock()

    def forward(self, w):
        return bowl(w, self.clock.centre())


COUNTERS = {
    "closure": by_closure,
    "global": by_global,
    "key": by_key,
    "length": by_length,
    "list": lambda: by_entry([0]),
    "array": lambda: by_entry(numpy.zeros(1)),
    "module": lambda: nn.Sequential(Annealed()),
}


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("name", COUNTERS)
def test_a_counter_turns_a_penalty_on_at_its_step(name, backend):
    # The gradient is 0 until then, which must not end the solve.
    result = in_python("in Python and reads", COUNTERS[name](), backend, min_gradient_norm=1e-6)
    assert result.point > 1.1
    torch.testing.assert_close(result.point, by_torch(COUNTERS[name]()))


@pytest.mark.parametrize(
    "make", [itertools.count, lambda: iter(range(999)), lambda: (i for i in range(999))]
)
def test_an_iterator_is_not_frozen(make):
    steps = make()
    result = in_python("iterator", lambda w: bowl(w, 3.0 if next(steps) > 50 else 1.0), steps=200)
    assert result.point.item() == pytest.approx(3)


def test_a_counter_in_args_and_on_minibatches():
    def cost(w, rows, clock):
        return bowl(w, rows.mean() * clock.centre())

    options = {"args": (torch.ones(8).double(), Clock()), "batch_size": 4, "steps": 200}
    assert in_python("changes step", cost, **options).point.item() == pytest.approx(3)


def test_a_counter_in_fit_with_a_loader():
    w, clock = tensor(1).requires_grad_(), Clock()
    options = {"solver": mo.stochastic_gradient, "learning_rate": 0.1, "max_iterations": 130}
    with pytest.warns(mo.SlowPathWarning, match="changes step"):
        mo.fit([w], lambda y: bowl(w, y * clock.centre()), data=[(tensor(1),)], **options)
    assert w.item() == pytest.approx(3)


@pytest.mark.parametrize("solver", [mo.trust_regions, mo.nelder_mead])
def test_other_solvers_do_not_freeze_a_counter_either(solver):
    clock = Clock()
    with pytest.raises(mo.SlowPathError, match="changes step"):
        solver(LINE, lambda w: (w - clock.centre()).square().sum(), strict=True)


class Trainer:
    def __init__(self):
        self.log, self.calls, self.table, self.seen = [], 0, None, {"n": 0, "loss": []}

    def __call__(self, w, other_log):
        if self.table is None:
            self.table = tensor(2)
        self.hidden = w - self.table
        loss = torch.log(self.hidden.square().exp()).sum() + 0 * w.exp().log().sum()
        self.calls = self.calls + 1
        self.seen["n"] += 1
        self.seen["loss"].append(loss.detach())
        self.log.append((self.calls, loss.detach()))
        other_log.append(w)
        return loss

    def report(self):
        return self.log[-1], self.calls


@pytest.mark.parametrize("solver", [mo.trust_regions, mo.stochastic_gradient])
def test_logs_counts_and_caches_compile(solver):
    options = {"args": ([],), "strict": True, "min_gradient_norm": 1e-6, "max_iterations": 2000}
    result = solver(LINE, Trainer(), None, tensor(1), **options)
    assert (result.backend, result.converged) == ("native", True)
    assert result.point.item() == pytest.approx(2)


@pytest.mark.parametrize("backend", BACKENDS)
def test_no_single_small_gradient_ends_a_random_solve(backend):
    def cost(w):
        return F.dropout((w - 3).square(), 0.7).sum()

    for _ in range(3):  # the last is recognised by its fingerprint
        result = descend(cost, 150, min_gradient_norm=1e-6, backend=backend)
        assert (result.backend, result.iterations) == (backend, 150)
        assert result.point.item() == pytest.approx(3, abs=1e-3)


@pytest.mark.parametrize("backend", ["native", "replay"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_draws_from_torch_compile_in_any_layout(dtype, backend):
    own = torch.Generator().manual_seed(0)

    def cost(x):
        torch.rand(3)
        noise = torch.randn_like(x.T) + torch.empty_like(x.T).uniform_(generator=own)
        picked = x[torch.randperm(6)[:2]] * torch.bernoulli(x.T.detach().sigmoid())[0, :5]
        return (F.dropout(x.T) * noise).sin().sum() + F.rrelu(picked, training=True).sum()

    x0, options = normal(6, 5, dtype=dtype), {"max_iterations": 2, "backend": backend}
    assert mo.adam(mo.Euclidean(6, 5), cost, None, x0, strict=True, **options).backend == backend


def reseeded(w):
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(1)
        return (w - torch.randn(1)).square().sum()


@pytest.mark.parametrize("cost", [reseeded, lambda w: (w - normal(1)).square().sum()])
def test_a_draw_that_is_seeded_inside_stays_the_same(cost):
    with pytest.warns(mo.SlowPathWarning, match="random"):
        torch.testing.assert_close(descend(cost).point, by_torch(cost))


def test_dropout_under_a_checkpoint_keeps_its_mask():
    def cost(w):
        return checkpoint(lambda w: F.dropout(w).square(), w, use_reentrant=False).sum()

    with pytest.warns(mo.SlowPathWarning, match="state of a random generator"):
        history = descend(cost, 20).history
    assert torch.equal(history.cost == 0, history.gradient_norm == 0)


def hidden(w):
    with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
        return w.item()


def test_a_random_cost_is_compared_away_from_its_start():
    with pytest.warns(mo.SlowPathWarning):
        result = descend(lambda w: bowl(w, 2.0 if hidden(w) == 1 else 3.0), 200)
    assert result.point.item() == pytest.approx(3)


def test_a_long_solve_is_compared_again_as_it_runs():
    def cost(w):
        return bowl(w, 20.0 if hidden(w) < 10 else 11.0)

    with pytest.warns(mo.SlowPathWarning):
        result = descend(cost, 4100)
    assert result.point.item() == pytest.approx(11)
    assert descend(lambda w: bowl(w, 20.0), 20_000, strict=True).iterations == 20_000


def test_a_tensor_that_a_worker_thread_reads():
    held = types.SimpleNamespace(target=tensor(1))
    with concurrent.futures.ThreadPoolExecutor(1) as pool:

        def cost(w):
            return (w - pool.submit(lambda: 2 * held.target).result()).square().sum()

        with pytest.warns(mo.SlowPathWarning, match="another thread"):
            solve = mo.compile(mo.trust_regions, LINE, cost, None, tensor(0))
        held.target += 1
        assert solve().point.item() == pytest.approx(4)


def test_a_counter_in_a_tensor_is_not_frozen():
    def solved(is_read):
        calls = torch.zeros(())

        def cost(w):
            calls.add_(1)
            return ((w - 1) ** 2 + (10 * (calls > 50) * w**2 if is_read else 0)).sum()

        options = {"learning_rate": 0.02, "max_iterations": 300}
        return mo.stochastic_gradient(mo.Euclidean(1), cost, None, torch.zeros(1), **options)

    with pytest.warns(mo.SlowPathWarning, match="changes a captured tensor"):
        assert solved(is_read=True).point.item() == pytest.approx(1 / 11, rel=1e-4)
    assert not solved(is_read=False).diagnostics
