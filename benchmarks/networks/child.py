"""The new process that takes one measurement. It inherits the pinning."""

import importlib
import json
import sys
from pathlib import Path

from ..memory import peak_bytes


def main() -> None:
    entry, arguments, report = sys.argv[1:]
    module, function = entry.rsplit(".", 1)
    measure = getattr(importlib.import_module(f".{module}", __package__), function)
    figures = measure(**json.loads(arguments))
    Path(report).write_text(json.dumps(figures | {"peak_bytes": peak_bytes()}))


if __name__ == "__main__":
    main()
