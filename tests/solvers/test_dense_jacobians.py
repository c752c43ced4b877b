"""The dense solver's Jacobian: by samples where that is exact, and else in chunks of columns."""

import pytest
import torch

import manifold_opt as mo
from manifold_opt.compiler.ir import chunks
from manifold_opt.compiler.translation import translate
from manifold_opt.solvers import dense_gauss_newton


def normal(*shape, seed=0):
    return torch.randn(shape, dtype=torch.float64, generator=torch.Generator().manual_seed(seed))


Z, Y = normal(96, 2, seed=1), normal(96, 3, seed=2)
M, X0 = mo.Euclidean(36), normal(36) / 2


def network(x, z=Z):
    first, bias, last = x.split([12, 6, 18])
    return torch.tanh(z @ first.view(2, 6) + bias) @ last.view(6, 3)


def equation(x):
    z = Z.clone().requires_grad_()
    u = network(x, z)[:, 0]
    (slope,) = torch.autograd.grad(u.sum(), z, create_graph=True)
    return [slope[:, 0] + u * slope[:, 1], network(x, Z[:5])[:, 1] - 1]


def sliced(x):
    u = network(x)[:, 0]
    return torch.cat([u[10:] - 1, u[:7:2]])


@pytest.fixture(autouse=True)
def ridge(monkeypatch):
    """A network's JᵀJ is all but singular, and without this roundoff would decide its steps."""
    damped_step = dense_gauss_newton._damped_step

    def with_ridge(gram, *others):
        return damped_step(gram + torch.eye(len(gram)) / 10, *others)

    monkeypatch.setattr(dense_gauss_newton, "_damped_step", with_ridge)


@pytest.fixture
def ways(monkeypatch):
    """Which ways have given a Jacobian."""
    taken = []

    def watch(name):
        function = getattr(translate, name)

        def watched(*args):
            taken.extend([name] if (result := function(*args)) else [])
            return result

        monkeypatch.setattr(translate, name, watched)

    watch("stack_by_samples")
    watch("map_in_chunks")
    monkeypatch.setattr(chunks, "_CHUNK", 10_000)  # so that there are several, and a short one
    return taken


def assert_steps_as_eager(M, residuals, x0, backend="replay", **options):
    options |= {"x0": x0, "dense": True, "max_iterations": 2, "check": False}
    found = mo.levenberg_marquardt(M, residuals, backend=backend, strict=True, **options)
    expected = mo.levenberg_marquardt(M, residuals, backend="eager", **options)
    assert found.backend == backend and not torch.equal(expected.point, x0)
    torch.testing.assert_close(found.point, expected.point, rtol=0, atol=1e-11)


SEPARATE = {
    "several outputs": lambda x: (network(x) - Y).T.flatten(),
    "derivatives by the input": equation,
    "slices of one pass": sliced,
    "weight decay": lambda x: [network(x)[:, 0] - 1, x / 10],
    "a row that has all samples": lambda x: [network(x)[:, 0].mean() - 1, network(x)[:, 1] - 1],
    "tokens": lambda x: network(x, Z.view(48, 2, 2))[..., 0].sum(1) - 1,
}
COUPLED = {
    "centred": lambda x: network(x) - network(x).mean(0) - Y,
    "neighbours": lambda x: network(x).flatten().diff() - 1,
    "attention": lambda x: (network(x) @ network(x).T).softmax(1) @ network(x) - Y,
}


@pytest.mark.parametrize("name", SEPARATE)
def test_rows_of_separate_samples_come_from_backward_passes(name, ways):
    assert_steps_as_eager(M, SEPARATE[name], X0)
    assert ways == ["stack_by_samples"]


@pytest.mark.parametrize("name", COUPLED)
def test_coupled_samples_give_the_exact_jacobian(name, ways):
    assert_steps_as_eager(M, COUPLED[name], X0)
    assert ways == ["map_in_chunks"] * (name != "attention")  # whose rows are too large


def test_samples_in_c_with_a_robust_loss(ways):
    assert_steps_as_eager(M, lambda x: network(x) - Y, X0, "native", robust="cauchy")
    assert ways == ["stack_by_samples"]


@pytest.mark.parametrize("manifold", [mo.Stiefel(12, 3), mo.Positive(12, 3)], ids=str)
def test_samples_on_a_manifold(manifold, ways):
    x0 = manifold.random_point(generator=torch.Generator().manual_seed(0))
    assert_steps_as_eager(manifold, lambda x: network(x.flatten())[:, 0] - Y[:, 0], x0)
    assert ways == ["stack_by_samples"]


def test_a_batch_of_fits(ways):
    x0, args = torch.stack([X0, -X0 / 2]), (torch.stack([Y[:, 0], Y[:, 1]]),)
    assert_steps_as_eager(M, lambda x, y: network(x)[:, 0] - y, x0, args=args, batch=True)
    assert ways == ["stack_by_samples"]
