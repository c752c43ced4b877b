"""The examples run and reach known answers, and their readers take files as people save them."""

import math
import re
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import pytest
import torch

import manifold_opt as mo
from benchmarks import workloads
from benchmarks.workloads.base import MissingData, data_file
from benchmarks.workloads.gset import read_laplacian
from benchmarks.workloads.nist import read_dataset
from benchmarks.workloads.pose_graphs import MINIMA
from examples import completion, karcher_mean, learned_weights, pose_graph, rotation_synchronisation
from examples.g2o import read_g2o

from .support.sampling import in_long_tail

ROOT = Path(__file__).parent.parent
PLANAR = """VERTEX_SE2 0 0 0 0
EDGE_SE2 0 1 1 2 0.5 4 0 0 1 0 9
EDGE_SE2 1 2 3 4 0 2 1 0 2 0 5
"""
SPATIAL = "EDGE_SE3:QUAT 7 40 1 2 3 0 0 2 2  1 0 0 0 0 0  2 0 0 0 0  2 0 0 0  4 0 0  4 0  2\n"
GSET = "3 2\n1 2 1\n2 3 -4\n"
NIST = "Data: 1 Response\n b1 = 1 2 3 0.1\n b2 = 4 5 6 0.2\nData: y x\n 1.5E0 2\n 3 4\n"
READERS: dict[str, Callable[[Path], Any]] = {
    PLANAR: read_g2o,
    SPATIAL: read_g2o,
    GSET: lambda path: read_laplacian(path).to_dense(),
    NIST: read_dataset,
}


def saved(folder: Path, text: str) -> Path:
    path = folder / "input.txt"
    path.write_bytes(text.encode())
    return path


def assert_equals(actual: torch.Tensor, expected: list[Any]) -> None:
    torch.testing.assert_close(actual, torch.tensor(expected, dtype=actual.dtype))


@pytest.mark.parametrize(
    "graph", ["smallGrid3D", "CSAIL", *map(in_long_tail, ["intel", "sphere2500"])]
)
def test_pose_graph_reaches_its_certified_minimum(graph: str) -> None:
    try:
        path = data_file(f"g2o/{graph}.g2o")
    except MissingData as error:
        pytest.skip(str(error))
    result = pose_graph.main(path)
    assert result.converged and result.backend == "native"
    assert float(result.cost) == pytest.approx(MINIMA[graph], rel=1e-6)


@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_learning_through_a_solve_finds_the_good_sensors() -> None:
    weights, errors = learned_weights.main()
    assert weights[:3].min() > 10 * weights[3:].max()
    assert errors[-1] < errors[0] / 10


def test_completion_recovers_the_whole_matrix() -> None:
    result = completion.main()
    assert result.converged and result.backend == "native"
    truth, entries = completion.hidden_matrix(2000, 10, 0.05)
    assert len(entries.values) == pytest.approx(0.05 * 2000**2, rel=0.01)
    found, hidden = (u * s @ vt for u, s, vt in (result.point, truth))
    assert (found - hidden).norm() < 1e-6 * hidden.norm()


def test_completions_error_is_that_of_the_dense_matrices() -> None:
    truth, entries = completion.hidden_matrix(30, 2, 0.5)
    start = completion.spectral_start(entries, 30, 2)
    found, hidden = (u * s @ vt for u, s, vt in (start, truth))
    expected = ((found - hidden).norm() / hidden.norm()).item()
    assert completion.relative_error(start, truth) == pytest.approx(expected)


def test_karcher_mean_is_the_one_that_iteration_finds() -> None:
    result = karcher_mean.main(count=4, size=3)
    assert result.backend == "native"
    assert workloads.karcher(count=4, size=3).fault(result.point) is None


def test_synchronisation_finds_what_the_power_method_does() -> None:
    result = rotation_synchronisation.main(count=12)
    assert result.backend == "native"
    assert workloads.rotations(count=12).fault(result.point) is None


