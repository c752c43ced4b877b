"""The test of symmetry, and the product that reads half of a matrix, on vectors of any width."""

import itertools

import pytest
import torch

import manifold_opt as mo
from manifold_opt.compiler import CompiledFunction, this_cpu
from manifold_opt.compiler.cpu import executable
from manifold_opt.staging.cache import forget_programs

from ...support.programs import FLOATS, Draw
from ...support.sampling import in_long_tail


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_one_entry_anywhere_spoils_symmetry(dtype):
    def test(A):
        return (A == A.T).all(), (A[1:, 1:] == A[1:, 1:].T).all(), (A == A.T).sum(0)

    G = Draw(dtype).whole(19, 19)
    compiled = CompiledFunction(test, [G], backend="native")
    assert "differs" in compiled.executable([G]).summary().source
    for i, j in itertools.product(range(19), repeat=2):
        for change in (1, torch.nan):
            A = G + G.T
            A[i, j] += change
            assert all(map(torch.equal, compiled(A), test(A)))


@pytest.mark.parametrize(
    ("vector_bytes", "registers", "n", "dtype"),
    [
        (64, 32, 43, torch.float32),
        *(
            in_long_tail(*unit, n, dtype)
            for unit in [(16, 16), (32, 16), (64, 32)]
            for n, dtype in [(32, torch.float32), (33, torch.float64), (46, torch.float64)]
        ),
    ],
)
def test_products_on_other_vectors(monkeypatch, vector_bytes, registers, n, dtype):
    target = this_cpu()._replace(vector_bytes=vector_bytes, registers=registers)
    monkeypatch.setattr(executable, "this_cpu", lambda: target)
    G, x = Draw(dtype).whole(n, n), Draw(dtype).whole(n)
    A, options = (G + G.T).T, {"max_iterations": 0, "check": False}
    forget_programs()
    solve = mo.compile(mo.gradient_descent, mo.Euclidean(n), lambda x: x @ A @ x, x0=x, **options)
    forget_programs()
    result = solve()
    assert result.backend == "native" and "half" in solve.explain().source
    assert torch.equal(result._saved().tensors["progress.state.iterate.gradient"], 2 * A @ x)
