"""`hessian_spectrum` against LAPACK and closed forms, by its dense path and by Lanczos's."""

import math

import numpy
import pytest
import torch

import manifold_opt as mo
from manifold_opt.checks import spectrum
from manifold_opt.checks.hessian import HessianOperator
from manifold_opt.checks.tridiagonal import Tridiagonal
from manifold_opt.helpers.trees import leaves, map_leaves

from ..support.manifold_examples import KINDS, VARIANTS, Example, seeded
from ..support.problems import normal, quadratic_form, symmetric, tensor
from ..support.sampling import in_long_tail, long_tail, sampled

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")
N = 300
RAMP = torch.linspace(1, 2, N, dtype=torch.float64)


@pytest.fixture
def by_lanczos(monkeypatch):
    """Even a small problem, which then runs eagerly."""
    monkeypatch.setattr(spectrum, "_basis", lambda M, x: None)


@pytest.fixture
def backends(monkeypatch):
    """Those that have taken Lanczos steps."""
    names, stretch = set(), HessianOperator.stretch

    def spy(self, *args):
        names.add(self._plan.executable.name)
        return stretch(self, *args)

    monkeypatch.setattr(HessianOperator, "stretch", spy)
    return names


def weighted_squares(x, weights):
    return weights @ x**2 / 2


def assert_diagonal_spectrum(diagonal, k, tolerance):
    """At a pole of the sphere this is the Hessian, and the pole's own direction would give 0."""
    weights, pole = (
        torch.cat([diagonal.new_zeros(1), diagonal]),
        diagonal.new_zeros(len(diagonal) + 1),
    )
    pole[0], M, size = 1, mo.Sphere(len(pole)), diagonal.abs().max() or 1
    values, vectors = mo.hessian_spectrum(M, weighted_squares, None, pole, k=k, args=(weights,))
    assert values.dtype == vectors.dtype == diagonal.dtype
    assert (values - diagonal.sort().values[:k]).abs().max() <= tolerance * size
    assert ((weights - values[:, None]) / size * vectors).norm(dim=1).max() <= 20 * tolerance
    assert (vectors @ vectors.T - torch.eye(k)).abs().max() <= 10 * tolerance
    assert vectors[:, 0].abs().max() <= tolerance


def in_coordinates(M, cost, x):
    """The Hessian of the cost along curves without acceleration, by differences."""
    units, h = torch.eye(M.dim, dtype=torch.float64), 1e-4

    def bend(c):
        ends = (M._second_order_step(x, M.from_coordinates(x, t * c)) for t in (h, -h))
        return (sum(map(cost, ends)) - 2 * cost(x)) / h**2

    return torch.tensor([[(bend(u + v) - bend(u - v)) / 4 for u in units] for v in units])


def test_the_whole_spectrum_on_a_sphere_is_lapacks():
    A = symmetric(12)
    known, basis = torch.linalg.eigh(A)
    values, vectors = mo.hessian_spectrum(
        mo.Sphere(12), quadratic_form, None, basis[:, 3], args=(A,)
    )
    others = [i for i in range(12) if i != 3]
    torch.testing.assert_close(values, 2 * (known[others] - known[3]), atol=1e-12, rtol=0)
    torch.testing.assert_close((vectors @ basis[:, others]).abs(), torch.eye(11).double())


@pytest.mark.parametrize(
    "M",
    [
        mo.SymmetricPositiveDefinite(2),
        mo.Product({"z": mo.ComplexGrassmann(2, 1), "x": mo.PoincareBall(2)}),
        in_long_tail(mo.FixedRankEmbedded(3, 2, 1)),
    ],
    ids=repr,
)
def test_pairs_are_those_of_second_differences_away_from_a_critical_point(M):
    x, cost = M.random_point(generator=seeded()), Example(M).cost(torch.float64)
    values, vectors = mo.hessian_spectrum(M, cost, None, x)
    rows = M.to_coordinates(x, vectors)
    torch.testing.assert_close(rows @ rows.T, torch.eye(M.dim).double())
    found = rows @ in_coordinates(M, cost, x) @ rows.T
    torch.testing.assert_close(found, values.diag(), atol=1e-5 * values.abs().max(), rtol=0)


