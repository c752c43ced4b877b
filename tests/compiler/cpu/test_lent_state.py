"""A result keeps a large state in its run's own workspace, which later steps must not change."""

import pickle

import torch

import manifold_opt as mo
from manifold_opt.compiler.cpu import executable


def test_results_resume_from_where_they_were_taken(monkeypatch):
    monkeypatch.setattr(executable, "_LARGE_STATE", 0)
    d, M = torch.linspace(1, 9, 2000, dtype=torch.float64), mo.Sphere(2000)
    x0, seen = M.project_point(d), []

    def solve(steps, **options):
        return mo.lbfgs(M, lambda x: x @ (d * x), x0=x0, max_iterations=steps, **options)

    early, _, expected = solve(2), solve(6, callback=seen.append), solve(5)
    assert early.backend == "native"
    assert not early._saved._snapshot.memory.flags.owndata
    for result in (early, pickle.loads(pickle.dumps(early)), seen[2]):
        assert torch.equal(solve(5, resume=result).point, expected.point)
