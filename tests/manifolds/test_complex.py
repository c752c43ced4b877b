"""The complex sphere and Stiefel manifold, on problems whose answers are known."""

import math
import re

import pytest
import torch

import manifold_opt as mo
from manifold_opt.helpers.trees import map_leaves
from manifold_opt.manifolds.internal import has_components

from ..support.manifold_examples import assert_near, seeded


def complex_normal(*shape):
    return torch.randn(shape, dtype=torch.complex128, generator=seeded(7))


def test_the_sphere_finds_the_least_eigenvalue_of_a_hermitian_matrix():
    H = complex_normal(5, 5) + complex_normal(5, 5).mH
    M = mo.ComplexSphere(5)
    result = mo.trust_regions(M, lambda z: (z.conj() @ H @ z).real, generator=seeded(), strict=True)
    assert result.backend == "native" and result.converged
    assert_near(result.cost, torch.linalg.eigvalsh(H)[0], 1e-10)


def test_stiefel_finds_the_polar_factors_of_a_stack_from_a_real_start():
    A, M = complex_normal(2, 4, 2), mo.ComplexStiefel(4, 2, k=2)
    x0 = torch.eye(4, 2, dtype=torch.float64).repeat(2, 1, 1)
    result = mo.trust_regions(M, lambda X: -(A.conj() * X).real.sum(), None, x0, strict=True)
    u, _, vh = torch.linalg.svd(A, full_matrices=False)
    assert result.backend == "native" and result.converged
    assert_near(result.point, u @ vh, 1e-6)


def test_a_phase_is_a_direction_of_the_sphere():
    M = mo.ComplexSphere(2, 3)
    z = M.random_point(generator=seeded())
    assert M.dim == 11
    assert_near(M.log(z, 1j * z), math.pi / 2 * 1j * z, 1e-15)
    assert M.norm(z, M.log(z, -z)).item() == pytest.approx(math.pi, abs=1e-15)
    assert_near(M.exp(z, M.log(z, -z)), -z, 1e-15)


def test_square_complex_frames_are_the_unitary_group_which_is_connected():
    M, group = mo.ComplexStiefel(3, 3), mo.UnitaryGroup(3)
    x = group.random_point(generator=seeded())
    v = group.random_tangent_vector(x, generator=seeded(1))
    assert M.dim == group.dim and not has_components(M)
    assert_near(M.exp(x, x @ v), group.exp(x, v), 1e-14)


@pytest.mark.parametrize("M", [mo.ComplexSphere(3), mo.ComplexStiefel(3, 2)], ids=repr)
@pytest.mark.parametrize("size", [0, 1e-30, 1e30])
def test_any_real_tensor_is_projected_to_a_complex_point(M, size):
    point = M.project_point(size * torch.randn(M.shape, generator=seeded()))
    assert point.dtype == torch.complex64 and M.contains(point)


@pytest.mark.parametrize(
    ("M", "other"),
    [
        (mo.Euclidean(2, 3), mo.ComplexEuclidean(2, 3)),
        (mo.Sphere(3), mo.ComplexSphere(3)),
        (
            mo.Stiefel(3, 2, k=2, retraction="polar"),
            mo.ComplexStiefel(3, 2, k=2, retraction="polar"),
        ),
        (mo.Grassmann(3, 2), mo.ComplexGrassmann(3, 2)),
        (mo.SpecialOrthogonalGroup(2), mo.UnitaryGroup(2)),
        (mo.SymmetricPositiveDefinite(2), mo.HermitianPositiveDefinite(2)),
        (mo.LogEuclidean(2, k=2), mo.HermitianPositiveDefinite(2, k=2)),
        (mo.BuresWasserstein(2), mo.HermitianPositiveDefinite(2)),
        (mo.PSDFixedRank(3, 2), mo.PSDFixedRankComplex(3, 2)),
    ],
    ids=repr,
)
def test_a_complex_start_on_a_real_manifold_names_the_complex_one(M, other):
    z = other.random_point(generator=seeded())
    for x0 in (z, z.to(torch.complex64), z.numpy(), z.tolist()):
        with pytest.raises(TypeError, match=re.escape(f"use mo.{other}.")) as refusal:
            mo.lbfgs(M, torch.sum, None, x0)
        assert "double" not in str(refusal.value)


Z = torch.tensor([0.6, 0.8j])
MIXED = mo.Product({"a": mo.ComplexCircle(), "b": mo.Sphere(2)})


@pytest.mark.parametrize(
    "call",
    [
        lambda: mo.lbfgs(MIXED, lambda x: x["b"].abs().sum(), x0={"a": [1j], "b": Z}),
        lambda: mo.lbfgs(mo.Power(mo.Sphere(2), 3), torch.sum, x0=Z.repeat(3, 1)),
        lambda: mo.lbfgs(mo.Sphere(2), torch.sum, x0=Z, batch=True),
        lambda: mo.multistart(mo.lbfgs, mo.Sphere(2), torch.sum, starts=Z.repeat(3, 1)),
        lambda: mo.check_gradient(mo.Sphere(2), torch.sum, x=Z),
    ],
    ids=["product", "power", "batch", "multistart", "check"],
)
def test_every_way_in_names_the_complex_manifold(call):
    with pytest.raises(TypeError, match=r"use mo\.ComplexSphere\(2\)"):
        call()


@pytest.mark.parametrize("M", [mo.PoincareBall(2), mo.FixedRankEmbedded(3, 3, 1)], ids=repr)
def test_a_manifold_with_no_complex_class_says_how_to_write_one(M):
    x0 = map_leaves(lambda part: part + 0j, M.random_point(generator=seeded()))
    with pytest.raises(TypeError, match=r"x0 must be real .* has_complex_points = True"):
        mo.lbfgs(M, torch.sum, None, x0)
