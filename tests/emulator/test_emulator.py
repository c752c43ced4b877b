"""The emulated card itself. Each test starts scripts/emulate, on code in tests/emulator/checks.

After a change to the emulator, run these with MANIFOLD_OPT_EXHAUSTIVE=1. Without it, only
tests/compiler/cuda/test_generated_code.py shows that the sanitizers catch a fault.
"""

import json

import pytest

from ..support.emulation import assert_checks_pass, emulate, needs_emulator
from ..support.sampling import long_tail
from . import bindings_12, why_unavailable

CHECKS = "tests/emulator/checks"

pytestmark = needs_emulator


@long_tail
def test_kernels_and_driver_in_workers_of_pytest():
    files = [f"{CHECKS}/{name}_checks.py" for name in ("kernel", "driver")]
    assert_checks_pass("-n", "1", *files, EXPECTED_BINDINGS="13")


def test_torch():
    assert_checks_pass(f"{CHECKS}/torch_checks.py")


@pytest.mark.skipif(not bindings_12(), reason="scripts/setup installs cuda-bindings 12.9")
def test_driver_with_bindings_12():
    path = str(bindings_12())
    assert_checks_pass(f"{CHECKS}/driver_checks.py", PYTHONPATH=path, EXPECTED_BINDINGS="12.9")


def test_script_keeps_its_name_arguments_and_status(tmp_path):
    (tmp_path / "script.py").write_text("import sys; print(__name__, sys.argv); sys.exit(3)")
    done = emulate("script.py", "--sanitize", "a b", cwd=tmp_path)
    assert (done.returncode, done.stdout) == (3, "__main__ ['script.py', '--sanitize', 'a b']\n")


def test_unknown_sanitizer_is_refused():
    done = emulate("--sanitize", "memory", "-c", "pass")
    assert (done.returncode, done.stderr[:6]) == (1, "usage:")


def test_gpu_build_of_torch_is_refused(tmp_path):
    (tmp_path / "torch/lib").mkdir(parents=True)
    for name in ("__init__.py", "lib/libtorch_cuda.so"):
        (tmp_path / "torch" / name).touch()
    done = emulate("-c", "pass", PYTHONPATH=str(tmp_path))
    assert done.returncode == 77
    assert "needs a CPU build of torch" in done.stderr


def assert_reports(sanitizer, expected):
    """`expected` has the words of the report for each KERNEL:FAULT, or None for no report."""
    if reason := why_unavailable(sanitizer):
        pytest.skip(reason)
    done = emulate("--sanitize", sanitizer, "-m", "tests.emulator.checks.planted", *expected)
    assert done.returncode == 0, done.stderr
    outcomes = json.loads(done.stdout)
    for case, words in expected.items():
        status, report = outcomes[case]
        assert status == (66 if words else 0), (case, report)
        assert words in report if words else not report, (case, report)


@long_tail
def test_thread_sanitizer_catches_planted_races():
    race = "ThreadSanitizer: data race"
    expected = dict.fromkeys(["total:0", "swap_lanes:0", "write_first:0"])
    expected["total:1"] = race  # a missing barrier
    expected["total:2"] = race  # a warp's barrier in place of the block's
    expected["total:3"] = race  # no fence before the last block's atomic
    expected["total:4"] = race  # no fence after it
    expected["swap_lanes:1"] = race  # a shuffle in place of __syncwarp
    expected["write_first:1"] = race  # two blocks write to one place
    assert_reports("thread", expected)


@long_tail
def test_address_sanitizer_catches_planted_writes_out_of_bounds():
    expected = dict.fromkeys(["total:0", "fill:0"])
    expected["fill:1"] = "heap-buffer-overflow"  # a tensor
    expected["fill:2"] = "global-buffer-overflow"  # a shared array
    expected["fill:3"] = "stack-buffer-overflow"  # a local array
    assert_reports("address", expected)
