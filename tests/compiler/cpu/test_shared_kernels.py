"""The tests' sharing of kernels takes effect, and gives the results of a whole compilation."""

import sys

import pytest
import torch

import manifold_opt as mo
from manifold_opt.compiler.cpu import toolchain
from manifold_opt.staging.cache import forget_programs

from ...support import shared_kernels
from ...support.problems import symmetric, unit


@pytest.mark.skipif(sys.platform != "linux", reason="kernels are shared only on Linux")
def test_shared_kernels_give_the_same_bits(tmp_path, monkeypatch):
    whole, sources = shared_kernels.compile_whole, []

    def noted(command, source):
        sources.append(source)
        return whole(command, source)

    def costs(name, compile_source):
        forget_programs()
        monkeypatch.setenv("MANIFOLD_OPT_CACHE", str(tmp_path / name))
        monkeypatch.setattr(toolchain, "_compile", compile_source)
        result = mo.gradient_descent(mo.Sphere(9), lambda x: x.exp() @ A @ x.tanh(), x0=unit(9))
        assert result.backend == "native"
        return result.history.cost

    monkeypatch.delenv("CC", raising=False)
    monkeypatch.setattr(shared_kernels, "compile_whole", noted)
    A, sharing = symmetric(9), shared_kernels.SharedKernels()
    expected = costs("whole", whole)
    assert torch.equal(costs("new", sharing), expected)
    assert torch.equal(costs("shared", sharing), expected)
    # If the form of the source changes, whole programs are compiled, and the suite takes longer.
    assert len(sources) == 2 and not any("static void" in source for source in sources)
