"""The calls that made tests/pickles_v1, and what a user can read from each thing in it.

The files must match these calls on every platform, so no data are drawn. Add calls, but change
none. The pickles name the two manifold classes below, so this module must keep its path.
"""

import gzip
import pickle

import torch

import manifold_opt as mo
import manifold_opt.pymanopt

from .problems import ROOT, quadratic_form, tensor

FOLDER = ROOT / "tests" / "pickles_v1"

A = (1 + torch.arange(16, dtype=torch.float64) ** 2).sin().view(4, 4)
A = A + A.T
METRIC = A @ A + torch.eye(4)
STACK = torch.stack([A, torch.diag(tensor(1, 1, 1, 1)), A * torch.nan, METRIC])
HERMITIAN = torch.complex(A, A.triu() - A.tril())
X0, T = tensor(0.5, 0.5, -0.5, 0.5), torch.linspace(0, 1, 12, dtype=torch.float64)
SPHERE = mo.Sphere(4)


def load(name):
    return pickle.loads(gzip.decompress((FOLDER / f"{name}.pickle.gz").read_bytes()))


def single(**options):
    return mo.trust_regions(SPHERE, quadratic_form, None, X0, args=(A,), **options)


def batch(matrices=STACK, solver=mo.lbfgs, **options):
    return solver(SPHERE, quadratic_form, None, X0, args=(matrices,), batch=True, **options)


def constraints(**options):
    bounds = {"equality": lambda x, A: x[1] - 0.4, "inequality": lambda x, A: x[0] - 0.1}
    return mo.augmented_lagrangian(SPHERE, quadratic_form, None, X0, **bounds, **options)


def constrained(**options):
    return constraints(args=(A,), **options)


def constrained_batch(**options):
    return constraints(args=(STACK[[0, 3]],), batch=True, **options)


def batch_with_criteria(max_iterations, **options):
    criteria = mo.stop.step_size(1e-9) & mo.stop.iterations(1) | mo.stop.gradient_norm(1e-7)
    criteria |= mo.stop.cost_change(0.1, relative=True) | mo.stop.iterations(max_iterations)
    return batch(stop=criteria, max_time=1e6, **options)


def batch_on_minibatches(max_iterations, **options):
    def cost(w, t, y):
        return ((w[0] + w[1] * t - y) ** 2).mean()

    args = T.expand(2, -1), torch.stack([1 + 2 * T, T.sin()])
    options |= {"batch_size": 4, "epochs": max_iterations, "learning_rate": 0.1, "batch": True}
    generator = torch.Generator().manual_seed(0)
    return mo.adam(mo.Euclidean(2), cost, None, X0[:2], args=args, generator=generator, **options)


def resumed_batch(resume=None, **options):
    resume = resume or batch(max_iterations=1, keep_history=True)
    return batch(resume=resume, keep_history=True, **options)


def eager_batch(**options):
    return batch(solver=mo.gradient_descent, backend="eager", **options)


def multistart(**options):
    starts = torch.eye(4, dtype=torch.float64)[:3]
    return mo.multistart(mo.lbfgs, SPHERE, quadratic_form, starts=starts, args=(A,), **options)


def fit(**options):
    line = torch.nn.Linear(1, 1, dtype=torch.float64)
    torch.nn.init.ones_(line.weight), torch.nn.init.zeros_(line.bias)
    return mo.fit(line, lambda: ((line(T[:, None])[:, 0].exp() - 2 - T) ** 2).sum(), **options)


def complex_point(**options):
    def cost(X):
        return (X.mH @ HERMITIAN @ X).real.sum()

    x0 = X0[:, None].to(HERMITIAN.dtype)
    return mo.conjugate_gradient(mo.ComplexGrassmann(4, 1), cost, None, x0, **options)


def numpy_point(**options):
    return mo.trust_regions(SPHERE, quadratic_form, None, X0.numpy(), args=(A,), **options)


# Each result was pickled after `max_iterations=2`.
SOLVES = [single, constrained, fit, complex_point, numpy_point, multistart, batch, eager_batch]
SOLVES += [constrained_batch, batch_with_criteria, batch_on_minibatches, resumed_batch]


def history_read():
    result = single()
    assert len(result.history) > 1
    return result


def batch_resumed_after_some_had_ended():
    """Its history must join each instance's steps across the pause."""
    return batch(resume=batch(min_gradient_norm=0.2, keep_history=True), keep_history=True)


def seen_by_a_callback():
    seen = []
    single(callback=seen.append, max_iterations=3)
    return seen[1]


def explanation():
    def cost(x):
        return torch.linalg.eigh(A + x.diag()).eigenvectors[0, 0] ** 2 + (x + 2).lgamma().sum()

    return mo.compile(mo.gradient_descent, SPHERE, cost, None, X0).explain()


def pymanopt_problem():
    import pymanopt

    M = pymanopt.manifolds.Sphere(4)
    return pymanopt.Problem(M, pymanopt.function.pytorch(M)(lambda x: x @ A @ x))


def pymanopt_result():
    optimizer = mo.pymanopt.TrustRegions(verbosity=0, log_verbosity=1)
    return optimizer.run(pymanopt_problem(), initial_point=X0.numpy())