def test_pose_graph_runs_as_a_script_without_data() -> None:
    command = [sys.executable, "-m", "examples.pose_graph"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0 and "CONVERGED" in done.stdout, done.stdout + done.stderr


@pytest.mark.parametrize("dimension", [2, 3])
def test_chordal_start_is_exact_without_noise(dimension: int) -> None:
    chordal = pytest.importorskip("examples.chordal")
    graph = pose_graph.noisy_graph(8, dimension)
    R, t = mo.SpecialEuclideanGroup(dimension, k=8).random_point()
    i, j = graph.i, graph.j
    shifts = torch.einsum("eab,ea->eb", R[i], t[j] - t[i])
    graph = graph._replace(rotations=R[i].mT @ R[j], translations=shifts)
    assert pose_graph.cost(chordal.chordal_start(graph), *graph) < 1e-20


def test_chordal_start_refuses_a_graph_in_pieces(tmp_path: Path) -> None:
    with pytest.raises(ValueError, match="2 parts"):
        pose_graph.main(saved(tmp_path, PLANAR.replace("SE2 1 2", "SE2 2 3")))


def test_g2o_gives_motions_and_weights(tmp_path: Path) -> None:
    graph, cos, sin = read_g2o(saved(tmp_path, PLANAR)), math.cos(0.5), math.sin(0.5)
    assert (graph.poses, graph.i.tolist(), graph.j.tolist()) == (3, [0, 1], [1, 2])
    assert_equals(graph.rotations[0], [[cos, -sin], [sin, cos]])
    assert_equals(graph.translations, [[1, 2], [3, 4]])
    assert_equals(graph.kappa, [9, 5])
    assert_equals(graph.tau, [1.6, 1.5])

    graph = read_g2o(saved(tmp_path, SPATIAL))  # Its ids have gaps, and its quaternion is long.
    assert (graph.poses, graph.dimension) == (2, 3)
    assert_equals(graph.rotations, [[[0, -1, 0], [1, 0, 0], [0, 0, 1]]])
    assert_equals(torch.cat([graph.kappa, graph.tau]), [1.5, 1.5])


def test_gset_gives_the_laplacian(tmp_path: Path) -> None:
    assert_equals(READERS[GSET](saved(tmp_path, GSET)), [[1, -1, 0], [-1, -3, 4], [0, 4, -4]])


def test_nist_gives_parameters_and_data(tmp_path: Path) -> None:
    parameters, data = read_dataset(saved(tmp_path, NIST))
    assert_equals(parameters, [[1, 4], [2, 5], [3, 6], [0.1, 0.2]])
    assert_equals(data, [[1.5, 3], [2, 4]])


@pytest.mark.parametrize("text", READERS, ids=["planar", "spatial", "gset", "nist"])
def test_reader_takes_a_bom_crlf_tabs_blank_lines_and_comments(tmp_path: Path, text: str) -> None:
    read, untidy = READERS[text], text.replace(" ", "\t").replace("\n", " \r\n\t\r\n# é\r\n")
    expected = read(saved(tmp_path, text))
    torch.testing.assert_close(read(saved(tmp_path, "\ufeff" + untidy)), expected)
    with pytest.raises(ValueError, match=r"input\.txt"):
        read(saved(tmp_path, "\n"))


@pytest.mark.parametrize(
    ("text", "good", "bad", "line", "words"),
    [
        (PLANAR, " 0 5", " 0", 3, "11 numbers"),
        (PLANAR, "0.5", "0,5", 2, "11 numbers"),
        (PLANAR, "0.5", "nan", 2, "11 numbers"),
        (PLANAR, "SE2 1 2", "SE2 1.5 2", 3, "integers"),
        (PLANAR, "SE2 1 2", "SE3:QUAT 1 2", 3, "begin with EDGE_SE2"),
        (PLANAR, "VERTEX_SE2", "VERTEX_XY", 1, "begin with EDGE_SE2 or"),
        (PLANAR, "0 9", "0 0", 2, "positive definite"),
        (SPATIAL, "0 0 2 2", "0 0 0 0", 1, "quaternion"),
        (GSET, "3 2", "3 3", 1, "the 2 edges"),
        (GSET, "1 2 1", "0 2 1", 2, "vertices 1 to 3"),
        (GSET, "2 3 -4", "2 4 -4", 3, "vertices 1 to 3"),
        (GSET, " -4", "", 3, "3 numbers"),
        (NIST, " 0.2", "", 3, "4 numbers"),
        (NIST, "b2 =", "b3 =", 3, "give b2"),
        (NIST, "Data: y", "Number of Observations: 3\nData: y", 4, "the 2 rows"),
        (NIST, " 3 4\n", " 3 x\n", 6, "2 numbers"),
    ],
    ids=lambda value: "file" if value in READERS else None,
)
def test_reader_names_the_bad_line(
    tmp_path: Path, text: str, good: str, bad: str, line: int, words: str
) -> None:
    path = saved(tmp_path, "\n" + text.replace(good, bad))  # A blank line counts as a line.
    with pytest.raises(ValueError, match=re.escape(f"{path}:{line + 1} ") + f".*{words}"):
        READERS[text](path)
