"""The names of the package's modules."""

import pkgutil

import manifold_opt

MODULES = [
    module.name
    for module in pkgutil.walk_packages(manifold_opt.__path__, "manifold_opt.")
    if not module.name.endswith("__main__")
]
