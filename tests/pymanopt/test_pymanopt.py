"""pymanopt's manifolds and problems as input."""

import subprocess
import sys
import warnings

import autograd.numpy as anp
import numpy as np
import pymanopt
import pymanopt.manifolds as pm
import pytest
import torch
from pymanopt import function
from pymanopt import optimizers as theirs
from pymanopt.optimizers.line_search import AdaptiveLineSearcher, BackTrackingLineSearcher

import manifold_opt as mo
from manifold_opt import pymanopt as ours
from manifold_opt.helpers.trees import leaves
from manifold_opt.manifolds.foreign import as_manifold
from manifold_opt.manifolds.internal import conform_point

# Verification warns of a wrong derivative. pymanopt warns of its own random fixed-rank points.
pytestmark = pytest.mark.filterwarnings(
    "error::RuntimeWarning", "error::UserWarning", "ignore:.*negative strides"
)

RNG = np.random.default_rng(0)
DATA = RNG.normal(size=(30, 6)) * np.arange(6, 0, -1) / 6
C = DATA.T @ DATA / 30
EIGENVALUES = np.linalg.eigvalsh(C)
SPAN = RNG.normal(size=(5, 2))
LIBRARIES = {"pytorch": torch, "autograd": anp, "numpy": np}


@pytest.fixture(autouse=True)
def seeded():
    np.random.seed(0)
    torch.manual_seed(0)


def quiet(name, backend="eager", **options):
    return getattr(ours, name)(verbosity=0, backend=backend, **options)


def constant(kind, array):
    return torch.from_numpy(array) if kind == "pytorch" else array


def problem_of(kind, M, cost, gradient=None, hessian=None):
    """NumPy has no autodiff, so only it gets the derivatives."""
    decorate = getattr(function, kind)(M)
    given = {"euclidean_gradient": gradient, "euclidean_hessian": hessian}
    derivatives = {name: decorate(f) for name, f in given.items() if f and kind == "numpy"}
    return pymanopt.Problem(M, decorate(cost), **derivatives)


def rayleigh(kind="autograd", M=None, n=6):
    A = constant(kind, C[:n, :n])
    return problem_of(kind, M or pm.Sphere(n), lambda x: -x @ A @ x, lambda x: -2 * A @ x)


# Scripts. Each gives a point's invariant and the result, for a module of optimizers.


def pca(optimizers, kind, **options):
    X = constant(kind, DATA)

    def gradient(w):
        return -2 * (C @ w @ (2 * np.eye(2) - w.T @ w) - w @ w.T @ C @ w)

    def cost(w):
        return ((X - X @ w @ w.T) ** 2).sum() / 30

    problem = problem_of(kind, pm.Stiefel(6, 2), cost, gradient)
    result = optimizers.ConjugateGradient(verbosity=0, **options).run(problem)
    return result.point @ result.point.T, result


def dominant_subspace(optimizers, kind, **options):
    A = constant(kind, C)
    derivatives = lambda x: -2 * A @ x, lambda x, v: -2 * A @ v
    problem = problem_of(kind, pm.Grassmann(6, 3), lambda x: -(x * (A @ x)).sum(), *derivatives)
    result = optimizers.TrustRegions(verbosity=0, **options).run(problem)
    return result.point @ result.point.T, result


def low_rank(optimizers, kind, **options):
    A = constant(kind, DATA[:7])

    def gradient(u, s, vt):
        G = 2 * (u * s @ vt - A)
        return G @ vt.T * s, np.diag(u.T @ G @ vt.T), (u * s).T @ G

    def cost(u, s, vt):
        return (((u * s) @ vt - A) ** 2).sum()

    problem = problem_of(kind, pm.FixedRankEmbedded(7, 6, 2), cost, gradient)
    result = optimizers.ConjugateGradient(verbosity=0, **options).run(problem)
    return result.point.u * result.point.s @ result.point.vt, result


def packing(optimizers, kind, **options):
    exp = LIBRARIES[kind].exp
    problem = problem_of(
        kind, pm.Elliptope(4, 3), lambda y: exp(y @ y.T).sum(), lambda y: 2 * exp(y @ y.T) @ y
    )
    result = optimizers.SteepestDescent(verbosity=0, **options).run(problem)
    return result.point @ result.point.T, result


