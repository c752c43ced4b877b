"""Bundle adjustment: find a stereo camera's poses, and the landmarks that it saw, from the pixels.

`python -m examples.bundle_adjustment [CALIBRATION POSES OBSERVATIONS]`. Without files it makes up a
scene. The Data folder of the gtsam package has files from the KITTI data set, such as
VO_calibration.txt, VO_camera_poses_large.txt and VO_stereo_factors_large.txt.
"""

import argparse
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

import manifold_opt as mo

from .text_files import read_lines

G = mo.SpecialEuclideanGroup(3)
HUBER = {"robust": "huber", "robust_scale": 1.345}  # pixels

Point = tuple[tuple[Tensor, Tensor], Tensor]  # the poses of the cameras, and the landmarks


class Scene(NamedTuple):
    start: Point
    calibration: Tensor  # fx, fy, a skew that rectified images do not use, cx, cy and the baseline
    camera: Tensor  # for each observation
    landmark: Tensor
    pixels: Tensor  # the column in the left image, that in the right one, and the row

    @property
    def manifold(self) -> mo.Manifold:
        (_, t), landmarks = self.start
        return mo.Product((mo.SpecialEuclideanGroup(3, k=len(t)), mo.Euclidean(*landmarks.shape)))

    @property
    def fixed(self) -> tuple[Tensor, bool]:
        """The first camera, and no landmark."""
        return torch.arange(len(self.start[0][1])) == 0, False


def residuals(
    x: Point, calibration: Tensor, camera: Tensor, landmark: Tensor, pixels: Tensor
) -> Tensor:
    (R, t), landmarks = x
    fx, fy, _, cx, cy, baseline = calibration
    X, Y, Z = G.act(G.inverse((R[camera], t[camera])), landmarks[landmark]).unbind(1)
    return torch.stack([fx * X / Z + cx, fx * (X - baseline) / Z + cx, fy * Y / Z + cy], 1) - pixels


def noisy_scene(cameras: int = 10, landmarks: int = 200, seed: int = 0) -> tuple[Scene, Point]:
    """A camera that moves sideways, and sees each landmark three times. Also gives the truth."""
    generator = torch.Generator().manual_seed(seed)

    def noise(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator, dtype=torch.float64)

    R, t = G.group_exp(0.05 * noise(cameras, 6))
    t[:, 0] += torch.arange(cameras)
    landmark = torch.arange(landmarks).repeat_interleave(3)
    camera = landmark % (cameras - 2) + torch.arange(3).repeat(landmarks)
    truth = (R, t), t[camera[1::3]] + t.new_tensor([0, 0, 8]) + noise(landmarks, 3)
    calibration = t.new_tensor([700, 700, 0, 600, 200, 0.5])
    pixels = residuals(truth, calibration, camera, landmark, 0.5 * noise(len(camera), 3))

    drift = 0.02 * noise(cameras, 6) * (torch.arange(cameras) > 0)[:, None]
    start = G.compose((R, t), G.group_exp(drift)), truth[1] + 0.3 * noise(landmarks, 3)
    return Scene(start, calibration, camera, landmark, pixels), truth


def read_scene(calibration: Path, poses: Path, observations: Path) -> Scene:
    """A pose is an id and a 4×4 matrix.

    An observation is the ids of a pose and of a landmark, three pixel coordinates, and the landmark
    in that camera's frame. Each landmark starts where it was first seen.
    """

    def table(path: Path, width: int) -> Tensor:
        if not (rows := [line.numbers(width) for line in read_lines(path)]):
            raise ValueError(f"{path} is empty.")
        return torch.tensor(rows, dtype=torch.float64)

    posed, seen = table(poses, 17), table(observations, 8)
    number_of = {name: k for k, name in enumerate(posed[:, 0].tolist())}
    if unknown := set(seen[:, 0].tolist()) - number_of.keys():
        raise ValueError(f"{observations} names the pose {min(unknown):.0f}, which {poses} lacks.")
    camera = torch.tensor([number_of[name] for name in seen[:, 0].tolist()])
    _, landmark, counts = seen[:, 1].unique(return_inverse=True, return_counts=True)
    first = landmark.argsort(stable=True)[counts.cumsum(0) - counts]

    R, t = G.from_matrix(posed[:, 1:].view(-1, 4, 4))
    R = mo.SpecialOrthogonalGroup(3).project_point(R)  # The files give six digits.
    start = (R, t.contiguous()), G.act((R[camera[first]], t[camera[first]]), seen[first, 5:])
    return Scene(start, table(calibration, 6)[0], camera, landmark, seen[:, 2:5].contiguous())


def main(scene: Scene) -> mo.Result:
    result = mo.levenberg_marquardt(
        scene.manifold, residuals, x0=scene.start, args=scene[1:], fixed=scene.fixed, **HUBER
    )
    print(result)
    before, after = (residuals(x, *scene[1:]).norm(dim=1) for x in (scene.start, result.point))
    print(f"The median error fell from {before.median():.3g} to {after.median():.3g} pixels.")
    return result


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", type=Path, nargs="*", help="calibration, poses and observations")
    files = parser.parse_args().files
    if len(files) not in (0, 3):
        parser.error("give three files, or none")
    main(read_scene(*files) if files else noisy_scene()[0])
