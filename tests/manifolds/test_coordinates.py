"""Tangent coordinates, and the blocks that the sparse solver makes of them."""

import math

import numpy
import pytest
import torch

import manifold_opt as mo
from manifold_opt.helpers.trees import leaves, map_leaves
from manifold_opt.manifolds.blocks import Blocks
from manifold_opt.manifolds.from_geoopt import CanonicalStiefel
from manifold_opt.manifolds.real_view import real_view

from ..support.manifold_examples import EXAMPLES, KINDS, VARIANTS, assert_near, seeded


class Stretched(mo.Sphere):
    def inner_product(self, x, u, v):
        return (u * v * x.new_tensor([1, 4, 900])).sum(-1)

    has_euclidean_metric = False


class Weighted(mo.Product):
    def __init__(self):
        super().__init__([mo.Sphere(3), mo.ComplexCircle(2)])
        self.has_euclidean_metric = False

    def inner_product(self, x, u, v):
        first, second = map(lambda M, *at: M.inner_product(*at), self.manifolds, x, u, v)
        return first + 5 * second


class Triangular(mo.Euclidean):
    def __init__(self):
        super().__init__(2, 2)
        self.dim = 3

    def project_point(self, x):
        return x.triu()


OWN = [Stretched(3), Weighted(), Triangular(), mo.Power(Stretched(3), 2), CanonicalStiefel(3, 2)]
ALL = [*(example.manifold for example in EXAMPLES), *KINDS, *VARIANTS, *OWN]


def normal(*shape):
    return torch.randn(shape, dtype=torch.float64, generator=seeded(1))


@pytest.mark.parametrize("M", ALL, ids=repr)
def test_the_basis_is_tangent_and_orthonormal(M):
    for dtype, tolerance in (torch.float64, 1e-11), (torch.float32, 1e-3):
        x, identity = M.random_point(generator=seeded(), dtype=dtype), torch.eye(M.dim, dtype=dtype)
        basis = M.from_coordinates(x, identity)
        assert_near(M.to_coordinates(x, basis), identity, tolerance)
        if M.dim:
            assert_near(M.to_tangent_space(x, basis), basis, tolerance)
            gram = M.inner_product(x, map_leaves(lambda leaf: leaf[:, None], basis), basis)
            assert_near(gram, identity, tolerance)
        points = map_leaves(lambda leaf: leaf.expand(2, *leaf.shape), x)
        assert M.to_coordinates(points, M.zero_vector(x)).shape == (2, M.dim)


@pytest.mark.parametrize("M", [mo.Sphere(3), mo.Stiefel(3, 2), mo.ComplexStiefel(3, 2), OWN[0]])
def test_points_on_the_axes_are_not_special(M):
    c = normal(M.dim)
    for frame in torch.eye(3), -torch.eye(3), torch.eye(3).flip(0):
        x = M.project_point((frame[0] if len(M.shape) == 1 else frame[:, :2]).double())
        v = M.from_coordinates(x, c)
        assert_near(M.projection(x, v), v, 1e-14)
        assert_near(M.norm(x, v), c.norm(), 1e-14)


@pytest.mark.parametrize(
    ("G", "factor"),
    [
        (mo.SpecialOrthogonalGroup(2), math.sqrt(2)),
        (mo.SpecialOrthogonalGroup(3), math.sqrt(2)),
        (mo.UnitQuaternions(), 0.5),
    ],
)
def test_those_of_a_rotation_are_its_rotation_vector_in_the_body_frame(G, factor):
    x, turn = G.random_point(generator=seeded()), normal(G.dim) / 3
    assert_near(
        G.to_coordinates(x, G.log(x, G.compose(x, G.group_exp(turn)))), factor * turn, 1e-14
    )


def test_stacks_run_copy_by_copy_and_products_factor_by_factor():
    one, v = mo.Stiefel(4, 2), normal(3, 2)
    M = mo.Product({"frames": mo.Stiefel(4, 2, k=20_000), "flat": mo.Euclidean(3, 2)})
    x = M.random_point(generator=seeded())
    u = M.random_tangent_vector(x, generator=seeded(2))["frames"]
    expected = torch.cat([one.to_coordinates(x["frames"], u).flatten(), v.flatten()])
    assert_near(M.to_coordinates(x, {"flat": v, "frames": u}), expected, 0)


