"""Patches torch and cuda-bindings as they are imported, so a process that needs neither is quick.

startup/sitecustomize.py calls `watch` in each emulated process.
"""

import importlib
import sys

_PATCHES = {"torch": "torch_cuda", "cuda.bindings.driver": "driver", "cuda.bindings.nvrtc": "nvrtc"}


def watch():
    sys.meta_path.insert(0, _Finder())


class _Finder:
    def find_spec(self, name, path, target=None):
        if name not in _PATCHES:
            return None
        others = (finder for finder in sys.meta_path if finder is not self)
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in others)), None)
        if spec is not None:
            execute = spec.loader.exec_module

            def execute_and_patch(module):
                execute(module)
                importlib.import_module(f".{_PATCHES[name]}", __package__).install(module)

            spec.loader.exec_module = execute_and_patch
        return spec
