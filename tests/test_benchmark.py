"""The benchmark runs, its checks catch wrong answers, and its peers solve the stated problems."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

from benchmarks import workloads
from benchmarks.contestants import CONTESTANTS
from benchmarks.memory import Family, peak_bytes
from benchmarks.workloads import Workload, gset

NAMES = ["rayleigh", "brockett", "swish-net", "maxcut"]


@pytest.fixture(scope="module")
def tiny(tmp_path_factory: pytest.TempPathFactory) -> dict[str, Workload]:
    # An even cycle is bipartite, so its best cut takes every edge: 1 + 2 + ... + 6.
    path = tmp_path_factory.mktemp("gset") / "cycle.txt"
    path.write_text("6 6 \n" + "".join(f"{i} {i % 6 + 1} {i}\n" for i in range(1, 7)))
    return {
        "rayleigh": workloads.rayleigh(size=7),
        "brockett": workloads.brockett(size=7, columns=3),
        "swish-net": workloads.swish_net(width=3, samples=12, starts=1, tolerance=1e-3),
        "maxcut": gset.maxcut_of(gset.read_laplacian(path), 21.0, "cycle"),
    }


@pytest.mark.parametrize("name", NAMES)
def test_hand_written_derivatives_match_autodiff(tiny: dict[str, Workload], name: str) -> None:
    pymanopt = pytest.importorskip("pymanopt")
    from benchmarks.contestants.numpy_derivatives import Derivatives

    w, rng = tiny[name], np.random.default_rng(0)
    M, by_hand = w.manifold_from(pymanopt.manifolds), Derivatives(w)
    problem = pymanopt.Problem(M, pymanopt.function.pytorch(M)(lambda x: w.cost(x, *w.args)))
    first = w.starts[0].numpy()
    second = M.retraction(first, M.projection(first, rng.standard_normal(first.shape)))
    for x in (first, second, first, second.copy()):  # Returning to a point tests the cache.
        v = M.projection(x, rng.standard_normal(x.shape))
        for actual, expected in [
            (by_hand.cost(x), problem.cost(x)),
            (by_hand.gradient(x), problem.riemannian_gradient(x)),
            (by_hand.hessian(x, v), problem.riemannian_hessian(x, v)),
        ]:
            np.testing.assert_allclose(actual, expected, rtol=1e-10, atol=1e-10)


@pytest.mark.parametrize(
    ("contestant", "name"),
    [
        (contestant, name)
        for contestant, entry in CONTESTANTS.items()
        for name in (["swish-net"] if entry.euclidean_only else NAMES)
        if not entry.ours  # The solver's own tests cover it, and the script's test its wrapper.
    ],
)
def test_peer_answers_rightly(tiny: dict[str, Workload], contestant: str, name: str) -> None:
    if missing := CONTESTANTS[contestant].missing():
        pytest.skip(f"needs {missing}")
    answer = CONTESTANTS[contestant].load()(tiny[name], 10_000)(0)
    assert tiny[name].fault(answer.point) is None
    assert answer.iterations > 0


def test_check_rejects_wrong_answers(tiny: dict[str, Workload]) -> None:
    w = tiny["rayleigh"]
    vectors = torch.linalg.eigh(w.args[0]).eigenvectors
    best = vectors[:, -1]
    assert w.fault(best) is None
    assert "cost" in str(w.fault(vectors[:, -2]))  # A saddle point.
    assert "gradient norm" in str(w.fault(w.starts[0]))
    assert "off the manifold" in str(w.fault(1.001 * best))
    assert "off the manifold" in str(w.fault(best * torch.nan))
    assert "float32" in str(w.fault(best.float()))


def test_speed_ups_count_only_right_answers() -> None:
    pytest.importorskip("tabulate")
    from benchmarks.repeated import Timing
    from benchmarks.report import speed_up_table, speed_ups

    times = {"mo": (1, 2, 1), "jax": (2, 16, 100), "pymanopt-numpy": (5, 5, 5)}
    rows = [
        Timing(name, name, contestant, [seconds])
        for contestant, entries in times.items()
        for name, seconds in zip(("rayleigh", "brockett", "maxcut"), entries, strict=True)
    ]
    rows[-2].fault = "wrong"
    (pair,) = speed_ups(rows)
    assert (pair["peer"], pair["speed_up"]) == ("jax", pytest.approx(4))
    assert "4.00×" in speed_up_table([pair])


@pytest.mark.skipif(not peak_bytes(), reason="needs Linux's /proc")
def test_peak_memory_includes_children() -> None:
    hog = "held = b'x' * 100_000_000; print(flush=True); input()"
    parent = f"import subprocess, sys; subprocess.run([sys.executable, '-c', {hog!r}])"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", parent], **pipes) as process:
        family = Family(process.pid)
        process.stdout.readline()
        family.sample()
        alone = peak_bytes(process.pid)
        process.communicate(b"\n")
    assert family.peak > alone + 100_000_000


def test_script_runs(tmp_path: Path) -> None:
    pytest.importorskip("tabulate")
    names = ["mo", "mo-plain", "pymanopt-numpy"]
    output = tmp_path / "figures.json"
    flags = ["--workloads", "rayleigh", "maxcut", "--size=7", "--repeats=2", "--first-repeats=1"]
    done = subprocess.run(
        [sys.executable, "-m", "benchmarks", *flags, "--contestants", *names, "--json", output],
        cwd=Path(__file__).parent.parent,
        env=os.environ | {"MANIFOLD_OPT_DATA": "", "MANIFOLD_OPT_CACHE": str(tmp_path / "cache")},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    assert "Skipped maxcut: set MANIFOLD_OPT_DATA" in done.stdout

    figures = json.loads(output.read_text())
    present = [name for name in names if not CONTESTANTS[name].missing()]
    assert [row["contestant"] for row in figures["repeated"]] == present
    for row in figures["repeated"]:
        assert row["fault"] is None and len(row["seconds"]) == 2 and row["hessian_products"] > 0
    if "mo" in present:
        (row,) = figures["first_answers"]
        assert row["cold"][0]["compilations"] > 0 and row["warm"][0]["compilations"] == 0
    assert "torch" in figures["machine"]["versions"]
