"""Levenberg-Marquardt."""

import math

import numpy
import pytest
import torch

import manifold_opt as mo
from benchmarks.workloads import nist
from benchmarks.workloads.base import data_file

from ..support.data import or_skip
from ..support.manifold_examples import assert_near, seeded
from ..support.problems import assert_solved, normal, tensor

either_form = pytest.mark.parametrize("dense", [True, False], ids=["dense", "matrix-free"])
PLANE, T = mo.Euclidean(2), torch.linspace(0, 3, 20, dtype=torch.float64)
ANSWER, START = tensor(2, 0.7), tensor(1, 0.1)


def decay(b):
    return b[0] * torch.exp(-b[1] * T) - 2 * torch.exp(-0.7 * T)


def decay_jacobian(b):
    return torch.stack([torch.exp(-b[1] * T), -b[0] * T * torch.exp(-b[1] * T)], 1)


@pytest.mark.parametrize("name", nist.MODELS)
def test_nist_problem_at_the_defaults(name):
    problem = or_skip(nist.regression, name)
    for start in problem.starts:
        result = mo.levenberg_marquardt(mo.Euclidean(len(start)), problem.residuals, x0=start)
        assert (result.converged, result.backend) == (True, "native")
        assert problem.digits(result.point) >= 6


def test_nist_files_are_read_however_they_were_saved(tmp_path):
    original, copy = or_skip(data_file, "nist/Nelson.dat"), tmp_path / "Nelson.dat"
    lines = original.read_text().splitlines()
    copy.write_bytes("\r\n\r\n".join(line.replace("    ", "\t") for line in lines).encode())
    assert all(map(torch.equal, nist.read_dataset(copy), nist.read_dataset(original)))
    copy.write_text("\n".join([*lines[:70], "1.0 oops 3", *lines[70:]]))
    with pytest.raises(ValueError, match=r"Nelson\.dat:71 should hold 3 numbers"):
        nist.read_dataset(copy)


@either_form
def test_the_scales_of_parameters_and_residuals_change_no_step(dense):
    def solve(units, factor):
        def residuals(x, units, factor):
            return factor * (decay(x * units) + 0.01 * torch.sin(9 * T))

        args = units, tensor(factor)
        return mo.levenberg_marquardt(PLANE, residuals, None, START / units, args=args, dense=dense)

    plain = solve(tensor(1, 1), 1)
    for units, factor in [
        (tensor(2**-30, 2**25), 1),
        (tensor(1, 1), 2**-40),
        (tensor(4, 1), 2**40),
    ]:
        scaled = solve(units, factor)
        assert_solved(scaled, plain.point / units, atol=1e-12 * (1 / units).max().item())
        assert scaled.iterations == plain.iterations


@either_form
@pytest.mark.parametrize(
    ("residuals", "start", "cost"),
    [
        (lambda x: x, (1, 2), 0),  # where the relative test has nothing to be relative to
        (lambda x: torch.cat([x - 1, x + 1]), (1, 2), 2),
        (lambda x: x - 1e6, (0, 0), 0),
        (lambda x: (x.sum() - 1).expand(3), (3, 4), 0),  # of rank 1
        (lambda x: x[0] - 1, (3, 4), 0),  # with an unused parameter
        (lambda x: x**2, (1, 2), 0),  # singular at the solution
        (lambda x: x.log() + 5, (1, 1), 0),  # NaN at the undamped step
    ],
)
def test_awkward_problem_converges(residuals, start, cost, dense):
    result = mo.levenberg_marquardt(PLANE, residuals, x0=tensor(*start), dense=dense)
    assert result.converged, result.message
    assert result.cost.item() == pytest.approx(cost, abs=1e-14)


@either_form
def test_on_a_manifold_with_residuals_that_stay(dense):
    A, B = normal(9, 4), normal(9, 4, seed=1)
    B = A @ mo.Stiefel(4, 4).random_point(generator=seeded()) + 0.1 * B
    u, _, vt = torch.linalg.svd(A.T @ B)
    x0 = mo.Stiefel(4, 4).project_point(u @ vt + 0.3 * normal(4, 4, seed=2))
    result = mo.levenberg_marquardt(mo.Stiefel(4, 4), lambda Q: A @ Q - B, x0=x0, dense=dense)
    assert_solved(result, u @ vt, atol=1e-8)


