"""The Hessian's spectrum and the way out of saddles, on the device."""

import pytest
import torch

import manifold_opt as mo
from manifold_opt.checks.hessian import HessianOperator

from ..support.sampling import in_long_tail
from .solving import A, assert_lowest_eigenvector, compiled

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


@pytest.mark.parametrize(
    ("n", "dtype"), [(256, torch.float64), in_long_tail(50_000, torch.float32)], ids=str
)
def test_lanczos_finds_a_repeated_eigenvalue(n, dtype, monkeypatch):
    backends, stretch = set(), HessianOperator.stretch

    def spy(self, *args):
        backends.add(self._plan.executable.name)
        return stretch(self, *args)

    monkeypatch.setattr(HessianOperator, "stretch", spy)
    weights = torch.linspace(5, 6, n, dtype=dtype, device="cuda")
    weights[:3] = torch.tensor([0, 1, 1])
    pole = (weights == 0).to(dtype)
    values, vectors = mo.hessian_spectrum(
        mo.Sphere(n), lambda x, w: w @ x**2 / 2, None, pole, k=2, args=(weights,)
    )
    assert values.is_cuda and vectors.is_cuda and backends <= {"cuda_kernel", "cuda_graph"}
    torch.testing.assert_close(values.cpu(), torch.ones(2, dtype=dtype))
    torch.testing.assert_close((vectors[:, 1:3] @ vectors[:, 1:3].T).cpu(), torch.eye(2).to(dtype))


def test_a_whole_spectrum_is_lapacks():
    x = torch.zeros(len(A), dtype=A.dtype, device="cuda")
    M, args = mo.Euclidean(len(A)), (A.to("cuda"),)
    values, vectors = mo.hessian_spectrum(M, lambda x, A: x @ A @ x / 2, None, x, args=args)
    assert values.is_cuda and vectors.is_cuda
    torch.testing.assert_close(values.cpu(), torch.linalg.eigvalsh(A))


def test_second_order_leaves_a_maximum(backend):
    diagonal = torch.arange(6.0).double().diag()
    solve = compiled(backend, x0=torch.eye(6).double()[5], args=(diagonal,), second_order=True)
    assert_lowest_eigenvector(solve(), backend, diagonal)
