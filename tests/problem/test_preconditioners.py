"""A sparse matrix as `preconditioner=` acts as its inverse does."""

import pytest
import scipy.sparse
import torch

import manifold_opt as mo
from manifold_opt.problem.preconditioners import SparseInverse

from ..support.problems import normal

LINE = scipy.sparse.diags([-1.0, 2.0, -1.0], [-1, 0, 1], (12, 12))
GRID = scipy.sparse.kronsum(LINE, LINE).tocsr()
DENSE = torch.tensor(GRID.toarray())


@pytest.mark.parametrize("v", [normal(144), normal(144, 2, 3), [normal(12, 8), normal(48)]])
def test_it_solves_along_the_first_axis_or_else_for_all_entries(v):
    def rows(tree):
        return torch.cat([x.flatten() for x in tree]).view(144, -1)

    torch.testing.assert_close(DENSE @ rows(SparseInverse(GRID, v)(v, v)), rows(v))


def test_it_compiles_and_saves_products():
    def solved(**options):
        x0 = torch.linalg.qr(normal(144, 3)).Q
        M = mo.Grassmann(144, 3)
        return mo.trust_regions(M, lambda x: (x * (DENSE @ x)).sum(), x0=x0, **options)

    plain, result = solved(backend="eager"), solved(preconditioner=DENSE.to_sparse(), strict=True)
    assert result.backend == "native" and result.converged
    torch.testing.assert_close(result.cost, torch.linalg.eigvalsh(DENSE)[:3].sum())
    assert result.evaluations.hessian < plain.evaluations.hessian / 2


@pytest.mark.parametrize(
    ("matrix", "message"),
    [
        (LINE, "has shape"),
        (scipy.sparse.triu(GRID), "symmetric"),
        (GRID - scipy.sparse.diags(GRID.sum(1).A1), "positive definite"),
        (GRID - scipy.sparse.eye(144), "positive definite"),
        (scipy.sparse.diags((DENSE[0] == 0).double().numpy()), "positive definite"),
        (GRID * torch.nan, "finite"),
        (DENSE, "sparse matrix"),
    ],
)
def test_a_bad_matrix_is_named(matrix, message):
    with pytest.raises((ValueError, TypeError), match=message):
        mo.lbfgs(mo.Sphere(144), torch.sum, preconditioner=matrix)
