"""GTSAM gets the cost that we minimise, and a row of its benchmark runs."""

import time

import pytest
import torch

pytest.importorskip("gtsam")

from benchmarks.least_squares import measure, problems, with_gtsam
from examples import bundle_adjustment, pose_graph

from .support.problems import normal


def poses(dimension):
    file = pose_graph.as_file(pose_graph.noisy_graph(7, dimension))
    roots = normal(*file.information.shape)
    return problems.poses_of(file._replace(information=file.information + roots @ roots.mT))


@pytest.mark.parametrize(
    ("make", "loss"),
    [
        (lambda: poses(2), lambda z: z),
        (lambda: problems.with_outliers(poses(3), 3), lambda z: 4 * (z / 4).log1p()),
        (
            lambda: problems.bundle(bundle_adjustment.noisy_scene(4, 5)[0]),
            lambda z: torch.where(z < 1.345**2, z, 2 * 1.345 * z.sqrt() - 1.345**2),
        ),
    ],
    ids=["plane", "outliers", "bundle"],
)
def test_both_sides_have_one_cost(make, loss):
    problem = make()
    graph, start = with_gtsam.graph_of(problem)
    rows = problem.new_rows()
    assert not rows[1].equal(problem.rows[1]) and not rows[1].equal(problem.new_rows()[1])
    squares = problem.residuals(problem.start, *rows).square().sum(1)
    assert graph.error(start) == pytest.approx(loss(squares).sum().item() / 2, rel=1e-10)


def test_a_row_reaches_gtsams_cost():
    problem = poses(2)
    problem.options["backend"] = "replay"  # which spares the C compiler
    row = measure.solving(problem, measure.Timer(time.process_time, 1))
    assert row["status"] == "CONVERGED" and abs(row["cost ÷ GTSAM's − 1"]) < 1e-5
    assert 0 < row["steps to it"] <= row["steps"] and row["speed-up to it"] > 0
