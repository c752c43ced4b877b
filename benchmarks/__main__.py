"""`python -m benchmarks`."""

from . import machine, options


def main() -> int:
    chosen = options.parse()
    machine.pin(chosen.threads)
    from .run import run  # It imports torch, which must find the process already pinned.

    return run(chosen)


if __name__ == "__main__":
    raise SystemExit(main())
