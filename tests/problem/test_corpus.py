"""Every cost of the corpus gives eager torch's answer, compiled or with one clear warning."""

import inspect
import linecache
import re
import warnings

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import manifold_opt as mo
from manifold_opt.staging import cache as memory_cache

from ..support import corpus
from ..support.corpus import CHANGING, CORPUS, RANDOM, START, TARGET, Entry
from ..support.programs import FLOATS, Case, Draw, check, closely, with_derivatives

M = mo.Euclidean(6)
COMPILED = [name for name, entry in CORPUS.items() if entry.says is None]
SLOWER = [name for name in CORPUS if name not in COMPILED]


class Reference:
    """Eager torch where it is right, and differences of fourth order where it is not."""

    def __init__(self, entry):
        self._entry = entry

    def value(self, x):
        entry, x = self._entry, x.clone()
        value = entry.cost(x.numpy() if entry.takes_numpy else x, *entry.options.get("args", ()))
        return torch.as_tensor(value, dtype=torch.float64).sum()

    def gradient(self, x):
        if self._entry.eager_order < 1:
            return torch.stack([_slope(self.value, x, e) for e in torch.eye(6)]).detach()
        return torch.autograd.functional.jacobian(self.value, x)

    def hessian_product(self, x, v):
        if self._entry.eager_order < 2:
            return _slope(self.gradient, x, v / v.norm()) * v.norm()
        return torch.autograd.functional.vhp(self.value, x, v)[1]


def _slope(function, x, v, step=2**-10):
    near, far = (function(x + t * v) - function(x - t * v) for t in (step, 2 * step))
    return (8 * near - far) / (12 * step)


def _error(actual, expected):
    return ((actual - expected).norm() / expected.norm()).item()


def _given(entry, x):
    return x.numpy() if entry.takes_numpy else x


def _assert_is_stationary(entry, result):
    reference, point = Reference(entry), torch.as_tensor(result.point).clone()
    assert result.converged, result
    assert reference.gradient(point).norm() < 2e-6  # the default tolerance is 1e-6
    assert result.cost.item() == pytest.approx(reference.value(point).item(), rel=1e-12, abs=1e-18)


def _assert_derivatives_are_right(entry, solution):
    """Near the solution, one short step shows the gradient, and one Newton step the Hessian."""
    reference = Reference(entry)
    x = torch.as_tensor(solution) + 0.01 * Draw(torch.float64).normal(6)

    def one_step(**options):
        start = _given(entry, START)
        solve = mo.compile(mo.trust_regions, M, entry.cost, x0=start, **entry.options | options)
        result = solve(_given(entry, x), max_iterations=1)
        return torch.as_tensor(result.point) - x, result.history

    gradient, tolerance = reference.gradient(x), 1e-10
    if min(entry.exact_order, entry.eager_order) < 1:
        tolerance = 1e-7
    step, history = one_step(initial_radius=1e-3, preconditioner=None)
    assert _error(history.cost[0], reference.value(x)) < 1e-12
    assert _error(-step / 1e-3 * history.gradient_norm[0], gradient) < tolerance
    step, _ = one_step(initial_radius=100, kappa=1e-10, max_inner_iterations=30)
    tolerance = 1e-6 if entry.exact_order == 2 else 1e-3
    assert _error(reference.hessian_product(x, step), -gradient) < tolerance


def _solve_without_a_trace(entry, **options):
    watched = [START, corpus.WEIGHTS, *corpus.MODULES.parameters(), *corpus.MODULES.buffers()]
    before = [tensor.clone() for tensor in watched]
    result = mo.trust_regions(M, entry.cost, x0=_given(entry, START), **entry.options, **options)
    assert all(map(torch.equal, watched, before))
    assert all(tensor.grad is None for tensor in watched)
    return result


def _assert_names_the_line(message, cost):
    named = [int(n) for n in re.findall(rf"{re.escape(corpus.__file__)}:(\d+)", message)]
    assert named, message
    lines, first = inspect.getsourcelines(cost)
    is_marked = any("# blamed" in line for line in lines)
    for number in named:
        is_within = not is_marked and first <= number < first + len(lines)
        assert is_within or "# blamed" in linecache.getline(corpus.__file__, number), message


@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize("name", COMPILED)
def test_cost_compiles_and_is_right(name):
    entry = CORPUS[name]
    result = _solve_without_a_trace(entry, strict=True)
    assert result.backend == "native"
    _assert_is_stationary(entry, result)
    _assert_derivatives_are_right(entry, result.point)


@pytest.mark.filterwarnings("error::RuntimeWarning", "ignore:Converting a tensor with requires")
@pytest.mark.parametrize("name", SLOWER)
def test_cost_is_right_by_a_slower_path_and_says_so_once(name):
    entry = CORPUS[name]
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", mo.SlowPathWarning)
        result = _solve_without_a_trace(entry)
        messages = [str(w.message) for w in caught if w.category is mo.SlowPathWarning]
        assert isinstance(result.point, np.ndarray) == entry.takes_numpy
        _assert_is_stationary(entry, result)
        _assert_derivatives_are_right(entry, result.point)
    assert len(messages) == 1, messages
    assert entry.says in messages[0]
    _assert_names_the_line(messages[0], entry.cost)
    with pytest.raises(mo.SlowPathError, match=entry.says):
        _solve_without_a_trace(entry, strict=True)


