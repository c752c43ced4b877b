"""After minibatches, all the rows are evaluated only if they fit in 256 MB."""

import pickle

import pytest
import torch

import manifold_opt as mo

from ..support.problems import normal

ROWS = normal(100_000, 1)


def solved(cost, rows=ROWS, **options):
    """The result, and the most rows that the cost has seen at once."""
    sizes = []

    def noting(x, rows):
        sizes.append(len(rows))
        return cost(x, rows)

    options = {"args": (rows,), "batch_size": 16, "max_iterations": 2} | options
    start = ROWS.new_ones(*[2] * ("batch" in options), 1)
    return mo.stochastic_gradient(mo.Euclidean(1), noting, None, start, **options), max(sizes)


def wide(x, rows):
    return ((x - rows) * rows.new_ones(400)).square().mean()


@pytest.mark.parametrize("backend", ["native", "replay", "eager"])
def test_memory_follows_the_batch(backend):
    result, most = solved(wide, backend=backend)
    assert (most, result.backend, result.cost) == (16, backend, result.history.cost[-1])
    assert "those of the last minibatch" in result.message


def test_each_instance_of_a_batch_says_so():
    result, most = solved(wide, batch=[None], backend="replay")
    assert most == 16
    assert "last minibatch, since" in pickle.loads(pickle.dumps(result)).instance(1).message


def test_a_cost_on_all_pairs_of_rows_counts_as_the_square():
    def pairs(x, rows):
        return (x * rows - rows.T).square().mean()

    result, most = solved(pairs, ROWS[:5000], backend="eager")
    assert most < 100 and "last minibatch, since" in result.message


def test_rows_that_fit_are_all_evaluated():
    result, most = solved(lambda x, rows: (x - rows).square().mean(), backend="eager")
    assert most == len(ROWS) and "On all the data" in result.message
    torch.testing.assert_close(result.cost, (result.point - ROWS).square().mean())
