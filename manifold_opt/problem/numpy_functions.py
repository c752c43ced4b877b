"""Functions that are written for NumPy arrays."""

import dataclasses
import functools
from typing import Any

from ..helpers.trees import Tree, map_leaves
from .functions import ARITY, Function, Functions, Hessian


def to_numpy(tree: Tree) -> Tree:
    return map_leaves(lambda leaf: leaf.numpy(force=True), tree)


def taking_tensors(functions: Functions) -> Functions:
    """Their results need no wrapper, since any function may return arrays."""

    def wrap(function: Function, count: int) -> Function:
        @functools.wraps(function)
        def on_arrays(*args: Any) -> Any:
            return function(*to_numpy(args[:count]), *args[count:])

        return on_arrays

    wrapped: dict[str, Any] = {
        name: wrap(function, ARITY[name])
        for name, function in vars(functions).items()
        if callable(function) and name in ARITY
    }
    if functions.hessian is Hessian.OF_GRADIENT or functions.has_constraints:
        wrapped |= {"hess": "differences", "riemannian_hessian": None}
    return dataclasses.replace(functions, **wrapped)
