"""Turns the options into workloads and contestants, and says which are skipped."""

from argparse import Namespace
from typing import Any

from . import workloads
from .contestants import CONTESTANTS
from .workloads import MissingData, Workload

# A builder in `workloads` with its keywords, so that another process can build the same problem.
Recipe = tuple[str, dict[str, Any]]


def build(recipe: Recipe) -> Workload:
    builder, keywords = recipe
    return getattr(workloads, builder)(**keywords)


def select_workloads(o: Namespace, skipped: list[str]) -> list[tuple[Recipe, Workload]]:
    recipes: dict[str, list[Recipe]] = {
        "rayleigh": [("rayleigh", {"size": o.size})],
        "brockett": [("brockett", {"size": o.size, "columns": o.columns})],
        "swish-net": [("swish_net", {"width": o.width, "samples": o.samples, "starts": o.starts})],
        "maxcut": [("maxcut", {"graph": graph}) for graph in dict.fromkeys(o.graphs)],
    }
    selected = []
    for name in dict.fromkeys(o.workloads):
        for builder, keywords in recipes[name]:
            recipe = builder, {**keywords, "seed": o.seed}
            try:
                selected.append((recipe, build(recipe)))
            except MissingData as error:
                skipped.append(f"{name}: {error}")
    return selected


def select_contestants(o: Namespace, skipped: list[str]) -> list[str]:
    selected = []
    for name in dict.fromkeys(o.contestants):
        if missing := CONTESTANTS[name].missing():
            skipped.append(f"{name}: {', '.join(missing)} is not installed")
        else:
            selected.append(name)
    return selected
