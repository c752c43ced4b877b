"""What is right passes the checks, and an error says where it arose."""

import pytest
import torch
import torch.nn.functional as F

import manifold_opt as mo

from ..support.manifold_examples import seeded


class ByCholesky(mo.EmbeddedManifold):
    def __init__(self, n, p):
        super().__init__((n, p), n * p - p * (p + 1) // 2)

    def projection(self, x, v):
        return v - x @ (x.mT @ v + v.mT @ x) / 2

    def project_point(self, x):
        upper = torch.linalg.cholesky(x.mT @ x).mT
        return torch.linalg.solve_triangular(upper, x, upper=True, left=False)


@pytest.mark.parametrize("size", [(5, 2), (3, 3)])
def test_a_stiefel_manifold_that_projects_by_cholesky_passes(size):
    M = ByCholesky(*size)
    report = mo.check_manifold(M, generator=seeded())
    assert report, str(report)
    x = M.random_point(generator=seeded())
    assert M.contains(torch.stack([x, x / 0])).tolist() == [True, False]


def test_an_error_names_the_method_and_its_input():
    class Unstacked(ByCholesky):
        def project_point(self, x):
            if x.ndim > 2:
                raise ValueError("only one")
            return super().project_point(x)

    failure = mo.check_manifold(Unstacked(5, 2), generator=seeded()).failures["leading axes"]
    assert failure.startswith("project_point(x=<torch.float64 of shape (3, 2, 5, 2): ")
    assert failure.endswith("called by retraction, raised ValueError: only one")


def gated(x):
    return (F.hardsigmoid(2 * x) * x.flip(0) + F.hardsigmoid(x) ** 2).sum()


@pytest.mark.parametrize("M", [mo.Euclidean(6), mo.Sphere(6)], ids=repr)
@pytest.mark.parametrize("seed", range(3))
def test_hardsigmoid_passes(M, seed):
    for check in (mo.check_gradient, mo.check_hessian):
        result = check(M, gated, generator=torch.Generator().manual_seed(seed))
        assert result, result.message


def test_a_wrong_hessian_fails_beside_hardsigmoid():
    def hess(x, v):
        return 2.02 * v

    M, cost = mo.Euclidean(3), lambda x: (F.hardsigmoid(x) + x**2).sum()
    assert not mo.check_hessian(M, cost, hess=hess, generator=seeded())


@pytest.mark.parametrize("backend", ["native", "replay"])
def test_a_solve_has_the_exact_hessian_of_hardsigmoid(backend):
    x0 = torch.ones(2, dtype=torch.float64)
    result = mo.trust_regions(
        mo.Euclidean(2),
        lambda x: (F.hardsigmoid(x) + x**2).sum(),
        x0=x0,
        backend=backend,
        strict=True,
    )
    assert result.backend == backend
    assert result.point.tolist() == pytest.approx([-1 / 12] * 2)
