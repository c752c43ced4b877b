"""Lets old pickles open. A pickle names each class and function by the module that it was in.

Importing the package puts a stand-in into `sys.modules` for each module of an earlier release that
is gone. Nothing else may use those names. A module that a release has had stays here for ever.
"""

import functools
import importlib
import sys
from types import ModuleType

_NEW_MODULES = {
    "compiler.scan": "compiler",
    "driver.batches.multistart": "driver.entry",
    "driver.blockers": "driver.explanation",
    "driver.building": "staging",
    "driver.building.programs": "staging.cache",
    "driver.check_result": "checks.taylor",
    "driver.checks": "checks",
    "driver.checks.derivatives": "checks.derivatives",
    "driver.checks.manifold": "checks.manifold",
    "driver.checks.retraction": "checks.derivatives",
    "driver.compiled": "driver.entry",
    "driver.history": "driver.result",
    "driver.limits": "method.outer_loop",
    "driver.minibatches.all_data": "driver.minibatches",
    "driver.outer_loop": "method.outer_loop",
    "driver.running": "driver",
    "driver.running.reporting": "driver.batches",
    "driver.saved": "driver.checkpoint_format",
    "driver.stop": "method.stop",
    "helpers.slow_path": "helpers.diagnostics",
}
_NEW_NAMES = {"Saved": "Checkpoint"}
# Modules that are still there, and where some of their names have gone.
_SPLIT_MODULES = {"solvers.gauss_newton": ("solvers.dense_gauss_newton", ["Dense"])}


def _find(module: str, name: str) -> object:
    if name.startswith("__"):  # tools that walk `sys.modules` ask for such names
        raise AttributeError(name)
    return getattr(importlib.import_module(f"{__package__}.{module}"), _NEW_NAMES.get(name, name))


for _old, _new in _NEW_MODULES.items():
    _stand_in = sys.modules[f"{__package__}.{_old}"] = ModuleType(f"{__package__}.{_old}")
    vars(_stand_in)["__getattr__"] = functools.partial(_find, _new)
for _old, (_new, _names) in _SPLIT_MODULES.items():
    _kept = importlib.import_module(f"{__package__}.{_old}")
    vars(_kept).update({name: _find(_new, name) for name in _names})
