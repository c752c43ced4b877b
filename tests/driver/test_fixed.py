"""`fixed=`, with each solver and each feature of the driver."""

import pickle

import pytest
import torch

import manifold_opt as mo
from manifold_opt.compiler import counters

from ..support.manifold_examples import seeded
from ..support.solver_examples import ALL, STOCHASTIC, cost_for, name_of, options_for

E = mo.Euclidean(4)
MASK = torch.tensor([True, False, False, True])
A = torch.eye(4).double() + torch.randn(4, 4, generator=seeded(), dtype=torch.float64) / 4
B, X0 = torch.tensor([[1, -2, 0.5, 3], [0.3, 0.1, 0.2, -0.7]], dtype=torch.float64)
REPLAY = {"backend": "replay", "strict": True}


def residuals(x, b):
    return A @ x - b


def cost(x, b):
    return residuals(x, b).square().sum() / 2


def answer(mask, x0=X0, b=B):
    free = torch.linalg.pinv(A[:, ~mask]) @ (b - A[:, mask] @ x0[mask])
    return x0.masked_scatter(~mask, free)


@pytest.mark.parametrize("solver", ALL, ids=name_of)
def test_every_solver_minimises_over_the_free_entries(solver):
    options = options_for(solver) | REPLAY | {"args": (B,)}
    if solver is mo.particle_swarm:
        options["population_size"] = 8
    if solver is mo.augmented_lagrangian:
        options["inequality"] = lambda x, b: x.sum() - 100
    result = solver(E, cost_for(solver, residuals), None, X0, fixed=MASK, **options)
    assert (result.converged, result.backend) == (True, "replay")
    assert torch.equal(result.point[MASK], X0[MASK])
    torch.testing.assert_close(result.point, answer(MASK), atol=1e-5, rtol=0)
    result = solver(E, cost_for(solver, residuals), None, X0, fixed=True, **options)
    assert result.converged and torch.equal(result.point, X0) and not result.diagnostics


@pytest.mark.parametrize("solver", [mo.trust_regions, mo.levenberg_marquardt], ids=name_of)
def test_curved_complex_and_open_factors(solver):
    M = mo.Product(
        [mo.SpecialEuclideanGroup(3, k=4), mo.ComplexCircle(4), mo.Simplex(3, k=4), mo.Sphere(3)]
    )
    x0 = M.random_point(generator=seeded())
    target = M.retraction(x0, M.random_tangent_vector(x0, generator=seeded()))

    def parts(x):
        return [*x[0], *x[1:]]

    def gaps(x):
        found = [a - b for a, b in zip(parts(x), parts(target), strict=True)]
        return torch.cat(
            [(torch.view_as_real(z) if z.is_complex() else z).flatten() for z in found]
        )

    result = solver(M, cost_for(solver, gaps), None, x0, fixed=[MASK] * 3 + [True], **REPLAY)
    assert result.converged and torch.equal(result.point[3], x0[3])
    for x, start, wanted in zip(*(parts(x)[:-1] for x in (result.point, x0, target)), strict=True):
        assert torch.equal(x[MASK], start[MASK])
        torch.testing.assert_close(x[~MASK], wanted[~MASK], atol=1e-5, rtol=0)


def test_a_simplex_has_as_many_vertices_as_the_free_entries_need():
    x0, mask = torch.zeros(40).double(), torch.arange(40) % 20 > 0
    options = {"fixed": mask, "backend": "eager"}
    result = mo.nelder_mead(mo.Euclidean(40), lambda x: (x - 1).square().sum(), None, x0, **options)
    assert result.converged and result.iterations < 150
    torch.testing.assert_close(result.point, (~mask).double(), atol=1e-6, rtol=0)


@pytest.mark.parametrize("solver", STOCHASTIC, ids=name_of)
def test_decay_and_clipping_see_only_the_free_entries(solver):
    options = {"weight_decay": 0.1, "max_grad_norm": 0.1, "learning_rate": 0.1} | REPLAY
    options |= {"max_iterations": 20, "args": (B,)}
    whole = solver(E, cost, None, X0, fixed=MASK, **options)

    def of_free(y, b):
        return cost(torch.cat([X0[:1], y, X0[3:]]), b)

    part = solver(mo.Euclidean(2), of_free, None, X0[1:3], **options)
    assert torch.equal(whole.point[MASK], X0[MASK])
    torch.testing.assert_close(whole.point[~MASK], part.point)


