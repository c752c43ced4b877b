"""Sparse least squares and a sparse preconditioner on a card."""

import sys

import torch

import manifold_opt as mo

from ..support.pose_ring import IS_FIRST, START, G, edges, pose_graph
from ..support.problems import normal
from .solving import assert_as_native, compiled, on


def test_a_batch_of_robust_graphs_stays_on_the_card(backend):
    def residuals(x, i, j, gaps):
        return (x[i] - x[j]).asinh() - gaps

    i = torch.arange(12).repeat(2)
    j = (i + torch.tensor([[1, 3], [1, 5]]).repeat_interleave(12, 1)) % 12
    problem = {"solver": mo.levenberg_marquardt, "M": mo.Euclidean(12, 2), "cost": residuals}
    problem |= {
        "x0": normal(12, 2) / 9,
        "args": (i, j, normal(24, 2) / 3),
        "batch": (None, 0, None),
    }
    problem |= {"linear_solver": "sparse", "robust": "soft_l1", "fixed": i[:12] == 0}
    solve = compiled(backend, strict=True, **problem)
    result, explanation = solve(resume=solve(max_iterations=2)), solve.explain()
    assert (result.backend, explanation.linear_solver) == (backend, "iterative")
    assert explanation.device_resident and result.converged.all()
    torch.testing.assert_close(result.point.cpu(), compiled("native", **problem)().point)


def test_a_sparse_matrix_as_the_preconditioner(backend):
    P = (torch.eye(6) + torch.ones(6, 6).triu(-1).tril(1) / 2).to_sparse()
    assert_as_native(compiled(backend, preconditioner=P)(), backend, preconditioner=P)


def test_sparse_marginals(monkeypatch):
    options = {"fixed": IS_FIRST, "blocks": [0, 5]}
    expected = mo.covariance(G, pose_graph, START, args=edges(5), **options)
    for name in ("_FEW_COORDINATES", "_MAX_DENSE_DIM"):
        monkeypatch.setattr(sys.modules[mo.covariance.__module__], name, 0)
    found = mo.covariance(G, pose_graph, on("cuda", START), args=on("cuda", edges(5)), **options)
    assert found.is_cuda
    torch.testing.assert_close(found.cpu(), expected)
