"""Compiled solves of problems whose answers are known from elsewhere."""

import csv

import pytest
import torch

import manifold_opt as mo
from benchmarks import workloads
from benchmarks.workloads.base import data_file

from ..support.data import or_skip
from ..support.manifold_examples import assert_near, seeded
from ..support.problems import rosenbrock
from ..support.sampling import paired, sampled


def solve(solver, M, cost, x0, *args, **options):
    result = solver(M, cost, x0=x0, args=args, **options)
    assert result.backend == "native"
    assert result.converged, result.message
    return result


def solve_workload(workload, start, solver=mo.trust_regions, **options):
    M, options = workload.manifold_from(mo), {"min_gradient_norm": workload.tolerance, **options}
    result = solve(solver, M, workload.cost, start, *workload.args, **options)
    assert workload.fault(result.point) is None
    return result


CUTS = {"G1": 12083.19766, "G14": 3191.56680, "G43": 7032.22184}


@pytest.mark.parametrize(
    ("graph", "layout"), paired(CUTS, [torch.sparse_coo, torch.sparse_csr]), ids=str
)
def test_maxcut_reaches_the_certified_bound(graph, layout):
    workload = or_skip(workloads.maxcut, graph)
    laplacian = workload.args[0].to_sparse(layout=layout)
    M, start = workload.manifold_from(mo), workload.starts[0]
    result = solve(mo.trust_regions, M, workload.cost, start, laplacian)
    assert -result.cost.item() == pytest.approx(CUTS[graph], rel=1e-6)
    assert workload.fault(result.point) is None


@pytest.mark.parametrize("solver", [mo.trust_regions, mo.gradient_descent])
def test_rayleigh_matches_lapack(solver):
    for seed in range(3):
        workload = workloads.rayleigh(seed=seed)
        result = solve_workload(workload, workload.starts[0], solver, max_iterations=5000)
        values, vectors = torch.linalg.eigh(workload.args[0])
        assert_near(-result.cost, values[-1], 1e-10)
        assert_near(result.point.abs(), vectors[:, -1].abs(), 1e-5)


def test_brockett_matches_lapack():
    for seed in range(3):
        workload = workloads.brockett(seed=seed)
        result = solve_workload(workload, workload.starts[0])
        _, vectors = torch.linalg.eigh(workload.args[0])
        assert_near(result.point.abs(), vectors[:, :5].flip(1).abs(), 1e-5)


def test_the_lowest_eigenspace_matches_lapack():
    M, (A,) = mo.Grassmann(100, 6), workloads.rayleigh().args
    start = M.random_point(generator=seeded())
    result = solve(mo.trust_regions, M, lambda X: (X * (A @ X)).sum(), start)
    values, vectors = torch.linalg.eigh(A)
    assert_near(result.cost, values[:6].sum(), 1e-10)
    assert M.dist(result.point, vectors[:, :6]) < 1e-5


@pytest.mark.parametrize("M", [mo.Sphere(4), mo.Grassmann(5, 3)], ids=repr)
def test_the_mean_of_opposite_pairs_is_their_centre(M):
    generator = seeded()
    centre = M.random_point(generator=generator)
    spokes = torch.stack([M.random_tangent_vector(centre, generator=generator) for _ in range(3)])
    points = M.exp(centre, 0.4 * torch.cat([spokes, -spokes]))
    # From one of the points, where all of its angles are 0.
    result = solve(
        mo.trust_regions, M, lambda x: M.squared_dist(x, points).sum(), points[0], max_iterations=6
    )
    assert M.dist(result.point, centre) < 1e-6


def test_swish_net_reaches_a_small_gradient():
    workload = workloads.swish_net(tolerance=1e-6)
    for start in workload.starts:
        solve_workload(workload, start)


@pytest.mark.parametrize("row", sampled(range(39, -1, -1), 5))
def test_lbfgs_reaches_the_best_known_energy_of_thomsons_problem(row):
    with or_skip(data_file, "thomson.csv").open() as file:
        count, best = [(int(r["N"]), float(r["energy"])) for r in csv.DictReader(file)][row]
    M, (i, j) = mo.Oblique(3, count), torch.triu_indices(count, count, 1)

    def energy(X):
        return (1 / (X[:, i] - X[:, j]).norm(dim=0)).sum()

    solve = mo.compile(mo.lbfgs, M, energy, generator=seeded(count), check=False)
    results = [solve() for _ in range(12)]
    assert {(result.backend, result.converged) for result in results} == {("native", True)}
    assert min(result.cost.item() for result in results) == pytest.approx(best, abs=1e-7)


@pytest.mark.parametrize(
    ("solver", "start", "max_iterations"),
    [
        (mo.trust_regions, [-1.2, 1], 50),
        (mo.trust_regions, [0] * 50, 300),
        (mo.adaptive_cubic, [0] * 50, 300),
        (mo.lbfgs, [0] * 50, 400),
        (mo.conjugate_gradient, [-1.2, 1], 100),
        (mo.gradient_descent, [-1.2, 1], 50_000),
    ],
)
def test_rosenbrock_ends_at_all_ones(solver, start, max_iterations):
    x0 = torch.tensor(start, dtype=torch.float64)
    result = solve(solver, mo.Euclidean(len(x0)), rosenbrock, x0, max_iterations=max_iterations)
    # The least curvature there is about 0.4, and the gradient norm at most 1e-6.
    assert_near(result.point, torch.ones_like(x0), 3e-6)
