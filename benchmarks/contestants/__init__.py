"""The table of contestants. Each one's packages are imported only when it is asked for."""

import importlib
from collections.abc import Callable
from importlib.util import find_spec
from typing import TYPE_CHECKING, NamedTuple

from .base import Solve

if TYPE_CHECKING:
    from ..workloads import Workload


class Contestant(NamedTuple):
    entry: str  # "module.function", where function(workload, max_iterations) gives a Solve.
    packages: tuple[str, ...]
    ours: bool = False
    euclidean_only: bool = False
    first_answer: bool = False  # Whether to time it from a fresh process too.

    def missing(self) -> list[str]:
        return [package for package in self.packages if find_spec(package) is None]

    def accepts(self, workload: "Workload") -> bool:
        return workload.manifold == "Euclidean" or not self.euclidean_only

    def load(self) -> Callable[["Workload", int], Solve]:
        module, function = self.entry.split(".")
        return getattr(importlib.import_module(f".{module}", __name__), function)


CONTESTANTS = {
    "mo": Contestant("ours.compiled", ("manifold_opt",), ours=True, first_answer=True),
    "mo-plain": Contestant("ours.plain", ("manifold_opt",), ours=True),
    "jax": Contestant("with_jax.whole_solve", ("jax",), first_answer=True),
    "pymanopt-torch": Contestant("with_pymanopt.autodiff", ("pymanopt",)),
    "pymanopt-numpy": Contestant("with_pymanopt.by_hand", ("pymanopt",)),
    "scipy": Contestant("with_scipy.trust_ncg", ("scipy",), euclidean_only=True),
    "optimistix": Contestant("with_optimistix.bfgs", ("optimistix",), euclidean_only=True),
}
