"""A small pose graph in the plane, and the dense solver as the reference for it."""

import torch

import manifold_opt as mo
from manifold_opt.helpers.trees import leaves

from .manifold_examples import seeded
from .problems import normal

POSES = 24
G = mo.SpecialEuclideanGroup(2, k=POSES)
TRUTH = G.random_point(generator=seeded())
START = G.retraction(TRUTH, G.random_tangent_vector(TRUTH, generator=seeded(1)))
FIRST = torch.arange(POSES).repeat(2)
IS_FIRST = torch.arange(POSES) == 0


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
