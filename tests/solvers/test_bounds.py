"""`bounds=`, beside SciPy's solvers."""

import math

import numpy
import pytest
import scipy.optimize
import torch

import manifold_opt as mo
from benchmarks.workloads import nist
from manifold_opt.compiler import counters

from ..support.data import or_skip
from ..support.manifold_examples import seeded
from ..support.solver_examples import cost_for, name_of

REPLAY = {"backend": "replay", "strict": True}
both_solvers = pytest.mark.parametrize("solver", [mo.levenberg_marquardt, mo.lbfgs], ids=name_of)


def tensor(*values):
    return torch.tensor(values, dtype=torch.float64)


def rosenbrock(x):
    return torch.cat([10 * (x[1:] - x[:-1] ** 2), 1 - x[:-1]])


def by_scipy(residuals, x0, bounds, **options):
    tight = {"ftol": 1e-15, "xtol": 1e-15, "gtol": 1e-15, "jac": "3-point", "x_scale": "jac"}
    found = scipy.optimize.least_squares(
        lambda x: residuals(torch.tensor(x)).numpy(), x0, bounds=bounds, **tight, **options
    )
    return torch.tensor(found.x)


@pytest.mark.parametrize("name", ["Misra1a", "Rat42"])
def test_nist_problem_with_a_bound_in_the_way(name):
    problem = or_skip(nist.regression, name)
    x0, best = problem.starts[0], problem.certified
    bounds = torch.tensor([[-math.inf], [math.inf]]).repeat(1, len(x0)).double()
    bounds[int(x0[0] < best[0]), 0] = cut = torch.lerp(best, x0, 0.1)[0]
    M, bounds = mo.Euclidean(len(x0)), tuple(bounds.numpy())
    result = mo.levenberg_marquardt(M, problem.residuals, x0=x0, bounds=bounds, **REPLAY)
    assert result.converged and result.point[0] == cut
    wanted = by_scipy(problem.residuals, x0, bounds)
    torch.testing.assert_close(result.point, wanted, rtol=1e-5, atol=0)


def test_a_robust_fit():
    t = torch.linspace(0, 4, 30).double()
    y = 3 * (-t).exp() + 0.05 * (9 * t).sin() + 4 * (torch.arange(30) % 7 == 3)

    def residuals(x):
        return x[0] * (-x[1] * t).exp() + x[2] - y

    x0, bounds = tensor(1, 2, 1), (0, [2.5, 9, 9])
    options = {"robust": "soft_l1", "robust_scale": 0.1, "bounds": bounds} | REPLAY
    result = mo.levenberg_marquardt(mo.Euclidean(3), residuals, x0=x0, **options)
    assert result.converged and result.point[0] == 2.5
    wanted = by_scipy(residuals, x0, bounds, loss="soft_l1", f_scale=0.1)
    torch.testing.assert_close(result.point, wanted, rtol=0, atol=1e-6)


@pytest.mark.parametrize(("linear_solver", "n"), [("dense", 40), ("iterative", 300)])
def test_nonnegative_least_squares(linear_solver, n):
    A = torch.randn(2 * n, n + 1, generator=seeded(), dtype=torch.float64)
    A, b = A[:, 1:] + A[:, 1:2], A[:, 0]
    options = {"bounds": (0, None), "linear_solver": linear_solver} | REPLAY
    result = mo.levenberg_marquardt(mo.Euclidean(n), lambda x: A @ x - b, x0=0 * A[0], **options)
    wanted = torch.tensor(scipy.optimize.nnls(A.numpy(), b.numpy())[0])
    assert result.converged and result.iterations < 30 and (wanted == 0).sum() > n / 3
    assert torch.equal(result.point == 0, wanted == 0)
    torch.testing.assert_close(result.point, wanted, rtol=0, atol=1e-8)


def test_lbfgs_needs_about_as_many_evaluations_as_scipy():
    """The torsion of an elastic and plastic bar, with 2,500 variables."""
    steps = torch.arange(1, 51).double() / 51
    edge = torch.minimum(steps, 1 - steps)
    limit = torch.minimum(edge[:, None], edge)

    def energy(x):
        u = torch.nn.functional.pad(x.view(50, 50), (1, 1, 1, 1))
        return (u.diff(dim=0).square().sum() + u.diff(dim=1).square().sum()) / 2 - x.sum() / 500

    def with_gradient(x):
        (value := energy(x := torch.tensor(x, requires_grad=True))).backward()
        return value.item(), x.grad.numpy()

    bounds = scipy.optimize.Bounds(-limit.flatten().numpy(), limit.flatten().numpy())
    x0, options = numpy.zeros(2500), {"ftol": 0, "gtol": 1e-8}
    theirs = scipy.optimize.minimize(with_gradient, x0, jac=True, bounds=bounds, options=options)
    ours = mo.lbfgs(mo.Euclidean(2500), energy, None, torch.tensor(x0), bounds=bounds, **REPLAY)
    assert ours.converged and ours.evaluations.cost < 1.5 * theirs.nfev
    assert (ours.point == limit.flatten()).sum() == (theirs.x == bounds.ub).sum() > 500
    torch.testing.assert_close(ours.point, torch.tensor(theirs.x), rtol=0, atol=1e-4)


@both_solvers
def test_new_bounds_compile_nothing_and_are_obeyed(solver):
    cost, compilations = cost_for(solver, rosenbrock), []
    for top in 0.5, 0.3, 0.7, math.inf:
        result = solver(mo.Euclidean(2), cost, None, tensor(-1.2, 1), bounds=(-2, [top, None]))
        compilations.append(counters["compilations"])
        assert (result.converged, result.backend) == (True, "native")
        assert result.gradient_norm < 1e-6 and (top > 1 or result.point[0] == top)
        torch.testing.assert_close(
            result.point, tensor(top, top**2).clamp(max=1), atol=1e-5, rtol=0
        )
    assert len(set(compilations)) == 1


