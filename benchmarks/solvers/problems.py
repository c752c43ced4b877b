"""The workloads at the size of this run, and with the checks that its sections need."""

import math
from argparse import Namespace
from dataclasses import replace

from .. import workloads
from ..workloads import Workload


def eigenproblems(o: Namespace) -> list[Workload]:
    if o.quick:
        return [workloads.rayleigh(4, o.seed), workloads.brockett(4, 2, o.seed)]
    return [workloads.rayleigh(seed=o.seed), workloads.brockett(seed=o.seed)]


def swish_net(o: Namespace) -> Workload:
    if o.quick:
        return workloads.swish_net(width=2, samples=4, starts=1, seed=o.seed, tolerance=1e-2)
    return workloads.swish_net(seed=o.seed)


def by_progress(w: Workload, share: float) -> Workload:
    """Right, whatever the gradient, if at most `share` of the start's excess cost is left."""
    excess = w.cost(w.starts[0], *w.args).item() - w.optimum
    return replace(w, tolerance=math.inf, slack=share * excess)
