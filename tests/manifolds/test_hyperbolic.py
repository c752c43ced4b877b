"""The hyperbolic manifolds at other curvatures than -1, and at the edge of what float32 holds."""

import copy
import math
import pickle

import pytest
import torch

import manifold_opt as mo

from ..support.manifold_examples import assert_near, seeded

each_model = pytest.mark.parametrize("kind", [mo.PoincareBall, mo.Lorentz])


def curvature(value, **options):
    return torch.tensor(value, dtype=torch.float64, **options)


def site(M, dtype=torch.float64):
    generator = seeded()
    x, y = (M.random_point(generator=generator, dtype=dtype) for _ in range(2))
    return x, y, M.random_tangent_vector(x, generator=generator)


@each_model
@pytest.mark.parametrize("value", [-0.25, -3.0])
@pytest.mark.parametrize("given_as", [float, curvature])
@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_agrees_with_geoopt(kind, value, given_as):
    geoopt = pytest.importorskip("geoopt")
    if kind is mo.PoincareBall:
        theirs = geoopt.PoincareBall(curvature(-value))
    else:
        theirs = geoopt.Lorentz(curvature(-1 / value))
    M = kind(3, curvature=given_as(value))
    x, y, u = site(M)
    assert theirs.check_point_on_manifold(x)
    assert_near(theirs.inner(x, u, u).squeeze(), M.inner_product(x, u, u), 1e-9)
    assert_near(M.dist(x, y), theirs.dist(x, y), 1e-9)
    assert_near(M.exp(x, u), theirs.expmap(x, u), 1e-9)
    assert_near(M.log(x, y), theirs.logmap(x, y), 1e-9)
    assert_near(M.transport(x, y, u), theirs.transp(x, y, u), 1e-9)
    assert_near(M.euclidean_to_riemannian_gradient(x, y), theirs.egrad2rgrad(x, y.clone()), 1e-9)


@each_model
def test_maps_are_differentiable_in_the_curvature(kind):
    x, y, u = site(kind(2, curvature=-0.7))

    def maps(value):
        M = kind(2, curvature=value)
        a, b = M.project_point(x), M.project_point(y)
        v = M.to_tangent_space(a, u)
        return M.dist(a, b), M.exp(a, v), M.log(a, b), M.squared_dist(a, a), M.exp(a, 0 * v)

    assert torch.autograd.gradcheck(maps, curvature(-0.7, requires_grad=True))


@each_model
def test_points_keep_their_dtype_and_shape_whatever_the_tensor_has(kind):
    M = kind(2, curvature=curvature([-0.5], requires_grad=True))
    x, y, u = site(M, torch.float32)
    assert not x.requires_grad and M.exp(x, u).dtype == torch.float32
    assert_near(M.dist(x, y), kind(2, curvature=-0.5).dist(x, y), 1e-6)


@each_model
@pytest.mark.parametrize("backend", ["native", "replay", "eager"])
def test_a_curvature_that_changes_in_place_is_read_again_and_compiles_nothing(kind, backend):
    value = torch.nn.Parameter(curvature(-1.0))
    M, options = kind(2, curvature=value), {"max_iterations": 5, "learning_rate": 0.1}
    options |= {"backend": backend, "strict": True}

    def cost(x):  # which leaves the curvature to the geometry
        return (x[-2:] - 0.4).square().sum()

    solve = mo.compile(mo.adam, M, cost, **options)
    compilations = mo.cache_info().compilations
    for factor in (1, 2, 0.25):
        with torch.no_grad():
            value.mul_(factor)
        fixed = kind(2, curvature=value.item())
        x0 = site(fixed)[0]
        expected = mo.adam(fixed, cost, None, x0, **options | {"backend": "eager"}).point
        for result in (solve(x0), mo.adam(M, cost, None, x0, **options)):
            assert result.backend == backend and not result.point.requires_grad
            assert_near(result.point, expected, 1e-12)
    assert mo.cache_info().compilations == compilations


def test_manifolds_of_two_curvatures_share_no_solve():
    def cost(x):
        return x[0]

    for given_as in (float, curvature):
        for value in (-4.0, -0.25):
            M = mo.Lorentz(2, curvature=given_as(value))
            result = mo.gradient_descent(M, cost, generator=seeded(), backend="replay")
            assert result.cost.item() == pytest.approx((-value) ** -0.5)