@pytest.mark.parametrize("kind", LIBRARIES)
@pytest.mark.parametrize("script", [pca, dominant_subspace, low_rank, packing])
def test_script_gives_the_same_answer(script, kind):
    expected, before = script(theirs, kind)
    # The scripts on the default back end differ in nothing but the import.
    options = {} if script is dominant_subspace else {"backend": "replay"}
    options |= {"strict": True} if kind == "pytorch" else {}
    answer, after = script(ours, kind, **options)
    assert after.backend == options.get("backend", "native")
    assert after.stopping_criterion.startswith("Terminated - min grad norm reached")
    assert after.cost == pytest.approx(before.cost, abs=1e-8)
    np.testing.assert_allclose(answer, expected, atol=1e-4)
    assert type(after.point) is type(before.point)
    assert vars(before).keys() <= vars(after).keys()
    assert (type(after.cost), type(after.iterations)) == (float, int)


# Manifolds

CONSTRUCTIONS = [
    ("ComplexCircle", (3,), {}),
    ("ComplexEuclidean", (2, 3), {}),
    ("ComplexGrassmann", (4, 2), {"k": 3}),
    ("Elliptope", (4, 2), {}),
    ("Euclidean", (2, 3, 4), {}),
    ("FixedRankEmbedded", (5, 4, 2), {}),
    ("Grassmann", (4, 2), {"k": 3}),
    ("HermitianPositiveDefinite", (3,), {"k": 2}),
    ("Oblique", (3, 2), {}),
    ("PSDFixedRank", (4, 2), {}),
    ("PSDFixedRankComplex", (4, 2), {}),
    ("PoincareBall", (3,), {"k": 2}),
    ("Positive", (2, 3), {}),
    ("Positive", (2, 3), {"k": 4, "use_parallel_transport": True}),
    ("SkewSymmetric", (3,), {"k": 2}),
    ("SpecialHermitianPositiveDefinite", (3,), {"k": 2}),
    ("SpecialOrthogonalGroup", (3,), {"k": 2, "retraction": "polar"}),
    ("Sphere", (2, 3), {}),
    ("SphereSubspaceComplementIntersection", (SPAN,), {}),
    ("SphereSubspaceIntersection", (SPAN,), {}),
    ("Stiefel", (4, 2), {}),
    ("Stiefel", (4, 2), {"k": 3, "retraction": "polar"}),
    ("Symmetric", (3,), {}),
    ("SymmetricPositiveDefinite", (3,), {"k": 2}),
    ("UnitaryGroup", (3,), {"k": 2, "retraction": "polar"}),
]


def test_every_name_is_tried():
    assert {name for name, *_ in CONSTRUCTIONS} | {"Product"} == set(pm.__all__)


@pytest.mark.parametrize(("name", "args", "options"), CONSTRUCTIONS)
def test_manifold_converts(name, args, options):
    given, expected = getattr(pm, name)(*args, **options), getattr(mo, name)(*args, **options)
    M = as_manifold(given)
    assert (type(M), repr(M), M.dim) == (type(expected), repr(expected), expected.dim)
    assert M.contains(conform_point(M, given.random_point(), "x"))
    assert expected.contains(M.random_point())


def test_products_and_powers_take_their_manifolds():
    given = pm.Product([pm.Sphere(3), pm.Stiefel(4, 2, retraction="polar")])
    expected = mo.Product([mo.Sphere(3), mo.Stiefel(4, 2, retraction="polar")])
    assert repr(as_manifold(given)) == repr(expected)
    assert repr(mo.Product({"a": given})) == repr(mo.Product({"a": expected}))
    assert repr(mo.Power(given, 2)) == repr(mo.Power(expected, 2))


def test_solvers_and_fit_compile_on_their_manifolds():
    A = torch.from_numpy(C)
    result = mo.trust_regions(pm.Sphere(6), lambda x: x @ A @ x, backend="replay", strict=True)
    assert result.backend == "replay" and result.cost == pytest.approx(EIGENVALUES[0])
    w = mo.Sphere(6).random_point().requires_grad_()
    result = mo.fit([w], lambda: w @ A @ w, manifolds={0: pm.Sphere(6)}, backend="replay")
    assert result.backend == "replay" and result.cost == pytest.approx(EIGENVALUES[0])


def test_importing_does_not_import_pymanopt():
    code = "import sys, manifold_opt.pymanopt.optimizers; assert 'pymanopt' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)


