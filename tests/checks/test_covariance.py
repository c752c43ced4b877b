"""`mo.covariance`, against certified values and against J by differences."""

import numpy
import pytest
import torch

import manifold_opt as mo
from benchmarks.workloads import nist
from benchmarks.workloads.base import data_file
from manifold_opt.helpers.trees import leaves

from ..support.data import or_skip
from ..support.manifold_examples import KINDS, assert_near, seeded


def normal(*shape, seed=1):
    return torch.randn(shape, dtype=torch.float64, generator=seeded(seed))


def by_differences(M, residuals, x, free=None):
    steps = 1e-6 * torch.eye(M.dim, dtype=torch.float64)[slice(None) if free is None else free]
    ends = [
        [residuals(M.retraction(x, M.from_coordinates(x, c))) for c in s] for s in (steps, -steps)
    ]
    J = (torch.stack(ends[0]) - torch.stack(ends[1])).flatten(1).T / 2e-6
    return torch.linalg.inv(J.T @ J)


def assert_close(found, expected, tolerance=1e-7):
    assert_near(found, expected, tolerance * max(leaf.abs().max() for leaf in leaves(expected)))


@pytest.mark.parametrize("name", nist.MODELS)
def test_the_certified_deviations_of_nist(name):
    residuals, _, b = or_skip(nist.regression, name)
    path = data_file(f"nist/{name}.dat")
    certified = nist.read_dataset(path)[0][3]
    # Lanczos1's residuals are all roundoff, so the deviation of the residuals is NIST's too.
    line = next(x for x in path.read_text().splitlines() if "Residual Standard Deviation" in x)
    found = mo.covariance(mo.Euclidean(len(b)), residuals, b).diagonal().sqrt()
    assert (found * float(line.split()[-1]) / certified - 1).abs().max() < 1e-7


def test_it_keeps_the_digits_that_normal_equations_lose():
    U, V = (torch.linalg.qr(normal(n, 4, seed=n)).Q for n in (9, 4))
    s, units = torch.logspace(0, -9, 4, dtype=torch.float64), 1e10 ** torch.arange(4).double()
    found = mo.covariance(mo.Euclidean(4), lambda b: U * s @ V.T @ (b * units), normal(4) / units)
    assert_close(found * units * units[:, None], V / s**2 @ V.T, 1e-5)


@pytest.mark.parametrize("M", KINDS, ids=repr)
def test_on_every_manifold(M):
    x = M.random_point(generator=seeded())
    A = normal(2 * M.dim, len(M.point_invariants(x)))

    def residuals(x):
        return A @ M.point_invariants(x)

    assert_close(mo.covariance(M, residuals, x), by_differences(M, residuals, x), 1e-6)


G = mo.SpecialEuclideanGroup(3, k=5)
POSES, HELD = G.random_point(generator=seeded()), torch.arange(5) == 0
EDGES = torch.tensor([[0, 1, 2, 3, 4, 0], [1, 2, 3, 4, 0, 2]])


def graph(x, edges=EDGES):
    return G.group_log(G.compose(G.inverse([z[edges[0]] for z in x]), [z[edges[1]] for z in x]))


def test_the_marginals_of_poses_in_every_form():
    def of(blocks, M=G):
        return mo.covariance(M, graph, POSES, args=(EDGES,), fixed=HELD, blocks=blocks)

    free, whole = (~HELD).repeat_interleave(3).repeat(2), of(None)
    assert_close(whole[free][:, free], by_differences(G, graph, POSES, free))
    assert not whole[~free].any() and torch.equal(whole, whole.T)
    joint = whole.view(2, 5, 3, 2, 5, 3).diagonal(0, 1, 4).movedim(-1, 0).reshape(5, 6, 6)
    for blocks in [3, 0, -1, 3], [1, 2], 2, slice(1, 3), torch.tensor([4]), ~HELD, numpy.arange(2):
        assert_close(of(blocks), joint[blocks])
    assert_close([of(True), of(range(5)), of((1, 2))], [joint, joint, joint[1:3]])
    assert of([]).shape == (0, 6, 6)
    assert_close(of(([1], [2, 3])), (joint[1:2, :3, :3], joint[2:4, 3:, 3:]))
    assert of((None, True))[0] is None
    power = mo.Power(mo.SpecialEuclideanGroup(3), 5)
    assert_close(of([4, 1], power), joint[[4, 1]])
    assert_close(of(([1], [2]), power), (joint[1:2, :3, :3], joint[2:3, 3:, 3:]))


