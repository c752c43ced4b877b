"""From a `pymanopt.Problem` to the manifold and the functions that our solvers take."""

import contextlib
import functools
import inspect
from typing import Any

import numpy
import torch

from ..compiler import active_recorder
from ..helpers.trees import Tree, leaves, map_leaves, to_numpy, unflatten
from ..manifolds.foreign import as_manifold, is_pymanopts
from ..manifolds.internal import conform_point
from ..manifolds.wrapped import Forms
from ..problem.functions import Function
from ..staging.stage import NUMPY

# Our names for the derivatives, and pymanopt's.
_GRADIENTS = {"grad": "euclidean_gradient", "riemannian_gradient": "riemannian_gradient"}
_HESSIANS = {"hess": "euclidean_hessian", "riemannian_hessian": "riemannian_hessian"}


class Translated:
    """`order` is that of the derivatives which the solver needs."""

    def __init__(self, problem: Any, order: int, *, is_preconditioned: bool = False) -> None:
        if not is_pymanopts(getattr(problem, "manifold", None)):
            raise TypeError(
                f"run takes a pymanopt.Problem on a pymanopt manifold, but got {problem!r}. "
                "For a manifold and a cost, call a solver such as mo.trust_regions."
            )
        self.problem, self.manifold = problem, as_manifold(problem.manifold)
        self._forms = Forms.of(problem.manifold)
        self.is_torch = False
        self.functions = self._public(order) if _is_customised(problem) else self._decorated(order)
        self.has_callback = not self.is_torch
        if is_preconditioned and not _is_default(problem.preconditioner):
            self.functions["preconditioner"] = self._preconditioner(problem.preconditioner)

    def our_point(self, point: Tree, name: str = "initial_point") -> Tree:
        """The start for our solver: NumPy arrays if the functions take arrays, and else tensors."""
        tensors = conform_point(self.manifold, point, name)
        wide = map_leaves(lambda x: x.to(torch.promote_types(x.dtype, torch.float64)), tensors)
        is_single = leaves(tensors)[0].dtype in (torch.float32, torch.complex64)
        if not self.manifold.contains(tensors if is_single else wide):
            raise ValueError(
                f"{name} is not on {self.manifold}. Pass one that is, or leave it out for a "
                "random start. The manifolds of manifold_opt find the nearest with project_point."
            )
        # pymanopt's first step takes a float32 start to float64, and so to its usual accuracy.
        return tensors if self.is_torch else to_numpy(wide)

    def their_point(self, point: Tree) -> Tree:
        return _in_form(self._forms.point, point)

    def _decorated(self, order: int) -> dict[str, Function]:
        """The user's own functions. The problem's properties would apply pymanopt's geometry."""
        cost = self.problem._original_cost
        names = (_GRADIENTS if order >= 1 else {}) | (_HESSIANS if order >= 2 else {})
        # A problem keeps what it has derived in the same place as what it was given.
        stored = {ours: inspect.unwrap(getattr(self.problem, f"_{names[ours]}")) for ours in names}
        given = {name: function for name, function in stored.items() if _is_decorated(function)}
        self.is_torch = all(map(_is_torch, [cost, *given.values()]))
        if self.is_torch:
            given = {name: function._original_function for name, function in given.items()}
        else:
            given = _completed(given, cost, order)
        function = cost._original_function if self.is_torch else cost

        @functools.wraps(cost._original_function)  # so that messages name the user's line
        def unpacking(point: Tree) -> Any:
            value = function(*self._unpacked(point))
            return value if self.is_torch else numpy.asarray(value)

        return {"cost": unpacking} | {name: self._derivative(f) for name, f in given.items()}

    def _public(self, order: int) -> dict[str, Function]:
        problem = self.problem
        functions = {"cost": lambda point: numpy.asarray(problem.cost(self.their_point(point)))}
        functions["riemannian_gradient"] = lambda point: _arrays(
            problem.riemannian_gradient(self.their_point(point))
        )
        if order >= 2:
            functions["riemannian_hessian"] = self._on_arrays(problem.riemannian_hessian)
        return functions

    def _unpacked(self, tree: Tree) -> list[Any]:
        return [tree] if self.problem.manifold.point_layout == 1 else leaves(tree)

    def _derivative(self, function: Function) -> Function:
        def unpacking(point: Tree, *vectors: Tree) -> Tree:
            result = function(
                *(part for tree in (point, *vectors) for part in self._unpacked(tree))
            )
            result = result if self.is_torch else _arrays(result)
            if self.problem.manifold.point_layout == 1:
                return result
            if len(leaves(result)) != len(leaves(point)):
                raise ValueError(
                    f"A derivative on {self.manifold} must return {len(leaves(point))} arrays, one "
                    f"for each argument of the cost, but returned {len(leaves(result))}."
                )
            return unflatten(point, leaves(result))

        return unpacking

    def _on_arrays(self, operator: Function) -> Function:
        return lambda point, vector: _arrays(
            operator(self.their_point(point), _in_form(self._forms.tangent, vector))
        )

    def _preconditioner(self, function: Function) -> Function:
        """Unlike the other functions, it gets the point and the vector whole."""
        if self.is_torch and _is_torch(function):
            return vars(function)["_original_function"]
        self.has_callback, on_arrays = True, self._on_arrays(function)

        def calling_back(point: Tree, vector: Tree) -> Tree:
            if recorder := active_recorder.get():
                recorder.diagnostic = NUMPY  # which leaves it to Python, and the cost compiled
                return vector
            return on_arrays(point, vector)

        return calling_back


