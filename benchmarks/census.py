"""Counts what the host does during a solve. `python -m benchmarks.census DEVICE` prints counts."""

import sys
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from itertools import product
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch.profiler import ProfilerActivity, profile

import manifold_opt as mo
from manifold_opt.compiler.cuda.graphs import Graph
from manifold_opt.compiler.cuda.kernel_run import _KernelRun

from .workloads import brockett


class Counts(NamedTuple):
    steps: int
    kernel_launches: int  # Those outside graphs.
    syncs: int
    copies_to_host: int
    scalar_reads: int


@contextmanager
def graph_launches() -> Iterator[list[object]]:
    """Lists each launch of a graph or a whole-solve kernel: the profiler shows only some of them.

    Compile inside it: a solve binds `replay` when it captures.
    """
    launched: list[object] = []

    def spy(owner: type, name: str) -> AbstractContextManager[object]:
        launch = getattr(owner, name)

        def listed(launcher: object, *args: object) -> None:
            launched.append(launcher)
            launch(launcher, *args)

        return mock.patch.object(owner, name, listed)

    with spy(Graph, "__call__"), spy(_KernelRun, "_launch"), spy(torch.cuda.CUDAGraph, "replay"):
        yield launched


def count(solve: Callable[[], mo.Result], device: torch.device) -> Counts:
    activities = [ProfilerActivity.CPU, *[ProfilerActivity.CUDA] * (device.type == "cuda")]
    with profile(activities=activities, acc_events=True) as profiler:
        result = solve()
    events = Counter(event.name for event in profiler.events())

    def named(part: str) -> int:
        return sum(number for name, number in events.items() if part in name)

    return Counts(
        steps=int(result.iterations),
        kernel_launches=named("LaunchKernel"),
        syncs=named("Synchronize"),
        copies_to_host=named("Memcpy DtoH"),
        scalar_reads=named("_local_scalar_dense"),
    )


def main(device: str) -> None:
    w = brockett(size=20, columns=3).to(device)
    options: dict[str, Any] = {"x0": w.starts[0], "args": w.args}
    backends = ("auto",) if w.device.type == "cpu" else ("cuda_kernel", "cuda_graph")
    with graph_launches() as launched:
        # Build first: once attached, the profiler can crash the building of conditional nodes.
        solves = [
            mo.compile(mo.trust_regions, w.manifold_from(mo), w.cost, backend=backend, **options)
            for backend in ("eager", *backends)
        ]
        for solve, steps in product(solves, (2, 8)):
            solve(max_iterations=steps)  # A first call may set things up.
            launched.clear()
            counts = count(partial(solve, max_iterations=steps), w.device)._asdict()
            counts["launches_of_the_solve"] = len(launched)
            words = ", ".join(f"{n} {name.replace('_', ' ')}" for name, n in counts.items())
            print(f"{w.label} on {solve.explain().backend}: {words}")


if __name__ == "__main__":
    main(sys.argv[1])