@pytest.mark.parametrize("backend", ["native", "eager"])
def test_a_cost_may_make_a_manifold_of_the_curvature_that_it_seeks(backend):
    a, b = torch.tensor([[0.3, 0.1], [-0.2, 0.4]], dtype=torch.float64)
    target = mo.PoincareBall(2, curvature=-0.1).dist(a, b)

    def cost(value):
        return 100 * (mo.PoincareBall(2, curvature=value).dist(a, b) - target) ** 2

    result = mo.lbfgs(mo.Euclidean(), cost, x0=curvature(-2.0), backend=backend, strict=True)
    assert result.backend == backend and result.point.item() == pytest.approx(-0.1, abs=1e-5)


@each_model
def test_a_tensor_that_has_passed_zero_gives_no_numbers(kind):
    M = kind(2, curvature=curvature(-1.0))
    x, y, _ = site(M)
    M.curvature.fill_(0.1)
    assert M.dist(x, y).isnan() and not M.contains(x)


@each_model
def test_a_bad_curvature_is_refused(kind):
    for value in (0, 1.0, math.nan, -math.inf, curvature(1.0, requires_grad=True)):
        with pytest.raises(ValueError, match=r"must be negative.*curvature=-c"):
            kind(2, curvature=value)
    for value in ("-1", -1j, torch.tensor(-1), -torch.ones(2)):
        with pytest.raises(TypeError, match="one entry"):
            kind(2, curvature=value)


def test_repr_and_copies_keep_the_curvature():
    assert repr(mo.Lorentz(2, k=3, curvature=-1)) == "Lorentz(2, k=3)"
    M = pickle.loads(pickle.dumps(mo.Lorentz(2, k=3, curvature=-2)))
    assert (repr(M), M.curvature) == ("Lorentz(2, k=3, curvature=-2.0)", -2)
    model = torch.nn.Module()
    model.value = torch.nn.Parameter(curvature(-2.0))
    model.ball = mo.PoincareBall(2, curvature=model.value)
    twin = copy.deepcopy(model)
    assert twin.ball.curvature is twin.value is not model.value


@each_model
@pytest.mark.parametrize("backend", ["native", "replay", "eager"])
def test_float32_adam_runs_on_just_inside_the_edge(kind, backend):
    M = kind(2)
    x0, p, _ = site(M, torch.float32)
    steps = 3000 if backend == "native" else 180
    for rate in (0.1, 1e3)[: 2 if backend == "native" else 1]:
        options = {"learning_rate": rate, "max_iterations": steps, "backend": backend}
        result = mo.adam(M, lambda x: -M.dist(x, p), None, x0, strict=True, **options)
        assert (result.backend, result.iterations) == (backend, steps)
        assert M.contains(result.point) and result.cost < -12
        # The gradient has length 1, and so has the direction, unless transport inflates it.
        assert (result.history.step_size[1:] / rate - 1).abs().max() < 0.2


def at_the_edge(M):
    """Many points in float32, as far out as steps can take them, and unit vectors there."""
    x, _, u = site(mo.Power(M, 500), torch.float32)
    far = M.retraction(x, 1e3 * u)
    # Made in float64, where the projection has digits left.
    exact = M.project_point(far.double())
    return far, M.transport(M.project_point(x.double()), exact, 500**0.5 * u.double()).float()


@each_model
@pytest.mark.parametrize("length", [0, 0.1, -0.1, -3, -30, 30, 1e6, -1e6])
def test_steps_from_the_edge_stay_inside_and_transport_keeps_lengths(kind, length):
    M = kind(3, curvature=-2.0)
    x, u = at_the_edge(M)
    y = M.retraction(x, length * u)
    assert M.contains(y).all()
    assert_near(M.norm(y, M.transport(x, y, u)) / M.norm(x, u), torch.ones(500), 0.15)


@each_model
def test_the_distance_across_the_whole_space_has_derivatives(kind):
    M = kind(3)
    x, _ = at_the_edge(M)
    gradient, product = torch.func.vjp(torch.func.grad(lambda a: M.dist(a, x.flip(0)).sum()), x)
    length = M.norm(x, M.euclidean_to_riemannian_gradient(x, gradient))
    assert_near(length, torch.ones(500), 0.15)
    assert product(x / 1e6)[0].isfinite().all()
