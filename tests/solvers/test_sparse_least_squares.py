"""`levenberg_marquardt` finds the sparsity of residuals, and gets the dense solver's answer."""

import pytest
import torch

import manifold_opt as mo
from manifold_opt.helpers.trees import leaves

from ..support.manifold_examples import seeded
from ..support.problems import normal

POSES = 24
G = mo.SpecialEuclideanGroup(2, k=POSES)
TRUTH = G.random_point(generator=seeded())
START = G.retraction(TRUTH, G.random_tangent_vector(TRUTH, generator=seeded(1)))
FIRST = torch.arange(POSES).repeat(2)


def edges(gap):
    i, j = FIRST, (FIRST + torch.tensor([1, gap]).repeat_interleave(POSES)) % POSES
    return i, j, G.compose(between(TRUTH, j, i), G.group_exp(0.05 * normal(len(i), 3)))


def between(x, i, j):
    R, t = x
    return G.compose(G.inverse((R[i], t[i])), (R[j], t[j]))


def pose_graph(x, i, j, undone):
    return G.group_log(G.compose(undone, between(x, i, j)))


def anchored(x, *args):
    return [pose_graph(x, *args), x[0][0] - TRUTH[0][0], x[1][0] - TRUTH[1][0]]


def dense(M, residuals, x0, **options):
    options |= {"linear_solver": "dense", "backend": "eager"}
    return mo.levenberg_marquardt(M, residuals, x0=x0, **options)


def assert_same(result, expected, tolerance=1e-7):
    assert result.converged and expected.converged
    torch.testing.assert_close(leaves(result.point), leaves(expected.point), rtol=0, atol=tolerance)


def test_a_pose_graph_is_sparse_by_default_and_new_edges_compile_nothing():
    solve = mo.compile(mo.levenberg_marquardt, G, anchored, None, START, args=edges(5), strict=True)
    explanation = solve.explain()
    assert (explanation.backend, explanation.linear_solver) == ("native", "sparse")
    assert "linear solver: sparse" in str(explanation) and explanation.device_resident
    assert solve.explain("cuda").linear_solver == "dense"
    solve()
    before, result = mo.cache_info().compilations, solve(START, *edges(8))
    assert mo.cache_info().compilations == before
    assert_same(result, dense(G, anchored, START, args=edges(8)))
    assert result.evaluations.hessian <= G.dim / 4 * result.iterations
    i, j, undone = edges(8)
    with pytest.raises(IndexError):
        solve(START, i + 1, j, undone)


def sparse(M, residuals, x0, backend="eager", **options):
    options |= {"linear_solver": "sparse", "backend": backend, "strict": True}
    return mo.levenberg_marquardt(M, residuals, x0=x0, **options)


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float64, 1e-12), (torch.float32, 1e-4)])
def test_a_free_gauge_neither_drifts_nor_delays_the_end(dtype, tolerance):
    i, j, undone = edges(5)
    start, args = tuple(x.to(dtype) for x in START), (i, j, tuple(x.to(dtype) for x in undone))
    result, expected = (
        sparse(G, pose_graph, start, args=args),
        dense(G, pose_graph, START, args=edges(5)),
    )
    assert result.converged and result.iterations < 20
    assert result.cost.item() == pytest.approx(expected.cost.item(), rel=tolerance)
    assert G.dist(result.point, start) < 2


def test_a_mix_of_manifolds_with_slices_and_a_shared_parameter():
    factors = mo.UnitQuaternions(5), mo.Power(mo.Sphere(3), 5), mo.Stiefel(3, 2, k=5)
    M = mo.Product([*factors, mo.Euclidean(5), mo.Euclidean()])
    target = M.random_point(generator=seeded())

    def residuals(x):
        q, u, frames, heights, gain = x
        near = [part - goal for part, goal in zip(x[:4], target, strict=False)]
        turned = factors[0].act(q[1:], u[:-1]) - frames[1:, :, 0]
        return [*near, 0.3 * turned, heights.diff() * gain - 1]

    assert_same(sparse(M, residuals, target, "replay"), dense(M, residuals, target))


