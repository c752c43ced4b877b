"""Turns the measurements into tables."""

import json
from statistics import geometric_mean, median, quantiles
from typing import Any

from .contestants import BASELINE, CONTESTANTS
from .first_answer import FirstAnswer
from .options import SMALL
from .repeated import Timing

REFERENCE = "mo"


def repeated_table(rows: list[Timing]) -> str:
    reference = _medians(rows, REFERENCE)
    lines = []
    for row in rows:
        figures: list[Any] = [None] * 7
        if row.fault is None:
            seconds, products = median(row.seconds), row.hessian_products
            figures = [
                _digits(1e3 * seconds),
                _spread(row.seconds),
                f"{row.iterations:.0f}",
                f"{products:.0f}",
                _digits(1e6 * seconds / products) if products else None,
                _digits(seconds / reference[row.label]) if row.label in reference else None,
                _digits(seconds / median(row.floor_seconds)) if row.floor_seconds else None,
            ]
        lines.append([row.label, row.contestant, *figures, _backend(row), row.fault or "right"])
    headers = ["ms", "spread", "iterations", "Hessian products", "µs/product", f"÷ {REFERENCE}"]
    headers += ["÷ floor", "back end"]
    title = "Repeated solves: medians, with the interquartile range as the spread"
    return titled_table(title, ["workload", "contestant", *headers, "answer"], lines)


def against_baseline(rows: list[Timing]) -> list[str]:
    """A sentence for each row, which reads the same with or without tabulate."""
    rivals = {BASELINE: "the baseline", "jax-vmap": "jax.vmap"}
    times, lines = {name: _medians(rows, name) for name in rivals}, []
    for row in rows:
        facts = [row.fault or ""]
        if row.fault is None:
            seconds = median(row.seconds)
            facts = [f"{_digits(1e3 * seconds)} ms on {_backend(row)}"]
            facts.append(f"{row.iterations:.0f} steps, {row.hessian_products:.0f} Hessian products")
            for name, words in rivals.items():
                if row.contestant != name and row.label in times[name]:
                    facts.append(f"{_digits(times[name][row.label] / seconds)}× {words}'s speed")
            if row.floor_seconds:
                facts.append(f"{_digits(seconds / median(row.floor_seconds))}× the floor's time")
        lines.append(f"{row.label}, {row.contestant}: {'; '.join([*facts, *row.slow_paths])}")
    return lines


def kernel_against_graph(rows: list[Timing]) -> list[str]:
    """A sentence for each workload that ran on both CUDA back ends, with what 'auto' chooses."""
    as_asked = [row for row in rows if not row.slow_paths]
    kernel, graph = _medians(as_asked, "mo-kernel"), _medians(as_asked, "mo-graph")
    chosen = {row.label: row for row in as_asked if row.contestant == REFERENCE and row.backend}
    lines = []
    for label in (label for label in kernel if label in graph):
        ratio = graph[label] / kernel[label]
        line = f"{label}: cuda_kernel has {_digits(ratio)}× cuda_graph's speed"
        if auto := chosen.get(label):
            which = "faster" if (auto.backend == "cuda_kernel") == (ratio >= 1) else "slower"
            line += f"; auto chooses {auto.backend}, the {which}. {auto.reason}"
        lines.append(line)
    return lines


def speed_ups(rows: list[Timing]) -> list[dict[str, Any]]:
    """Each peer's time over ours, as a geometric mean over the small workloads.

    A pair is left out unless both answered all of those that were run, and rightly.
    """
    small = [row for row in rows if row.name in SMALL]
    labels = list(dict.fromkeys(row.label for row in small))
    names = dict.fromkeys(row.contestant for row in small)
    times = {name: _medians(small, name) for name in names}
    complete = [name for name in names if len(times[name]) == len(labels)]
    return [
        {
            "contestant": ours,
            "peer": peer,
            "speed_up": geometric_mean(times[peer][w] / times[ours][w] for w in labels),
            "workloads": labels,
        }
        for ours in complete
        for peer in complete
        if CONTESTANTS[ours].ours and not CONTESTANTS[peer].ours
    ]


def speed_up_table(pairs: list[dict[str, Any]]) -> str:
    lines = [[p["contestant"], p["peer"], _digits(p["speed_up"]) + "×"] for p in pairs]
    title = f"Speed-ups: geometric mean over {', '.join(pairs[0]['workloads'])}"
    return titled_table(title, ["contestant", "peer", "speed-up"], lines)


def first_answer_table(rows: list[FirstAnswer]) -> str:
    lines = []
    for row in rows:
        figures: list[Any] = [None] * 7
        if row.fault is None:
            cold, warm = ([run["seconds"] for run in runs] for runs in (row.cold, row.warm))
            counts = [run["compilations"] for run in row.warm if "compilations" in run]
            figures = [
                _digits(median(cold)),
                _spread(cold),
                _digits(median(warm)),
                _spread(warm),
                max(counts, default=None),
                _megabytes(max(run["peak_bytes"] for run in row.cold)),
                _megabytes(max(run["imported_bytes"] for run in row.cold)),
            ]
        lines.append([row.label, row.contestant, *figures, row.fault or "right"])
    headers = ["cold s", "cold spread", "warm s", "warm spread", "warm compilations"]
    headers += ["peak MB", "imports MB"]
    title = (
        "First answer in a new process, imports done, with an empty (cold) and a warm cache\n"
        "The peak is a cold run's, with its compilers and its imports, which always include torch"
    )
    return titled_table(title, ["workload", "contestant", *headers, "answer"], lines)


def _medians(rows: list[Timing], contestant: str) -> dict[str, float]:
    return {r.label: median(r.seconds) for r in rows if r.contestant == contestant and not r.fault}


def _backend(row: Timing) -> str | None:
    return f"{row.backend} (stepped down)" if row.slow_paths else row.backend


def _spread(samples: list[float]) -> str | None:
    if len(samples) < 2:
        return None
    low, middle, high = quantiles(samples, n=4, method="inclusive")
    return f"{(high - low) / middle:.0%}"


def _digits(value: float) -> str:
    return f"{value:.0f}" if value >= 99.95 else f"{value:#.3g}"


def _megabytes(size: int) -> str | None:
    return f"{size / 1e6:.0f}" if size else None


def titled_table(title: str, headers: list[str], lines: list[list[Any]]) -> str:
    try:
        from tabulate import tabulate
    except ImportError:  # A machine with a GPU may be one where nothing can be installed.
        records = (dict(zip(headers, line, strict=True)) for line in lines)
        return "\n".join(["", title, "", *(json.dumps(r, ensure_ascii=False) for r in records)])
    words = ("back end", "answer")
    alignment = ["left" if i < 2 or h in words else "right" for i, h in enumerate(headers)]
    text = tabulate(
        lines, headers, "github", missingval="-", disable_numparse=True, colalign=alignment
    )
    return f"\n{title}\n\n{text}"
