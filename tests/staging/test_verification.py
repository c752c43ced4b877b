"""What would be silently wrong is caught, put right, and named."""

import logging
import math

import numpy
import pytest
import torch

import manifold_opt as mo
from manifold_opt.compiler.trace import recorder
from manifold_opt.staging import cache as memory_cache

from ..support.problems import assert_solved, normal, symmetric, tensor, unit

R2, START, TARGET = mo.Euclidean(2), tensor(1, 2), tensor(-3, 0.5)


def bowl(x):
    return ((x - TARGET) ** 2).sum() + ((x - TARGET) ** 4).sum()


def bowl_gradient(x):
    return 2 * (x - TARGET) + 4 * (x - TARGET) ** 3


def one_warning(words, *problem, solver=mo.trust_regions, category=mo.SlowPathWarning, **options):
    with pytest.warns(category, match=words) as caught:
        result = solver(*problem, **options)
    assert len([warning for warning in caught if warning.category is category]) == 1
    return result


@pytest.mark.filterwarnings("ignore:Converting a tensor")
@pytest.mark.parametrize("backend", ["native", "eager"])
def test_value_outside_autograd_is_differenced(backend):
    def cost(x):
        return math.exp(x[0]) + (x**2).sum()

    result = one_warning(f"outside autograd at {__file__}", R2, cost, None, START, backend=backend)
    assert_solved(result, tensor(-0.35173371124919584, 0), backend)
    assert result.history.gradient_norm[0].item() == pytest.approx(math.hypot(2 + math.e, 4))


def test_escape_on_a_branch_far_from_the_start_is_found_at_the_end():
    def cost(x):
        pull = (x[0].item() + 90) ** 3 if x[0] < -90 else 0
        return ((x - tensor(-100, 0)) ** 2).sum() - pull

    with pytest.warns(mo.SlowPathWarning):
        result = mo.trust_regions(R2, cost, None, START)
    assert_solved(result, tensor(-90 - (math.sqrt(244) - 2) / 6, 0), atol=1e-5)


def test_too_many_entries_for_differences_are_refused():
    with pytest.raises(ValueError, match=f"outside autograd at {__file__}.*too many"):
        mo.trust_regions(mo.Euclidean(2000), lambda x: x.detach().square().sum())


def test_cost_that_ignores_x_is_named():
    weight = torch.ones(2, requires_grad=True)
    one_warning("not to depend on x", R2, lambda x: weight.sum(), category=RuntimeWarning)


def smuggle(x):
    """Passes x to Python by a way that no recorder sees."""
    with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
        return x[0].item()


@pytest.mark.parametrize("edge", [0.999, -2], ids=["away from the start", "at the returned point"])
def test_recording_that_differs_from_eager_is_dropped(edge):
    def cost(x):
        is_near = edge < smuggle(x) < 2 - edge
        return bowl(x - 0.1) + 1000 if is_near else bowl(x)

    assert_solved(one_warning("other values than its recording", R2, cost, None, START), TARGET)


@pytest.mark.parametrize(
    "noise", [lambda: torch.rand(2), lambda: torch.tensor(numpy.random.rand(2))]
)
def test_random_cost_is_refused(noise):
    with pytest.raises(ValueError, match=f"{__file__}.* is random"):
        mo.trust_regions(R2, lambda x: bowl(x + noise()), None, START)


def test_seeded_draw_is_no_randomness():
    result = one_warning("draws random numbers", R2, lambda x: bowl(x - normal(2)), None, START)
    assert_solved(result, TARGET + normal(2))


@pytest.mark.parametrize(
    ("hess", "words"), [(lambda x, v: -v, "disagrees"), (lambda x, v: v / 0, "not finite")]
)
def test_bad_hessian_gives_way_to_differences_on_every_call(hess, words):
    for _ in range(3):
        assert_solved(one_warning(words, R2, bowl, None, START, hess=hess), TARGET)


def test_hessian_that_is_nan_only_where_the_solve_starts():
    def cost(x):
        return bowl(x) + 1e-9 * ((x - START).abs() ** 1.5).sum()

    assert_solved(one_warning("not finite", R2, cost, None, START), TARGET)


def test_approximate_hessian_is_kept_without_checks():
    options = {"hess": lambda x, v: 3 * v, "check": False, "strict": True}
    solve = mo.compile(mo.trust_regions, R2, bowl, None, START, **options)
    assert solve.explain().hessian == "hess"
    assert_solved(solve(), TARGET)


@pytest.mark.parametrize("solver", [mo.trust_regions, mo.gradient_descent])
@pytest.mark.parametrize("wrong", [lambda x: -bowl_gradient(x), lambda x: bowl_gradient(x) + 5])
def test_wrong_gradient_is_named(solver, wrong):
    options = {"solver": solver, "category": RuntimeWarning}
    result = one_warning("grad disagrees", R2, bowl, wrong, START, **options)
    assert (result.converged, result.backend) == (False, "native")
    assert "grad disagrees with differences of the cost" in result.message


