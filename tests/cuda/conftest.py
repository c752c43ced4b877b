import math

import pytest
import torch

from manifold_opt.compiler.cuda import nests, runs
from manifold_opt.staging import cache as memory_cache

from .. import emulator

pytest.register_assert_rewrite("tests.cuda.solving")


def pytest_runtest_setup():
    if not torch.cuda.is_available():
        pytest.skip("needs a GPU, or scripts/emulate")


@pytest.fixture(autouse=True)
def _fresh(monkeypatch):
    monkeypatch.setattr(runs, "SECONDS_PER_LAUNCH", math.inf)  # so that no count depends on a clock
    memory_cache.forget_programs()
    yield
    memory_cache.forget_programs()
    if emulator.card:
        emulator.card.reset()


@pytest.fixture
def card():
    """The emulated card's counts, and the faults that it can be given."""
    if not emulator.card:
        pytest.skip("needs scripts/emulate")
    emulator.card.reset()
    return emulator.card


@pytest.fixture
def spread(monkeypatch):
    """A graph treats a small problem as a large one: with many kernels, and loops as its nodes."""
    monkeypatch.setattr(nests, "SMALL", 1)


@pytest.fixture(params=["cuda_kernel", "cuda_graph"])
def backend(request, spread):
    return request.param
