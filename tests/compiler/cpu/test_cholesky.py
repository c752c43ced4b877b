"""The sparse factorisation solves what a dense one does, for patterns of every kind."""

import numpy
import pytest
import scipy.sparse
import torch

from manifold_opt.compiler import Elimination, Factor, Graph, Lists, NotSparse, Routine, Routines


def graph_of(pattern, sizes):
    """Each row names its blocks from 1, and 0 stands for none."""
    cliques = Lists.of_rows(pattern - 1)
    return Graph(cliques.only(cliques.items >= 0), numpy.arange(len(pattern) + 1), sizes)


def call(handle, number, like, *arguments):
    like, arguments = ([torch.tensor(numpy.array(x)) for x in xs] for xs in (like, arguments))
    routine = Routine(number, tuple((x.shape, x.dtype) for x in like))
    return [result.numpy() for result in routine(handle, *arguments)]


def factorised(handle, colours, J, key):
    (count,) = call(handle, Routines.BEGIN, [0], [float(key)], 1)
    for colour in range(count):
        call(handle, Routines.STORE, [0], colour, J @ (colours[0] == colour))
    (diagonal,) = call(handle, Routines.ASSEMBLE, [J[0]], 0)
    return diagonal, call(handle, Routines.FACTORISE, [0.0, 0.0], 0, 1e-3, 0 * diagonal)[1]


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

    graph = graph_of(pattern, sizes)
    handle = (factor := Factor(graph, Elimination(graph))).handle()
    diagonal, least_pivot = factorised(handle, graph.colours, J, key=1)
    gram, b = J.T @ J, rng.normal(size=len(owners))
    assert least_pivot > 0 and call(handle, Routines.BEGIN, [0], [1.0], 1) == [0]
    numpy.testing.assert_allclose(diagonal, squares := gram.diagonal(), rtol=1e-13)
    shifted = gram + numpy.diag(numpy.where(squares, 1e-3 * squares, 1))
    inverse = numpy.linalg.inv(shifted)
    close = {"rtol": 1e-8, "atol": 1e-10}
    numpy.testing.assert_allclose(call(handle, Routines.SOLVE, [b], 0, b)[0], inverse @ b, **close)
    numpy.testing.assert_allclose(call(handle, Routines.SQUARES, [0.0], 0, b), b @ gram @ b)

    group = numpy.flatnonzero(J[len(J) // 2])
    (marginal,) = factor.marginals([group[None]])
    numpy.testing.assert_allclose(marginal[0], inverse[group][:, group], **close)
    factorised(handle, graph.colours, J, key=1)
    root = numpy.eye(len(b))
    for rows, columns, values in factor.inverse_factors():
        root = scipy.sparse.coo_array((values, (rows, columns))) @ root
    numpy.testing.assert_allclose(root @ shifted @ root.T, numpy.eye(len(b)), **close)
    assert factorised(handle, graph.colours, J * numpy.nan, key=2)[1] == 0


def test_a_factor_is_not_reused_for_a_smaller_shift():
    graph = graph_of(numpy.ones((1, 1), numpy.int64), numpy.ones(1, numpy.int64))
    handle = Factor(graph, Elimination(graph)).handle()
    factorised(handle, graph.colours, numpy.ones((1, 1)), key=1)
    call(handle, Routines.FACTORISE, [0.0, 0.0], 0, 0.0, [0.0])
    assert call(handle, Routines.SOLVE, [[0.0]], 0, [1.0])[0] == 1


def chain(count):
    ids = numpy.arange(1, count + 1)
    pairs = [numpy.stack([ids[:-gap], ids[gap:]], 1) for gap in (1, 5)]
    graph = graph_of(numpy.concatenate(pairs), numpy.full(count, 6))
    return graph.colours.max(), Elimination(graph)


def test_a_chain_takes_linear_work_and_memory():
    (few, short), (many, long) = chain(1_000), chain(10_000)
    assert few == many
    assert long.at_panel[-1] < 11 * short.at_panel[-1]
    assert long.operations < 11 * short.operations


def test_landmarks_fill_nothing():
    pattern = landmarks(numpy.random.default_rng(0), 20, 3000)
    graph = graph_of(pattern, numpy.r_[numpy.full(20, 6), numpy.full(3000, 3)])
    elimination = Elimination(graph)
    assert graph.colours.max() + 1 == 9
    entries = elimination.widths @ elimination.rows.lengths
    assert entries <= 3000 * 3 * (3 + 3 * 6) + 2 * 120**2


def test_a_factor_that_would_not_fit_is_refused():
    pattern = numpy.sort(random_rows(numpy.random.default_rng(0), 5000, 25_000, 2), 1)
    graph = graph_of(pattern[pattern[:, 0] < pattern[:, 1]], numpy.full(5000, 16))
    with pytest.raises(NotSparse, match="GB"):
        Elimination(graph)
