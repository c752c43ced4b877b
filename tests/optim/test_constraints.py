"""`mo.constrain`, classes in place of instances, and geoopt's objects."""

import copy
import io

import geoopt
import pytest
import torch
from torch import nn

import manifold_opt as mo
from manifold_opt.manifolds.from_geoopt import CanonicalStiefel

from ..support.problems import normal


def holding(*shape):
    return nn.ParameterDict({"w": normal(*shape)})


def step(module, **options):
    weight = module["w"]
    optimizer = mo.optim.SGD([weight], 0.1, backend="eager", **options)
    weight.grad = normal(*weight.shape, seed=1).to(weight)
    optimizer.step()
    return weight.detach()


def gram(matrix):
    return matrix @ matrix.mT - torch.eye(matrix.shape[-2])


@pytest.mark.parametrize(
    ("manifold", "shape", "defect"),
    [
        (mo.Stiefel, (4, 2, 3, 3), lambda w: gram(w.flatten(1))),
        (mo.Stiefel, (12, 1, 2, 2), lambda w: gram(w.flatten(1).T)),
        (mo.Stiefel(12, 4), (12, 1, 2, 2), lambda w: gram(w.flatten(1).T)),
        (mo.Grassmann, (2, 5), gram),
        (mo.Sphere, (4, 2, 3), lambda w: w.flatten(1).norm(dim=1) - 1),
        (mo.Sphere, (4,), lambda w: w.norm() - 1),
        (mo.Simplex, (4, 3), lambda w: w.sum(1) - 1),
        (mo.PoincareBall, (4, 3), lambda w: w.norm(dim=1).floor()),
        (mo.Lorentz, (4, 3), lambda w: w[:, 0] ** 2 - w[:, 1:].square().sum(1) - 1),
        (mo.SpecialOrthogonalGroup, (2, 2, 3, 3), gram),
        (mo.Symmetric, (3, 3), lambda w: w - w.T),
    ],
)
def test_a_class_takes_its_sizes_from_the_weight(manifold, shape, defect):
    module = mo.constrain(holding(*shape), "w", manifold)
    first = module["w"].detach().clone()
    assert defect(first).abs().max() < 1e-12
    assert defect(last := step(module)).abs().max() < 1e-12 and not torch.equal(first, last)


@pytest.mark.parametrize("where", ["constrain", "manifolds"])
def test_fit_keeps_a_kernel_orthonormal(where):
    module, target = holding(2, 1, 2, 2), normal(2, 1, 2, 2, seed=1)
    options = {"manifolds": {"w": mo.Stiefel}} if where == "manifolds" else {}
    mo.constrain(module, "w", mo.Stiefel)
    if options:
        module = nn.ParameterDict({"w": module["w"].detach()})
    result = mo.fit(module, lambda: (module["w"] - target).square().sum(), strict=True, **options)
    u, _, vt = torch.linalg.svd(target.flatten(1), full_matrices=False)
    assert result.converged and result.backend == "native"
    torch.testing.assert_close(result.point["w"], (u @ vt).view_as(target), atol=1e-6, rtol=0)


def reloaded(module):
    torch.save(module, file := io.BytesIO())
    file.seek(0)
    return torch.load(file, weights_only=False)


def assigned(module):
    module.load_state_dict(copy.deepcopy(module.state_dict()), assign=True)
    return module


@pytest.mark.parametrize("change", [copy.deepcopy, nn.Module.float, reloaded, assigned])
def test_a_constraint_survives(change):
    module = copy.deepcopy(change(mo.constrain(holding(2, 5), "w", mo.Stiefel)))
    assert list(module.state_dict()) == ["w"] and type(module["w"]) is nn.Parameter
    assert gram(step(module)).abs().max() < 1e-6


@pytest.mark.parametrize(
    ("name", "manifold", "error", "words"),
    [
        ("v", mo.Sphere, ValueError, "no parameter 'v'"),
        ("w", mo.SymmetricPositiveDefinite, ValueError, "last two axes"),
        ("w", mo.Elliptope, TypeError, "instance"),
        ("w", mo.Stiefel(5, 2), ValueError, r"shape \(2, 5\)"),
        ("w", mo.ComplexGrassmann, TypeError, "complex dtype"),
        ("w", "sphere", TypeError, "mo.Stiefel"),
        ("w", geoopt.Scaled(geoopt.Sphere()), TypeError, "geoopt's Scaled"),
        ("w", geoopt.PoincareBall(learnable=True), TypeError, "learnable"),
    ],
)
def test_bad_input_is_named_and_changes_nothing(name, manifold, error, words):
    with pytest.raises(error, match=words):
        mo.constrain(module := holding(2, 5), name, manifold)
    assert torch.equal(module["w"], normal(2, 5))


