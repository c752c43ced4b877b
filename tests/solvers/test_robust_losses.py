"""`robust=` minimises the cost that SciPy's `loss=` does, with every linear solver."""

import numpy
import pytest
import torch
from scipy.optimize import least_squares

import manifold_opt as mo

from ..support.problems import normal

T = torch.linspace(0, 4, 40, dtype=torch.float64)
Y = 3 * torch.exp(-0.7 * T) + 0.05 * normal(40) + 2 * (torch.arange(40) % 7 == 3)
M, X0 = mo.Euclidean(2), torch.tensor([2.5, 0.6], dtype=torch.float64)


def decay(b, y=Y):
    return b[0] * torch.exp(-b[1] * T) - y


def tukey(z):
    room = numpy.maximum(1 - z, 0)
    return numpy.stack([(1 - room**3) / 3, room**2, -2 * room])


def by_scipy(loss, scale=0.3):
    tight = dict.fromkeys(("xtol", "ftol", "gtol"), 1e-15)
    loss = tukey if loss == "tukey" else loss
    return least_squares(
        lambda b: decay(torch.tensor(b)).numpy(), X0, "3-point", loss=loss, f_scale=scale, **tight
    )


def assert_as_scipy(result, loss):
    expected = by_scipy(loss)
    assert result.converged and result.cost.item() == pytest.approx(expected.cost, rel=1e-12)
    numpy.testing.assert_allclose(result.point, expected.x, rtol=1e-7)


@pytest.mark.parametrize("loss", ["huber", "soft_l1", "cauchy", "tukey"])
def test_each_loss_compiles_and_matches_scipy(loss):
    result = mo.levenberg_marquardt(M, decay, x0=X0, robust=loss, robust_scale=0.3, strict=True)
    assert result.backend == "native"
    assert_as_scipy(result, loss)


@pytest.mark.parametrize(
    "options",
    [
        {"linear_solver": "sparse"},
        {"linear_solver": "iterative"},
        {"jacobian": torch.func.jacrev(decay)},
    ],
)
def test_a_function_as_the_loss_with_each_way_to_a_step(options):
    options = options | {"robust": lambda z: z.atan() - 9, "robust_scale": 0.3, "backend": "eager"}
    assert_as_scipy(mo.levenberg_marquardt(M, decay, x0=X0, **options), "arctan")


def test_a_row_is_one_block_and_each_tensor_has_its_own_loss():
    points, waves = normal(9, 2), torch.complex(normal(4, seed=1), normal(4, seed=2))

    def residuals(x):
        return [x - points, torch.complex(*x) - waves, x]

    def cost(x):
        rows, complex_rows, _ = residuals(x)
        first = 4 * torch.log1p(rows.square().sum(1) / 4).sum()
        return (first + torch.log1p(complex_rows.abs().square()).sum() + x @ x) / 2

    options = {"robust": ["cauchy", "cauchy", None], "robust_scale": [2, 1, 5], "backend": "replay"}
    result = mo.levenberg_marquardt(M, residuals, x0=X0, **options)
    expected = mo.trust_regions(M, cost, x0=X0, min_gradient_norm=1e-10, backend="eager")
    torch.testing.assert_close((result.point, result.cost), (expected.point, expected.cost))


def test_a_new_scale_is_seen_and_compiles_nothing():
    def solved(scale):
        return mo.levenberg_marquardt(M, decay, x0=X0, robust="huber", robust_scale=scale)

    solved(0.3), solved(0.3)
    before = mo.cache_info().compilations
    assert solved(0.7).cost.item() == pytest.approx(by_scipy("huber", 0.7).cost, rel=1e-12)
    assert mo.cache_info().compilations == before


def test_batches_checkpoints_and_derivatives():
    options = {"x0": X0, "robust": "cauchy", "robust_scale": 0.3, "backend": "replay"}
    first = mo.levenberg_marquardt(M, decay, max_iterations=2, **options)
    assert_as_scipy(mo.levenberg_marquardt(M, decay, resume=first, **options), "cauchy")
    y, nudge = Y.clone().requires_grad_(), 1e-4 * normal(40, seed=3)
    mo.levenberg_marquardt(M, decay, args=(y,), differentiable=True, **options).point[1].backward()
    both = mo.levenberg_marquardt(
        M, decay, args=(torch.stack([Y + nudge, Y - nudge]),), batch=True, **options
    )
    change = (both.point[0, 1] - both.point[1, 1]) / 2
    assert change.item() == pytest.approx((y.grad @ nudge).item(), rel=1e-3)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"robust": "hubert"}, "must be one of"),
        ({"robust": "huber", "robust_scale": 0}, "positive"),
        ({"robust": ["huber", None]}, "has 2 entries, but the cost gives 1"),
        ({"robust_scale": 0.1}, "needs a loss"),
        ({"robust": torch.sum}, "in its shape"),
    ],
)
def test_bad_options_are_named(options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        mo.levenberg_marquardt(M, decay, x0=X0, **options)
