"""Time and memory stay in proportion to what was asked for."""

import pickle
import warnings

import pytest
import torch
from torch.overrides import TorchFunctionMode

import manifold_opt as mo

from ..support.problems import normal, rosenbrock, tensor

PLANE, ORIGIN = mo.Euclidean(2), tensor(0, 0)
every_backend = pytest.mark.parametrize("backend", ["eager", "replay", "native"])


class Joins(TorchFunctionMode):
    rows = 0

    def __torch_function__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        self.rows += len(result) if func is torch.cat else 0
        return result


def test_a_callback_that_reads_the_history_copies_each_row_a_few_times():
    joins, seen = Joins(), []

    def callback(result):
        with joins:
            seen.append(result.history.cost)
        assert seen[-1][-1] == result.cost

    options = {"max_iterations": 300, "callback": callback}
    result = mo.gradient_descent(PLANE, rosenbrock, None, ORIGIN, **options)
    assert (result.backend, len(seen)) == ("native", 300)
    assert joins.rows < 5 * 300
    assert all(torch.equal(cost, result.history.cost[: i + 2]) for i, cost in enumerate(seen))


def test_a_callbacks_results_keep_their_own_histories():
    seen = []
    options = {"max_iterations": 9, "callback": seen.append, "backend": "eager"}
    result = mo.gradient_descent(PLANE, rosenbrock, None, ORIGIN, **options)
    for i in (4, 1, 8):
        assert torch.equal(
            pickle.loads(pickle.dumps(seen[i])).history.cost, result.history.cost[: i + 2]
        )
    seen[8].history.cost.zero_()
    assert result.history.cost.all()


def never(*_):
    raise AssertionError


@pytest.mark.parametrize(("size", "M"), [(10**7, PLANE), (10**9, PLANE), (10**6, mo.Sphere(10**7))])
@pytest.mark.parametrize("option", ["memory", "population_size", "starts"])
def test_a_huge_size_is_refused_at_once(option, size, M):
    solve = {
        "memory": mo.lbfgs,
        "population_size": mo.particle_swarm,
        "starts": lambda *problem, starts: mo.multistart(mo.lbfgs, *problem, starts=starts),
    }[option]
    with pytest.raises(ValueError, match=rf"{option}={size:,} would take at least \S+ GB"):
        solve(M, never, **{option: size})


@pytest.mark.parametrize("data", [{"args": (normal(4),), "batch_size": 2}, {"data": [ORIGIN]}])
def test_too_many_epochs_are_refused(data):
    with pytest.raises(ValueError, match=r"epochs=1e\+30 would be .* steps"):
        mo.adam(PLANE, never, epochs=1e30, **data)


def chain(x, b):
    """Its Hessian takes conjugate gradients a product for each entry."""
    return ((x - b).diff().square().sum() + (x - b)[0] ** 2) / 2


def solved_chain(shape=(100,), **options):
    b = normal(*shape).requires_grad_()
    problem = mo.Euclidean(100), chain, None, b.detach()
    result = mo.gradient_descent(*problem, args=(b,), differentiable=True, **options)
    return result, b


@every_backend
def test_backward_keeps_to_max_time(backend):
    result, b = solved_chain(max_time=0, backend=backend)
    assert (result.converged, result.backend) == (True, backend)
    with pytest.warns(RuntimeWarning, match="backward ran out of time") as caught:
        result.point.sum().backward()
    assert len(caught) == 1
    assert b.grad.isfinite().all()


@pytest.mark.parametrize(
    ("backend", "shape"), [("eager", (100,)), ("native", (100,)), ("replay", (2, 100))]
)
def test_backward_shows_its_progress_and_stays_exact(backend, shape, capsys):
    options = {"max_time": 1e6, "verbose": True, "progress": True, "batch": len(shape) > 1}
    result, b = solved_chain(shape, backend=backend, **options)
    capsys.readouterr()
    with warnings.catch_warnings(action="error"):
        result.point.sum().backward()
    shown = capsys.readouterr()
    assert "gradient norm" in shown.err
    assert [line.split()[0] for line in shown.out.splitlines()[1:5]] == ["0", "1", "2", "3"]
    torch.testing.assert_close(b.grad, torch.ones_like(b))