class Ball(pymanopt.manifolds.manifold.RiemannianSubmanifold):
    """A sphere of radius 2, with few methods, which take one point at a time."""

    def __init__(self):
        super().__init__("radius 2", 2)

    def inner_product(self, point, a, b):
        return np.dot(a, b)

    def norm(self, point, v):
        return np.linalg.norm(v)

    def projection(self, point, v):
        return v - np.dot(point, v) * point / 4

    def retraction(self, point, v):
        return 2 * (point + v) / np.linalg.norm(point + v)

    def random_point(self):
        return self.retraction(np.random.normal(size=3), 0)

    def random_tangent_vector(self, point):
        raise AssertionError("This would move NumPy's stream.")

    def zero_vector(self, point):
        return np.zeros(3)


def subclass(kind, *args):
    return type(f"Own{kind.__name__}", (kind,), {})(*args)


def solved_eagerly(solver, M, cost, **options):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        result = solver(M, cost, **options)
    assert [warning.category for warning in caught] == [mo.SlowPathWarning]
    assert "is not one of pymanopt's own manifolds" in str(caught[0].message)
    assert result.backend == "eager"
    return result


OPTIONS = {
    "adam": {"learning_rate": 0.2, "max_iterations": 150},
    "stochastic_gradient": {"learning_rate": 0.1},
    "augmented_lagrangian": {"inequality": lambda x: x[0] - 5},
    "nelder_mead": {"step_tolerance": 1e-3},
    "particle_swarm": {"population_size": 8, "max_iterations": 40},
}
SOLVERS = ["trust_regions", "adaptive_cubic", "gradient_descent", "conjugate_gradient", "lbfgs"]


@pytest.mark.parametrize("name", [*SOLVERS, "levenberg_marquardt", *OPTIONS])
def test_unknown_class_runs_its_own_methods(name):
    target = torch.tensor([1.0, 2.0, 2.0], dtype=torch.float64)

    def cost(x):
        return x - target if name == "levenberg_marquardt" else (x - target).square().sum()

    stream = np.random.get_state()[1:3]
    result = solved_eagerly(getattr(mo, name), Ball(), cost, **OPTIONS.get(name, {}))
    torch.testing.assert_close(result.point, target * 2 / 3, atol=0.03, rtol=0)
    np.testing.assert_equal(np.random.get_state()[1:3], stream)


@pytest.mark.parametrize("solver", [mo.trust_regions, mo.lbfgs])
@pytest.mark.parametrize(
    ("kind", "args"),
    [
        (pm.ComplexCircle, (3,)),
        (pm.FixedRankEmbedded, (4, 3, 2)),
        (pm.SpecialOrthogonalGroup, (3,)),
        (pm.Symmetric, (3,)),
        (pm.Product, ([pm.Sphere(3), pm.Euclidean(2)],)),
    ],
)
def test_subclass_is_unknown(kind, args, solver):
    M = as_manifold(kind(*args))
    target = M.point_invariants(M.random_point())
    result = solved_eagerly(
        solver, subclass(kind, *args), lambda x: (M.point_invariants(x) - target).square().sum()
    )
    assert result.converged and result.cost < 1e-10


def test_unknown_factor_and_replaced_method():
    changed = pm.Sphere(3)
    changed.retraction = changed.exp
    M = mo.Product([mo.Power(changed, 2), pm.Sphere(2)])
    result = solved_eagerly(mo.trust_regions, M, lambda x: x[0][:, 0].sum() + x[1][0])
    assert result.cost == pytest.approx(-3)


def test_unknown_class_under_strict_and_eager():
    with pytest.raises(mo.SlowPathError, match="Ball"):
        mo.lbfgs(Ball(), torch.sum, strict=True)
    assert mo.lbfgs(Ball(), torch.sum, backend="eager", strict=True).converged


@pytest.mark.parametrize("kind", ["pytorch", "autograd"])
def test_problem_on_an_unknown_class(kind):
    problem = rayleigh(kind, subclass(pm.Sphere, 6))
    result = solved_eagerly(lambda *_: ours.TrustRegions(verbosity=0).run(problem), None, None)
    assert result.cost == pytest.approx(-EIGENVALUES[-1])


# Problems


@pytest.mark.parametrize("kind", ["pytorch", "autograd", "jax"])
def test_complex_derivatives(kind):
    """A wrong gradient or Hessian would warn, and a conjugated one not find the eigenvector."""
    root = RNG.normal(size=(4, 4)) + 1j * RNG.normal(size=(4, 4))
    H = root @ root.conj().T
    A = constant(kind, H)
    conj, real = (
        (anp.conj, anp.real) if kind == "autograd" else (lambda z: z.conj(), lambda z: z.real)
    )
    problem = problem_of(kind, pm.ComplexGrassmann(4, 1), lambda z: real((conj(z) * (A @ z)).sum()))
    result = quiet("TrustRegions", "replay").run(problem)
    assert result.backend == "replay" and result.iterations < 20
    np.testing.assert_allclose(H @ result.point, np.linalg.eigvalsh(H)[0] * result.point, atol=1e-6)