def test_arguments_are_converted_or_refused():
    M, x = mo.Sphere(3), numpy.array([1.0, 0, 0])
    assert M.from_coordinates(x, [2, 3]).tolist() == [0, 2, 3]
    assert M.to_coordinates(x, numpy.array([0.0, 2, 3])).tolist() == [2, 3]
    with pytest.raises(ValueError, match="last axis of length 2"):
        M.from_coordinates(x, torch.zeros(3))
    with pytest.raises(TypeError, match="real tensor"):
        M.from_coordinates(x, torch.zeros(2) * 1j)
    with pytest.raises(ValueError, match=r"last axes of shape \(3,\)"):
        M.to_coordinates(x, torch.zeros(2))


def test_check_manifold_finds_a_wrong_basis():
    class Doubled(mo.Sphere):
        def to_coordinates(self, x, v):
            return 2 * super().to_coordinates(x, v)

    assert mo.check_manifold(Doubled(3), generator=seeded()).failures.keys() == {"coordinates"}


def test_they_compile_in_a_cost():
    factors = mo.Stiefel(3, 2), mo.SpecialOrthogonalGroup(2), mo.SymmetricPositiveDefinite(2)
    M = mo.Product([*factors, mo.ComplexGrassmann(2, 1)])
    x, target = M.random_point(generator=seeded()), normal(M.dim)

    def cost(c, x):
        return (M.to_coordinates(x, M.from_coordinates(x, c)) - target).square().sum()

    solve = mo.compile(mo.gradient_descent, mo.Euclidean(M.dim), cost, args=(x,), strict=True)
    result = solve()
    assert (result.backend, solve.explain().blockers) == ("native", ())
    assert_near(result.point, target, 1e-6)


@pytest.mark.parametrize(
    "given", [M for M in ALL if M.dim and "(3, 6, 3)" not in repr(M)], ids=repr
)
def test_blocks_have_the_same_coordinates(given):
    M = real_view(given)
    x, c = M.random_point(generator=seeded()), normal(M.dim)
    blocks, v = Blocks.of(M, x, may_be_open=True), M.from_coordinates(x, c)
    assert_near(blocks.vector(bases := blocks.bases(x), c, v), v, 1e-12)
    assert_near(blocks.coordinates(bases, v), c, 1e-12)
    # A step in the last block moves only the entries that have its number.
    numbers = torch.arange(1.0, len(blocks.sizes) + 1).double().repeat_interleave(blocks.sizes)
    velocity = M.point_velocity(x, M.from_coordinates(x, c * (numbers == numbers[-1])))
    for part, number in zip(leaves(velocity), blocks.numbers(), strict=True):
        assert not (part * (number != numbers[-1])).any()
    assert all((rows == rows[:, :1]).all() for rows in blocks.by_factor(numbers))
    assert_near(blocks.of_factors(blocks.by_factor(c)), c, 0)
    like = M.squared_component_norms(x, v)
    means = blocks.means(numbers, like)
    assert [part.shape for part in leaves(means)] == [part.shape for part in leaves(like)]
    assert_near(blocks.repeated(means), numbers, 1e-14)


@pytest.mark.parametrize(
    ("M", "sizes"),
    [
        (mo.Oblique(3, 2), [2, 2]),
        (mo.Euclidean(2, 17), [1] * 34),
        (mo.Power(mo.SpecialEuclideanGroup(2), 2), [1, 2, 1, 2]),
        (mo.Product([mo.Grassmann(6, 3, k=2), mo.FixedRankEmbedded(3, 3, 1)]), [9, 9, 5]),
        (mo.Sphere(18), None),
        (mo.Simplex(3, k=2), None),
    ],
)
def test_the_sizes_of_blocks(M, sizes):
    blocks = Blocks.of(M, M.random_point(generator=seeded()))
    assert (blocks and blocks.sizes.tolist()) == sizes