def test_far_starts_unused_variables_and_walls():
    def rosenbrock(x):
        x = x[:-1]
        return [10 * (x[1:] - x[:-1] ** 2), 1 - x, 0 * (2 - x).sqrt()]

    result = sparse(mo.Euclidean(9), rosenbrock, torch.full((9,), -3.0, dtype=torch.float64))
    assert result.converged and result.cost < 1e-20 and result.point[-1] == -3
    at_nan = sparse(mo.Euclidean(9), rosenbrock, torch.full((9,), 3.0, dtype=torch.float64))
    assert at_nan.status is mo.Status.NONFINITE


def test_a_weak_direction_is_not_taken_for_a_gauge():
    def residuals(x):
        return [x.diff(), 1e-6 * (x[0] - 1)]

    result = sparse(mo.Euclidean(10), residuals, torch.zeros(10, dtype=torch.float64))
    assert result.converged and (result.point - 1).abs().max() < 1e-6


def test_the_sparse_and_the_iterative_solver_resume_each_other(tmp_path):
    options = {"x0": START, "args": edges(5), "backend": "eager"}
    saved = {"max_iterations": 2, "checkpoint": tmp_path / "saved"}
    mo.levenberg_marquardt(G, anchored, dense=False, **saved, **options)
    result = mo.levenberg_marquardt(G, anchored, resume=tmp_path / "saved", **options)
    assert_same(result, dense(G, anchored, START, args=edges(5)))


@pytest.mark.parametrize(
    ("M", "residuals", "options", "cause"),
    [
        (mo.Euclidean(70), lambda x: x + x.sum() - 1, {}, "more than 64 blocks"),
        (mo.Euclidean(70), lambda x: x - 1, {"batch": True}, "batch="),
        (mo.Positive(35, 2), lambda x: x - 1, {}, "small blocks"),
    ],
)
def test_what_is_not_sparse_is_dense_or_refused_by_name(M, residuals, options, cause):
    x0 = M.random_point(generator=seeded())
    options = options | {"x0": x0[None] if options else x0, "backend": "replay"}
    solve = mo.compile(mo.levenberg_marquardt, M, residuals, **options)
    assert solve.explain().linear_solver == "dense" and solve().cost < 1e-15
    with pytest.raises(ValueError, match=cause):
        mo.levenberg_marquardt(M, residuals, linear_solver="sparse", **options)


def test_a_nearly_singular_block_is_damped_as_by_the_dense_solver():
    t = torch.linspace(-3, 3, 15, dtype=torch.float64)

    def curves(p):
        return p[:, :1] * torch.sigmoid(p[:, 1:2] * (t - p[:, 2:3])) + p[:, 3:]

    y = curves(t.new_tensor([2, 2, 0, 0]) + 0.5 * normal(12, 4)) + 0.1 * normal(12, 15, seed=1)
    problem = mo.Euclidean(12, 4), lambda p: curves(p) - y, t.new_tensor([1, 1, 0, 0]).repeat(12, 1)
    assert_same(sparse(*problem), dense(*problem), 1e-5)


def test_a_factorisation_that_is_not_of_the_jacobian_gives_way_to_conjugate_gradients():
    M, target, x0 = mo.Euclidean(80), normal(80), normal(80, seed=1)

    def stiff(x):
        return [1e9 * (x[::2] - x[1::2]), x - target]

    result = mo.levenberg_marquardt(M, stiff, x0=x0, backend="replay")
    means = target.view(-1, 2).mean(1).repeat_interleave(2)
    assert result.converged and (result.point - means).abs().max() < 1e-5
    with pytest.raises(ValueError, match="ill-conditioned"):
        sparse(M, stiff, x0)


def test_a_compiled_solve_takes_indices_that_are_not_sparse():
    def residuals(x, groups):
        return [x[groups].sum(1) - 1, x]

    M, x0 = mo.Euclidean(70), normal(70)
    narrow, wide = torch.zeros(2, 66, dtype=torch.int64), torch.arange(66).repeat(2, 1)
    solve = mo.compile(
        mo.levenberg_marquardt, M, residuals, x0=x0, args=(narrow,), backend="replay"
    )
    for groups, name in ((wide, "dense"), (narrow, "sparse")):
        assert_same(solve(x0, groups), dense(M, residuals, x0, args=(groups,)))
        assert solve.explain().linear_solver == name