class Ellipse(mo.EmbeddedManifold):
    def __init__(self, width):
        super().__init__((2,), 1, str(width))
        self.width = width

    def _scaled(self, point):
        return torch.stack([point[..., 0] / self.width, point[..., 1]], -1)

    def project_point(self, point):
        return point / self._scaled(point).norm(dim=-1, keepdim=True)

    def projection(self, point, vector):
        normal = self._scaled(self._scaled(point))
        normal = normal / normal.norm(dim=-1, keepdim=True)
        return vector - (normal * vector).sum(-1, keepdim=True) * normal


class OwnSphere(mo.Sphere):
    def retraction(self, point, tangent_vector):
        return self.exp(point, tangent_vector)


OTHERS = {
    "history_read": history_read,
    "seen_by_a_callback": seen_by_a_callback,
    "instance": lambda: batch(keep_history=True).instance(3),
    "explanation": explanation,
    "check_result": lambda: mo.check_gradient(SPHERE, lambda x: x @ A @ x, lambda x: A @ x, X0),
    "manifold_report": lambda: mo.check_manifold(OwnSphere(3), lambda x: x.detach()[0] * x[1]),
    "criterion": lambda: (mo.stop.step_size(1e-3) & mo.stop.iterations(2)) | mo.stop.time(600),
    "pymanopt_result": pymanopt_result,
    "batch_resumed_after_some_had_ended": batch_resumed_after_some_had_ended,
}


def manifolds():
    return [
        mo.BuresWasserstein(2),
        mo.ComplexCircle(3),
        mo.ComplexEuclidean(2, 2),
        mo.ComplexGrassmann(3, 2),
        mo.DoublyStochastic(3),
        mo.Elliptope(4, 2),
        mo.Euclidean(3, 2),
        mo.FixedRankEmbedded(4, 3, 2),
        mo.GeneralizedGrassmann(4, 2, METRIC),
        mo.GeneralizedStiefel(4, 2, METRIC, k=2),
        mo.Grassmann(4, 2, k=2),
        mo.HermitianPositiveDefinite(2),
        mo.LogEuclidean(2),
        mo.Lorentz(2, k=2),
        mo.Oblique(3, 2),
        mo.PSDFixedRank(3, 2),
        mo.PSDFixedRankComplex(3, 2),
        mo.PoincareBall(2),
        mo.Positive(2, 2),
        mo.Positive(1, 2, k=2, use_parallel_transport=True),
        mo.Power(mo.Product([mo.Sphere(3), mo.ComplexCircle()]), 2),
        mo.Product({"w": mo.Stiefel(3, 2), "b": (mo.Euclidean(), [mo.Sphere(2)])}),
        mo.Simplex(3),
        mo.SkewSymmetric(3),
        mo.SpecialEuclideanGroup(2, k=2),
        mo.SpecialHermitianPositiveDefinite(2),
        mo.SpecialOrthogonalGroup(3),
        mo.SpecialOrthogonalGroup(4, k=2, retraction="polar"),
        mo.Sphere(3, 2),
        mo.SphereSubspaceComplementIntersection(A[:, :1]),
        mo.SphereSubspaceIntersection(A[:, :3]),
        mo.Stiefel(4, 2),
        mo.Stiefel(3, 2, k=2, retraction="polar"),
        mo.Symmetric(2, 2),
        mo.SymmetricPositiveDefinite(2, k=2),
        mo.UnitaryGroup(2),
        Ellipse(2.0),
        OwnSphere(3),
    ]


def cost_of_any_point(x):
    if isinstance(x, torch.Tensor):
        x = torch.view_as_real(x) if x.is_complex() else x
        return (x.flatten() + torch.arange(x.numel())).sin().sum()
    return sum(map(cost_of_any_point, x.values() if isinstance(x, dict) else x))


def solve_on(M, dtype=torch.float64, **options):
    x0 = M.random_point(generator=torch.Generator().manual_seed(0), dtype=dtype)
    return mo.trust_regions(M, cost_of_any_point, x0=x0, max_iterations=2, check=False, **options)


MEMBERS = {
    "Result": "point cost gradient_norm iterations status converged message history evaluations "
    "backend time compile_time multipliers violation runs",
    "History": "iteration cost gradient_norm step_size",
    "Evaluations": "cost gradient hessian",
    "Multipliers": "equality inequality",
    "Explanation": "backend hessian kernels memory callbacks blockers notes device_resident",
    "TorchCall": "op shape when line",
    "Blocker": "op reason rewrite line",
    "CheckResult": "passed slope expected_slope message steps errors fitted",
    "ManifoldReport": "passed failures skipped",
    "OptimizerResult": "point cost iterations stopping_criterion time cost_evaluations step_size "
    "gradient_norm log status backend",
}


def readings(name, value):
    """A line for each thing that a user can read from `value`, with every digit."""
    kind = type(value).__name__
    if kind in MEMBERS:
        for member in MEMBERS[kind].split():
            yield from readings(f"{name}.{member}", getattr(value, member))
        if kind == "Result" and isinstance(value.status, torch.Tensor):
            for index in range(len(value.status)):
                own = value.instance(index)
                yield f"{name}.instance({index}) = {str(own)!r}, {len(own.history)} entries"
        if kind in ("Result", "Explanation", "CheckResult", "ManifoldReport"):
            yield f"str({name}) = {str(value)!r}"
    elif kind in ("dict", "defaultdict", "list", "tuple") and value:
        for key, part in value.items() if isinstance(value, dict) else enumerate(value):
            yield from readings(f"{name}[{key!r}]", part)
    elif hasattr(value, "dtype"):
        yield f"{name} = {value.dtype} {value.tolist()}"
    else:
        yield f"{name} = {value!r}"