@pytest.mark.parametrize("kind", ["pytorch", "autograd"])
def test_product_is_unpacked(kind):
    """pymanopt has no Hessian for the first factor, and a wrong one for the second."""
    M = pm.Product([pm.FixedRankEmbedded(4, 3, 1), pm.SpecialOrthogonalGroup(3), pm.Euclidean(2)])
    A, B = constant(kind, DATA[:4, :3]), constant(kind, C[:3, :3])

    def cost(u, s, vt, R, t):
        return (((u * s) @ vt - A) ** 2).sum() - (R * B).sum() + ((t - 1) ** 2).sum()

    result = quiet("TrustRegions").run(problem_of(kind, M, cost))
    assert result.status is mo.Status.CONVERGED and type(result.point) is list
    factors, R, t = result.point
    assert type(factors) is type(M.random_point()[0])
    assert all(type(leaf) is np.ndarray for leaf in leaves(result.point))
    assert factors.s == pytest.approx(np.linalg.norm(DATA[:4, :3], 2))
    np.testing.assert_allclose([*R.flat, *t], [*np.eye(3).flat, 1, 1], atol=1e-5)


@pytest.mark.parametrize("kind", ["pytorch", "numpy"])
@pytest.mark.parametrize("geometry", ["euclidean", "riemannian"])
def test_given_functions_are_used(kind, geometry):
    M, A, called = pm.Sphere(6), constant(kind, C), set()
    decorate = getattr(function, kind)(M)

    def tangent(x, v):
        return v - (x @ v) * x if geometry == "riemannian" else v

    def gradient(x):
        called.add("gradient")
        return tangent(x, 2 * A @ x)

    def hessian(x, v):
        called.add("hessian")
        return tangent(x, 2 * A @ v) - (geometry == "riemannian") * 2 * (x @ A @ x) * v

    def preconditioner(x, v):
        called.add(type(v))
        return M.projection(x, np.linalg.solve(C, v))

    derivatives = {
        f"{geometry}_gradient": decorate(gradient),
        f"{geometry}_hessian": decorate(hessian),
    }
    cost = decorate(lambda x: x @ A @ x)
    problem = pymanopt.Problem(M, cost, preconditioner=preconditioner, **derivatives)
    result = quiet("TrustRegions", "replay").run(problem)
    assert result.backend == "replay" and result.cost == pytest.approx(EIGENVALUES[0])
    assert called == {"gradient", "hessian", np.ndarray}


def test_torch_cost_stays_compiled_beside_a_numpy_preconditioner():
    M, A, calls = pm.Sphere(6), torch.from_numpy(C), []

    def cost(x):
        calls.append(1)
        return x @ A @ x

    problem = pymanopt.Problem(M, function.pytorch(M)(cost), preconditioner=lambda x, v: 2 * v)
    result = quiet("ConjugateGradient", "replay", min_gradient_norm=1e-9).run(problem)
    assert result.backend == "replay" and len(calls) < result.cost_evaluations


def test_problem_that_pymanopt_has_solved_still_compiles():
    problem = rayleigh("pytorch")
    expected = theirs.TrustRegions(verbosity=0).run(problem)
    result = quiet("TrustRegions", "replay", strict=True).run(problem)
    assert result.backend == "replay" and result.cost == pytest.approx(expected.cost)


def test_subclass_of_problem():
    class Shifted(pymanopt.Problem):
        @property
        def cost(self):
            return lambda x: self._cost(x) + 1

    problem = rayleigh()
    result = quiet("TrustRegions").run(Shifted(problem.manifold, problem._original_cost))
    assert result.cost == pytest.approx(1 - EIGENVALUES[-1])


@pytest.mark.parametrize("name", ["NelderMead", "ParticleSwarm"])
@pytest.mark.parametrize("kind", ["pytorch", "numpy"])
def test_direct_search(name, kind):
    M, target = pm.Sphere(3), constant(kind, np.array([0.6, 0.0, 0.8]))
    problem = problem_of(kind, M, lambda x: ((x - target) ** 2).sum())
    population = [M.random_point() for _ in range(8)] if kind == "numpy" else None
    limit = 50 if name == "NelderMead" else 400
    optimizer = quiet(name, "replay", max_cost_evaluations=limit, strict=kind == "pytorch")
    result = optimizer.run(problem, initial_point=population)
    assert result.backend == "replay" and result.cost < 1e-3 and result.gradient_norm is None
    assert "max cost evals" in result.stopping_criterion
    assert limit <= result.cost_evaluations <= limit + 20


