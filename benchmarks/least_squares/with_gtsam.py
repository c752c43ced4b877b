"""A problem comes in, and GTSAM's factor graph of the same cost goes out. Also GTSAM's data."""

import tempfile
from pathlib import Path
from typing import Any

import gtsam
import numpy as np
import torch
from torch import Tensor

from examples.bundle_adjustment import read_scene

from .problems import Problem, bundle, poses

DATA = Path(gtsam.__file__).with_name("Data")
_LOSSES = {"huber": "Huber", "cauchy": "Cauchy"}


def w10000(isotropic: bool) -> Problem:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "w10000.g2o")
        gtsam.writeG2o(*gtsam.load2D(str(DATA / "w10000.graph")), str(path))
        return poses(path, isotropic)


def kitti(calibration: str, scene: str) -> Problem:
    names = f"calibration{calibration}", f"camera_poses{scene}", f"stereo_factors{scene}"
    return bundle(read_scene(*(DATA / f"VO_{name}.txt" for name in names)))


def values_of(R: Tensor, t: Tensor) -> Any:
    values = gtsam.Values()
    for k, pose in enumerate(_poses(R, t)):
        values.insert(k, pose)
    return values


def graph_of(problem: Problem) -> tuple[Any, Any]:
    """The factors and the start. Poses have the keys from 0, and landmarks those that follow."""
    (R, t), fixed = problem.start, problem.options["fixed"]
    if problem.calibration is not None:
        (R, t), fixed = problem.start[0], fixed[0]
    graph, values, d = gtsam.NonlinearFactorGraph(), values_of(R, t), t.shape[1]
    i, j = (part.tolist() for part in problem.rows[:2])

    def robust(noise: Any) -> Any:
        if "robust" not in problem.options:
            return noise
        loss = getattr(gtsam.noiseModel.mEstimator, _LOSSES[problem.options["robust"]])
        return gtsam.noiseModel.Robust.Create(loss.Create(problem.options["robust_scale"]), noise)

    if problem.calibration is None:
        roots = problem.rows[4].roll(-1, 2) if d == 2 else problem.rows[4]  # Pose2's angle is last.
        # It picks its faster diagonal and isotropic models where they apply.
        noises = map(gtsam.noiseModel.Gaussian.Information, (roots.mT @ roots).numpy())
        for edge in zip(i, j, _poses(*problem.rows[2:4]), map(robust, noises), strict=True):
            graph.add(getattr(gtsam, f"BetweenFactorPose{d}")(*edge))
    else:
        K = gtsam.Cal3_S2Stereo(*problem.calibration.tolist())
        noise = robust(gtsam.noiseModel.Unit.Create(3))
        for k, landmark in enumerate(problem.start[1].numpy(), len(t)):
            values.insertPoint3(k, landmark)
        for camera, k, pixels in zip(i, j, problem.rows[2].tolist(), strict=True):
            seen = gtsam.StereoPoint2(*pixels)
            graph.add(gtsam.GenericStereoFactor3D(seen, noise, camera, len(t) + k, K))
    for k, pose in zip(fixed.nonzero()[:, 0].tolist(), _poses(R[fixed], t[fixed]), strict=True):
        graph.add(getattr(gtsam, f"NonlinearEqualityPose{d}")(k, pose))
    return graph, values


def solve(graph: Any, start: Any) -> tuple[float, int]:
    """The cost and the steps, at GTSAM's defaults."""
    optimizer = gtsam.LevenbergMarquardtOptimizer(graph, start)
    optimizer.optimize()
    return optimizer.error(), optimizer.iterations()


def marginals(graph: Any, values: Any, keys: list[int]) -> Tensor:
    found = gtsam.Marginals(graph, values)
    return torch.tensor(np.stack([found.marginalCovariance(key) for key in keys]))


def _poses(R: Tensor, t: Tensor) -> list[Any]:
    if t.shape[1] == 3:
        return [gtsam.Pose3(gtsam.Rot3(a), b) for a, b in zip(R.numpy(), t.numpy(), strict=True)]
    angles = torch.atan2(R[:, 1, 0], R[:, 0, 0])
    return [gtsam.Pose2(*row) for row in torch.column_stack([t, angles]).tolist()]
