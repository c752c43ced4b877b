"""The checks hold whatever the cost's units, and however ill-conditioned the metric is."""

import pytest
import torch

import manifold_opt as mo

from ..support.problems import normal, symmetric, tensor, unit

SMALL = [(torch.float64, 1e-20), (torch.float32, 1e-9)]


def nearly_singular(n, gap=1e-8):
    if n == 2:
        return torch.stack([tensor(1, 2), tensor(2, 4 + gap)])
    u = torch.arange(1, n + 1).double()
    return torch.outer(u, u) + gap * torch.eye(n)


def misfit(X):
    return (X - 2 * torch.eye(len(X), dtype=X.dtype)).square().sum()


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("n", "backend"), [(2, "native"), (2, "replay"), (2, "eager"), (40, "replay")]
)
def test_a_nearly_singular_start_raises_no_alarm(n, backend):
    M, x0 = mo.SymmetricPositiveDefinite(n), nearly_singular(n)
    result = mo.trust_regions(M, misfit, None, x0, backend=backend, max_iterations=5)
    assert (result.backend, result.diagnostics) == (backend, ())
    assert result.cost < misfit(x0)


@pytest.mark.filterwarnings("error")
def test_nor_does_a_riemannian_gradient_there():
    def gradient(X):
        return X @ (2 * X - 4 * torch.eye(2)) @ X

    M, options = mo.SymmetricPositiveDefinite(2), {"backend": "eager", "max_iterations": 0}
    result = mo.lbfgs(M, misfit, None, nearly_singular(2), riemannian_gradient=gradient, **options)
    assert result.diagnostics == ()


def test_a_wrong_gradient_is_still_found_there():
    M, options = mo.SymmetricPositiveDefinite(2), {"backend": "eager", "max_iterations": 0}
    with pytest.warns(RuntimeWarning, match="grad disagrees"):
        mo.lbfgs(M, misfit, lambda X: 2 * X, nearly_singular(2), **options)


def hidden(x):
    """Passes x to Python by a way that no recorder sees."""
    with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
        return x[0].item()


def solve(M, cost, x0, scale, solver=mo.lbfgs, **options):
    tolerance = scale * (1e-8 if x0.dtype == torch.float64 else 1e-3)
    options = {"min_gradient_norm": tolerance, "backend": "replay"} | options
    return solver(M, lambda x: scale * cost(x), None, x0, **options)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(("dtype", "scale"), SMALL)
@pytest.mark.parametrize("solver", [mo.trust_regions, mo.adam])
def test_a_small_cost_raises_no_alarm(solver, dtype, scale):
    A, b, x0 = symmetric(5, dtype=dtype), normal(5, dtype=dtype), unit(5, 1, dtype=dtype)
    for M, cost in [
        (mo.Sphere(5), lambda x: x @ A @ x),
        (mo.Sphere(5), lambda x: x @ x - 1 + 0 * x[0]),  # 0 but for roundoff
        (mo.Euclidean(5), lambda x: (A @ x - b).square().sum()),  # whose minimum is 0
        (mo.Euclidean(5), lambda x: (x - b).cosh().sum() - 5),
    ]:
        result = solve(M, cost, x0, scale, solver, max_iterations=30)
        assert (result.backend, result.diagnostics) == ("replay", ())


@pytest.mark.parametrize(("dtype", "scale"), SMALL)
@pytest.mark.parametrize("edge", [0.999, -2], ids=["away from the start", "at the returned point"])
def test_a_frozen_branch_of_a_small_cost_is_found(edge, dtype, scale):
    def cost(x):
        is_near = edge < hidden(x) < 2 - edge
        return (x + (2.9 if is_near else 3)).square().sum() + 10 * is_near

    with pytest.warns(mo.SlowPathWarning, match="other values than its recording"):
        result = solve(mo.Euclidean(2), cost, tensor(1, 2).to(dtype), scale, mo.trust_regions)
    assert result.point.tolist() == pytest.approx([-3, -3], abs=1e-2)


@pytest.mark.parametrize(("dtype", "scale"), SMALL)
def test_a_small_cost_that_evades_autograd_is_found(dtype, scale):
    x0 = tensor(1, 2).to(dtype)
    with pytest.warns(mo.SlowPathWarning, match="outside autograd"):
        solve(mo.Euclidean(2), lambda x: x @ x.detach(), x0, scale, max_iterations=1)
