"""g2o files keep their meaning when read and written, and the least-squares examples are right."""

import re

import pytest
import torch

import manifold_opt as mo
from examples import bundle_adjustment, pose_graph
from examples.g2o import read_file, read_g2o, write_file

from .support.problems import normal, tensor

PLANAR = """VERTEX_SE2 30 1 2 0.5
VERTEX_SE2 5 7 7 0
FIX 30 5
EDGE_SE2 30 10 1 2 0.5  4 1 0.5  3 0.25  9
EDGE_SE2 10 20 3 4 -3  2 1 0  2 0  5
"""
SPATIAL = """VERTEX_SE3:QUAT 7 1 2 3 0 0 -2 -2
EDGE_SE3:QUAT 7 40 1 2 3 0.1 0.2 0.3 0.4  9 1 0 0 2 0  8 0 3 0 0  7 0 0 1  40 4 0  50 0  60
"""


def saved(folder, text):
    path = folder / "graph.g2o"
    path.write_text(text)
    return path


def test_vertices_and_fixed_poses_go_by_their_ids(tmp_path):
    file = read_file(saved(tmp_path, PLANAR))
    assert file.ids.tolist() == [10, 20, 30, 5]  # No edge joins the last.
    assert (file.graph.i.tolist(), file.graph.j.tolist()) == ([2, 0], [0, 1])
    assert file.fixed.tolist() == [False, False, True, True]
    R, t = file.vertices
    assert R[:2].isnan().all() and t[:2].isnan().all() and t[2:].tolist() == [[1, 2], [7, 7]]
    torch.testing.assert_close(R[2], file.graph.rotations[0])
    assert file.information[0].tolist() == [[9, 0.5, 0.25], [0.5, 4, 1], [0.25, 1, 3]]
    torch.testing.assert_close(file.graph, read_g2o(saved(tmp_path, PLANAR)))


def test_a_small_error_in_space_costs_what_it_does_in_g2o(tmp_path):
    file, G = read_file(saved(tmp_path, SPATIAL)), mo.SpecialEuclideanGroup(3)
    shift, vector = 1e-6 * normal(2, 3)
    error = mo.UnitQuaternions().to_matrix(torch.cat([tensor(1), vector])), shift
    first = file.vertices[0][0], file.vertices[1][0]
    second = G.compose(first, G.compose((file.graph.rotations[0], tensor(1, 2, 3)), error))
    poses = tuple(map(torch.stack, zip(first, second, strict=True)))

    upper = torch.zeros(6, 6, dtype=torch.float64)
    upper[*torch.triu_indices(6, 6)] = tensor(*map(float, SPATIAL.split()[-21:]))
    e = torch.cat([shift, vector])
    ours = pose_graph.residuals(poses, *pose_graph.edges_of(file)).square().sum()
    torch.testing.assert_close(ours, e @ (upper + upper.triu(1).T) @ e, rtol=1e-5, atol=0)


@pytest.mark.parametrize("text", [PLANAR, SPATIAL, PLANAR[PLANAR.index("EDGE") :]])
def test_a_written_file_reads_as_it_was(tmp_path, text):
    file = read_file(saved(tmp_path, text))
    write_file(copy := tmp_path / "copy.g2o", file)
    torch.testing.assert_close(read_file(copy), file, rtol=0, atol=1e-14, equal_nan=True)


@pytest.mark.parametrize(
    ("good", "bad", "line", "words"),
    [
        ("7 7 0", "7 7", 2, "4 numbers"),
        ("SE2 5", "SE2 30", 1, "a later line of the same id"),
        ("SE2 5", "SE2 -5", 2, "integers"),
        ("SE2 5", "SE3:QUAT 5", 2, "begin with VERTEX_SE2"),
        ("FIX 30 5", "FIX 30 6", 3, "poses that the file has"),
        ("FIX 30 5", "FIX", 3, "1 numbers"),
        ("1 0.5  3", "1 7  3", 4, "positive definite"),
    ],
)
def test_the_bad_line_is_named(tmp_path, good, bad, line, words):
    path = saved(tmp_path, PLANAR.replace(good, bad))
    with pytest.raises(ValueError, match=re.escape(f"{path}:{line} ") + f".*{words}"):
        read_file(path)
    assert read_g2o(path).poses == 3  # The chordal cost needs none of that.


def test_a_solved_file_keeps_its_fixed_poses_and_meets_its_edges(tmp_path):
    pytest.importorskip("scipy")
    file = read_file(saved(tmp_path, PLANAR + "EDGE_SE2 30 20 2 6 -2.4  1 0 0  1 0  1\n"))
    with pytest.raises(ValueError, match="Pose 10 has no vertex"):
        pose_graph.solve(file, from_vertices=True)
    result, solved = pose_graph.solve(file, "huber")
    assert result.converged and result.backend == "native"
    assert 0 < result.cost < result.history.cost[0]
    for new, found, old in zip(solved.vertices, result.point, file.vertices, strict=True):
        torch.testing.assert_close(new, torch.cat([found[:2], old[2:]]))


def test_bundle_adjustment_finds_the_scene_in_its_files(tmp_path):
    scene, truth = bundle_adjustment.noisy_scene(4, 30)
    G, (poses, guesses) = bundle_adjustment.G, scene.start
    local = G.act(G.inverse([part[scene.camera] for part in poses]), guesses[scene.landmark])
    ids = torch.stack([9 - scene.camera, 2 * scene.landmark], 1)
    tables = {
        "calibration": scene.calibration[None],
        "poses": torch.cat([9 - torch.arange(4)[:, None], G.to_matrix(poses).flatten(1)], 1),
        "observations": torch.cat([ids, scene.pixels, local], 1),
    }
    for name, table in tables.items():
        (tmp_path / name).write_text("\n".join(" ".join(map(str, row)) for row in table.tolist()))
    read = bundle_adjustment.read_scene(*(tmp_path / name for name in tables))
    torch.testing.assert_close(read, scene)

    result = bundle_adjustment.main(read)
    assert result.converged and result.backend == "native"
    from_truth = bundle_adjustment.main(read._replace(start=truth))
    torch.testing.assert_close(result.point, from_truth.point, rtol=0, atol=1e-5)
    assert result.cost < from_truth.history.cost[0] < result.history.cost[0] / 20
