"""Imports run one way."""

import ast
import graphlib
import importlib.util
import pkgutil
import re
from pathlib import Path

import pytest

import manifold_opt

MAY_IMPORT = {
    "helpers": set(),
    "compiler": {"helpers"},
    "manifolds": {"helpers"},
    "problem": {"helpers", "manifolds", "compiler"},
    "driver": {"helpers", "manifolds", "compiler", "problem"},
    "solvers": {"helpers", "manifolds", "problem", "driver"},
    "fitting": {"helpers", "manifolds", "compiler", "problem", "driver", "solvers"},
    "pymanopt": {"helpers", "manifolds", "compiler", "problem", "driver", "solvers"},
}
MODULES = [
    module.name
    for module in pkgutil.walk_packages(manifold_opt.__path__, "manifold_opt.")
    if not module.name.endswith("__main__")
]


def source_of(module):
    return Path(importlib.util.find_spec(module).origin).read_text(encoding="utf-8")


def imported_names(module, nodes_of=ast.walk):
    package = importlib.util.find_spec(module).parent
    for node in nodes_of(ast.parse(source_of(module))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            base = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            yield from (f"{base}.{alias.name}" for alias in node.names)


def test_every_layer_is_listed():
    assert {module.split(".")[1] for module in MODULES} == MAY_IMPORT.keys()


@pytest.mark.parametrize("module", MODULES)
def test_module_imports_only_lower_layers(module):
    layer = module.split(".")[1]
    ours = [name.split(".") for name in imported_names(module) if name.startswith("manifold_opt.")]
    assert {parts[1] for parts in ours} <= MAY_IMPORT[layer] | {layer}
    if layer == "solvers":
        assert {parts[-1] for parts in ours if parts[1] == "manifolds"} <= {"Manifold"}


# Each may import those before it, but the two code generators not each other.
STAGES = ["windows", "torch_private", "cache", "trace", "ir", "runtime", "loops", "cpu", "cuda"]


@pytest.mark.parametrize("module", MODULES)
def test_compiler_is_used_by_its_facade_and_runs_by_its_stages(module):
    prefix = "manifold_opt.compiler."
    used = [name.removeprefix(prefix) for name in imported_names(module) if name.startswith(prefix)]
    stage = module.removeprefix(prefix).partition(".")[0]
    if not f"{module}.".startswith(prefix):
        assert set(used) <= set(manifold_opt.compiler.__all__)
    elif stage in STAGES:
        allowed = {*STAGES[: STAGES.index(stage)], stage} - ({"cpu"} if stage == "cuda" else set())
        assert {name.partition(".")[0] for name in used} <= allowed


def test_no_modules_import_each_other_in_a_cycle():
    def module_of(name):
        return name if name in MODULES else name.rpartition(".")[0]

    # Only imports at the top: Product and Power import their converter when they are called.
    imports = {m: set(map(module_of, imported_names(m, ast.iter_child_nodes))) for m in MODULES}
    graphlib.TopologicalSorter(imports).prepare()  # raises a CycleError that lists the modules


@pytest.mark.parametrize(
    "name",
    [
        "driver.result:Result",
        "driver.result:Status",
        "driver.result:History",
        "problem.problem:Evaluations",
        "driver.check_result:CheckResult",
        "driver.explanation:Explanation",
        "driver.blockers:Blocker",
    ],
)
def test_names_in_older_pickles_of_results_still_resolve(name):
    assert isinstance(pkgutil.resolve_name(f"manifold_opt.{name}"), type)


def test_private_torch_api_stays_in_one_file():
    private = re.compile(r"\btorch(\.\w+)*\._[a-zA-Z]")
    users = [module for module in MODULES if private.search(source_of(module))]
    assert users == ["manifold_opt.compiler.torch_private"]
