"""A solve that needs nothing of the host gives just what the host's loop would."""

import copy
import dataclasses
import gc
import pickle
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import manifold_opt as mo
from manifold_opt.compiler import MAX_STEPS, NativeRun
from manifold_opt.driver import direct, entry
from manifold_opt.helpers.trees import leaves, map_leaves

from ..support.manifold_examples import seeded
from ..support.problems import quadratic_form, symmetric
from ..support.rayleigh import START, A
from ..support.sampling import in_long_tail

M = mo.Sphere(12)
FOREVER = {"max_time": 1e9}  # which the host's loop must watch


def compiled(**options):
    return mo.compile(mo.gradient_descent, M, quadratic_form, x0=START, args=(A,), **options)


@pytest.fixture
def prepared(monkeypatch):
    """Gets an entry for each `Call` that is prepared."""
    calls, prepare = [], entry.prepare
    monkeypatch.setattr(entry, "prepare", lambda *given: calls.append(1) or prepare(*given))
    return calls


@pytest.fixture
def runs(monkeypatch):
    begun, init = [], NativeRun.__init__
    monkeypatch.setattr(NativeRun, "__init__", lambda *given: begun.append(1) or init(*given))
    return begun


def assert_equal(a, b):
    torch.testing.assert_close(a, b, rtol=0, atol=0, equal_nan=True)


def assert_same(result, expected):
    for name in ("status", "message", "backend", "diagnostics", "runs"):
        assert getattr(result, name) == getattr(expected, name)
    numbers = "cost", "gradient_norm", "iterations", "evaluations", "multipliers", "violation"
    for name in ("point", *numbers):
        assert type(getattr(result, name)) is type(getattr(expected, name))
        assert_equal(getattr(result, name), getattr(expected, name))
    assert_equal(result.history._rows, expected.history._rows)
    assert result._saved().description == expected._saved().description
    assert_equal(result._saved().tensors, expected._saved().tensors)


def of_parts(x):
    return sum((leaf * leaf.flip(0)).sum() + leaf.flatten()[0] for leaf in leaves(x))


@pytest.mark.parametrize(
    ("solver", "manifold", "dtype", "options"),
    [
        (mo.gradient_descent, mo.Product({"b": mo.Stiefel(2, 2), "a": M}), torch.float32, {}),
        in_long_tail(mo.lbfgs, mo.Product([mo.Sphere(3)] * 32), torch.float64, {}),
        in_long_tail(mo.nelder_mead, mo.Sphere(3), torch.float64, {}),
        in_long_tail(mo.trust_regions, M, torch.float64, {"second_order": True}),
        in_long_tail(mo.augmented_lagrangian, M, torch.float64, {"inequality": lambda x: -x[:2]}),
    ],
)
def test_results_are_those_of_the_hosts_loop(solver, manifold, dtype, options, prepared):
    first, x0 = (manifold.random_point(generator=seeded(seed), dtype=dtype) for seed in (0, 1))
    solve = mo.compile(solver, manifold, of_parts, x0=first, check=False, **options)
    prepared.clear()
    result = solve(x0)
    assert result.backend == "native" and not prepared
    assert_same(result, solve(x0, **FOREVER))
    assert_same(solve(x0, max_iterations=2), solve(x0, max_iterations=2, **FOREVER))


def test_later_fields_depend_on_nothing_that_may_change():
    solve, x0 = compiled(max_iterations=3), START.clone()
    result, expected = solve(x0), solve(x0, **FOREVER)
    for tensor in (x0, result.point, result.iterations, result.cost):
        tensor.zero_()
    solve(-START, symmetric(12, 1))  # in the same workspace
    assert result.message == expected.message and not result.cost
    assert_equal(result.gradient_norm, expected.gradient_norm)
    assert_equal(result._saved().tensors, expected._saved().tensors)


@pytest.mark.parametrize(
    "duplicate",
    [
        copy.copy,
        copy.deepcopy,
        dataclasses.replace,
        lambda result: pickle.loads(pickle.dumps(result)),
        lambda result: mo.Result(**dataclasses.asdict(result)),
        lambda result: mo.Result(**vars(result)),
    ],
)
def test_an_unread_result_is_a_whole_frozen_dataclass(duplicate):
    solve = compiled()
    assert_same(duplicate(solve()), solve(**FOREVER))
    with pytest.raises(dataclasses.FrozenInstanceError):
        solve().cost = 0


def test_a_result_does_not_keep_the_data_alive():
    solve, x0, data = compiled(), START.clone(), A.clone()
    result, references = solve(x0, data), [weakref.ref(x0), weakref.ref(data)]
    del x0, data
    gc.collect(0)
    assert result.converged and not any(reference() is not None for reference in references)


def test_later_fields_may_be_first_read_under_any_mode():
    solve = compiled()
    result, other = solve(), solve()
    with torch.inference_mode():
        assert not (result.cost.is_inference() or result.history._rows.is_inference())

    def cost(x):
        return (x - other.cost).square().sum()

    found = mo.gradient_descent(mo.Euclidean(1), cost, x0=START[:1], strict=True)
    assert abs(found.point - result.cost) < 1e-6 and other.cost == result.cost


def test_tensors_in_other_forms_are_not_read_as_the_first(prepared):
    solve, B = compiled(), symmetric(12, 1).triu()
    expected = solve(START, B, **FOREVER)
    prepared.clear()
    spread = START.repeat_interleave(2)[::2]
    for x0, data in [(spread, B.T.contiguous().T), (START.tolist(), torch.nn.Parameter(B))]:
        assert_same(solve(x0, data), expected)
    assert_same(solve(START.clone().requires_grad_(), (-B * 1j).conj().imag), expected)
    assert not prepared
    assert_equal(solve(START.numpy(), B).point, expected.point.numpy())
    for wrong in [(START.float(), B), (START[:6], B), (START, B[:6]), (START, B.float())]:
        with pytest.raises(ValueError, match="shape"):
            solve(*wrong)
    with pytest.raises(ValueError, match="is not on Sphere"):
        solve(2 * START, B)


def test_a_long_run_is_taken_over_and_not_repeated(runs):
    solve = mo.compile(
        mo.gradient_descent, mo.Euclidean(2), lambda x: x[0] ** 2 + 1e7 * x[1] ** 2 - x[0] * 1e9,
        x0=START[:2], max_iterations=MAX_STEPS + 5, check=False,
    )  # fmt: skip
    runs.clear()
    result = solve()
    assert len(runs) == 1 and len(result.history) == MAX_STEPS + 6
    assert_same(result, solve(**FOREVER))


def test_an_interrupt_holds_the_result_so_far(monkeypatch, runs):
    def interrupt(*_):
        raise KeyboardInterrupt

    solve = compiled()
    expected = solve()
    monkeypatch.setattr(direct, "_Ending", interrupt)
    runs.clear()
    with pytest.raises(KeyboardInterrupt) as caught:
        solve()
    assert len(runs) == 1
    assert_same(caught.value.result, expected)


def test_threads_share_a_compiled_solve():
    solve, data = compiled(), [symmetric(12, seed) for seed in range(20)]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda B: solve(START, B), data))
    expected = [solve(START, B, **FOREVER) for B in data]
    assert_equal(*(map_leaves(lambda r: (r.point, r.cost), each) for each in (results, expected)))
