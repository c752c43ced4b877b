"""The body of scripts/emulate: sets the environment up, and becomes the Python that runs in it."""

import os
import sys
from pathlib import Path

from . import build, sanitizers

USAGE = "usage: scripts/emulate [--sanitize thread|address] (SCRIPT.py | -m MODULE | -c CODE) ..."
UNAVAILABLE = 77  # automake's exit status for a test that is skipped


def main(arguments):
    sanitizer = None
    if arguments and arguments[0].startswith("--sanitize="):
        arguments = [*arguments[0].split("=", 1), *arguments[1:]]
    if arguments[:1] == ["--sanitize"] and len(arguments) > 1:
        _, sanitizer, *arguments = arguments
    if not arguments or arguments[0] in ("-h", "--help", "--sanitize"):
        sys.exit(USAGE)
    if sanitizer not in (None, *sanitizers.OPTIONS):
        sys.exit(USAGE)
    if reason := build.why_unavailable(sanitizer):
        print(f"scripts/emulate: {reason}", file=sys.stderr)
        sys.exit(UNAVAILABLE)
    build.torch_library()  # here, once, and not in each child or under a sanitizer
    paths = {"PYTHONPATH": str(Path(__file__).with_name("startup"))}
    if sanitizer:
        os.environ["EMULATOR_SANITIZE"] = sanitizer
        paths |= sanitizers.search_paths(sanitizer)
        sanitizers.fix_addresses()
    else:
        os.environ.setdefault("PYTHONFAULTHANDLER", "1")  # a kernel's wild pointer kills Python
    for variable, first in paths.items():
        os.environ[variable] = ":".join(filter(None, [first, os.environ.get(variable)]))
    os.environ["EMULATOR_ACTIVE"] = "1"
    os.execv(sys.executable, [sys.executable, *arguments])


main(sys.argv[1:])