def _completed(given: dict[str, Function], cost: Any, order: int) -> dict[str, Function]:
    """`given`, with the derivatives that the cost's own back end can supply."""
    if order == 0:
        return {"grad": _never_called}
    # A Euclidean Hessian needs the normal part of the gradient, which a Riemannian one lacks.
    if "grad" not in given and ("hess" in given or "riemannian_gradient" not in given):
        try:
            given = given | {"grad": cost.get_gradient_operator()}
        except NotImplementedError:
            raise NotImplementedError(
                "A NumPy cost has no autodiff. Give the Problem a euclidean_gradient, or decorate "
                "the cost with pymanopt.function.pytorch or pymanopt.function.autograd."
            ) from None
        given.pop("riemannian_gradient", None)
    if order == 2 and "grad" in given and given.keys().isdisjoint(_HESSIANS):
        with contextlib.suppress(NotImplementedError):  # then the solver takes differences
            given = given | {"hess": cost.get_hessian_operator()}
    return given


def _never_called(*_: Any) -> None:
    """A gradient for solvers that use none, since only with one does a cost get arrays."""
    raise AssertionError("A solver without derivatives has asked for one.")


def _is_customised(problem: Any) -> bool:
    """Whether a class of the user's says what the functions are."""
    names = {"cost", *_GRADIENTS.values(), *_HESSIANS.values()}
    own = [kind for kind in type(problem).__mro__ if not kind.__module__.startswith("pymanopt.")]
    return not hasattr(problem, "_original_cost") or any(names & vars(kind).keys() for kind in own)


def _is_default(preconditioner: Function) -> bool:
    return getattr(preconditioner, "__module__", None) == "pymanopt.core.problem"


def _is_decorated(function: object) -> bool:
    return hasattr(function, "_original_function")


def _is_torch(function: Any) -> bool:
    return _is_decorated(function) and str(function._backend) == "PyTorch"


def _arrays(tree: Tree) -> Tree:
    return map_leaves(numpy.asarray, tree)


def _in_form(form: Tree, tree: Tree) -> Tree:
    is_numpy = isinstance(leaves(tree)[0], numpy.ndarray)
    return unflatten(form, leaves(tree if is_numpy else to_numpy(tree)))