def test_fit_keeps_geoopts_parameter_on_its_sphere():
    w = geoopt.ManifoldParameter(torch.tensor([1.0, 0]).double(), manifold=geoopt.Sphere())
    assert mo.fit([w], lambda: (w - 3).square().sum(), strict=True).converged
    torch.testing.assert_close(w.tolist(), [0.5**0.5] * 2)


@pytest.mark.parametrize(
    ("manifold", "shape"),
    [
        (geoopt.Stiefel(), (2, 4, 2)),
        (geoopt.Stiefel(canonical=False), (4, 2)),
        (geoopt.Sphere(), (3, 4)),
        (geoopt.Euclidean(), (3,)),
        (geoopt.SymmetricPositiveDefinite(), (3, 3)),
        (geoopt.PoincareBall(c=2.0), (3, 2)),
        (geoopt.Lorentz(k=2.0), (3, 3)),
    ],
    ids=lambda each: type(each).__name__,
)
def test_a_script_for_geoopt_changes_only_the_optimizers_name(manifold, shape):
    """The retractions differ, but only in the second order of the step."""
    manifold = manifold.double()
    start = manifold.projx(0.3 * normal(*shape) + (torch.eye(3) if shape == (3, 3) else 0))

    def moved(kind, **options):
        w = geoopt.ManifoldParameter(start.clone(), manifold=manifold)
        optimizer = kind([w], lr=1e-5, stabilize=10, **options)
        for _ in range(3):
            optimizer.zero_grad()
            (w - normal(*shape, seed=2)).square().sum().backward()
            optimizer.step()
        return w.detach() - start

    ours, theirs = moved(mo.optim.Adam, backend="replay"), moved(geoopt.optim.RiemannianAdam)
    assert (ours - theirs).norm() < 1e-3 * theirs.norm()


def test_the_canonical_metric_is_a_sound_geometry():
    assert mo.check_manifold(CanonicalStiefel(4, 2))


def test_fit_refuses_to_learn_the_curvature_under_its_points():
    module = nn.ParameterDict({"w": normal(3, 2) / 9, "k": -torch.ones(()).double()})
    mo.constrain(module, "w", mo.PoincareBall(2, k=3, curvature=module["k"]))
    with pytest.raises(ValueError, match="'k' shapes PoincareBall"):
        mo.fit(module, lambda: module["w"].sum())


def test_a_compiled_solve_sees_a_curvature_change_its_dtype():
    curvature, target = nn.Parameter(torch.tensor(-4.0), requires_grad=False), normal(2) / 9
    M = mo.PoincareBall(2, curvature=curvature)
    solve = mo.compile(mo.gradient_descent, M, lambda x: x @ target, x0=target, max_iterations=2)
    before = solve().point
    curvature.data = curvature.double()
    assert solve().backend == "native" and torch.equal(solve().point, before)


def test_a_constraint_survives_new_parameters():
    module = mo.constrain(nn.Linear(5, 3, dtype=torch.float64), "weight", mo.Stiefel)
    module.to("meta").to_empty(device="cpu").weight.data.copy_(normal(3, 5))
    with pytest.warns(UserWarning, match="projected"):
        assert gram(step({"w": module.weight})).abs().max() < 1e-12


def test_a_weight_that_is_loaded_later_is_projected():
    module = mo.constrain(holding(2, 3), "w", mo.Positive)
    optimizer = mo.optim.SGD(module.parameters(), 0.1, backend="eager")
    module["w"].grad = normal(2, 3, seed=1)
    optimizer.step()
    module.load_state_dict({"w": -normal(2, 3).abs()})
    with pytest.warns(UserWarning, match="projected"):
        optimizer.step()
    assert (module["w"] > 0).all()


def test_parameters_that_share_memory_are_refused():
    module = nn.ParameterDict({"a": normal(4), "b": normal(2)})
    module["b"].data = module["a"].data[2:]
    with pytest.raises(ValueError, match="share their memory"):
        mo.optim.SGD(module.parameters())
    with pytest.raises(ValueError, match="'a' and 'b'"):
        mo.fit(module, lambda: module["a"].sum())


def test_a_loss_may_ask_geoopts_parameter_for_its_manifold():
    module, target = nn.Module(), torch.tensor([0.3, 0.1], dtype=torch.float64)
    module.p = geoopt.ManifoldParameter(target / 2, manifold=geoopt.PoincareBall())
    mo.fit(module, lambda: module.p.manifold.dist2(module.p, target), backend="eager")
    torch.testing.assert_close(module.p.data, target, rtol=0, atol=1e-5)
