"""Arrays, mixed real and complex tensors, and sums of tangent vectors, as users pass them."""

import numpy
import pytest
import torch

import manifold_opt as mo
from manifold_opt.helpers.trees import leaves, map_leaves, to_numpy

from ..support.manifold_examples import assert_near, seeded


def calls(M, x, y, v):
    """Each method that `M` has, with arguments for it."""
    every = {
        "inner_product": (x, v, v),
        "norm": (x, v),
        "to_tangent_space": (x, v),
        "retraction": (x, v),
        "inverse_retraction": (x, y),
        "transport": (x, y, v),
        "euclidean_to_riemannian_gradient": (x, y),
        "euclidean_to_riemannian_hessian": (x, y, y, v),
        "project_point": (x,),
        "contains": (x,),
        "zero_vector": (x,),
        "exp": (x, v),
        "log": (x, y),
        "dist": (x, y),
        "pair_mean": (x, y),
    }
    for name, args in every.items():
        try:
            yield getattr(M, name), args, getattr(M, name)(*args)
        except NotImplementedError:
            continue


def assert_same(actual, expected):
    for a, b in zip(leaves(actual), leaves(expected), strict=True):
        torch.testing.assert_close(a, b)


@pytest.mark.parametrize(
    "M",
    [
        mo.Sphere(3),
        mo.Euclidean(2),
        mo.Grassmann(4, 2),
        mo.SymmetricPositiveDefinite(2),
        mo.UnitaryGroup(2),
        mo.PoincareBall(2),
        mo.FixedRankEmbedded(4, 3, 2),
        mo.Product([mo.Simplex(3), mo.Power(mo.ComplexCircle(2), 2)]),
    ],
    ids=repr,
)
def test_arrays_give_what_tensors_give(M):
    generator = seeded()
    x, y = (M.random_point(generator=generator) for _ in range(2))
    for method, args, expected in calls(M, x, y, M.random_tangent_vector(x, generator=generator)):
        assert_same(method(*to_numpy(args)), expected)


@pytest.mark.parametrize(
    ("M", "real"),
    [
        (mo.HermitianPositiveDefinite(2), mo.SymmetricPositiveDefinite(2)),
        (mo.SpecialHermitianPositiveDefinite(2), mo.SymmetricPositiveDefinite(2)),
        (mo.UnitaryGroup(3), mo.SpecialOrthogonalGroup(3)),
        (mo.ComplexGrassmann(4, 2), mo.Grassmann(4, 2)),
        (mo.ComplexSphere(3), mo.Sphere(3)),
        (mo.ComplexStiefel(4, 2), mo.Stiefel(4, 2)),
    ],
    ids=repr,
)
def test_a_real_argument_beside_complex_ones_is_promoted(M, real):
    generator = seeded()
    x, y = (real.random_point(generator=generator) + 0j for _ in range(2))
    v = real.random_tangent_vector(x.real, generator=generator) + 0j
    for method, args, expected in calls(M, x, y, v):
        for i in range(len(args) * (len(args) > 1)):
            assert_same(method(*args[:i], args[i].real, *args[i + 1 :]), expected)


@pytest.mark.parametrize(
    "M",
    [
        mo.Product([mo.Sphere(3), mo.FixedRankEmbedded(4, 3, 2)]),
        mo.Product((mo.Sphere(3), [mo.Euclidean(2), mo.Euclidean(1)])),
        mo.SpecialEuclideanGroup(2),
        mo.FixedRankEmbedded(4, 3, 2),
    ],
    ids=repr,
)
def test_tangent_vectors_of_several_parts_have_arithmetic(M):
    x = M.random_point(generator=seeded())
    v = M.random_tangent_vector(x, generator=seeded())
    u, doubled = M.transport(x, x, v), map_leaves(lambda leaf: 2 * leaf, v)
    grown = M.zero_vector(x)
    grown += v
    grown *= 2
    for result in (
        *(2 * v, v * 2, numpy.float64(2) * v, torch.tensor(2) * v, v / 0.5),
        *(u + v, u - -v, sum([u, v]), grown),
    ):
        assert_same(result, doubled)
    assert_near(M.norm(x, 3 * u - v), torch.tensor(2.0).double(), 1e-12)


@pytest.mark.parametrize("container", [list, tuple])
def test_torch_func_takes_a_tangent_vector_for_a_plain_container(container):
    M = mo.Product(container([mo.Euclidean(2), mo.Euclidean(2)]))
    x = M.random_point(generator=seeded())
    v = M.random_tangent_vector(x, generator=seeded())
    _, slope = torch.func.jvp(lambda x: x[0] + x[1], (x,), (v,))
    assert_same(slope, v[0] + v[1])
