"""Costs that branch in Python on their minibatch, with `batch_size=`."""

import numpy
import pytest
import torch

import manifold_opt as mo
from manifold_opt.staging import branches

ROWS = torch.arange(24)
X = torch.randn(24, 3, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
MASK = ROWS % 3 != 0
START = torch.ones(3, dtype=torch.float64)


def solve(cost, backend="replay", *, mask=MASK, steps=24, **options):
    options |= {"args": (X, mask), "batch_size": 2, "max_iterations": steps, "backend": backend}
    generator = torch.Generator().manual_seed(0)
    return mo.adam(mo.Euclidean(3), cost, x0=START, generator=generator, **options)


def assert_follows_eager(result, cost, **options):
    eager = solve(cost, "eager", **options)
    torch.testing.assert_close(result.history.cost, eager.history.cost, rtol=1e-12, atol=1e-12)
    torch.testing.assert_close(result.point, eager.point, rtol=1e-12, atol=1e-12)


def masked(w, X, mask):
    errors = (X @ w - 1).square()
    return 3 * errors.mean() if torch.all(mask == 1) else (errors * mask).sum()


def nested(w, X, mask):
    if not mask.any():
        return w.square().sum()
    if False in mask:
        # This index is out of range for a minibatch that has taken the first branch.
        return (X @ w).sum() * (2 if X[2 - mask.sum(), 0].isfinite() else 1)
    return (X @ w).cos().sum()


def by_count(w, X, mask):
    return (X @ w)[: int(mask.sum())].sin().sum() + w.square().sum()


def by_equality(w, X, mask):
    return (X @ w).square().sum() * (1 if torch.equal(mask, mask.flip(0)) else -1)


def written_in_place(w, X, mask):
    flags = mask.long()
    flags[0] += 1
    is_odd = (flags.sum() % 2).bool().item()
    flags.zero_()
    return (X @ w + flags).square().sum() * (1 + is_odd)


@pytest.mark.parametrize(
    ("cost", "backend"),
    [(masked, "native")]
    + [(f, "replay") for f in (nested, by_count, by_equality, written_in_place)],
)
def test_each_minibatch_takes_its_own_branch_in_the_program(cost, backend):
    calls = []

    def counted(*args):
        calls.append(None)
        return cost(*args)

    result = solve(counted, backend, strict=True)
    assert result.backend == backend and len(calls) < 24
    assert_follows_eager(result, cost)


def test_a_branch_that_no_early_minibatch_takes_runs_in_python_and_says_so(monkeypatch):
    monkeypatch.setattr(branches, "_MOST_SEEN", 1)
    with pytest.warns(mo.SlowPathWarning, match="none of the first minibatches") as caught:
        result = solve(masked, "native")
    assert len(caught) == 1 and [each.code for each in result.diagnostics] == ["reads_value"]
    assert_follows_eager(result, masked)


def test_a_compiled_solve_is_right_for_data_that_takes_the_other_branch():
    options = {"args": (X, ROWS >= 0), "batch_size": 2, "max_iterations": 24, "backend": "replay"}
    generator = torch.Generator()
    compiled = mo.compile(
        mo.adam, mo.Euclidean(3), masked, None, START, generator=generator, **options
    )
    assert compiled().diagnostics == ()
    generator.manual_seed(0)
    with pytest.warns(mo.SlowPathWarning, match="such minibatches run in Python"):
        assert_follows_eager(compiled(START, X, MASK), masked)


def reads_x_in_one_branch(w, X, mask):
    return masked(w, X, mask) * (2 if mask.all() and w[0] > 0.99 else 1)


def reads_x_in_the_other(w, X, mask):
    return masked(w, X, mask) * (2 if mask.all() or w[0] > 0.99 else 1)


def reads_a_length(w, X, mask):
    return (X @ w).square().sum() * int((10 * X.abs()).long().sum())


def reads_many_flags(w, X, mask):
    return (X @ w).square().sum() * sum(1 if x > 0 else 2 for x in X[0])


@pytest.mark.parametrize(
    "cost", [reads_x_in_one_branch, reads_x_in_the_other, reads_a_length, reads_many_flags]
)
def test_other_reads_keep_the_cost_in_python(cost):
    with pytest.warns(mo.SlowPathWarning, match="runs in Python on each step"):
        assert_follows_eager(solve(cost), cost)


@pytest.mark.parametrize("outcome", [False, True])
def test_numpy_noise_in_either_branch_is_not_frozen(outcome):
    rng = numpy.random.default_rng(0)

    def cost(w, X, mask):
        return w.sum() * (rng.normal() if bool(mask.all()) == outcome else 1)

    with pytest.warns(mo.SlowPathWarning, match="draws random numbers outside torch"):
        assert len(solve(cost).history.gradient_norm.unique()) > 5


def test_an_assertion_fails_on_the_minibatch_that_breaks_it():
    def cost(w, X, mask):
        assert mask.all(), "a bad row"
        return masked(w, X, mask)

    with pytest.warns(mo.SlowPathWarning), pytest.raises(AssertionError, match="bad row") as error:
        solve(cost, mask=ROWS != 5)
    assert error.value.result.iterations > 0
