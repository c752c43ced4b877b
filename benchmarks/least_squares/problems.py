"""The problems, as `levenberg_marquardt` takes them. with_gtsam.py gives GTSAM the same data."""

import itertools
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

import manifold_opt as mo
from examples import bundle_adjustment, pose_graph
from examples.g2o import G2oFile, PoseGraph, read_file

_SHIFTS = itertools.count(1)


class Problem(NamedTuple):
    M: mo.Manifold
    residuals: Callable[..., Tensor]
    start: Any
    rows: tuple[Tensor, ...]  # the arguments, each with one entry an edge or an observation
    options: dict[str, Any]  # `fixed`, and the robust loss
    calibration: Tensor | None = None  # of a bundle adjustment

    def new_rows(self) -> tuple[Tensor, ...]:
        """In an order that no call has had, so that the solver must analyse the pattern anew."""
        shift = next(_SHIFTS)
        return tuple(part.roll(shift, 0) for part in self.rows)

    def solve(self, rows: tuple[Tensor, ...], **more: Any) -> mo.Result:
        """By a plain call."""
        options = self.options | more
        return mo.levenberg_marquardt(self.M, self.residuals, x0=self.start, args=rows, **options)

    def compiled(self) -> Callable[..., mo.Result]:
        options = {"x0": self.start, "args": self.rows, **self.options}
        return mo.compile(mo.levenberg_marquardt, self.M, self.residuals, **options)


def poses_of(file: G2oFile, from_vertices: bool = False) -> Problem:
    start, fixed = pose_graph.start_of(file, from_vertices)
    M = mo.SpecialEuclideanGroup(file.graph.dimension, k=file.graph.poses)
    return Problem(M, pose_graph.residuals, start, pose_graph.edges_of(file), {"fixed": fixed})


def poses(path: Path, isotropic: bool = False) -> Problem:
    file = read_file(path)
    return poses_of(pose_graph.as_file(file.graph) if isotropic else file)


def with_outliers(problem: Problem, count: int = 100) -> Problem:
    """False loop closures: true edges between random poses. The start is the true graph's."""
    generator, n = torch.Generator().manual_seed(0), len(problem.start[1])
    copied = torch.randint(len(problem.rows[0]), (count,), generator=generator)
    i = torch.randint(n, (count,), generator=generator)
    j = (i + torch.randint(1, n, (count,), generator=generator)) % n
    false = i, j, *(part[copied] for part in problem.rows[2:])
    rows = tuple(map(torch.cat, zip(problem.rows, false, strict=True)))
    loss = {"robust": "cauchy", "robust_scale": 2.0}
    return problem._replace(rows=rows, options=problem.options | loss)


def chain(n: int) -> Problem:
    """A random walk in space, in which each pose sees the next and the fifth from it."""
    G, generator = mo.SpecialEuclideanGroup(3), torch.Generator().manual_seed(0)
    noise = partial(torch.randn, generator=generator, dtype=torch.float64)
    R, t = G.group_exp(noise(n, 6))[0], noise(n, 3).cumsum(0)
    i = torch.cat([torch.arange(n - 1), torch.arange(n - 5)])
    j = torch.cat([torch.arange(1, n), torch.arange(5, n)])
    exact = G.compose(G.inverse((R[i], t[i])), (R[j], t[j]))
    measured = G.compose(exact, G.group_exp(0.01 * noise(len(i), 6)))
    weights = torch.ones(len(i), dtype=torch.float64)
    file = pose_graph.as_file(PoseGraph(i, j, *measured, weights, weights))
    return poses_of(file._replace(vertices=(R, t)), from_vertices=True)


def bundle(scene: bundle_adjustment.Scene) -> Problem:
    def residuals(x: bundle_adjustment.Point, *rows: Tensor) -> Tensor:
        return bundle_adjustment.residuals(x, scene.calibration, *rows)

    options = {"fixed": scene.fixed, **bundle_adjustment.HUBER}
    return Problem(scene.manifold, residuals, scene.start, scene[2:], options, scene.calibration)