def test_direct_search_ends_when_it_has_converged():
    result = quiet("NelderMead").run(rayleigh(n=2))
    assert result.status is mo.Status.CONVERGED and "Converged" in result.stopping_criterion


# Options


@pytest.mark.parametrize(
    ("options", "phrase"),
    [
        ({"max_iterations": 2.0}, "max iterations"),
        ({"max_time": 0}, "max time"),
        ({"min_step_size": 0.1, "max_time": np.inf, "max_iterations": np.inf}, "min step_size"),
        ({"min_gradient_norm": 0.01, "max_cost_evaluations": 1}, "min grad norm"),
        ({"line_searcher": BackTrackingLineSearcher(contraction_factor=0.3)}, "min grad norm"),
        ({"line_searcher": AdaptiveLineSearcher(), "orth_value": np.inf}, "min grad norm"),
    ],
)
def test_limits(options, phrase):
    result = quiet("ConjugateGradient", **options).run(rayleigh())
    assert result.stopping_criterion.startswith(f"Terminated - {phrase} reached")


def test_radii():
    x0 = np.eye(6)[5]
    result = quiet("TrustRegions", max_iterations=3).run(
        rayleigh(), initial_point=x0, Delta_bar=0.02, Delta0=0.01, maxinner=2
    )
    assert result.step_size == pytest.approx(0.02)


def test_log_and_output(capsys):
    x0, problem = np.eye(6)[5], rayleigh()
    expected = theirs.SteepestDescent(verbosity=0, log_verbosity=1).run(problem, initial_point=x0)
    result = quiet("SteepestDescent", "replay", log_verbosity=1).run(problem, initial_point=x0)
    log = result.log["iterations"]
    assert result.log.keys() == expected.log.keys()
    assert log.keys() == expected.log["iterations"].keys()
    assert result.log["stopping_criteria"] == expected.log["stopping_criteria"]
    assert log["iteration"] == list(range(1, result.iterations + 1))
    assert log["cost"] == pytest.approx([problem.cost(x) for x in log["point"]])
    assert not capsys.readouterr().out
    result = ours.TrustRegions(backend="eager").run(problem)
    assert result.log["iterations"] is None and result.stopping_criterion in capsys.readouterr().out


def test_options_without_a_counterpart_say_so():
    with pytest.warns(UserWarning, match="rho_regularization=10 has no effect"):
        ours.TrustRegions(rho_regularization=10)
    with pytest.warns(UserWarning, match="optimism=3 has no effect"):
        ours.SteepestDescent(BackTrackingLineSearcher(optimism=3))
    with pytest.warns(UserWarning, match="expansion=3 has no effect"):
        ours.NelderMead(expansion=3)
    with pytest.raises(ValueError, match="use_rand"):
        ours.TrustRegions(use_rand=True)
    with pytest.raises(TypeError, match="line_searcher"):
        ours.SteepestDescent(type("Own", (BackTrackingLineSearcher,), {})())


def test_bad_input():
    M = pm.Sphere(6)
    with pytest.raises(TypeError, match=r"takes a pymanopt\.Problem"):
        quiet("TrustRegions").run(M)
    with pytest.raises(NotImplementedError, match="euclidean_gradient"):
        quiet("TrustRegions").run(problem_of("numpy", M, lambda x: x[0]))
    with pytest.raises(ValueError, match="initial_point has shape"):
        quiet("TrustRegions").run(rayleigh(), initial_point=np.ones(2))
    with pytest.raises(ValueError, match="initial_point is not on Sphere"):
        quiet("TrustRegions").run(rayleigh(), initial_point=np.ones(6))
    with pytest.raises(ValueError, match="list of points"):
        quiet("NelderMead").run(rayleigh(), initial_point=M.random_point())


def test_a_float32_start_does_not_lower_the_precision_of_a_cost_on_arrays():
    problem = problem_of("autograd", pm.Sphere(6), lambda x: x @ C @ x)
    start = np.full(6, 6**-0.5, dtype=np.float32)
    result = quiet("TrustRegions").run(problem, initial_point=start)
    assert result.point.dtype == np.float64
    assert result.cost == pytest.approx(EIGENVALUES[0], abs=1e-11)
