"""The training benchmark runs, and would notice a side that does not learn."""

import json
import subprocess
import sys

import pytest

from benchmarks.training import ROWS, measure
from benchmarks.training.base import build
from benchmarks.training.sides import Peer

from .support.problems import ROOT
from .support.sampling import long_tail


@long_tail
def test_the_script_measures_both_sides(tmp_path):
    output = tmp_path / "figures.json"
    flags = ["--tiny", "--rows", "pinn", "--repeats", "1", "--speed-only", "--json", str(output)]
    command = [sys.executable, "-m", "benchmarks.training", *flags]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    turns = json.loads(output.read_text())["rows"]["pinn"]["turns"]
    assert turns["ours"]["backend"] == "native" and turns["peer"]["backend"] == "LBFGS"
    assert turns["ours"]["after"] < turns["before"]


@pytest.mark.parametrize("row", ["cnn", "poincare-50k", "rnn"])
def test_geoopt_moves_the_weights_of_the_model_itself(row):
    pytest.importorskip("geoopt")
    pytest.importorskip("sklearn")
    assert row in ROWS
    training, start = build(row, tiny=True), build(row, tiny=True).model
    assert "RiemannianAdam" in Peer(training).train(2).backend
    for name in training.manifolds:
        assert not training.model.get_parameter(name).equal(start.get_parameter(name))


def test_sides_that_learn_differently_are_a_fault():
    assert measure.fault(2.0, 1.0, 0.9) is None
    for ours in (1.9, 2.1, float("nan")):
        assert measure.fault(2.0, ours, 0.9) and measure.fault(2.0, 0.9, ours)
