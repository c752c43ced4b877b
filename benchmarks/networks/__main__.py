"""Compile time, memory and speed of `mo.fit` on five networks, each in a new process."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from .. import machine
from ..first_answer import POLL_SECONDS
from ..memory import Family
from ..report import _digits, _megabytes, titled_table

Figures = dict[str, Any]

# A network, and its sizes where they are part of the row's name.
OURS: dict[str, tuple[str, dict[str, int]]] = {
    "swish-net": ("swish-net", {}),
    "leapfrog-scan-20": ("leapfrog-scan", {"steps": 20}),
    "leapfrog-scan-1000": ("leapfrog-scan", {"steps": 1000}),
    "leapfrog-loop-100": ("leapfrog-loop", {"steps": 100}),
    "leapfrog-loop-1000": ("leapfrog-loop", {"steps": 1000}),
    "deeponet-looped": ("deeponet-looped", {}),
    "deeponet-broadcast": ("deeponet-broadcast", {}),
    "scattering-looped": ("scattering-looped", {}),
    "scattering-batched": ("scattering-batched", {}),
    "deep-graph-recursive-100": ("deep-graph-recursive", {"depth": 100}),
    "deep-graph-topological-2000": ("deep-graph-topological", {"depth": 2000}),
}
# Whether a step is recomputed in the backward pass, and whether XLA makes one kernel of a loop.
# Which is fastest depends on the machine, so all are timed.
JAX = {
    "jax": (False, False),
    "jax-checkpoint": (True, False),
    "jax-whole-loops": (False, True),
    "jax-checkpoint-whole-loops": (True, True),
}
ON_REQUEST = {"leapfrog-loop-1000"}


class ChildFailed(Exception):
    pass


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog=f"python -m {__package__}", description=__doc__)
    names, add = [*OURS, *JAX], parser.add_argument
    add(
        "--rows",
        nargs="+",
        choices=names,
        default=[name for name in names if name not in ON_REQUEST],
        metavar="ROW",
        help=f"any of {', '.join(names)}; by default all but {', '.join(ON_REQUEST)}",
    )
    add("--compile-only", action="store_true", help="time only the first call of mo.fit")
    add("--iterations", type=int, default=20, help="outer steps of the short fit")
    add("--repeats", type=int, default=3, help="samples of each gradient and product time")
    add("--jax-steps", type=int, default=1000, help="T in the rows of JAX")
    add("--threads", type=int, default=1)
    add("--json", type=Path, help="write every figure to this file too")
    options = parser.parse_args()
    if options.repeats < 1:
        parser.error("--repeats must be at least 1")
    return options


def in_child(entry: str, folder: Path, environment: dict[str, str], **arguments: Any) -> Figures:
    """Call "module.function" in a new process whose caches are in `folder`.

    The module is in this package, or in a sibling if the name starts as ".sibling.".
    """
    report = folder / "report.json"
    caches = {"MANIFOLD_OPT_CACHE": folder / "ours", "JAX_COMPILATION_CACHE_DIR": folder / "jax"}
    with subprocess.Popen(
        [sys.executable, "-m", f"{__package__}.child", entry, json.dumps(arguments), report],
        cwd=Path(__file__).parents[2],
        env=os.environ | {name: str(path) for name, path in caches.items()} | environment,
    ) as child:
        family = Family(child.pid)
        while child.poll() is None:
            family.sample()
            time.sleep(POLL_SECONDS)
    if child.returncode:
        raise ChildFailed(f"{entry} ended with {child.returncode}")
    figures = json.loads(report.read_text())
    return figures | {"peak_bytes": max(figures["peak_bytes"], family.peak)}


def measure_ours(name: str, options: argparse.Namespace) -> Figures:
    network, sizes = OURS[name]
    job: dict[str, Any] = {"network": network, "sizes": sizes}
    with tempfile.TemporaryDirectory() as one, tempfile.TemporaryDirectory() as other:
        row = {
            "checked": in_child("ours.first_call", Path(one), {}, **job, check=True),
            "unchecked": in_child("ours.first_call", Path(other), {}, **job, check=False),
        }
        if not options.compile_only:
            # In a third process, so that eager torch's memory is not counted as ours.
            job |= {"iterations": options.iterations, "repeats": options.repeats}
            row["speed"] = in_child("ours.speed", Path(other), {}, **job)
    return row


def measure_jax(name: str, options: argparse.Namespace) -> Figures:
    checkpoint, whole_loops = JAX[name]
    # `jax_setup` asks for whole loops unless the variable is set.
    environment = {} if whole_loops else {"XLA_FLAGS": ""}
    job = {"steps": options.jax_steps, "checkpoint": checkpoint, "repeats": 5 * options.repeats}
    with tempfile.TemporaryDirectory() as folder:
        return in_child("with_jax.measure", Path(folder), environment, **job)


def compile_table(ours: dict[str, Figures], jax: dict[str, Figures]) -> str:
    bar = jax["jax"]["gradient_compile"] if "jax" in jax else None
    headers = ["network", "back end", "s", "× JAX", "s, no checks", "MB"]
    lines = [
        [
            name,
            row["checked"]["backend"],
            _digits(row["checked"]["seconds"]),
            bar and _digits(row["checked"]["seconds"] / bar),
            _digits(row["unchecked"]["seconds"]),
            _megabytes(row["checked"]["peak_bytes"]),
            _megabytes(row["unchecked"]["peak_bytes"]),
        ]
        for name, row in ours.items()
    ]
    title = (
        "Compiling with an empty cache. Memory is the peak, with the C compiler's. The ratio is to "
        "the time that JAX takes by default to compile leapfrog's gradient."
    )
    return titled_table(title, [*headers, "MB, no checks"], lines)


def speed_table(ours: dict[str, Figures]) -> str:
    headers = ["network", "products", "gradient, ms", "eager", "product, ms", "eager"]
    lines = []
    for name, row in ours.items():
        speed = row["speed"]
        times = [speed[side][of] for of in ("gradient", "product") for side in ("auto", "eager")]
        lines.append(
            [
                name,
                f"{speed['auto']['products']:g} ({speed['eager']['products']:g} eager)",
                *(_digits(1e3 * seconds) for seconds in times),
                _digits(speed["fit"]),
                f"{speed['before']:.4g} → {speed['after']:.4g}",
            ]
        )
    title = (
        "Inside a solve. A gradient is a solve of no steps. A product is the time that two steps "
        "add, with their gradients and the solver's arithmetic, over their Hessian products."
    )
    return titled_table(title, [*headers, "short fit, s", "held-out loss"], lines)


def jax_table(jax: dict[str, Figures], ours: dict[str, Figures], steps: int) -> str:
    headers = ["contestant", "compiled", "compile, s", "gradient, ms", "product, ms"]
    lines = [
        [
            name,
            "gradient + product",
            f"{_digits(row['gradient_compile'])} + {_digits(row['product_compile'])}",
            *(_digits(1e3 * row[of]) for of in ("gradient", "product", "linearized")),
        ]
        for name, row in jax.items()
    ]
    if "speed" in (row := ours.get(f"leapfrog-scan-{steps}", {})):
        times = [_digits(1e3 * row["speed"]["auto"][of]) for of in ("gradient", "product")]
        lines.append(["mo", "whole solve", _digits(row["unchecked"]["seconds"]), *times, None])
    title = f"Leapfrog with a scan, T = {steps}. Ours are the times inside a solve, as above."
    return titled_table(title, [*headers, "product after jax.linearize, ms"], lines)


def main() -> int:
    options = parse()
    machine.pin(options.threads)  # Late for this process, but only its children are timed.
    ours: dict[str, Figures] = {}
    jax: dict[str, Figures] = {}
    faults = {}
    for name in options.rows:
        if name in JAX and find_spec("jax") is None:
            print(f"{name}: skipped, since jax is not installed", file=sys.stderr)
            continue
        print(name, file=sys.stderr)
        rows, measure = (jax, measure_jax) if name in JAX else (ours, measure_ours)
        try:
            rows[name] = measure(name, options)
        except ChildFailed as fault:
            faults[name] = str(fault)

    if ours:
        print(compile_table(ours, jax))
    if ours and not options.compile_only:
        print(speed_table(ours))
    if jax:
        print(jax_table(jax, ours, options.jax_steps))
    for name, message in faults.items():
        print(f"\n{name} failed: {message}")
    if options.json:
        everything = {"machine": machine.describe("cpu"), "rows": ours | jax, "faults": faults}
        options.json.write_text(json.dumps(everything, indent=1))
    return 1 if faults else 0


if __name__ == "__main__":
    raise SystemExit(main())