@pytest.mark.parametrize("M", sampled([*KINDS, *VARIANTS], 10), ids=repr)
def test_lanczos_agrees_with_lapack_on_every_manifold(M, request):
    x, cost = M.random_point(generator=seeded(3)), Example(M).cost(torch.float64)
    whole, k = mo.hessian_spectrum(M, cost, None, x).values, min(M.dim, 2)
    assert whole.shape == (M.dim,)
    if k:
        request.getfixturevalue("by_lanczos")
        values, vectors = mo.hessian_spectrum(M, cost, None, x, k=k)
        torch.testing.assert_close(values, whole[:k], atol=1e-11 * whole.abs().max(), rtol=0)
        rows = M.to_coordinates(x, vectors)
        torch.testing.assert_close(rows @ rows.T, torch.eye(k).double(), atol=1e-12, rtol=0)


SPECTRA = {
    "evenly spaced": RAMP,
    "repeated": torch.cat([tensor(-1, -1, -1, 0.5, 0.5), RAMP[5:]]),
    "repeated beyond k": torch.cat([torch.zeros(9), RAMP[9:]]),
    "all in pairs": torch.arange(N).double() // 2,
    "clustered": torch.cat([1 + 1e-9 * torch.arange(8).double(), 1 + RAMP[8:]]),
    "loosely clustered": torch.cat([1 + 3e-6 * torch.arange(8).double(), 1 + RAMP[8:]]),
    "outliers": torch.cat([tensor(-1e4, 1e4, 0, 0.1), RAMP[4:]]),
    "two values": 1 + torch.arange(N).double() % 2,
    "zero": 0 * RAMP,
    "left to lapack": 1e9**RAMP,
}


@pytest.mark.parametrize(
    ("dtype", "tolerance"), [(torch.float64, 1e-12), (torch.float32, 3e-6)], ids=["64", "32"]
)
@pytest.mark.parametrize("name", SPECTRA)
def test_hard_spectra_come_out_with_their_multiplicity(name, dtype, tolerance, backends):
    assert_diagonal_spectrum(SPECTRA[name].to(dtype), 6, tolerance)
    assert backends == {"native"}


@pytest.mark.parametrize(("dtype", "least"), [(torch.float64, -2e-11), (torch.float32, -2e-5)])
def test_a_large_eigenspace_hides_no_eigenvalue_just_below_it(dtype, least):
    diagonal = torch.cat([tensor(least), torch.arange(4000) % 2])
    assert_diagonal_spectrum(diagonal.to(dtype), 1, -least / 4)


def test_float32_converges_beside_one_huge_eigenvalue():
    diagonal = torch.cat([tensor(1e5), torch.linspace(1, 2, 4000)])
    assert_diagonal_spectrum(diagonal.float(), 1, 3e-6)


@pytest.mark.parametrize("scale", [1e-200, 1e200])
def test_the_costs_scale_does_not_matter(scale):
    assert_diagonal_spectrum(scale * RAMP, 6, 1e-12)


def test_closed_form_in_dimension_100_000(backends):
    rest = torch.linspace(1, 2, 99_997, dtype=torch.float64)
    assert_diagonal_spectrum(torch.cat([rest, tensor(0.5, -1, -1)]), 3, 1e-12)
    assert backends == {"native"}


@long_tail
def test_evenly_spaced_values_in_dimension_100_000():
    assert_diagonal_spectrum(torch.arange(1.0, 100_001).double(), 5, 1e-12)


@long_tail
def test_the_laplacian_of_a_torus_in_dimension_100_000():
    def energy(x):
        return sum((x - x.roll(1, axis)).square().sum() for axis in (0, 1)) / 2

    M = mo.Euclidean(317, 317)
    values, _ = mo.hessian_spectrum(M, energy, None, torch.zeros(317, 317).double(), k=6)
    first = 2 - 2 * math.cos(2 * math.pi / 317)
    torch.testing.assert_close(values, first * tensor(0, 1, 1, 1, 1, 2), atol=1e-12, rtol=0)


def test_a_quotient_has_no_direction_along_its_symmetry(backends):
    weights, x = torch.arange(120.0).double(), torch.eye(120, 2).double()
    values, vectors = mo.hessian_spectrum(
        mo.Grassmann(120, 2), lambda X: (weights @ X**2).sum() / 2, None, x, k=4
    )
    torch.testing.assert_close(values, tensor(1, 2, 2, 3))  # on Stiefel the first would be 0
    assert (x.T @ vectors).abs().max() < 1e-14 and backends == {"native"}


def test_a_metric_of_very_mixed_scales_hides_no_eigenvalue(by_lanczos):
    x, weights = tensor(1e-15, 1, 1e15, 1e15)[None], tensor(4, 3, -1, 2)
    values, _ = mo.hessian_spectrum(
        mo.Positive(1, 4), lambda y: weights @ (y / x).log()[0] ** 2 / 2, None, x, k=1
    )
    torch.testing.assert_close(values, tensor(-1))


