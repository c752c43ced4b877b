"""The new process that `first_answer` starts. It inherits the pinning, and solves once."""

import json
import sys
import time
from pathlib import Path

from .contestants import CONTESTANTS
from .memory import peak_bytes
from .selection import build


def main() -> None:
    job, report = json.loads(sys.argv[1]), Path(sys.argv[2])
    contestant, w = CONTESTANTS[job["contestant"]], build(job["recipe"])
    prepare = contestant.load()
    imported_bytes = peak_bytes()

    w.synchronize()
    began = time.perf_counter()
    answer = prepare(w, job["max_iterations"])(0)
    w.synchronize()
    seconds = time.perf_counter() - began

    figures = {"seconds": seconds, "imported_bytes": imported_bytes, "peak_bytes": peak_bytes()}
    if contestant.ours:
        from .contestants.ours import compilations

        figures["compilations"] = compilations()
    report.write_text(json.dumps(figures | {"fault": w.fault(answer.point)}))


if __name__ == "__main__":
    main()
