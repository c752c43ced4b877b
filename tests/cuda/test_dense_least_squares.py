"""The dense solver's Jacobian by samples, in a step that is taken only where CG fails."""

import torch

import manifold_opt as mo
from manifold_opt.solvers import chosen_gauss_newton

from ..support.manifold_examples import seeded


def test_a_dense_step_stands_in_for_conjugate_gradients(backend, monkeypatch):
    monkeypatch.setattr(chosen_gauss_newton, "_CHEAP", 0)
    Q = torch.linalg.qr(torch.randn(65, 65, dtype=torch.float64, generator=seeded())).Q
    A = (torch.logspace(0, -6, 65, dtype=Q.dtype)[:, None] * Q).cuda()
    options = {"x0": A.new_zeros(65), "args": (A,), "backend": backend, "max_iterations": 20}
    result = mo.levenberg_marquardt(mo.Euclidean(65), lambda x, A: A @ (x - 1), **options)
    assert result.converged and (result.point - 1).abs().max() < 1e-8
    assert result.backend == backend