@pytest.mark.parametrize(("dtype", "offset"), [(torch.float64, 1e10), (torch.float32, 1e4)])
def test_a_large_offset_does_not_make_every_step_look_short(dtype, offset):
    def residuals(b):
        return (b[2] + b[0] * torch.exp(-b[1] * T.to(b))) - (offset + 2 * torch.exp(-0.7 * T.to(b)))

    result = mo.levenberg_marquardt(mo.Euclidean(3), residuals, x0=tensor(1, 2, offset).to(dtype))
    assert result.converged
    assert_near(result.point[:2].double(), ANSWER, 8 * offset * torch.finfo(dtype).eps)


def freudenstein_roth(x):
    return [x[0] - 13 + ((5 - x[1]) * x[1] - 2) * x[1], x[0] - 29 + ((x[1] + 1) * x[1] - 14) * x[1]]


def powell_singular(x):
    a, b, c, d = x
    return [a + 10 * b, 5**0.5 * (c - d), (b - 2 * c) ** 2, 10**0.5 * (a - d) ** 2]


@pytest.mark.parametrize(
    ("residuals", "start", "cost"),
    [(freudenstein_roth, (0.5, -2), 48.98425368 / 2), (powell_singular, (3, -1, 0, 1), 0)],
)
def test_a_jacobian_that_is_singular_at_the_solution(residuals, start, cost):
    result = mo.levenberg_marquardt(mo.Euclidean(len(start)), residuals, x0=tensor(*start))
    assert result.converged, result.message
    assert result.cost.item() == pytest.approx(cost, rel=1e-9, abs=1e-25)


def test_residuals_so_large_that_the_undamped_step_overshoots():
    P, M = normal(30, 3), mo.Stiefel(3, 3)
    Q = 3 * P + 0.1 * normal(30, 3, seed=1)
    result = mo.levenberg_marquardt(M, lambda R: P @ R - Q, x0=torch.eye(3).double())
    assert_solved(result, M.project_point(P.T @ Q), atol=1e-8)


def test_from_an_axis_of_the_sphere():
    target = tensor(0.6, 0, 0.8)
    result = mo.levenberg_marquardt(mo.Sphere(3), lambda x: x - target, x0=tensor(1, 0, 0))
    assert_solved(result, target, atol=1e-9)


def test_many_badly_scaled_parameters_need_no_matrix():
    n = 20_000
    units = torch.logspace(-4, 4, n, dtype=torch.float64)

    def residuals(x):
        y = x * units
        return [y**3 + y - 2, 0.5 * y.diff()]

    solve = mo.compile(mo.levenberg_marquardt, mo.Euclidean(n), residuals, None, 3 / units)
    result = solve()
    assert (result.converged, result.backend) == (True, "native")
    assert_near(result.point * units, torch.ones_like(units), 1e-8)
    assert solve.explain().memory < 200 * 8 * n


def test_complex_residuals_count_with_both_parts():
    result = mo.levenberg_marquardt(PLANE, lambda x: (x[0] + 1j * x[1]) ** 2 - 2j, x0=START)
    assert_solved(result, tensor(1, 1), atol=1e-9)


def test_float32():
    result = mo.levenberg_marquardt(PLANE, decay, x0=START.float())
    assert_solved(result, ANSWER.float(), atol=1e-5)


@either_form
def test_a_given_jacobian_takes_the_same_path(dense):
    expected = mo.levenberg_marquardt(PLANE, decay, x0=START, dense=dense)
    result = mo.levenberg_marquardt(PLANE, decay, x0=START, jacobian=decay_jacobian, dense=dense)
    assert_solved(result, ANSWER, atol=1e-9)
    assert_near(result.history.cost[:4], expected.history.cost[:4], 1e-12)


def test_the_jacobian_of_a_product_has_its_structure():
    M = mo.Product({"size": mo.Euclidean(), "rate": mo.Euclidean(1)})

    def joined(x):
        return torch.cat([x["size"][None], x["rate"]])

    def jacobian(x):
        J = decay_jacobian(joined(x))
        return {"rate": J[:, 1:], "size": J[:, 0]}

    x0 = {"size": START[0], "rate": START[1:]}
    result = mo.levenberg_marquardt(M, lambda x: decay(joined(x)), x0=x0, jacobian=jacobian)
    assert_solved(result, {"size": ANSWER[0], "rate": ANSWER[1:]})


