"""The group operations agree with those of matrices, up to the second derivative."""

import math

import pytest
import torch
from scipy.spatial.transform import Rotation

import manifold_opt as mo
from manifold_opt.helpers.trees import map_leaves

from ..support.manifold_examples import seeded
from ..support.problems import normal

GROUPS = [
    mo.SpecialOrthogonalGroup(2),
    mo.SpecialOrthogonalGroup(3),
    mo.SpecialEuclideanGroup(2),
    mo.SpecialEuclideanGroup(3),
    mo.UnitQuaternions(),
]
# Each side of every threshold between a series and a closed form.
ANGLES = [0, 1e-9, 0.03, 0.034, 0.066, 0.13, 0.19, 0.21, 0.49, 0.51, 3.1]
each_group = pytest.mark.parametrize("G", GROUPS, ids=repr)


def assert_close(a, b, tolerance=1e-13):
    torch.testing.assert_close(a, b, rtol=0, atol=tolerance)


def turning(G):
    return 1 if G.dim == 1 or repr(G) == "SpecialEuclideanGroup(2)" else 3


def coordinates(G, angle, seed=0):
    c, count = normal(G.dim, seed=seed), turning(G)
    return torch.cat([angle * c[:count] / c[:count].norm(), c[count:]])


def generator(G, c):
    """The matrix of the Lie algebra."""
    zero, count = 0 * c[0], turning(G)
    if count == 1:
        rows = [[zero, -c[0]], [c[0], zero]]
    else:
        rows = [[zero, -c[2], c[1]], [c[2], zero, -c[0]], [-c[1], c[0], zero]]
    if G.dim > count:
        rows = [[*row, v] for row, v in zip(rows, c[count:], strict=True)]
        rows.append([zero] * len(rows[0]))
    return torch.stack(list(map(torch.stack, rows)))


def exponential(A):
    """By its series, since torch's own has only ten digits for some small matrices."""
    total = identity = torch.eye(len(A), dtype=A.dtype)
    for order in range(28, 0, -1):
        total = identity + A @ total / order
    return total


def with_derivatives(function, c):
    def slope(c):
        return torch.func.jacrev(function)(c)

    return function(c), slope(c), torch.func.jacrev(slope)(c)


@each_group
def test_group_exp_and_its_two_derivatives_are_the_matrix_exponentials(G):
    for angle in ANGLES:
        c = coordinates(G, angle)
        ours = with_derivatives(lambda c: G.to_matrix(G.group_exp(c)), c)
        theirs = with_derivatives(lambda c: exponential(generator(G, c)), c)
        assert_close(ours, theirs, 1e-11)


@each_group
def test_group_log_undoes_it_to_second_order(G):
    identity = torch.eye(G.dim, dtype=torch.float64)
    for angle in ANGLES:
        c = coordinates(G, angle)
        found = with_derivatives(lambda c: G.group_log(G.group_exp(c)), c)
        assert_close(found, (c, identity, identity.new_zeros(G.dim, G.dim, G.dim)), 1e-11)


@each_group
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float64, 1e-14), (torch.float32, 3e-6)])
def test_half_turns_and_tiny_turns_keep_their_digits(G, dtype, tolerance):
    stack = torch.stack([coordinates(G, math.pi - gap, i) for i, gap in enumerate([0, 1e-9] * 20)])
    a = G.group_exp(stack.to(dtype))
    assert_close(G.to_matrix(G.group_exp(G.group_log(a))), G.to_matrix(a), tolerance)
    tiny = 1e-12 * coordinates(G, 1).to(dtype)
    assert_close(1e12 * G.group_log(G.group_exp(tiny)), 1e12 * tiny, tolerance)


@each_group
def test_operations_are_those_of_the_matrices_and_broadcast(G):
    a, b = G.group_exp(normal(4, 1, G.dim)), G.group_exp(normal(5, G.dim, seed=1))
    A, B = G.to_matrix(a), G.to_matrix(b)
    assert_close(G.to_matrix(G.compose(a, b)), A @ B)
    assert_close(G.to_matrix(G.inverse(a)), A.inverse())
    assert_close(G.to_matrix(G.from_matrix(A)), A)
    n = 2 if turning(G) == 1 else 3
    points = normal(7, n)
    lifted = torch.cat([points, points.new_ones(7, A.shape[-1] - n)], -1)
    assert_close(G.act(a, points), (A @ lifted[..., None])[..., :n, 0])
    assert G.contains(G.compose(a, b)).all()


def test_quaternions_are_scipys_with_the_scalar_first():
    G, vectors = mo.UnitQuaternions(), normal(50, 3)
    expected = Rotation.from_rotvec(vectors.numpy())
    q = torch.from_numpy(expected.as_quat(canonical=True))[:, [3, 0, 1, 2]]
    assert_close(G.from_matrix(expected.as_matrix()), q)
    assert_close(G.group_log(-q), torch.from_numpy(expected.as_rotvec()))
    assert_close(
        G.dist(q, -q.flip(0)), G.group_log(G.compose(G.inverse(q), q.flip(0))).norm(dim=1) / 2
    )


@pytest.mark.parametrize(
    "G",
    [mo.SpecialEuclideanGroup(2, k=6), mo.SpecialEuclideanGroup(3, k=6), mo.UnitQuaternions(6)],
    ids=repr,
)
def test_a_graph_of_geodesic_residuals_compiles_whole(G):
    truth, i = G.random_point(generator=seeded()), torch.arange(6)

    def between(x):
        first, second = (map_leaves(lambda part, at=at: part[at], x) for at in (i, i.flip(0)))
        return G.compose(G.inverse(first), second)

    undone = G.inverse(between(truth))

    def cost(x):
        return G.group_log(G.compose(undone, between(x))).square().sum()

    start = G.retraction(truth, G.random_tangent_vector(truth, generator=seeded(1)))
    solve = mo.compile(mo.trust_regions, G, cost, None, start, strict=True)
    result = solve()
    assert result.converged and result.backend == "native" and result.cost < 1e-12
    assert not solve.explain().callbacks


def test_other_dimensions_compose_but_have_no_rotation_vectors():
    G = mo.SpecialEuclideanGroup(4)
    a = G.random_point(generator=seeded())
    assert_close(G.to_matrix(G.compose(a, G.inverse(a))), torch.eye(5, dtype=torch.float64))
    with pytest.raises(NotImplementedError, match="two or three dimensions"):
        G.group_log(a)


@each_group
def test_a_wrong_shape_is_named(G):
    with pytest.raises(ValueError, match=rf"must have shape \(\.\.\., {G.dim}\), but has shape"):
        G.group_exp(normal(5, 7))
    with pytest.raises(ValueError, match="must have shape"):
        G.act(G.random_point(), normal(3, 7))
    with pytest.raises((ValueError, TypeError), match="must"):
        G.inverse(normal(5, 5))
