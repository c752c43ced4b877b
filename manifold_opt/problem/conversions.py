"""Users' functions take complex tensors or NumPy arrays, where solvers have real tensors."""

import dataclasses

from ..helpers.trees import Tree, map_leaves
from ..manifolds import Manifold
from ..manifolds.real_view import joined
from .functions import Functions, Hessian


def to_numpy(tree: Tree) -> Tree:
    return map_leaves(lambda leaf: leaf.numpy(force=True), tree)


def as_solvers_call(functions: Functions, manifold: Manifold, takes_numpy: bool) -> Functions:
    """Their results need no wrapper, since any function may return arrays or complex tensors."""
    # With another metric the gradient's derivative is not the Hessian.
    is_intrinsic = functions.riemannian_gradient is not None and not manifold._is_embedded
    is_underivable = functions.hessian is Hessian.OF_GRADIENT and (takes_numpy or is_intrinsic)
    if is_underivable or (takes_numpy and functions.has_constraints):
        functions = dataclasses.replace(functions, hess="differences", riemannian_hessian=None)
    if takes_numpy:
        functions = functions.wrapped(to_numpy)
    if manifold._is_complex:
        if functions.jacobian is not None:
            raise TypeError(f"On {manifold}, which is complex, leave the Jacobian to autodiff.")
        functions = functions.wrapped(joined)
    return functions