def test_numpy_functions():
    def residuals(b):
        assert isinstance(b, numpy.ndarray)
        return decay(b := torch.from_numpy(b)).numpy()

    with pytest.warns(mo.SlowPathWarning, match="NumPy"):
        result = mo.levenberg_marquardt(
            PLANE, residuals, x0=START.numpy(), jacobian=lambda b: decay_jacobian(torch.tensor(b))
        )
    assert result.converged
    assert result.point == pytest.approx(ANSWER.numpy())


def test_residuals_outside_autograd_are_differenced():
    def residuals(b):
        return b[0] * torch.exp(-math.fabs(b[1]) * T) - 2 * torch.exp(-0.7 * T)

    with pytest.warns(mo.SlowPathWarning, match="differences"):
        assert_solved(mo.levenberg_marquardt(PLANE, residuals, x0=START), ANSWER)


def test_residuals_without_a_second_derivative():
    anchors, answer = normal(5, 2), tensor(0.3, 0.2)
    ranges = (anchors - answer).norm(dim=1)

    class Once(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: 1 * x)
        backward = staticmethod(torch.autograd.function.once_differentiable(lambda ctx, g: g))

    with pytest.warns(mo.SlowPathWarning, match="differences"):
        result = mo.levenberg_marquardt(
            PLANE, lambda x: (anchors - Once.apply(x)).norm(dim=1) - ranges, x0=START
        )
    assert_solved(result, answer)


def test_a_wrong_jacobian_is_named():
    with pytest.warns(RuntimeWarning, match="jacobian disagrees"):
        mo.levenberg_marquardt(PLANE, decay, x0=START, jacobian=lambda b: -decay_jacobian(b))
    with pytest.raises(ValueError, match="a row for each of the 20 residuals"):
        mo.levenberg_marquardt(PLANE, decay, x0=START, jacobian=lambda b: decay_jacobian(b).T)
    with pytest.raises(TypeError, match="jacobian="):
        mo.levenberg_marquardt(PLANE, decay, decay_jacobian, START)


def test_a_gradient_tolerance_replaces_the_relative_test():
    solve = mo.compile(mo.levenberg_marquardt, PLANE, decay, None, START, step_tolerance=0.1)
    assert solve().gradient_norm > 1e-10 > solve(min_gradient_norm=1e-10).gradient_norm


class Coarse(mo.Euclidean):
    """Its retraction loses digits, as one through a matrix function does, but alike on any CPU."""

    def retraction(self, point, tangent_vector):
        moved, eps = point + tangent_vector, torch.finfo(point.dtype).eps
        return moved * (1 + 8 * eps * torch.sin(moved / eps))


@either_form
@pytest.mark.parametrize("dtype", [torch.float64, torch.float32], ids=str)
@pytest.mark.parametrize("misfit", [0, 50])
def test_steps_that_hop_about_the_solution_have_converged(misfit, dtype, dense):
    eps = torch.finfo(dtype).eps
    for seed in range(5):
        answer = normal(8, seed=seed).to(dtype)
        result = mo.levenberg_marquardt(
            Coarse(8),
            lambda x, answer: [torch.sinh(x - answer), x - answer + misfit * eps],
            x0=answer + 0.5,
            args=(answer,),
            dense=dense,
            backend="eager",
        )
        assert result.converged, result.message
        assert result.iterations < 30
        assert_near(result.point, answer, 100 * eps)


@either_form
@pytest.mark.parametrize("dtype", [torch.float64, torch.float32], ids=str)
def test_futile_steps_far_from_a_solution_have_not_converged(dtype, dense):
    options = {"x0": START.to(dtype), "dense": dense, "backend": "replay", "check": False}
    wrong = mo.levenberg_marquardt(PLANE, decay, jacobian=lambda b: -decay_jacobian(b), **options)
    kinked = mo.levenberg_marquardt(PLANE, lambda x: x.where(x > 0.3, 0.6 - x), **options)
    assert not wrong.converged
    assert not kinked.converged