def test_a_subclass_whose_methods_take_no_stacks():
    class OwnSphere(mo.EmbeddedManifold):
        def projection(self, x, v):
            return v - (x * v).sum() * x

        def project_point(self, x):
            return x / x.norm()

    known, basis = torch.linalg.eigh(A := symmetric(5))
    values, _ = mo.hessian_spectrum(
        OwnSphere((5,), 4), quadratic_form, None, basis[:, 0], args=(A,)
    )
    torch.testing.assert_close(values, 2 * (known[1:] - known[0]))


def test_products_that_are_rounded_anew_each_time(monkeypatch, by_lanczos):
    stretch, generator = HessianOperator.stretch, seeded()

    def unsteady(self, start, *args):
        noise = torch.randn(start.vector.shape, generator=generator, dtype=torch.float64)
        return stretch(self, start._replace(vector=start.vector * (1 + 1e-15 * noise)), *args)

    monkeypatch.setattr(HessianOperator, "stretch", unsteady)
    assert_diagonal_spectrum(torch.cat([tensor(-1, 0, 1e3), RAMP[:9]]), 2, 1e-12)


def test_a_numpy_cost_gives_arrays_by_differences():
    A, x = symmetric(4).numpy(), numpy.zeros(4)
    values, vectors = mo.hessian_spectrum(
        mo.Euclidean(4), lambda x: x @ A @ x / 2, lambda x: A @ x, x, k=2
    )
    assert isinstance(values, numpy.ndarray) and isinstance(vectors, numpy.ndarray)
    numpy.testing.assert_allclose(values, numpy.linalg.eigvalsh(A)[:2], atol=1e-9)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_it_leaves_the_callers_state_alone(mode):
    state, M = torch.get_rng_state(), mo.Product([mo.Euclidean(2), mo.Euclidean()])
    with mode():
        weights, x = tensor(3, 1), [tensor(0, 0), tensor(0)[0]]
        found = mo.hessian_spectrum(M, lambda x: weights @ x[0] ** 2 - x[1] ** 2, None, x)
    torch.testing.assert_close(found.values, tensor(-2, 2, 6))
    assert map_leaves(lambda leaf: leaf.shape[0], leaves(found.vectors)) == [3, 3]
    assert torch.equal(state, torch.get_rng_state())


def test_it_says_when_the_steps_run_out(monkeypatch, by_lanczos):
    least = spectrum.least_eigenpairs
    monkeypatch.setattr(spectrum, "least_eigenpairs", lambda hessian, _: least(hessian, 5))
    M, x = mo.Euclidean(30), torch.zeros(30).double()
    with pytest.warns(RuntimeWarning, match="has not converged"):
        values, vectors = mo.hessian_spectrum(M, weighted_squares, None, x, k=2, args=(RAMP[:30],))
    assert (values >= RAMP[:2]).all()
    torch.testing.assert_close(vectors @ vectors.T, torch.eye(2).double())


def test_it_says_when_the_hessian_is_not_symmetric():
    A, M = normal(4, 4), mo.Euclidean(4)
    with pytest.warns(RuntimeWarning) as caught:
        mo.hessian_spectrum(M, lambda x: x @ A @ x / 2, lambda x: A @ x, normal(4))
    assert "has not converged" in str(caught[-1].message)


@pytest.mark.parametrize(
    ("n", "x", "k", "words"),
    [
        (10**6, None, None, "pass k="),
        (3, tensor(1, 0, 0), 3, "only 2 eigenvalues"),
        (3, tensor(1, 0, 0), 0, "at least 1"),
        (3, tensor(1, 0, 0), 1.5, "whole number"),
        (3, tensor(1, 1, 0), 1, "x is not on"),
        (3, tensor(1, 0, 0), 1, "no Hessian there"),
    ],
)
@pytest.mark.filterwarnings("ignore::manifold_opt.SlowPathWarning")
def test_bad_input_is_refused(n, x, k, words):
    with pytest.raises(ValueError, match=words):
        mo.hessian_spectrum(mo.Sphere(n), lambda x: x.abs().sqrt().sum(), None, x, k=k)


def test_tridiagonal_pairs_are_lapacks():
    alphas, betas = normal(12), normal(12, seed=1).abs() + 1
    T = Tridiagonal(alphas.tolist(), betas.tolist())
    values, vectors = torch.linalg.eigh(alphas.diag() + betas[:-1].diag(-1))
    for index in (0, 5):
        pair = T.pair(index, 1e-12)
        assert pair.value == pytest.approx(values[index].item(), abs=1e-13)
        assert pair.residual == pytest.approx((betas[-1] * vectors[-1, index]).abs().item())
