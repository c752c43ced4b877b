"""A compiled solve can be copied and pickled, alone or in a module."""

import copy
import pickle

import pytest
import torch

import manifold_opt as mo

from ..support.manifold_examples import seeded
from ..support.problems import assert_solved, rosenbrock, tensor

WAYS = {"deepcopy": copy.deepcopy, "pickle": lambda value: pickle.loads(pickle.dumps(value))}
every_way = pytest.mark.parametrize("copied", WAYS.values(), ids=WAYS)


class Layer(torch.nn.Module):
    def __init__(self, backend):
        super().__init__()
        self.register_buffer("shift", tensor(1, 2))
        options = {"args": (tensor(0, 0),), "backend": backend}
        self.solve = mo.compile(mo.trust_regions, mo.Euclidean(2), self.cost, **options)

    def cost(self, x, b):
        return (x - b - self.shift).square().sum()

    def forward(self, b):
        return self.solve(tensor(0, 0), b)


@every_way
@pytest.mark.parametrize("backend", ["eager", "replay", "native"])
def test_a_copy_of_a_module_reads_its_own_tensors(copied, backend):
    layer = Layer(backend)
    layer(tensor(0, 0))
    other = copied(copied(layer))
    other.shift += 10
    assert other.solve.explain().backend == backend
    assert_solved(other(tensor(1, 1)), tensor(12, 13), backend)
    assert_solved(layer(tensor(1, 1)), tensor(2, 3), backend)


@every_way
def test_a_copy_draws_what_the_original_would(copied):
    options = {"generator": seeded(), "max_iterations": 2, "backend": "eager"}
    solve = mo.compile(mo.particle_swarm, mo.Euclidean(2), rosenbrock, **options)
    other = copied(solve)
    assert torch.equal(other().point, solve().point)
