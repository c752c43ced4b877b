"""A resumed solve is the same problem, and says so if it has nothing left to do."""

import warnings

import pytest
import torch

import manifold_opt as mo

from ..support.manifold_examples import seeded
from ..support.problems import normal, rosenbrock, tensor
from ..support.solver_examples import ALL, cost_for, options_for

PLANE, ORIGIN = mo.Euclidean(2), tensor(0, 0)
X, Y = normal(8, 2), normal(8, seed=1)


def ridge(x, weight, scale=1.0):
    return scale * torch.cat([X @ x - Y, weight * x])


CASES = [(solver, "eager") for solver in ALL] + [(mo.lbfgs, "replay"), (mo.lbfgs, "native")]


@pytest.mark.parametrize(("solver", "backend"), CASES, ids=lambda x: getattr(x, "__name__", x))
def test_a_problem_that_agrees_only_at_the_start_is_refused(solver, backend):
    def solve(weight, steps, **more):
        options = options_for(solver) | {"max_iterations": steps, "backend": backend} | more
        if solver is mo.augmented_lagrangian:
            options["inequality"] = lambda x, _: x[0] - 10
        return solver(PLANE, cost_for(solver, ridge), None, ORIGIN, args=(weight,), **options)

    first = solve(0.1, 2)
    assert solve(0.1, 3, resume=first).backend == backend
    with pytest.raises(ValueError, match="another problem: at its last point the cost"):
        solve(100.0, 3, resume=first)


def test_small_units_do_not_hide_another_problem():
    problem = PLANE, cost_for(mo.lbfgs, ridge), None, ORIGIN
    options = {"backend": "eager", "min_gradient_norm": 0}
    first = mo.trust_regions(*problem, args=(0.1, 1e-10), max_iterations=1, **options)
    with pytest.raises(ValueError, match="another problem"):
        mo.trust_regions(*problem, args=(10.0, 1e-10), resume=first, **options)


def test_any_instance_of_a_batch_may_differ():
    problem = PLANE, cost_for(mo.lbfgs, ridge), None, ORIGIN
    options = {"batch": True, "backend": "replay"}
    first = mo.gradient_descent(*problem, args=(tensor(1, 1, 1),), max_iterations=2, **options)
    with pytest.raises(ValueError, match="last point the cost of instance 2"):
        mo.gradient_descent(*problem, args=(tensor(1, 1, 9),), resume=first, **options)


def test_another_problem_on_minibatches_is_refused():
    def solve(weight, **options):
        def cost(x, X, Y):
            return (X @ x - Y).square().mean() + weight * x @ x

        options |= {"batch_size": 2, "generator": seeded(), "backend": "eager"}
        return mo.adam(PLANE, cost, None, ORIGIN, args=(X, Y), learning_rate=0.1, **options)

    first = solve(0.1, epochs=1)
    assert solve(0.1, epochs=2, resume=first).iterations == 8
    with pytest.raises(ValueError, match="last point"):
        solve(100.0, epochs=2, resume=first)


@pytest.mark.parametrize("backend", ["eager", "replay", "native"])
@pytest.mark.parametrize("batch", [False, True])
def test_the_advice_to_resume_works(backend, batch):
    def solve(**options):
        x0 = ORIGIN[None] if batch else ORIGIN
        return mo.trust_regions(PLANE, rosenbrock, x0=x0, backend=backend, batch=batch, **options)

    first = solve(max_iterations=2)
    assert "Raise max_iterations, which counts from the first start, and go on" in first.message
    with pytest.warns(RuntimeWarning, match="takes no step.*after 2 iterations.*raise the limit"):
        again = solve(max_iterations=2, resume=first)
    assert [each.code for each in again.diagnostics] == ["nothing_to_resume"]
    with warnings.catch_warnings(action="error"):
        last = solve(max_iterations=100, resume=again)
        assert (bool(last.converged), last.backend, last.diagnostics) == (True, backend, ())
        assert solve(resume=last).converged


def test_one_epoch_again_warns():
    w = ORIGIN.clone().requires_grad_()
    options = {"solver": mo.adam, "data": [(X, Y)] * 2, "epochs": 1, "backend": "eager"}
    first = mo.fit([w], lambda X, Y: (X @ w - Y).square().sum(), **options)
    with pytest.warns(RuntimeWarning, match="epochs.*count from the first start"):
        mo.fit([w], lambda X, Y: (X @ w - Y).square().sum(), resume=first, **options)
