"""`python -m benchmarks.solvers`."""

import importlib
import json
from dataclasses import asdict
from importlib.util import find_spec
from typing import Any

from .. import machine
from .options import SECTIONS, parse


def main() -> int:
    """Print the tables. The exit status is 1 if anyone raised."""
    options = parse()
    machine.pin(options.threads)
    description = machine.describe("cpu")
    print(f"{description['processor']}, threads: {options.threads}, seed: {options.seed}")
    print(", ".join(f"{name} {version}" for name, version in description["versions"].items()))

    sections: dict[str, list[dict[str, Any]]] = {}
    for name in dict.fromkeys(options.sections):
        if missing := [package for package in SECTIONS[name] if find_spec(package) is None]:
            print(f"\nSkipped {name}: {', '.join(missing)} is not installed")
            continue
        # It imports torch, which must find the process already pinned.
        section = importlib.import_module(f".{name.replace('-', '_')}", __package__)
        rows = section.run(options)
        print(section.report(rows), flush=True)
        sections[name] = [asdict(row) for row in rows]
        if options.json:  # A run that is cut short keeps what it has measured.
            figures = {"machine": description, "options": vars(options), "sections": sections}
            options.json.parent.mkdir(parents=True, exist_ok=True)
            options.json.write_text(json.dumps(figures, indent=2, default=str) + "\n")
    faults = [row["fault"] or "" for rows in sections.values() for row in rows]
    return int(any(fault.startswith("raised") for fault in faults))


if __name__ == "__main__":
    raise SystemExit(main())