def test_the_blocks_of_a_product_are_a_tree():
    factors = {"pose": mo.SpecialEuclideanGroup(2), "more": [mo.Euclidean(4, 2), mo.Oblique(3, 2)]}
    M = mo.Product(factors)
    x = M.random_point(generator=seeded())
    A = normal(30, len(M.point_invariants(x)))

    def of(blocks):
        return mo.covariance(M, lambda x: A @ M.point_invariants(x), x, blocks=blocks)

    C = of(None)
    expected = {"pose": C[None, :3, :3], "more": [C[None, 9:11, 9:11], C[None, 13:, 13:]]}
    assert_close(of({"pose": [0], "more": ([-1], [1])}), expected)
    assert of({"pose": True}).keys() == {"pose"}
    for blocks, error, words in [
        ([0], ValueError, "same number of copies"),
        ({"poses": [0]}, ValueError, "structure"),
        ({"more": [[4], None]}, ValueError, r"blocks\['more'\]\[0\] has the index 4.*0 to 3"),
        ({"pose": [-2]}, ValueError, "out of range"),
        ({"pose": [0.5]}, TypeError, "integers"),
    ]:
        with pytest.raises(error, match=words):
            of(blocks)


def test_a_robust_loss_weights_each_row():
    A, y, b = normal(8, 2, 3), 3 * normal(8, 2), normal(3)
    found = mo.covariance(mo.Euclidean(3), lambda b: A @ b - y, b, robust="cauchy", robust_scale=2)
    slopes = 1 / (1 + (A @ b - y).square().sum(1) / 4)
    assert_close(found, torch.linalg.inv((slopes[:, None, None] * A.mT @ A).sum(0)))


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32])
def test_a_free_gauge_is_named(dtype):
    poses = [part.to(dtype) for part in POSES]
    assert mo.covariance(G, graph, poses, fixed=HELD).dtype == dtype
    with pytest.raises(ValueError, match=r"gauge.* all of x\[0\], and all of x\[1\]\..*fixed="):
        mo.covariance(G, graph, poses)
    with pytest.raises(ValueError, match=r"gauge.*change of all of x\[1\]\."):
        mo.covariance(G, graph, poses, fixed=(HELD, False))
    for rows in 2, 7:
        A, b = normal(rows, 2).to(dtype), normal(3).to(dtype)
        with pytest.raises(ValueError, match=r"gauge.*of x at indices 0, 2\."):
            mo.covariance(
                mo.Euclidean(3), lambda b, A: A @ torch.stack([b[0] * b[2], b[1]]), b, args=(A,)
            )


def test_an_unused_variable_is_named():
    with pytest.raises(
        ValueError, match=r"unused.*x\[0\] at index 4, and x\[1\] at index 4.*fixed="
    ):
        mo.covariance(G, graph, POSES, args=(EDGES[:, :3],), fixed=HELD)
    # The turn about this axis changes the residuals by mere roundoff.
    R = POSES[0][0]
    with pytest.raises(ValueError, match="unused"):
        mo.covariance(mo.SpecialOrthogonalGroup(3), lambda X: X @ R.T @ R[:, 2], R)


def test_what_is_not_finite_or_too_large_is_refused():
    M, x = mo.Euclidean(3), torch.tensor([1.0, 0, 4], dtype=torch.float64)
    for problem, words in [
        ((M, torch.log, x), "1 of the 3 residuals are NaN"),
        ((M, torch.sqrt, x), "derivatives .* NaN .* x at index 1"),
        ((M, torch.sin, x / 0), "x has entries that are NaN"),
        ((mo.Sphere(3), torch.sin, x), "x is not on"),
        ((mo.Euclidean(10**5), torch.sin, normal(10**5)), "blocks="),
    ]:
        with pytest.raises(ValueError, match=words):
            mo.covariance(*problem)
    assert_close(mo.covariance(M, torch.sqrt, x, fixed=x == 0), torch.diag(4 * x))
    assert not mo.covariance(M, torch.sqrt, x, fixed=True).any()


class Cube(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x**3

    @staticmethod
    def backward(ctx, g):
        return torch.from_numpy(3 * g.detach().numpy() * ctx.saved_tensors[0].detach().numpy() ** 2)


def test_residuals_that_autograd_follows_in_part():
    M, x, sites = mo.Euclidean(1, 2), normal(1, 2), normal(5, 2, seed=2)
    for residuals in lambda x: torch.cdist(x, sites), lambda x: x + Cube.apply(x):
        assert_close(mo.covariance(M, residuals, x), by_differences(M, residuals, x))
    expected = torch.diag((1 + x[0].exp()) ** -2)
    with pytest.warns(mo.SlowPathWarning, match="differences"):
        assert_close(mo.covariance(M, lambda x: x + x.detach().exp(), x), expected)
    with pytest.warns(mo.SlowPathWarning, match="differences"):
        found = mo.covariance(M, lambda x: x + numpy.exp(x), x.numpy())
    assert_close(torch.from_numpy(found), expected)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_it_needs_no_autograd_around_it(mode):
    with mode():
        weights = normal(3)
        found = mo.covariance(mo.Euclidean(3), lambda b: weights * b, [1, 2, 3])
    assert_close(found, torch.diag(weights**-2))