def test_minibatches_report_the_gradient_of_the_free_entries():
    def loss(x, rows, b):
        return (rows @ x - b).square().mean()

    options = {"args": (A, B), "batch_size": 2, "max_iterations": 5} | REPLAY
    result = mo.adam(E, loss, None, X0, fixed=MASK, **options)
    gradient = A.T @ residuals(result.point, B) / 2
    torch.testing.assert_close(result.gradient_norm, gradient[~MASK].norm())


def test_no_check_moves_a_fixed_entry_or_minds_its_slope():
    x0 = X0 * ~MASK

    def rooted(x, b):
        assert not x[MASK].any()
        return cost(x, b) + x[0].sqrt()

    for solver in mo.trust_regions, mo.lbfgs:
        result = solver(E, rooted, None, x0, args=(B,), fixed=MASK, backend="eager")
        assert result.converged and not result.diagnostics
        torch.testing.assert_close(result.point, answer(MASK, x0), atol=1e-5, rtol=0)


def test_new_masks_compile_nothing_and_are_obeyed():
    mask = MASK.clone()
    compiled = mo.compile(mo.lbfgs, E, cost, None, X0, args=(B,), fixed=mask)
    before = counters["compilations"]
    for entry in range(4):
        mask[entry] = ~mask[entry]
        plain = mo.lbfgs(E, cost, None, X0, args=(B,), fixed=mask)
        for result, used in (plain, mask), (compiled(), mask), (compiled(fixed=~mask), ~mask):
            assert result.backend == "native"
            torch.testing.assert_close(result.point, answer(used), atol=1e-5, rtol=0)
    assert counters["compilations"] == before
    with pytest.raises(TypeError, match="compiled without bounds="):
        compiled(bounds=(0, 1))
    assert mo.lbfgs(E, cost, None, X0, args=(B,), **REPLAY).cost < 1e-10


@pytest.mark.parametrize("backend", ["replay", "eager"])
def test_each_start_of_a_batch_keeps_its_own_entries(backend):
    starts = torch.stack([X0, B, -X0])
    best = mo.multistart(mo.lbfgs, E, cost, None, starts, args=(B,), fixed=MASK, backend=backend)
    wanted = torch.stack([answer(MASK, start) for start in starts])
    torch.testing.assert_close(best.runs.point, wanted, atol=1e-5, rtol=0)


def test_a_solve_resumes_only_with_its_own_mask(tmp_path):
    def solve(**options):
        return mo.lbfgs(E, cost, None, X0, args=(B,), **REPLAY, **options)

    early = solve(fixed=MASK, max_iterations=1, checkpoint=tmp_path / "state")
    for saved in tmp_path / "state", pickle.loads(pickle.dumps(early)):
        assert torch.equal(solve(fixed=MASK, resume=saved).point, solve(fixed=MASK).point)
        for other in {}, {"fixed": ~MASK}, {"fixed": MASK, "bounds": (-9, 9)}:
            with pytest.raises(ValueError, match="other fixed= or bounds="):
                solve(resume=saved, **other)


@pytest.mark.parametrize("solver", [mo.trust_regions, mo.levenberg_marquardt], ids=name_of)
def test_fixed_entries_have_no_derivative(solver):
    b, options = B.clone().requires_grad_(), {"fixed": MASK, "differentiable": True} | REPLAY
    result = solver(E, cost_for(solver, residuals), None, X0, args=(b,), **options)
    found, wanted = (torch.autograd.grad(x @ B, b)[0] for x in (result.point, answer(MASK, b=b)))
    torch.testing.assert_close(found, wanted)


def test_fit_refuses_by_name():
    with pytest.raises(TypeError, match="fit takes no fixed="):
        mo.fit([X0.clone().requires_grad_()], lambda: 0, fixed=MASK)
