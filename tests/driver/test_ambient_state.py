"""torch's ambient state reaches the user's functions alone, and no call leaves a trace."""

import contextlib
import functools
import random
import warnings

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import manifold_opt as mo
from manifold_opt.staging.cache import forget_programs

from ..support.manifold_examples import seeded
from ..support.problems import assert_solved, normal, symmetric, tensor, unit
from ..support.solver_examples import ALL, cost_for, name_of, options_for

every_backend = pytest.mark.parametrize("backend", ["eager", "replay", "native"])
STIEFEL, LINE, PLANE = mo.Stiefel(40, 3), mo.Euclidean(1), mo.Euclidean(2)
X0, TARGET = (STIEFEL.random_point(generator=seeded(seed), dtype=torch.float32) for seed in (1, 2))
A = symmetric(40, dtype=torch.float32)
ZERO = tensor(0)


def autocast():
    return torch.autocast("cpu", torch.bfloat16)


@contextlib.contextmanager
def default_dtype(dtype):
    torch.set_default_dtype(dtype)
    try:
        yield
    finally:
        torch.set_default_dtype(torch.float32)


@contextlib.contextmanager
def rounded_products():
    torch.set_float32_matmul_precision("medium")
    try:
        yield
    finally:
        torch.set_float32_matmul_precision("highest")
        torch.backends.cuda.matmul.fp32_precision = "none"
        torch.backends.mkldnn.matmul.fp32_precision = "none"


MODES = {
    "autocast": autocast,
    "float64": lambda: default_dtype(torch.float64),
    "bfloat16": lambda: default_dtype(torch.bfloat16),
    "meta": lambda: torch.device("meta"),
    "no_grad": torch.no_grad,
    "inference": torch.inference_mode,
    "rounded": rounded_products,
}


def distance(x):
    return (x - TARGET).square().sum()


def quadratic(x):
    return (x * (A @ x)).sum()


@every_backend
@pytest.mark.parametrize("mode", MODES)
def test_no_mode_reaches_the_solver_or_the_geometry(mode, backend):
    def solve():
        return mo.gradient_descent(STIEFEL, distance, x0=X0, backend=backend, max_iterations=3)

    forget_programs()
    with MODES[mode]():
        inside = solve()
    after = solve()
    assert inside.backend == after.backend == backend
    assert torch.equal(inside.point, after.point)
    assert STIEFEL.contains(after.point)


def test_a_manifolds_methods_ignore_autocast():
    with autocast():
        assert STIEFEL.contains(X0)
        moved = STIEFEL.retraction(X0, STIEFEL.projection(X0, TARGET))
        assert torch.is_autocast_enabled("cpu")
    assert torch.equal(moved, STIEFEL.retraction(X0, STIEFEL.projection(X0, TARGET)))


@every_backend
def test_a_compiled_solve_follows_autocast_in_the_cost_and_the_callback(backend):
    seen = []
    options = {"backend": backend, "callback": lambda _: seen.append(A[:1] @ X0)}
    solve = mo.compile(mo.gradient_descent, STIEFEL, quadratic, None, X0, **options)
    costs = []
    for mode in (contextlib.nullcontext, autocast, contextlib.nullcontext):
        with mode():
            result, expected = solve(max_iterations=1), quadratic(X0)
            assert seen.pop().dtype == (A @ X0).dtype
        assert result.backend == backend
        assert STIEFEL.contains(result.point)
        torch.testing.assert_close(result.history.cost[0], expected, atol=2e-5, rtol=0)
        costs.append(expected)
    assert abs(costs[0] - costs[1]) > 2e-4


@every_backend
def test_a_cost_may_count_on_autocast(backend):
    half = A.bfloat16()
    with autocast():
        result = mo.trust_regions(
            STIEFEL, lambda x: (x * (half @ x)).sum(), x0=X0, backend=backend, max_iterations=20
        )
    assert result.backend == backend
    assert STIEFEL.contains(result.point)
    assert abs(result.cost - torch.linalg.eigvalsh(A)[:3].sum()) < 0.2


def test_autocasts_copy_of_a_weight_is_not_kept():
    weight = torch.nn.Parameter(torch.ones(1, 2))
    start = torch.ones(2, 1)
    with autocast():
        weight @ start
        solve = mo.compile(
            mo.gradient_descent, mo.Euclidean(2, 1), lambda x: (weight @ x).sum(), None, start
        )
        weight.data *= 2
        result = solve(max_iterations=0)
    assert (result.cost, result.backend) == (4, "native")


