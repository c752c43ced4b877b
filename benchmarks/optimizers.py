"""`python -m benchmarks.optimizers`: the time of `step()` in `mo.optim`, geoopt and torch.

All run in float32 on one thread. They take turns, and each figure is the median over the turns.
"""

import argparse
import statistics
from collections.abc import Callable
from functools import partial
from typing import Any

import geoopt
import torch

import manifold_opt as mo

from . import report
from .machine import CLOCKS

Step = Callable[[], object]


def dense(manifold: Any, count: int, shape: tuple[int, int], kind: Callable[..., Any]) -> Step:
    weights = [geoopt.ManifoldParameter(manifold.random(*shape)) for _ in range(count)]
    for weight in weights:
        weight.grad = torch.randn(shape)
    return kind(weights).step


def flat(count: int, shape: tuple[int, int], kind: Callable[..., Any]) -> Step:
    weights = [torch.nn.Parameter(torch.randn(shape)) for _ in range(count)]
    for weight in weights:
        weight.grad = torch.randn(shape)
    return kind(weights).step


def sparse(nodes: int, kind: Callable[..., Any]) -> Step:
    """The rows of 512 edges, each with 10 negatives."""
    weight = geoopt.ManifoldParameter(torch.randn(nodes, 10) / 100, manifold=geoopt.PoincareBall())
    rows, values = torch.randint(nodes, (1, 512 * 12)), torch.randn(512 * 12, 10)
    weight.grad = torch.sparse_coo_tensor(rows, values, weight.shape, check_invariants=True)
    return kind([weight], lr=1e-3).step


def cases(scale: float) -> dict[str, tuple[Callable[..., Step], Callable[..., Any]]]:
    """What makes a step of an optimizer, and the peer's optimizer."""
    stiefel, adam = geoopt.Stiefel(canonical=False), geoopt.optim.RiemannianAdam
    side, found = int(512 * scale), {}
    for count, shape in ((30, (16, 8)), (30, (64, 16)), (30, (32, 32)), (3, (side, side // 2))):
        label = f"{count} Stiefel weights of {shape[0]}×{shape[1]}, against geoopt"
        found[label] = partial(dense, stiefel, count, shape), adam
    for nodes in (int(50_000 * scale), int(500_000 * scale)):
        label = f"a sparse embedding of {nodes:,} nodes, against geoopt"
        found[label] = partial(sparse, nodes), geoopt.optim.SparseRiemannianAdam
    label = f"4 flat weights of {2 * side}×{2 * side}, against torch's fused Adam"
    found[label] = partial(flat, 4, (2 * side, 2 * side)), partial(torch.optim.Adam, fused=True)
    return found


def seconds(step: Step, clock: Callable[[], float]) -> float:
    step()  # the other contestant has emptied the cache
    began = clock()
    step()
    return clock() - began


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.optimizers", description=__doc__)
    parser.add_argument("--repeats", type=int, default=31)
    parser.add_argument("--scale", type=float, default=1, help="of the large problems")
    parser.add_argument("--clock", choices=CLOCKS, default="wall", help="cpu suits a busy machine")
    options, lines = parser.parse_args(), []
    clock = CLOCKS[options.clock]
    torch.set_num_threads(1)
    torch.manual_seed(0)
    for label, (make, peer) in cases(options.scale).items():
        steps = make(partial(mo.optim.Adam, backend="native", strict=True)), make(peer)
        turns = [[seconds(step, clock) for step in steps] for _ in range(options.repeats)]
        ours, theirs = map(statistics.median, zip(*turns, strict=True))
        lines.append([label, f"{1e3 * ours:.3g}", f"{1e3 * theirs:.3g}", f"{theirs / ours:.2f}×"])
    print(
        report.titled_table("A step of Adam", ["case", "ours, ms", "peer, ms", "speed-up"], lines)
    )


if __name__ == "__main__":
    main()