def test_numpy_start_and_functions():
    A, kinds = symmetric(5).numpy(), set()

    def cost(x):
        kinds.add(type(x))
        return x @ A @ x

    result = one_warning("NumPy", mo.Sphere(5), cost, lambda x: 2 * A @ x, unit(5).numpy())
    assert kinds == {type(result.point)} == {numpy.ndarray}
    assert result.converged
    assert result.cost.item() == pytest.approx(numpy.linalg.eigvalsh(A)[0])


@pytest.mark.parametrize(
    "x0", [[1, 2], (1.0, 2.0), torch.tensor([1, 2]), numpy.array([2, 1])[::-1], [tensor(1)[0], 2.0]]
)
def test_integers_lists_and_arrays_as_a_start(x0):
    result = mo.trust_regions(R2, bowl, None, x0, strict=True)
    assert isinstance(result.point, numpy.ndarray) == isinstance(x0, numpy.ndarray)
    torch.testing.assert_close(torch.as_tensor(result.point), TARGET, atol=1e-6, rtol=0)


def test_only_the_preconditioner_stays_in_python():
    calls = []

    def cost(x):
        calls.append(x)
        return bowl(x)

    with pytest.warns(mo.SlowPathWarning, match="The preconditioner"):
        solve = mo.compile(
            mo.trust_regions, R2, cost, None, START, preconditioner=lambda x, v: v.numpy() / 2
        )
    calls.clear()
    assert_solved(solve(), TARGET)
    assert not calls


def test_mixed_dtypes_name_the_tensor():
    weights, layer = torch.ones(2, 2), torch.nn.Linear(2, 1)
    with pytest.raises(RuntimeError, match=r"x0 is torch.float64.*weights in .* is torch.float32"):
        mo.trust_regions(R2, lambda x: (weights @ x).sum(), None, START)
    with pytest.raises(RuntimeError, match=r"layer\.weight"):
        mo.trust_regions(R2, lambda x: layer(x).sum(), None, START)


def test_mixed_devices_name_the_tensor():
    with pytest.raises(RuntimeError, match=r"data\['shift'\] in .* on meta"):
        data = {"shift": START.to("meta")}
        mo.trust_regions(R2, lambda x, data: (x + data["shift"]).sum(), None, START, args=(data,))


def test_recording_has_a_limit(monkeypatch):
    monkeypatch.setattr(recorder, "MAX_OPS", 50)
    result = one_warning(
        f"more than 50 torch ops at {__file__}", R2, lambda x: sum(bowl(x) for _ in range(20))
    )
    assert_solved(result, TARGET)


def test_recompiling_is_logged_and_then_warned_of(caplog):
    def cost(x, data):
        return ((x - data) ** 2).sum()

    def solve(rows):
        mo.gradient_descent(R2, cost, None, START, args=(normal(rows, 2),))

    with caplog.at_level(logging.INFO, "manifold_opt"):
        for rows in range(41, 46):
            solve(rows)
    assert "shape (44, 2)" in caplog.messages[-1]
    assert "shape (45, 2)" in caplog.messages[-1]
    with pytest.warns(mo.RecompileWarning, match=r"6 times.*\(46, 2\)"):
        solve(46)


def test_cache_in_memory_is_bounded():
    def solve(n):
        hits = mo.cache_info().memory_hits
        mo.compile(mo.gradient_descent, mo.Sphere(n), lambda x: x[0], backend="replay")
        return mo.cache_info().memory_hits > hits

    for n in range(2, memory_cache.MAX_PROGRAMS + 3):
        solve(n)
    assert solve(memory_cache.MAX_PROGRAMS + 2)
    assert not solve(2)


def test_kink_ends_as_a_stall():
    def cost(x):
        return x.abs().sum() + ((x - 1) ** 2).sum() / 9

    result = mo.trust_regions(mo.Euclidean(4), cost, None, tensor(0.3, 0.5, -0.2, 0.9))
    assert (result.status, result.backend) == (mo.Status.STALLED, "native")


def test_retraction_inside_a_cost_gets_its_own_remedy():
    M, frame = mo.Stiefel(2, 1), tensor(1, 0)[:, None]
    one_warning("project_point", R2, lambda v: M.retraction(frame, v[:, None])[1, 0], None, START)


def test_chaotic_cost_raises_no_false_alarm():
    def cost(x):
        z = torch.sigmoid(x)
        for _ in range(80):
            z = 3.9 * z - 3.9 * z * z
        return z.sum()

    assert (
        mo.trust_regions(R2, cost, None, START, max_iterations=2, strict=True).backend == "native"
    )


def test_verdict_on_one_number_says_nothing_of_another():
    def problem(centre):
        return R2, lambda x: ((x - centre) ** 2).sum(), lambda x: 2 * (x - 1.0), START

    for _ in range(3):
        assert mo.trust_regions(*problem(1.0)).converged
    one_warning("grad disagrees", *problem(3.0), category=RuntimeWarning)
    one_warning("disagrees", *problem(1.0), hess=lambda x, v: 5.0 * v)
    assert mo.trust_regions(*problem(1.0), hess=lambda x, v: 2.0 * v, strict=True).converged
