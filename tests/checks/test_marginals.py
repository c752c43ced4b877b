"""The marginals of a sparse problem are blocks of its dense covariance."""

import sys

import pytest
import torch

import manifold_opt as mo

from ..support.pose_ring import IS_FIRST, POSES, START, G, edges, pose_graph


@pytest.fixture
def marginals(monkeypatch):
    def sparse(*problem, **options):
        for name in ("_FEW_COORDINATES", "_QUICK_DENSE_DIM", "_MAX_DENSE_DIM"):
            monkeypatch.setattr(sys.modules[mo.covariance.__module__], name, 0)
        return mo.covariance(*problem, **options)

    return sparse


@pytest.mark.parametrize("robust", [None, "cauchy"])
def test_they_match_the_dense_ones(marginals, robust):
    options = {"args": edges(5), "fixed": IS_FIRST, "blocks": [*range(POSES), 3], "robust": robust}
    expected = mo.covariance(G, pose_graph, START, **options)
    torch.testing.assert_close(marginals(G, pose_graph, START, **options), expected)


def test_the_program_of_an_earlier_solve_gives_the_jacobian(marginals, monkeypatch):
    options = {"args": edges(5), "fixed": IS_FIRST, "robust": "huber", "robust_scale": 0.05}
    x = mo.levenberg_marquardt(G, pose_graph, x0=START, **options).point
    expected = mo.covariance(G, pose_graph, x, blocks=range(POSES), **options)
    monkeypatch.setattr(sys.modules[mo.covariance.__module__], "by_autograd", None)
    for blocks in ([0, 9], [*range(POSES)]):
        found = marginals(G, pose_graph, x, blocks=blocks, **options)
        torch.testing.assert_close(found, expected[blocks])


def test_parts_of_a_pose_that_no_residual_joins(marginals):
    def priors(x):
        return [2 * G.group_log(x)[:, 0], x[1].diff(dim=0), x[1][0]]

    expected = mo.covariance(G, priors, START, blocks=[7])
    torch.testing.assert_close(marginals(G, priors, START, blocks=[7]), expected)


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32])
def test_a_free_gauge_and_an_unused_pose_are_named(marginals, dtype):
    i, j, undone = edges(5)
    x, undone = (tuple(part.to(dtype) for part in each) for each in (START, undone))
    with pytest.raises(ValueError, match="gauge"):
        marginals(G, pose_graph, x, args=(i, j, undone), blocks=[1])
    with pytest.raises(ValueError, match="unused"):
        marginals(G, pose_graph, x, args=(i % 23, j % 23, undone), fixed=IS_FIRST, blocks=[1])
