"""The manifolds that shared tests run on. A new manifold is one more entry of `EXAMPLES`."""

from dataclasses import dataclass

import torch

import manifold_opt as mo
from manifold_opt.helpers.trees import leaves, map_leaves, unflatten

DTYPES = [torch.float64, torch.float32]


@dataclass(frozen=True)
class Example:
    manifold: mo.Manifold
    second_order: bool = True  # whether its retraction is
    has_log: bool = True
    of_subspaces: bool = False  # whether a cost must not depend on the choice of basis
    compiled: bool = False  # whether the back ends are compared on it, which takes seconds

    def __str__(self):
        return repr(self.manifold).replace(" ", "")

    def features(self, point):
        """A vector that tells points apart."""
        return _projector_entries(point) if self.of_subspaces else flatten(point)

    def cost(self, dtype):
        """A seeded smooth cost that is bounded below, and whose Hessian is not constant."""
        point = self.manifold.random_point(generator=seeded(), dtype=dtype)
        size = len(self.features(point))
        target = torch.randn(size, generator=seeded(100), dtype=torch.float64).to(dtype)
        weights = torch.linspace(1, 3, size, dtype=dtype)

        def cost(x):
            z = self.features(x)
            return (weights * (z - target) ** 2 + z**4).sum() / size

        return cost


EXAMPLES = [
    Example(mo.Euclidean()),
    Example(mo.Euclidean(1)),
    Example(mo.Euclidean(3, 2), compiled=True),
    Example(mo.Sphere(1)),
    Example(mo.Sphere(2)),
    Example(mo.Sphere(7), compiled=True),
    Example(mo.Sphere(3, 2)),
    Example(mo.Oblique(3, 5), compiled=True),
    Example(mo.Oblique(2, 1)),
    Example(mo.Oblique(1, 3)),
    Example(mo.Stiefel(6, 3), second_order=False, has_log=False, compiled=True),
    Example(mo.Stiefel(4, 1), has_log=False),
    Example(mo.Stiefel(3, 3), second_order=False, has_log=False),
    Example(mo.Stiefel(1, 1), has_log=False),
    Example(mo.Stiefel(4, 2, k=3), second_order=False, has_log=False, compiled=True),
    Example(mo.Stiefel(6, 3, retraction="polar"), has_log=False),
    Example(mo.Stiefel(3, 3, k=2, retraction="polar"), has_log=False, compiled=True),
    Example(mo.Grassmann(6, 2), of_subspaces=True, compiled=True),
    Example(mo.Grassmann(4, 1), of_subspaces=True),
    Example(mo.Grassmann(5, 4), of_subspaces=True),
    Example(mo.Grassmann(3, 3), of_subspaces=True),
    Example(mo.Grassmann(5, 2, k=3), of_subspaces=True, compiled=True),
    Example(mo.Product([mo.Sphere(3)])),
    Example(mo.Product((mo.Sphere(2), mo.Euclidean(3)))),
    Example(mo.Product([mo.Grassmann(4, 2), mo.Grassmann(3, 1, k=2)]), of_subspaces=True),
    Example(
        mo.Product({"w": mo.Stiefel(4, 2), "b": mo.Euclidean(2)}), second_order=False, has_log=False
    ),
    Example(
        mo.Product(
            {"b": [mo.Sphere(3), (mo.Euclidean(),)], "a": mo.Product((mo.Oblique(2, 2),))},
        ),
        compiled=True,
    ),
]


def seeded(seed=0):
    return torch.Generator().manual_seed(seed)


def flatten(tree):
    return torch.cat([leaf.reshape(-1) for leaf in leaves(tree)])


def shaped_like(tree, vector):
    parts = vector.split([leaf.numel() for leaf in leaves(tree)])
    return map_leaves(lambda like, part: part.reshape(like.shape), tree, unflatten(tree, parts))


def assert_near(actual, expected, tolerance):
    """The same containers, shapes and dtypes, and entries within an absolute tolerance."""
    assert repr(map_leaves(type, actual)) == repr(map_leaves(type, expected))
    torch.testing.assert_close(actual, expected, rtol=0, atol=tolerance)


def _projector_entries(point):
    return flatten(map_leaves(lambda basis: basis @ basis.mT, point))
