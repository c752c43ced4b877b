"""A solve's whole state as named tensors, which mean the same on every back end and device."""

from typing import Any, NamedTuple
from urllib.parse import quote

from torch import Tensor

from ..helpers.trees import Tree, unflatten


class Saved(NamedTuple):
    description: dict[str, str]  # of the problem, to tell it from others
    tensors: dict[str, Tensor]
    source: str = "The result"  # as the subject of a sentence

    def another_problem(self, difference: str) -> ValueError:
        return ValueError(
            f"{self.source} is from another problem: {difference}. Resume with the solver, the "
            "options and the data that made it, or leave out resume= to start afresh."
        )

    def require_described_by(self, description: dict[str, str]) -> None:
        for name, now in description.items():
            if (then := self.description.get(name, now)) != now:
                raise self.another_problem(f"its {name} is {then}, and not {now}")

    def entries(self, root: str) -> dict[str, Tensor]:
        """The dict named `root`, whichever keys it had."""
        prefix = f"{root}."
        return {n.removeprefix(prefix): x for n, x in self.tensors.items() if n.startswith(prefix)}

    def read(self, root: str, like: Tree) -> Tree:
        """The tree named `root`, in the containers of `like`."""
        names = named(root, like)
        if missing := [name for name in names if name not in self.tensors]:
            raise self.another_problem(f"it has no {missing[0]}")
        return unflatten(like, [self.tensors[name] for name in names])

    def read_as(self, root: str, like: Tree) -> Tree:
        """Copies, with the shapes, dtypes and devices of the leaves of `like` too."""
        found, copies = named(root, self.read(root, like)), []
        for name, wanted in named(root, like).items():
            if (leaf := found[name]).shape != wanted.shape or leaf.dtype != wanted.dtype:
                then, now = (f"{x.dtype} of shape {tuple(x.shape)}" for x in (leaf, wanted))
                raise self.another_problem(f"its {name} is {then}, and not {now}")
            copies.append(leaf.to(wanted.device, copy=True))
        return unflatten(like, copies)


def named(root: str, tree: Tree) -> dict[str, Any]:
    """The leaves, by the fields, keys and positions that lead to them."""
    if isinstance(tree, (list, tuple)):
        tree = dict(zip(getattr(tree, "_fields", range(len(tree))), tree, strict=True))
    if not isinstance(tree, dict):
        return {root: tree}
    # Keys may hold dots, as the names of a module's parameters do.
    paths = {f"{root}.{quote(str(key), safe='').replace('.', '%2E')}": tree[key] for key in tree}
    return {name: leaf for path in paths for name, leaf in named(path, paths[path]).items()}
