"""Our generated kernels under the sanitizers, and our driver calls under the older bindings.

Each test starts scripts/emulate, since these must be set up before torch is imported.
"""

import textwrap

import pytest

from ...emulator import bindings_12, why_unavailable
from ...support.emulation import assert_checks_pass, emulate, needs_emulator

pytestmark = needs_emulator

SOLVE = """
    import torch
    import manifold_opt as mo
    from manifold_opt.compiler.cuda import nests, teams
    from tests.cuda.solving import compiled
    from tests.support.problems import normal, symmetric

    nests.SMALL = 100  # so that a graph has kernels of several blocks
    {fault}
    M, rows = mo.Stiefel(40, 8), torch.arange(60) * 7 % 40
    x0 = M.random_point(generator=torch.Generator().manual_seed(0))
    for backend in {backends}:
        solve = compiled(
            backend,
            lambda X, A, rows: (X * (A @ X)).sum() + X[rows].sin().sum(),
            M=M, x0=x0, args=(symmetric(40), rows), max_iterations=1, max_inner_iterations=2,
        )
        print(solve.explain().backend)  # whose first step has run, for its check
"""
# Each is planted in the code generator.
FAULTS = {
    "thread": ("teams.TeamPrinter._touch = lambda self, touched: []", "data race"),
    "address": (
        "real = nests.strided_loop; "
        "nests.strided_loop = lambda i, first, n, *rest: real(i, first, n + (n == 320), *rest)",
        "buffer-overflow",
    ),
}


def solve_under(sanitizer, backends, fault=""):
    if reason := why_unavailable(sanitizer):
        pytest.skip(reason)
    script = textwrap.dedent(SOLVE).format(fault=fault, backends=backends)
    return emulate("--sanitize", sanitizer, "-c", script, EMULATOR_SKIP_NVRTC="1")


@pytest.mark.parametrize("sanitizer", FAULTS)
def test_sanitizer_reports_nothing(sanitizer):
    backends = ["cuda_kernel", "cuda_graph"]
    done = solve_under(sanitizer, backends)
    assert (done.returncode, done.stdout.split()) == (0, backends), done.stderr


@pytest.mark.parametrize("sanitizer", FAULTS)
def test_sanitizer_catches_a_fault_of_the_generator(sanitizer):
    fault, words = FAULTS[sanitizer]
    done = solve_under(sanitizer, ["cuda_kernel"], fault)
    assert done.returncode == 66
    assert words in done.stderr


@pytest.mark.skipif(not bindings_12(), reason="scripts/setup installs cuda-bindings 12.9")
def test_every_driver_call_with_bindings_12():
    """Between them these launch a kernel, and build graphs with each kind of node."""
    tests = "test_new_values_compile_nothing or multiplied_once_by_cublas"
    assert_checks_pass("tests/cuda/test_solves.py", "-k", tests, PYTHONPATH=str(bindings_12()))
