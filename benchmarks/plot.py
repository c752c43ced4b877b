"""`python -m benchmarks.plot FIGURES.json... PICTURE.svg`: runs of the benchmark, as a picture."""

import argparse
import json
from pathlib import Path
from statistics import median

from matplotlib import rc_context
from matplotlib.figure import Figure

from .report import REFERENCE

NAMES = {
    "mo-plain": "manifold_opt, plain call",
    "jax": "JAX, jitted whole",
    "pymanopt-numpy": "pymanopt, by hand",
    "pymanopt-torch": "pymanopt, torch",
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.plot", description=__doc__)
    parser.add_argument(
        "figures", type=Path, nargs="+", help="as --json of the benchmark wrote them"
    )
    parser.add_argument("picture", type=Path)
    options = parser.parse_args()
    rows = [row for path in options.figures for row in json.loads(path.read_text())["repeated"]]
    seconds = {(r["contestant"], r["label"]): median(r["seconds"]) for r in rows if not r["fault"]}
    labels = [label for contestant, label in seconds if contestant == REFERENCE]

    figure = Figure(figsize=(7.5, 1.3 + 0.25 * len(labels)), layout="constrained")
    axes = figure.subplots()
    axes.axvline(1, color="black", linewidth=1)
    for (contestant, name), marker in zip(NAMES.items(), "|os^", strict=True):
        timed = [label for label in labels if (contestant, label) in seconds]
        ratios = [seconds[contestant, label] / seconds[REFERENCE, label] for label in timed]
        axes.plot(ratios, list(map(labels.index, timed)), marker, label=name, markeredgewidth=2)
    axes.set(xscale="log", xlabel="time, as a multiple of a compiled solve's")
    axes.set_yticks(range(len(labels)), labels)
    axes.xaxis.set_major_formatter("{x:g}×")
    axes.invert_yaxis()
    axes.grid(alpha=0.3)
    figure.legend(loc="outside upper center", ncols=len(NAMES), frameon=False, fontsize="small")
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": ""}):  # small, and alike each time
        figure.savefig(options.picture, metadata={"Date": None})


if __name__ == "__main__":
    main()