@both_solvers
@pytest.mark.parametrize("start", [1, 0, -3, None])
def test_a_root_is_never_taken_outside_the_box(solver, start):
    target = tensor(-1, 0.5, 3)

    def residuals(x):
        assert ((x >= 0) & (x <= 4)).all()
        return x.sqrt() - target

    x0 = None if start is None else tensor(1, 1, 1) * start
    options = {"bounds": (0, 4), "backend": "eager", "generator": seeded()}
    result = solver(mo.Euclidean(3), cost_for(solver, residuals), None, x0, **options)
    assert result.converged and not result.diagnostics
    assert result.point.tolist() == [0, pytest.approx(0.25, abs=1e-6), 4]


@both_solvers
@pytest.mark.filterwarnings("ignore::manifold_opt.SlowPathWarning")
def test_differences_stay_inside_the_box(solver):
    seen = []

    def residuals(x):
        seen.append(x.detach().clone())
        return torch.tensor(numpy.sqrt(x.detach().numpy() + 1) - [0.5, 1.2, 3])

    cost = cost_for(solver, residuals)
    result = solver(mo.Euclidean(3), cost, None, tensor(1, 0, 1), bounds=(0, 4), backend="eager")
    assert result.point.tolist() == [0, pytest.approx(0.44, abs=1e-5), 4]
    assert (torch.stack(seen).min(), torch.stack(seen).max()) == (0, 4)


@both_solvers
def test_a_number_bounds_the_euclidean_factors_beside_fixed_entries(solver):
    M = mo.Product({"axis": mo.Sphere(2), "size": mo.Positive(1, 1), "x": mo.Euclidean(4)})
    x0 = {"axis": tensor(0, 1), "size": tensor([1]), "x": tensor(0.5, 0.5, 0.5, 0.5)}

    def residuals(p):
        return torch.cat(
            [p["axis"] - tensor(-2, 0), p["size"][0] - 3, p["x"] - tensor(-1, 2, 0.3, 0)]
        )

    options = {"bounds": (0, 1), "fixed": {"x": [False, False, False, True]}} | REPLAY
    result = solver(M, cost_for(solver, residuals), None, x0, **options)
    wanted = {"axis": tensor(-1, 0), "size": tensor([3]), "x": tensor(0, 1, 0.3, 0.5)}
    assert result.converged
    torch.testing.assert_close(result.point, wanted, rtol=0, atol=1e-5)


@both_solvers
def test_a_batch_resumes_and_its_active_entries_have_no_derivative(solver):
    targets = tensor([2, 0.5, 9], [0.3, -1, 9]).requires_grad_()
    cost, bounds = cost_for(solver, lambda x, target: x - target), ([0, 0, 1], 1)
    options = {"args": (targets,), "batch": True, "bounds": bounds} | REPLAY
    problem = mo.Euclidean(3), cost, None, tensor(0.1, 0.1, 0)
    early = solver(*problem, max_iterations=1, **options)
    result = solver(*problem, resume=early, differentiable=True, **options)
    assert result.converged.all()
    torch.testing.assert_close(result.point, targets.clamp(0, 1), rtol=0, atol=1e-6)
    result.point.sum().backward()
    torch.testing.assert_close(targets.grad, tensor([0, 1, 0], [1, 0, 0]))


def test_random_starts_are_spread_over_the_box():
    options = {"bounds": ([5, 100], [6, None]), "max_iterations": 0, "generator": seeded()}
    best = mo.multistart(mo.lbfgs, mo.Euclidean(2), torch.sum, starts=50, **options, **REPLAY)
    starts = best.runs.point
    assert (starts > tensor(5, 100)).all() and (starts[:, 0] < 6).all()
    assert (starts.std(0) > 0.2).all()


@pytest.mark.parametrize(
    ("M", "options", "words"),
    [
        (
            mo.Euclidean(2),
            {"bounds": ([0, 2], 1)},
            r"index \(1,\), where lower is 2 and upper is 1",
        ),
        (mo.Euclidean(2), {"bounds": (math.nan, 1)}, "lower is nan"),
        (mo.Euclidean(3), {"bounds": [(0, 1)] * 3}, r"a pair \(lower, upper\)"),
        (mo.Euclidean(2), {"bounds": ([0, 0, 0], 1)}, r"bounds\[0\] has shape \(3,\)"),
        (mo.Euclidean(2), {"bounds": (2, 3), "fixed": True, "x0": tensor(0, 2)}, "is fixed at 0"),
        (mo.Euclidean(2), {"bounds": (0, 1), "x0": tensor(math.inf, 0)}, "NaN or infinite"),
        (mo.Sphere(2), {"bounds": (0, 1)}, r"Sphere\(2\) has none"),
        (mo.SpecialEuclideanGroup(2), {"bounds": ((0, 0), 1)}, "bounds SpecialOrthogonalGroup"),
    ],
)
def test_bounds_that_make_no_sense_are_refused(M, options, words):
    with pytest.raises((TypeError, ValueError), match=words):
        mo.lbfgs(M, torch.sum, **options)


def test_other_solvers_name_those_that_take_bounds():
    with pytest.raises(TypeError, match=r"no option 'bounds'\. Use mo\.lbfgs or mo\.levenberg"):
        mo.trust_regions(mo.Euclidean(2), torch.sum, bounds=(0, 1))
