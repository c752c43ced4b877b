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
    by_hand: bool = False  # Whether it can use hand-written derivatives.
    devices: tuple[str, ...] = ("cpu",)
    skips: tuple[str, ...] = ()  # Names of workloads.
    batches: tuple[bool, ...] = (False,)  # False if it takes single solves, True if batches.

    def missing(self) -> list[str]:
        return [package for package in self.packages if find_spec(package) is None]

    def accepts(self, workload: "Workload") -> bool:
        if bool(workload.batch) not in self.batches:
            return False
        if workload.name in self.skips or (workload.derivatives and not self.by_hand):
            return False
        return workload.manifold == "Euclidean" or not self.euclidean_only

    def load(self) -> Callable[["Workload", int], Solve]:
        module, function = self.entry.split(".")
        return getattr(importlib.import_module(f".{module}", __name__), function)


BASELINE = "eager"
_SPARSE = ("pose-graph", "completion")  # Their peer is pymanopt with SciPy's sparse matrices.

_OURS = Contestant(
    "ours.compiled",
    ("manifold_opt",),
    ours=True,
    by_hand=True,
    devices=("cpu", "cuda"),
    batches=(False, True),
)

CONTESTANTS = {
    "mo": _OURS._replace(first_answer=True),
    "mo-plain": _OURS._replace(entry="ours.plain"),
    "mo-kernel": _OURS._replace(entry="ours.one_kernel", devices=("cuda",)),
    "mo-graph": _OURS._replace(entry="ours.graph", devices=("cuda",)),
    BASELINE: _OURS._replace(entry="ours.eager", ours=False, batches=(False,)),
    "jax": Contestant("with_jax.whole_solve", ("jax",), first_answer=True, skips=_SPARSE),
    "jax-vmap": Contestant(
        "with_jax_vmap.whole_batch", ("jax",), devices=("cpu", "cuda"), batches=(True,)
    ),
    "pymanopt-torch": Contestant("with_pymanopt.autodiff", ("pymanopt",), skips=_SPARSE),
    "pymanopt-numpy": Contestant("with_pymanopt.by_hand", ("pymanopt",), by_hand=True),
    "scipy": Contestant("with_scipy.trust_ncg", ("scipy",), euclidean_only=True),
    "optimistix": Contestant("with_optimistix.bfgs", ("optimistix",), euclidean_only=True),
}
