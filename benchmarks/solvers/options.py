"""The command line."""

import argparse
from collections.abc import Sequence
from pathlib import Path

# Each is a module here, with the packages of its peers.
SECTIONS = {
    "first-order": ("pymanopt",),
    "adam": ("geoopt",),
    "network": ("jax", "optimistix", "scipy"),
    "progress": (),
    "choice": (),
    "direct-search": (),
}


def parse(arguments: Sequence[str] | None = None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog=f"python -m {__package__}",
        description="Time each of manifold_opt's solvers beside its peers, in float64.",
        formatter_class=argparse.ArgumentDefaultsHelpFormatter,
    )
    add = parser.add_argument
    add(
        "--sections",
        nargs="+",
        choices=list(SECTIONS),
        default=list(SECTIONS),
        metavar="NAME",
        help=f"any of {', '.join(SECTIONS)}",
    )
    add("--repeats", type=int, default=5, metavar="N", help="rounds of solves")
    add("--max-iterations", type=int, default=100_000, metavar="N", help="everyone's limit")
    add("--seed", type=int, default=0, metavar="N", help="seed of all data and starts")
    add("--threads", type=int, default=1, metavar="N", help="cores to pin the process to")
    add("--quick", action="store_true", help="only see that it runs: tiny, one round, uncompiled")
    add("--json", type=Path, metavar="FILE", help="write all figures there too")

    options = parser.parse_args(arguments)
    if min(options.repeats, options.max_iterations, options.threads) < 1:
        parser.error("--repeats, --max-iterations and --threads must be at least 1")
    if options.quick:
        options.repeats, options.max_iterations = 1, min(options.max_iterations, 100)
    return options
