"""The stages of `scripts/gpu`, the most telling first: what each runs, and what it reports."""

import json
import os
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

from .outcomes import Outcomes
from .processes import ROOT

_FIRST_TESTS = ("solves", "kernels", "real_problems", "device_ops", "agreement")
_BACK_ENDS = ("mo", "mo-kernel", "mo-graph")
_LARGE = ("mo-graph", "eager")  # One kernel would take minutes over such products.
_SANITIZER = "compute-sanitizer"
_TINY = ["--size=6", "--columns=2", "--width=3", "--samples=8", "--instances=5", "--repeats=1"]
_TINY += ["--eigenspace-sizes=20", "--sweep-sizes=4", "--pose-graphs=smallGrid3D"]


class Stage(NamedTuple):
    name: str
    seconds: float  # It may also use what earlier stages have left of theirs.
    arguments: Sequence[str]  # For Python.
    summarise: Callable[[], list[str]]  # From its files, at any moment.
    modules: tuple[str, ...] = ()  # What it needs beyond the library's own.
    program: str | None = None  # It is skipped if this is not on the PATH.


def plan(folder: Path, device: str, *, tiny: bool = False) -> list[Stage]:
    """The first five stages fit in ten minutes, and so do the last five."""
    cores = len(os.sched_getaffinity(0))

    def tests(name: str, seconds: int, files: list[Path], *flags: str) -> Stage:
        arguments = ["-m", "benchmarks.gpu.workers", str(folder / name), *map(str, files), *flags]
        # Each worker holds a CUDA context, of some 0.5 GB of the card's memory.
        arguments += ["--workers=1", "--sample=2"] if tiny else [f"--workers={min(cores, 16)}"]
        return Stage(name, seconds, arguments, Outcomes(folder / name).summary, ("pytest",))

    def sanitized(tool: str, seconds: int) -> Stage:
        """A sample of the kernels' tests, and then of the solves'."""
        # Some tests make a call to the driver fail on purpose.
        under = f"--under={_SANITIZER} --tool {tool} --error-exitcode 99 --report-api-errors no"
        stage = tests(tool, seconds, files[1::-1], under, "--sample=32", "--patience=300")
        return stage._replace(program=_SANITIZER)

    def timed(name: str, seconds: int, contestants: Sequence[str], flags: str) -> Stage:
        figures = folder / name / "figures.json"
        arguments = ["-m", "benchmarks", "--contestants", *contestants, "--first-repeats=0"]
        arguments += [f"--device={device}", f"--threads={min(cores, 8)}", f"--json={figures}"]
        arguments += ["--repeats=3", *flags.split(), *_TINY * tiny]
        return Stage(name, seconds, arguments, partial(_timings, figures, tiny))

    files, counts = _test_files(), partial(_counts, folder / "counts" / "log.txt")
    small = "--workloads rayleigh brockett swish-net --starts=1"
    eigenspace = "--workloads=eigenspace --eigenspace-sizes"
    sparse = "--workloads maxcut pose-graph --graphs G14 G1 --pose-graphs CSAIL sphere2500"
    sparse += " --workloads=pose-graph" * tiny  # No Gset graph is tiny.
    return [
        tests("tests", 200, files),
        timed("many", 70, [*_BACK_ENDS, "jax-vmap"], "--workloads=many --repeats=5"),
        timed("small", 100, [*_BACK_ENDS, "eager"], small),
        timed("eigenspace-20000", 140, _LARGE, f"{eigenspace}=20000 --repeats=2"),
        timed("eigenspace-2000", 50, _LARGE, f"{eigenspace}=2000"),
        timed("sparse", 120, _BACK_ENDS, sparse),
        timed("sweep", 190, _BACK_ENDS, "--workloads=sweep"),
        Stage("counts", 30, ["-m", "benchmarks.census", device], counts),
        sanitized("memcheck", 110),
        sanitized("racecheck", 110),
    ]


def _test_files() -> list[Path]:
    found = sorted((ROOT / "tests" / "cuda").glob("test_*.py"))
    rank = {f"test_{name}": position for position, name in enumerate(_FIRST_TESTS)}
    return sorted(found, key=lambda path: rank.get(path.stem, len(rank)))


def _counts(log: Path) -> list[str]:
    lines = log.read_text(encoding="utf-8", errors="replace").splitlines() if log.exists() else []
    return [line for line in lines if "kernel launches" in line]


def _timings(path: Path, tiny: bool) -> list[str]:
    from .. import report  # Here, since it needs torch, and a plan must not.
    from ..repeated import Timing

    if not path.exists():
        return []
    figures = json.loads(path.read_text(encoding="utf-8"))
    rows = [Timing(**row) for row in figures["repeated"]]
    lines = ["A rehearsal at tiny sizes: these times mean nothing."] * tiny
    lines += [f"skipped {reason}" for reason in figures["skipped"]]
    return [*lines, *report.kernel_against_graph(rows), *report.against_baseline(rows)]