@pytest.mark.parametrize("name", RANDOM)
def test_random_cost_is_refused(name):
    with pytest.raises(ValueError, match="is random") as refusal:
        mo.trust_regions(M, RANDOM[name], x0=START)
    _assert_names_the_line(str(refusal.value), RANDOM[name])


@pytest.mark.parametrize("name", CHANGING)
def test_change_between_calls_is_seen(name):
    cost, change = CHANGING[name]()
    before = mo.trust_regions(M, cost, x0=START, strict=True)
    change()
    after = mo.trust_regions(M, cost, x0=START, strict=True)
    _assert_is_stationary(Entry(cost, eager_order=0), after)
    assert (after.point - before.point).norm() > 0.1


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_caller_may_have_turned_autograd_off(mode):
    entry = CORPUS["gradient_penalty"]
    with mode():
        result = _solve_without_a_trace(entry, strict=True)
    assert result.backend == "native"
    _assert_is_stationary(entry, result)


def test_linear_cost_compiles():
    start = START / START.norm()
    result = mo.trust_regions(mo.Sphere(6), lambda x: TARGET @ x, x0=start, strict=True)
    assert (result.converged, result.backend) == (True, "native")
    assert _error(result.point, -TARGET / TARGET.norm()) < 1e-6


def test_determinant_has_the_derivatives_of_its_polynomial():
    def polynomial(A):
        return (A[..., 0, :] * torch.linalg.cross(A[..., 1, :], A[..., 2, :])).sum(-1)

    regular = Draw(torch.float64).uniform(-1, 1, 2, 3, 3) + 2 * corpus.EYE
    singular = torch.stack([regular[0].triu() * torch.tensor([1, 1, 0]), torch.zeros(3, 3)])
    cases = []
    for det in (torch.det, torch.Tensor.det, torch.linalg.det):
        for A, count in ((regular, 3), (singular, 2)):  # a singular one has no accurate Hessian
            ours, exact = (
                lambda A, f=f, count=count: with_derivatives(f)(A)[:count]
                for f in (det, polynomial)
            )
            cases.append(Case(det, ours, [A], closely, exact))
    check(
        cases,
        callbacks=[
            "_linalg_det",
            "_linalg_slogdet",
            "_linalg_solve_ex",
            "linalg_lu_solve",
            "_linalg_check_errors",
        ],
    )


@pytest.mark.filterwarnings("error")
class TestNoFalseAlarm:
    @staticmethod
    def solve(manifold, cost, start, **options):
        memory_cache.shortcuts.clear()
        result = mo.trust_regions(manifold, cost, x0=start, **options)
        assert result.backend == "native"
        assert "disagrees" not in result.message
        assert result.cost < cost(start)
        return result

    @pytest.mark.parametrize("dtype", FLOATS)
    def test_relu_network(self, dtype):
        shapes = (5, 16), (16,), (16, 1)
        for seed in range(5):
            draw = Draw(dtype, seed)
            inputs, targets = draw.normal(64, 5), draw.normal(64, 1)

            def cost(weights, inputs=inputs, targets=targets):
                first, bias, second = weights
                return F.mse_loss(F.relu(inputs @ first + bias) @ second, targets)

            manifold = mo.Product([mo.Euclidean(*shape) for shape in shapes])
            self.solve(manifold, cost, tuple(draw.normal(*s) for s in shapes), max_iterations=200)

    @pytest.mark.parametrize("dtype", FLOATS)
    def test_badly_scaled_cost(self, dtype):
        start, target = START.to(dtype), TARGET.to(dtype)
        for height, width, floor in [
            (1e12, 1, 0),
            (1e-12, 1, 0),
            (1, 1e-4, 0),
            (1, 1e5, 0),
            (1, 1, 1e4),
        ]:

            def cost(x, height=height, width=width, floor=floor):
                return height * (x / width - target).cosh().sum() + floor

            options = {"min_gradient_norm": 1e-3 * height / width, "initial_radius": width}
            result = self.solve(M, cost, start * width, **options)
            assert _error(result.point / width, target) < 1e-2

    def test_float32_inside_float64(self):
        matrix = corpus.A.float()
        result = self.solve(M, lambda x: (matrix @ (x - TARGET).float()).cosh().sum(), START)
        assert _error(result.point, TARGET) < 1e-2

    @pytest.mark.parametrize(
        "barrier",
        [
            lambda x: x.log().sum(),
            lambda x: torch.linalg.cholesky(torch.diag(x)).diagonal().square().log().sum(),
            lambda x: torch.distributions.Exponential(x).log_prob(torch.zeros(())).sum(),
        ],
        ids=["log", "cholesky", "distribution"],
    )
    def test_cost_with_a_domain(self, barrier):
        start = torch.full_like(START, 1e-3)
        result = self.solve(M, lambda x: 100 * x.sum() - barrier(x), start)
        assert _error(result.point, 10 * start) < 1e-6

    def test_cost_whose_minimum_is_a_kink(self):
        result = self.solve(M, lambda x: (x - TARGET).abs().sum() + (x - TARGET).norm(), START)
        assert _error(result.point, TARGET) < 1e-3
