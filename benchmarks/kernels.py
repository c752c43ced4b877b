"""`python -m benchmarks.kernels`: what NVRTC makes of the CUDA that we generate. It needs no GPU.

Registers and shared memory limit how many instances a processor of the card holds at once. Spills
and the stack lie in slow memory.
"""

import argparse
import re
import sys
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import manifold_opt as mo
from manifold_opt.compiler.cuda.driver import Api, compile_source
from manifold_opt.compiler.runtime.fallback import Unusable
from manifold_opt.driver.explanation import Explanation

from . import report, workloads
from .workloads import MissingData, Workload, nist


class Resources(NamedTuple):
    """Each is the most that any one kernel uses."""

    registers: int
    spill_bytes: int
    stack_bytes: int
    shared_bytes: int


def resources(log: str) -> Resources:
    """From what ptxas prints under -v, which leaves out shared memory that is not used."""

    def most(words: str) -> int:
        return max(map(int, re.findall(rf"(\d+) {words}", log)), default=0)

    if not most("registers"):
        raise ValueError(f"NVRTC's log counts no registers: {log!r}")
    stack = most("bytes (?:stack frame|cumulative stack size)")
    return Resources(most("registers"), most("bytes spill stores"), stack, most("bytes smem"))


def _trust_regions(w: Workload) -> Explanation:
    options = {"x0": w.starts[0], "args": w.args, "batch": w.batch or False}
    solve = mo.compile(mo.trust_regions, w.manifold_from(mo), w.cost, **options)
    return solve.explain(device="cuda")


def _fits(name: str, instances: int) -> Explanation:
    """One model, from many starts."""
    problem = nist.regression(name)
    x0 = problem.starts[0].repeat(instances, 1)
    M = mo.Euclidean(x0.shape[1])
    solve = mo.compile(mo.levenberg_marquardt, M, problem.residuals, x0=x0, batch=True)
    return solve.explain(device="cuda")


PLANS: dict[str, Callable[[], Explanation]] = {
    "rayleigh": lambda: _trust_regions(workloads.rayleigh()),
    "brockett": lambda: _trust_regions(workloads.brockett()),
    "swish-net": lambda: _trust_regions(workloads.swish_net()),
    "many": lambda: _trust_regions(workloads.many()),
    "nist-Thurber": lambda: _fits("Thurber", 10_000),
    "eigenspace-2000": lambda: _trust_regions(workloads.eigenspace(2000)),
    "maxcut-G14": lambda: _trust_regions(workloads.maxcut("G14")),
}


def _compiled(source: str | None, architecture: str) -> list[Any]:
    if source is None:
        return [None] * (1 + len(Resources._fields))
    began = time.perf_counter()
    # NVRTC's own cache would give neither the time nor the log.
    flags = [f"--gpu-architecture={architecture}", "--ptxas-options=-v", *_no_cache()]
    _, log = compile_source(source, flags)
    return [f"{time.perf_counter() - began:.1f}", *resources(log)]


def _no_cache() -> list[str]:
    return ["--no-cache"] * (tuple(Api("nvrtc").nvrtcVersion()) >= (12, 9))


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.kernels", description=__doc__)
    parser.add_argument("--workloads", nargs="+", choices=list(PLANS), default=list(PLANS))
    parser.add_argument("--architectures", nargs="+", default=["sm_80", "sm_90"], metavar="SM")
    options, lines = parser.parse_args(), []
    for name in options.workloads:
        print(f"Compiling {name}", file=sys.stderr)
        try:
            plan = PLANS[name]()
            for sm in options.architectures:
                figures = _compiled(plan.source, sm)
                lines.append([name, plan.backend, plan.kernels, plan.launches, sm, *figures])
        except MissingData as error:
            print(f"Skipped {name}: {error}")
        except Unusable as error:
            raise SystemExit(f"{name} could not be compiled: {error}.") from error
    headers = ["workload", "back end", "kernels", "launches", "for", "NVRTC s"]
    headers += [field.replace("_", " ") for field in Resources._fields]
    title = "Launches are those of the innermost loop. Resources are the most of any one kernel"
    if lines:
        print(report.titled_table(title, headers, lines))


if __name__ == "__main__":
    main()
