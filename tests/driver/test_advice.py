"""Messages name the true cause, and give advice that applies."""

import pytest
import scipy.linalg
import torch

import manifold_opt as mo
from manifold_opt.compiler.trace import progress

from ..support.problems import normal


def test_a_mean_of_singular_covariances_points_to_the_data():
    M, samples = mo.SymmetricPositiveDefinite(3), normal(4, 3, 2)
    covariances = samples @ samples.mT * torch.tensor([1, 1, 0]).diag()
    result = mo.trust_regions(
        M, lambda X: M.squared_dist(X, covariances).sum(), x0=torch.eye(3).double(), backend="eager"
    )
    assert result.status is mo.Status.NONFINITE
    assert "singular" in result.message and "M.contains" in result.message


def test_a_long_recording_of_the_solver_names_no_loop(monkeypatch, capsys):
    monkeypatch.setattr(progress, "QUIET_SECONDS", 0)
    bar = progress.RecordingProgress()
    bar.update([None] * progress.OPS_PER_UPDATE)
    bar.close()
    shown = capsys.readouterr().err
    assert "Power" in shown and "None" not in shown and "scan" not in shown


def test_a_scipy_preconditioner_is_not_told_to_use_where():
    A = torch.arange(1.0, 6).double().diag()

    def preconditioner(x, v):
        return torch.from_numpy(scipy.linalg.solve(A.numpy(), v.numpy()))

    with pytest.warns(mo.SlowPathWarning, match="on purpose") as caught:
        result = mo.trust_regions(
            mo.Sphere(5), lambda x: x @ A @ x, preconditioner=preconditioner, backend="replay"
        )
    assert result.converged
    assert "torch.where" not in str(caught[0].message)
