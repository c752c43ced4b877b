"""The command line of `scripts/gpu`. It imports no package before it has looked for them all."""

import argparse
import sys
from importlib.util import find_spec
from pathlib import Path

from . import processes, runner
from .stages import plan

_MODULES = ("torch", "numpy", "platformdirs", "pymetis", "safetensors", "tqdm", "cuda.bindings")


def is_installed(module: str) -> bool:
    try:
        return find_spec(module) is not None
    except ModuleNotFoundError:  # Its parent is missing.
        return False


def parse() -> argparse.Namespace:
    limits = {stage.name: stage.seconds for stage in plan(Path(), "cuda")}
    parser = argparse.ArgumentParser(
        prog="scripts/gpu",
        description="Run the GPU tests and the timings, and keep each result as it comes.",
        epilog=f"The stages: {', '.join(f'{name} ({s} s)' for name, s in limits.items())}.",
    )
    parser.add_argument("folder", type=Path, help="where to write report.md, logs and figures")
    parser.add_argument("stages", nargs="*", metavar="stage", help="what to run (default: all)")
    parser.add_argument("--seconds", type=float, help="give each stage this long instead")
    parser.add_argument("--tiny", action="store_true", help="rehearse; the times mean nothing")
    options = parser.parse_intermixed_args()
    if unknown := [name for name in options.stages if name not in limits]:
        parser.error(f"no stage is called {unknown[0]}. They are {', '.join(limits)}")
    if options.seconds is not None and not options.seconds > 0:
        parser.error("--seconds must be positive")
    return options


def main() -> int:
    options = parse()
    folder = options.folder.absolute()
    known = {stage.name: stage for stage in plan(folder, "cuda", tiny=options.tiny)}
    stages = [known[name] for name in dict.fromkeys(options.stages or known)]
    if options.seconds:
        stages = [stage._replace(seconds=options.seconds) for stage in stages]

    modules = dict.fromkeys([*_MODULES, *(module for stage in stages for module in stage.modules)])
    if missing := [module.replace(".", "-") for module in modules if not is_installed(module)]:
        raise SystemExit(f"Missing packages in {sys.executable}: {', '.join(missing)}.")
    import torch

    if not torch.cuda.is_available():
        raise SystemExit(f"No GPU: torch {torch.__version__} in {sys.executable} sees none.")
    processes.exit_on_sigterm()
    return 0 if runner.run(stages, folder, "cuda", order=list(known)) else 1


if __name__ == "__main__":
    raise SystemExit(main())
