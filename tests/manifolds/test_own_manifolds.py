"""Manifolds that users write."""

import pytest
import torch

import manifold_opt as mo

from ..support.manifold_examples import seeded
from ..support.problems import assert_solved, tensor
from ..support.solver_examples import ALL, cost_for, name_of, options_for


class Cylinder(mo.EmbeddedManifold):
    def __init__(self, radius=1.0):
        super().__init__(shape=(3,), dim=2)
        self.radius = radius

    def normal(self, x):
        flat = x * x.new_tensor([1, 1, 0])
        return flat / flat.norm(dim=-1, keepdim=True)

    def projection(self, x, v):
        return v - self.normal(x) * (self.normal(x) * v).sum(-1, keepdim=True)

    def project_point(self, x):
        return self.radius * self.normal(x) + x * x.new_tensor([0, 0, 1])


class HalfPlane(mo.Manifold):
    dim = 2

    def inner_product(self, x, u, v):
        return (u * v).sum(-1) / x[..., 1] ** 2

    def projection(self, x, v):
        return v

    def euclidean_to_riemannian_gradient(self, x, g):
        return g * x[..., 1:] ** 2

    def retraction(self, x, v):
        return torch.stack([x[..., 0] + v[..., 0], x[..., 1] * (v[..., 1] / x[..., 1]).exp()], -1)

    def random_point(self, *, generator=None, dtype=torch.float64, device=None):
        return 1 + torch.rand(2, generator=generator, dtype=dtype, device=device)


class Ellipsoid(mo.EmbeddedManifold):
    """Its `project_point` scales, and does not find the nearest point."""

    def __init__(self, shape=(3,)):
        super().__init__(shape, dim=2)

    def projection(self, x, v):
        normal = torch.nn.functional.normalize(x / x.new_tensor([1, 4, 9]), dim=-1)
        return v - normal * (normal * v).sum(-1, keepdim=True)

    def project_point(self, x):
        return x / (x / x.new_tensor([1, 2, 3])).norm(dim=-1, keepdim=True)


class Frames(mo.EmbeddedManifold):
    def __init__(self):
        super().__init__(shape=(4, 2), dim=5)

    def projection(self, x, v):
        return v - x @ (x.mT @ v + v.mT @ x) / 2

    def project_point(self, x):
        u, _, vt = torch.linalg.svd(x, full_matrices=False)
        return u @ vt


@pytest.mark.parametrize("kind", [Ellipsoid, Frames])
def test_the_checks_pass_any_smooth_map_onto_the_manifold(kind):
    report = mo.check_manifold(kind(), generator=seeded())
    assert report, report
    assert mo.check_hessian(kind(), lambda x: x.sin().sum(), generator=seeded())


def test_a_bare_size_for_a_shape_is_named():
    with pytest.raises(TypeError, match=r"pass \(3,\)"):
        Ellipsoid(3)


def test_both_pass_the_suite():
    assert mo.check_manifold(Cylinder(2), generator=seeded())
    report = mo.check_manifold(mo.Power(HalfPlane(), 2), generator=seeded())
    assert report, report
    assert "Hessian: skipped" in str(report)


@pytest.mark.parametrize(
    "solver", [mo.trust_regions, mo.lbfgs, mo.levenberg_marquardt], ids=name_of
)
def test_an_embedded_one_compiles_like_any_other(solver):
    cost = cost_for(solver, lambda x: x - tensor(1.8, 2.4, 7))
    solve = mo.compile(solver, Cylinder(2), cost, None, tensor(2, 0, 0), strict=True)
    assert_solved(solve(), tensor(1.2, 1.6, 7))
    assert (solve.explain().callbacks, solve.explain().blockers) == ((), ())


def test_a_changed_attribute_is_seen():
    M = Cylinder()
    for M.radius in (1.0, 1.0, 1.0, 3.0):
        result = mo.lbfgs(M, lambda x: x[0] + x[2] ** 2, generator=seeded())
        assert_solved(result, tensor(-M.radius, 0, 0), atol=1e-5)


@pytest.mark.filterwarnings("ignore:The Hessian needs:manifold_opt.SlowPathWarning")
@pytest.mark.parametrize("solver", ALL, ids=name_of)
def test_every_solver_takes_one_with_its_own_metric(solver):
    cost, options = cost_for(solver, lambda x: x - tensor(3, 1)), options_for(solver)
    result = solver(HalfPlane(), cost, x0=tensor(2, 1.2), backend="replay", **options)
    assert_solved(result, tensor(3, 1), "replay", atol=1e-5)


def test_a_missing_hessian_is_named():
    with pytest.warns(mo.SlowPathWarning, match="euclidean_to_riemannian_hessian, which HalfPlane"):
        mo.trust_regions(HalfPlane(), lambda x: (x - 1).square().sum(), backend="replay")


@pytest.mark.parametrize(
    ("base", "changes", "failing"),
    [
        (mo.Sphere, {"weingarten": lambda self, x, v, n: 0 * v}, {"Hessian", "Taylor slope"}),
        (mo.Sphere, {"exp": mo.Sphere.retraction}, {"exp", "log", "dist"}),
        (mo.Sphere, {"transport": lambda self, x, y, v: v}, {"transport"}),
        (mo.Sphere, {"retraction": lambda self, x, v: x + v}, {"retraction", "float32"}),
        (mo.Sphere, {"_dot": lambda self, u, v: (u * v).sum()}, {"leading axes"}),
        (mo.Sphere, {"dim": property(lambda self: 3, lambda self, dim: None)}, {"projection"}),
        (
            mo.PoincareBall,
            {
                "euclidean_to_riemannian_hessian": lambda self, x, g, h, v: (
                    h / self.conformal_factor(x) ** 2
                )
            },
            {"Hessian", "Taylor slope"},
        ),
        (mo.PoincareBall, {"euclidean_to_riemannian_gradient": lambda self, x, g: g}, {"gradient"}),
    ],
)
def test_the_suite_finds_each_planted_fault(base, changes, failing):
    report = mo.check_manifold(type("Faulty", (base,), changes)(3), generator=seeded())
    assert not report
    assert failing <= report.failures.keys()
