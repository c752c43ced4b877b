"""The masks that `fixed=` gives, and the geometry that they leave."""

import numpy
import pytest
import torch

import manifold_opt as mo
from manifold_opt.helpers.trees import leaves, map_leaves
from manifold_opt.manifolds.real_view import real_view, split
from manifold_opt.manifolds.restricted import Restricted, fixed_masks

from ..support.manifold_examples import seeded

MASK = torch.tensor([True, False, True])
NESTED = mo.Product({"a": mo.Sphere(3), "b": [mo.Euclidean(3), mo.ComplexCircle(3)]})
LOW_RANK = mo.FixedRankEmbedded(4, 3, 2)


@pytest.mark.parametrize(
    ("M", "fixed", "free_dim"),
    [
        (mo.Euclidean(3), [True, False, True], 1),
        (mo.Euclidean(3, 2), MASK.numpy(), 2),
        (mo.Euclidean(2, 3), MASK[None], 2),
        (mo.ComplexEuclidean(3), MASK, 2),
        (mo.Positive(2, 3), numpy.eye(2, 3, dtype=bool), 4),
        (mo.Symmetric(2, k=3), MASK, 3),
        (mo.Oblique(4, 3), MASK, 3),
        (mo.Stiefel(4, 2, k=3), MASK, 5),
        (mo.Grassmann(4, 2, k=3), MASK, 4),
        (mo.UnitaryGroup(2, k=3), MASK, 4),
        (mo.SymmetricPositiveDefinite(2, k=3), MASK, 3),
        (mo.SpecialEuclideanGroup(3, k=3), MASK, 6),
        (mo.SpecialEuclideanGroup(3, k=3), [True, False, True], 6),
        (mo.SpecialEuclideanGroup(3, k=3), (MASK, ~MASK), 9),
        (mo.SpecialEuclideanGroup(3, k=2), (True, False), 6),
        (mo.Power(mo.Power(mo.Sphere(3), 2), 3), MASK, 4),
        (mo.Power(LOW_RANK, 3), MASK, 10),
        (mo.Power(NESTED, 3), MASK, 8),
        (mo.Product([LOW_RANK, mo.Euclidean(3)]), [True, MASK], 1),
        (NESTED, {"b": (MASK, True)}, 3),
        (NESTED, True, 0),
    ],
    ids=lambda value: repr(value) if isinstance(value, mo.Manifold) else "",
)
def test_steps_move_exactly_the_free_parts(M, fixed, free_dim):
    x, view = split(M.random_point(generator=seeded())), real_view(M)
    R = Restricted(view, fixed_masks(view, fixed))
    steps = [R.random_tangent_vector(x, generator=seeded(i)) for i in range(free_dim + 2)]
    rows = torch.stack([torch.cat([leaf.flatten() for leaf in leaves(v)]) for v in steps])
    assert torch.linalg.matrix_rank(rows, atol=1e-9) == R.free_dim == free_dim
    moved = R.retraction(x, steps[0])
    assert view.contains(moved)
    torch.testing.assert_close(moved, view.retraction(x, steps[0]))
    change = map_leaves(torch.sub, moved, x)
    assert all(map(torch.equal, leaves(change), leaves(R.free_entries(change))))


@pytest.mark.parametrize(
    ("M", "fixed", "words"),
    [
        (mo.Euclidean(3), [0, 2], "boolean mask, but holds torch.int64"),
        (mo.Euclidean(4), MASK, r"shape \(3,\), but for Euclidean\(4\)"),
        (mo.Euclidean(4), [True], r"shape \(1,\)"),
        (mo.Sphere(3), MASK, "must be True or False"),
        (mo.Symmetric(3), torch.eye(3).bool(), "must be True or False"),
        (mo.Product([mo.Euclidean(3)] * 3), MASK, "one for each factor"),
        (NESTED, {"c": True}, r"has keys \['c'\]"),
        (NESTED, {"b": [MASK[:2], False]}, r"fixed\['b'\]\[0\] has shape"),
        (mo.SpecialEuclideanGroup(3, k=2), [True, False], "could mean the copies"),
    ],
)
def test_a_mask_that_does_not_fit_is_refused(M, fixed, words):
    with pytest.raises((TypeError, ValueError), match=words):
        fixed_masks(M, fixed)
