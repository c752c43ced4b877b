"""The measurements of one row. __main__.py has each of them taken in a new process."""

import time
from statistics import median
from typing import Any

from ..memory import peak_bytes
from .base import build
from .sides import SIDES, Side

FEW_STEPS = 2
# The sides draw different batches and masks, so their losses cannot agree closely.
LEAST_SHARE = 0.7
CLOCKS = {"wall": time.perf_counter, "cpu": time.process_time}


def alone(row: str, tiny: bool, side: str, clock: str) -> dict[str, Any]:
    """A side's first call, and then a whole turn, for the sake of its peak memory."""
    own = SIDES[side](build(row, tiny), CLOCKS[clock])
    imported_bytes, began = peak_bytes(), time.perf_counter()
    own.train(FEW_STEPS)
    first_call = time.perf_counter() - began
    own.train(own.training.steps)
    return {"first_call": first_call, "imported_bytes": imported_bytes}


def in_turns(row: str, tiny: bool, repeats: int, clock: str) -> dict[str, Any]:
    sides = {name: kind(build(row, tiny), CLOCKS[clock]) for name, kind in SIDES.items()}
    before = sides["ours"].score()
    for side in sides.values():
        side.train(FEW_STEPS)
    turns = [{name: _turn(side) for name, side in sides.items()} for _ in range(repeats)]
    figures: dict[str, Any] = {"before": before}
    for name, side in sides.items():
        steps, calls, backends = zip(*(turn[name] for turn in turns), strict=True)
        figures[name] = {"steps": steps, "short_call": median(calls), "backend": backends[-1]}
        figures[name]["after"] = side.score()
    return figures | {"fault": fault(before, figures["ours"]["after"], figures["peer"]["after"])}


def _turn(side: Side) -> tuple[float, float, str]:
    """The seconds that one more step takes, those of a short call, and what ran."""
    short, long = side.train(FEW_STEPS), side.train(side.training.steps)
    return (long.seconds - short.seconds) / (long.steps - short.steps), short.seconds, long.backend


def fault(before: float, ours: float, peer: float) -> str | None:
    """None if both sides have lowered the loss, and by about as much."""
    gains = before - ours, before - peer
    if not all(gain > 0 for gain in gains):
        return "a side does not learn"
    return None if min(gains) >= LEAST_SHARE * max(gains) else "the sides learn differently"
