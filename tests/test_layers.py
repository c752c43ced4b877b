"""Imports run one way, and a call's way through them is short."""

import ast
import graphlib
import importlib.util
import pkgutil
import re
import sys
from pathlib import Path

import pytest
import torch

import manifold_opt

from .support.modules import MODULES

UP_TO_METHOD = {"helpers", "manifolds", "problem", "method"}
UP_TO_DRIVER = {*UP_TO_METHOD, "compiler", "staging", "driver"}
MAY_IMPORT = {
    "_moved": set(),
    "helpers": set(),
    "compiler": {"helpers"},
    "manifolds": {"helpers"},
    "problem": {"helpers", "manifolds", "compiler"},
    "method": {"helpers", "problem", "manifolds"},
    "staging": {*UP_TO_METHOD, "compiler"},
    "driver": UP_TO_DRIVER,
    "solvers": {*UP_TO_METHOD, "driver"},
    "checks": {*UP_TO_DRIVER, "solvers"},
    "optim": {*UP_TO_DRIVER, "solvers"},
    "fitting": {*UP_TO_DRIVER, "solvers", "optim"},
    "pymanopt": {*UP_TO_DRIVER, "solvers"},
}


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
        assert {parts[2] for parts in ours if parts[1] == "driver"} <= {"entry"}


# Each may import those before it, but the two code generators not each other.
STAGES = ["windows", "torch_private", "cache", "trace", "ir", "translation", "runtime", "loops"]
STAGES += ["cpu", "cuda"]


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


def module_of(name):
    return name if name in MODULES else name.rpartition(".")[0]


def test_no_folders_import_each_other_in_a_cycle():
    def folder_of(module):
        """The compiler's own files are stages, as its folders are."""
        is_stage = module.count(".") == 2 and module.startswith("manifold_opt.compiler.")
        return module if is_stage else importlib.util.find_spec(module).parent

    imports = {folder_of(module): set() for module in MODULES}
    for module in MODULES:
        used = set(map(module_of, imported_names(module))).intersection(MODULES)
        imports[folder_of(module)] |= set(map(folder_of, used)) - {folder_of(module)}
    assert "manifold_opt.staging" in imports["manifold_opt.driver"]
    graphlib.TopologicalSorter(imports).prepare()  # raises a CycleError that lists the folders


@pytest.mark.parametrize("step", ["call", "run", "report"])
def test_the_steps_of_a_single_solve_know_no_feature(step):
    features = {"batches", "minibatches", "groups", "checkpoints", "derivatives", "displays"}
    used = {module_of(name) for name in imported_names(f"manifold_opt.driver.{step}")}
    assert used.isdisjoint(f"manifold_opt.driver.{name}" for name in features)


def test_a_warm_plain_call_passes_few_files():
    A, M, files = torch.diag(torch.arange(6.0).double()), manifold_opt.Grassmann(6, 2), set()
    x0 = M.random_point()

    def solve():
        return manifold_opt.trust_regions(M, lambda x, A: (x * (A @ x)).sum(), None, x0, args=(A,))

    solve(), solve()
    sys.setprofile(lambda frame, *_: files.add(frame.f_globals.get("__name__")))
    try:
        result = solve()
    finally:
        sys.setprofile(None)
    assert result.backend == "native"
    assert 10 < len(files.intersection(MODULES)) <= 28


def test_no_modules_import_each_other_in_a_cycle():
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
