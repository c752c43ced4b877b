"""Times the first answer of a new process, with an empty cache on disk and then a warm one."""

import json
import os
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from .contestants import CONTESTANTS
from .memory import Family
from .selection import Recipe
from .workloads import Workload

POLL_SECONDS = 0.02  # Rare enough to take about 1% of the core that it shares with the child.


@dataclass
class FirstAnswer:
    """One contestant on one workload. Each list has one entry a round, as `child` reports it."""

    label: str
    contestant: str
    cold: list[dict[str, Any]] = field(default_factory=list)
    warm: list[dict[str, Any]] = field(default_factory=list)
    fault: str | None = None  # Why the row does not count.


def measure(
    recipe: Recipe, w: Workload, names: list[str], repeats: int, max_iterations: int
) -> list[FirstAnswer]:
    rows = [
        FirstAnswer(w.label, name)
        for name in names
        if CONTESTANTS[name].first_answer and CONTESTANTS[name].accepts(w)
    ]
    for _ in range(repeats):
        for row in rows:
            job = {"recipe": recipe, "contestant": row.contestant, "max_iterations": max_iterations}
            with tempfile.TemporaryDirectory() as folder:
                for runs in (row.cold, row.warm):
                    if row.fault is None:
                        runs.append(_run_child(job, Path(folder)))
                        row.fault = runs[-1].pop("fault")
    return rows


def _run_child(job: dict[str, Any], folder: Path) -> dict[str, Any]:
    report = folder / "report.json"
    caches = {"MANIFOLD_OPT_CACHE": folder / "ours", "JAX_COMPILATION_CACHE_DIR": folder / "jax"}
    with subprocess.Popen(
        [sys.executable, "-m", f"{__package__}.child", json.dumps(job), report],
        cwd=Path(__file__).parent.parent,
        env=os.environ | {name: str(path) for name, path in caches.items()} | _data_folder(),
    ) as child:
        family = Family(child.pid)
        while child.poll() is None:
            family.sample()
            time.sleep(POLL_SECONDS)
    if child.returncode:
        return {"fault": f"raised an error in a new process, which ended with {child.returncode}"}
    figures = json.loads(report.read_text())
    return figures | {"peak_bytes": max(figures["peak_bytes"], family.peak)}


def _data_folder() -> dict[str, str]:
    """The child runs in another folder, where a relative path would break."""
    folder = os.environ.get("MANIFOLD_OPT_DATA")
    return {"MANIFOLD_OPT_DATA": os.path.abspath(folder)} if folder else {}