@every_backend
def test_the_default_dtype_and_device_reach_the_cost(backend):
    devices = set()

    def cost(x):
        devices.add(torch.get_default_device().type)
        return (x - torch.tensor(0.1, device="cpu")).square().sum()

    with default_dtype(torch.float64):
        solve = mo.compile(mo.trust_regions, LINE, cost, None, ZERO, backend=backend)
        assert_solved(solve(), tensor(0.1), backend, atol=1e-12)
    devices.clear()
    with torch.device("meta"):
        result = solve()
    assert devices == {"meta"}
    assert_solved(result, torch.tensor([0.1]).double(), backend, atol=1e-12)


class Dtypes(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = set()

    @classmethod
    def _should_skip_dynamo(cls):
        return False

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        if isinstance(result, torch.Tensor) and not result.is_meta and result.nan_to_num().any():
            self.seen.add(result.dtype)  # 0 and NaN are the same in every dtype
        return result


@pytest.mark.parametrize("solver", ALL, ids=name_of)
def test_no_solver_uses_the_default_dtype_or_device(solver):
    M, start, goal = mo.Sphere(3), unit(3), unit(3, seed=2)
    options = options_for(solver) | {"max_iterations": 3, "backend": "eager", "check": False}
    if solver is mo.augmented_lagrangian:
        options["inequality"] = lambda x: x[0]
    with default_dtype(torch.float16), torch.device("meta"), Dtypes() as dtypes:
        result = solver(M, cost_for(solver, lambda x: x - goal), None, start, **options)
    assert result.iterations > 0
    assert torch.float16 not in dtypes.seen


def test_a_scan_under_autocast_is_compiled():
    def cost(x):
        return mo.scan(lambda h, _: ((A @ h).float().tanh(), None), x, length=3)[0].square().sum()

    x, plane = X0.clone().requires_grad_(), mo.Euclidean(40, 3)
    with autocast():
        result = mo.gradient_descent(plane, cost, None, X0, backend="replay", max_iterations=0)
        expected = cost(x)
    norm = torch.autograd.grad(expected, x)[0].norm()
    assert (result.backend, result.diagnostics) == ("replay", ())
    torch.testing.assert_close((result.cost, result.gradient_norm), (expected, norm))


def test_backward_uses_the_modes_of_its_solve():
    def cost(x, b):
        return (x - A[:2, :2] @ b).square().sum()

    b, start = torch.ones(2, 1, requires_grad=True), torch.zeros(2, 1)
    options = {"args": (b,), "differentiable": True, "backend": "replay"}
    result = mo.trust_regions(mo.Euclidean(2, 1), cost, None, start, **options)
    with autocast():
        result.point.sum().backward()
    torch.testing.assert_close(b.grad[:, 0], A[:2, :2].sum(0))


# A solve inside a cost.


def inner_cost(y, a):
    return (y - 2 * a).square().sum()


def inner(a, **options):
    return mo.trust_regions(LINE, inner_cost, None, ZERO, args=(a,), **options)


def outer_cost(solve_inner):
    return lambda a: (solve_inner(a).point - 1).square().sum() + a.square().sum()


@every_backend
@pytest.mark.parametrize("differentiable", [False, True])
@pytest.mark.filterwarnings("ignore::manifold_opt.SlowPathWarning")
def test_a_solve_inside_a_cost(differentiable, backend):
    forget_programs()
    cost = outer_cost(lambda a: inner(a, differentiable=differentiable, backend=backend))
    result = mo.trust_regions(LINE, cost, None, ZERO, backend=backend)
    assert_solved(result, tensor(0.4), backend)
    assert backend == "eager" or result.diagnostics[0].code == "nested_solve"
    assert_solved(inner(tensor(3), backend=backend), tensor(6), backend)


def test_a_stochastic_solver_does_not_take_an_inner_solve_for_a_stop_gradient():
    options = {"learning_rate": 0.05, "max_iterations": 40}
    with pytest.warns(mo.SlowPathWarning):
        result = mo.stochastic_gradient(LINE, outer_cost(inner), None, ZERO, **options)
    assert abs(result.point - 0.4) < 1e-6


@pytest.mark.filterwarnings("ignore::manifold_opt.SlowPathWarning")
@pytest.mark.parametrize("form", ["compiled", "closure", "random start", "fit"])
def test_each_form_of_an_inner_solve(form):
    compiled = mo.compile(mo.trust_regions, LINE, inner_cost, None, ZERO, args=(ZERO,))

    def by_fit(a):
        y = ZERO.clone().requires_grad_()
        mo.fit([y], lambda: inner_cost(y, a.detach()))
        return inner(y.detach() / 2)

    solve_inner = {
        "compiled": lambda a: compiled(ZERO, a),
        "closure": lambda a: mo.trust_regions(LINE, lambda y: inner_cost(y, a), None, ZERO),
        "random start": lambda a: mo.trust_regions(LINE, inner_cost, args=(a,), generator=seeded()),
        "fit": by_fit,
    }[form]
    assert_solved(mo.gradient_descent(LINE, outer_cost(solve_inner), None, ZERO), tensor(0.4))
    assert_solved(compiled(ZERO, tensor(3)), tensor(6))


@pytest.mark.filterwarnings("ignore::manifold_opt.SlowPathWarning")
def test_an_inner_solve_is_noticed_in_float32_on_the_eager_back_end():
    def solve_inner(a):
        return mo.trust_regions(LINE, inner_cost, None, ZERO.float(), args=(a,), backend="eager")

    result = mo.gradient_descent(LINE, outer_cost(solve_inner), None, ZERO.float(), backend="eager")
    assert abs(result.point - 0.4) < 1e-2


def test_strict_refuses_a_solve_inside_a_cost():
    cost = outer_cost(lambda a: inner(a, differentiable=True))
    with pytest.raises(mo.SlowPathError, match="calls a solver"):
        mo.gradient_descent(LINE, cost, None, ZERO, strict=True)


# Tensors from inference mode.


@every_backend
@pytest.mark.parametrize("solver", [mo.trust_regions, mo.levenberg_marquardt])
def test_a_captured_inference_tensor(solver, backend):
    with torch.inference_mode():
        B = normal(2, 2)

    def cost(x):
        residuals = B.T @ x - 1
        return residuals if solver is mo.levenberg_marquardt else residuals.square().sum()

    solve = mo.compile(solver, PLANE, cost, None, tensor(0, 0), backend=backend)
    for _ in range(2):
        expected = torch.linalg.solve(B.T, tensor(1, 1))
        assert_solved(solve(), expected, backend)
        assert_solved(solver(PLANE, cost, None, tensor(0, 0), backend=backend), expected, backend)
        with torch.inference_mode():
            B *= 2


def test_an_inference_tensor_in_backward_and_in_fit():
    with torch.inference_mode():
        c = tensor(3)
    b = tensor(1).requires_grad_()
    options = {"args": (b,), "differentiable": True, "backend": "replay"}
    mo.trust_regions(LINE, lambda x, b: (x - c * b) ** 2, None, ZERO, **options).point.backward()
    torch.testing.assert_close(b.grad, tensor(3))
    assert mo.fit([b], lambda: (c * b - 6) ** 2, backend="replay").converged
    torch.testing.assert_close(b.detach(), tensor(2))
    for check in (mo.check_gradient, mo.check_hessian):
        assert check(LINE, lambda x: (c * x).exp(), generator=seeded())


# History.


def calls():
    """Each shares its functions, its manifold and so its places in the caches with itself."""
    B = torch.diag(torch.arange(1.0, 41.0))
    weighted = mo.GeneralizedStiefel(40, 3, B)
    few = {"max_iterations": 2}
    compiled = functools.cache(
        lambda: mo.compile(mo.gradient_descent, STIEFEL, quadratic, None, X0, **few)
    )
    starts, on_weighted = torch.stack([X0, TARGET]), X0 / B.diag().sqrt()[:, None]

    def shifted(x):
        return (x - torch.tensor(0.1, device="cpu")).square().sum()

    return [
        lambda: compiled()(),
        lambda: mo.gradient_descent(STIEFEL, quadratic, None, X0, **few),
        lambda: mo.gradient_descent(STIEFEL, quadratic, None, starts, batch=True, **few),
        lambda: mo.gradient_descent(weighted, distance, None, on_weighted, **few),
        lambda: mo.gradient_descent(LINE, shifted, None, ZERO, **few),
        lambda: mo.gradient_descent(LINE, outer_cost(inner), None, ZERO, **few),
        lambda: inner(ZERO + 3),
    ]


def test_a_call_gives_what_it_gives_with_no_history():
    def outcome(call, mode):
        with MODES.get(mode, contextlib.nullcontext)(), warnings.catch_warnings(action="ignore"):
            result = call()
        return result.point.tolist(), result.cost.tolist(), result.backend, result.diagnostics

    rng, used = random.Random(0), calls()
    steps = [(i, mode) for i in range(len(used)) for mode in (None, rng.choice(list(MODES)))]
    steps += [(0, "autocast"), (1, "autocast"), (3, "inference"), (4, "float64")]
    expected = {}
    for i, mode in steps:
        forget_programs()
        expected[i, mode] = outcome(calls()[i], mode)
        assert expected[i, mode][2] == "native"
    for i, mode in rng.sample(steps * 2, 2 * len(steps)):
        assert outcome(used[i], mode) == expected[i, mode], (i, mode)
