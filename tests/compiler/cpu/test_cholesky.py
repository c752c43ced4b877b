"""The sparse factorisation solves what a dense one does, for patterns of every kind."""

import numpy
import pytest

from manifold_opt.compiler import NormalEquations, NotSparse


def random_rows(rng, nodes, rows, width):
    return rng.integers(1, nodes + 1, (rows, width))


def grid(rng, side):
    ids = numpy.arange(1, side * side + 1).reshape(side, side)
    pairs = (ids[1:], ids[:-1]), (ids[:, 1:], ids[:, :-1])
    return numpy.concatenate([numpy.stack([a.ravel(), b.ravel()], 1) for a, b in pairs])


def landmarks(rng, cameras, points):
    seen = numpy.repeat(numpy.arange(points), 3) + cameras + 1
    return numpy.stack([rng.integers(1, cameras + 1, len(seen)), seen], 1)


PATTERNS = {
    "one node": (random_rows, 1, 2, 1),
    "apart": (random_rows, 20, 30, 1),
    "nearly a forest": (random_rows, 60, 40, 2),
    "dense": (random_rows, 25, 200, 5),
    "grid": (grid, 12),
    "landmarks": (landmarks, 5, 80),
}


@pytest.mark.parametrize("largest", [1, 7])
@pytest.mark.parametrize("name", PATTERNS)
def test_it_agrees_with_a_dense_solve(name, largest):
    rng, (make, *arguments) = numpy.random.default_rng(0), PATTERNS[name]
    blocks = numpy.sort(make(rng, *arguments), 1)
    blocks[:, 1:][blocks[:, 1:] == blocks[:, :-1]] = 0
    pattern = numpy.repeat(numpy.sort(blocks, 1), rng.integers(1, 12, len(blocks)), 0)
    sizes = rng.integers(1, largest + 1, blocks.max() + 1)  # the last is in no row
    owners = numpy.repeat(numpy.arange(1, len(sizes) + 1), sizes)
    J = (pattern[:, :, None] == owners).any(1) * rng.normal(size=(len(pattern), len(owners)))

    equations = NormalEquations(pattern.astype(numpy.int32), sizes)
    for colour, product in enumerate(equations.products):
        product[:] = J @ (equations.colours == colour)
    assert equations.factorise(1e-3) > 0
    gram, b = J.T @ J, rng.normal(size=len(owners))
    numpy.testing.assert_allclose(equations.diagonal, squares := gram.diagonal(), rtol=1e-13)
    expected = numpy.linalg.solve(gram + numpy.diag(numpy.where(squares, 1e-3 * squares, 1)), b)
    numpy.testing.assert_allclose(equations.solve(b), expected, rtol=1e-8, atol=1e-10)
    equations.products[0] = numpy.nan
    assert equations.factorise(1e-3) == 0


def chain(count):
    ids = numpy.arange(1, count + 1, dtype=numpy.int32)
    pairs = [numpy.stack([ids[:-gap], ids[gap:]], 1) for gap in (1, 5)]
    return NormalEquations(numpy.concatenate(pairs), numpy.full(count, 6))


def test_a_chain_takes_linear_work_and_memory():
    short, long = chain(1_000), chain(10_000)
    assert len(long.products) == len(short.products)
    assert long.factor_entries < 11 * short.factor_entries
    assert long.operations < 11 * short.operations


def test_landmarks_fill_nothing():
    pattern = landmarks(numpy.random.default_rng(0), 20, 3000).astype(numpy.int32)
    equations = NormalEquations(pattern, numpy.r_[numpy.full(20, 6), numpy.full(3000, 3)])
    assert len(equations.products) == 9
    assert equations.factor_entries <= 3000 * 3 * (3 + 3 * 6) + 2 * 120**2


def test_a_factor_that_would_not_fit_is_refused():
    pattern = numpy.sort(random_rows(numpy.random.default_rng(0), 5000, 25_000, 2), 1)
    with pytest.raises(NotSparse, match="GB"):
        NormalEquations(
            pattern[pattern[:, 0] < pattern[:, 1]].astype(numpy.int32), numpy.full(5000, 16)
        )
