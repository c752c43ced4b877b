"""The functions that a user gives, and what autodiff derives from them."""

import enum
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal, Protocol, TypeAlias

import torch
from torch import Tensor

from ..compiler.torch_private import has_custom_backward, pull_back
from ..helpers.conversion import as_tensor
from ..helpers.trees import Tree, leaves, map_leaves, unflatten
from ..manifolds import Manifold

Function: TypeAlias = Callable[..., Any]
Operator: TypeAlias = Callable[[Tree], Tree]


ARITY = dict.fromkeys(["cost", "grad", "riemannian_gradient"], 1)
"""How many points and vectors each function takes before its `args`."""
ARITY |= dict.fromkeys(["hess", "riemannian_hessian", "preconditioner"], 2)


class Hessian(enum.Enum):
    """Where Hessian products come from."""

    UNUSED = "not used"
    OF_COST = "autodiff of cost"
    OF_GRADIENT = "autodiff of the given gradient"
    EUCLIDEAN = "hess"
    RIEMANNIAN = "riemannian_hessian"
    DIFFERENCES = "differences of the gradient"


@dataclass(frozen=True)
class Functions:
    cost: Function
    grad: Function | None = None
    hess: Function | Literal["differences"] | None = None
    riemannian_gradient: Function | None = None
    riemannian_hessian: Function | None = None
    preconditioner: Function | None = None

    def __post_init__(self) -> None:
        for name, function in vars(self).items():
            is_choice = name == "hess" and isinstance(function, str) and function == "differences"
            if not (callable(function) or is_choice or (function is None and name != "cost")):
                hint = {
                    "grad": " The third argument is the gradient: pass a start as x0=.",
                    "hess": " It may also be 'differences'.",
                }.get(name, "")
                kind = repr(function) if isinstance(function, str) else type(function).__name__
                raise TypeError(f"{name} must be a function, but got {kind}.{hint}")
        for one, other in (("grad", "riemannian_gradient"), ("hess", "riemannian_hessian")):
            if getattr(self, one) is not None and getattr(self, other) is not None:
                raise TypeError(f"{one} and {other} say the same thing. Pass only one of them.")

    @property
    def hessian(self) -> Hessian:
        if self.riemannian_hessian is not None:
            return Hessian.RIEMANNIAN
        if self.hess is not None:
            return Hessian.EUCLIDEAN if callable(self.hess) else Hessian.DIFFERENCES
        has_gradient = self.grad is not None or self.riemannian_gradient is not None
        return Hessian.OF_GRADIENT if has_gradient else Hessian.OF_COST


class Oracle(Protocol):
    """A problem's functions, with their `args` bound.

    A given Riemannian gradient counts as a Euclidean one that happens to be tangent: on a
    submanifold its projected derivative is the Riemannian Hessian.
    """

    def evaluate(self, point: Tree) -> tuple[Tensor, Tree]:
        """The cost and its gradient."""

    def hessian_at(self, point: Tree) -> Operator: ...

    def precondition(self, point: Tree, vector: Tree) -> Tree: ...


class LiveOracle:
    """Calls the user's Python."""

    def __init__(self, manifold: Manifold, functions: Functions, args: tuple[Any, ...]) -> None:
        self._manifold, self._functions, self._args = manifold, functions, args
        self._gradient_name = "grad" if functions.grad is not None else "riemannian_gradient"
        # Beside `hess`, the curvature term needs the normal part, which only autodiff then has.
        self.uses_autodiff = functions.grad is None and (
            functions.riemannian_gradient is None or functions.hessian is Hessian.EUCLIDEAN
        )

    def cost(self, point: Tree) -> Tensor:
        with torch.enable_grad():  # the cost may take derivatives itself
            returned = self._functions.cost(_copy(point), *self._args)
        if (value := as_tensor(float(returned) if type(returned) is int else returned)) is None:
            raise TypeError(
                f"cost must return a real scalar, but returned {type(returned).__name__}. "
                "Return a tensor with one element."
            )
        if value.numel() != 1:
            raise ValueError(
                f"cost must return a real scalar, but returned shape {tuple(value.shape)}. "
                "Reduce it, as with .sum() or .mean()."
            )
        if not value.is_floating_point():
            remedy = "Take .real or .abs()." if value.is_complex() else "Compute it in floats."
            raise TypeError(f"cost must return a real scalar, but returned {value.dtype}. {remedy}")
        return value.reshape(()).to(leaves(point)[0])

    @property
    def gradient_source(self) -> str:
        """What of the user's gives the gradient, as the subject of a sentence."""
        return "A custom backward" if self.uses_autodiff else self._gradient_name

    def has_custom_backward(self, point: Tree) -> bool:
        with torch.enable_grad():
            return has_custom_backward(self.cost(_variable(point)))

    def evaluate(self, point: Tree) -> tuple[Tensor, Tree]:
        with torch.enable_grad():
            if self.uses_autodiff:
                cost, gradient = self._differentiate(_variable(point), twice=False)
            else:
                cost, gradient = self.cost(point), self._call(self._gradient_name, point)
        return cost.detach(), _detach(gradient)

    def linearize(self, point: Tree) -> tuple[Tensor, Tree, Operator]:
        """The cost, its gradient and its Hessian, all by autodiff."""
        with torch.enable_grad():
            variable = _variable(point)
            cost, gradient = self._differentiate(variable, twice=True)
        return cost.detach(), _detach(gradient), _derivative(gradient, variable)

    def hessian_at(self, point: Tree) -> Operator:
        source = self._functions.hessian
        if source in (Hessian.EUCLIDEAN, Hessian.RIEMANNIAN):
            return lambda vector: _detach(self._call(source.value, point, vector))
        if source is Hessian.OF_GRADIENT:
            with torch.enable_grad():
                variable = _variable(point)
                gradient = self._call(self._gradient_name, variable)
            if all(leaf.requires_grad for leaf in leaves(gradient)):
                return _derivative(gradient, variable)
            # It is constant, or it was computed outside autograd. The cost can tell.
            return self._hessian_of_cost(point, gradient)
        return self.linearize(point)[2]

    def precondition(self, point: Tree, vector: Tree) -> Tree:
        return _detach(self._call("preconditioner", point, vector))

    def _hessian_of_cost(self, point: Tree, given_gradient: Tree) -> Operator:
        _, gradient, hessian = self.linearize(point)
        # The solver adds the curvature term of the given gradient, whose normal part may differ.
        missing = map_leaves(torch.sub, gradient, _detach(given_gradient))
        convert = self._manifold.euclidean_to_riemannian_hessian
        return lambda vector: convert(point, missing, hessian(vector), vector)

    def _differentiate(self, variable: Tree, *, twice: bool) -> tuple[Tensor, Tree]:
        cost = self.cost(variable)
        seed = [torch.ones_like(cost)]
        return cost, unflatten(variable, pull_back([cost], seed, leaves(variable), twice))

    def _call(self, name: str, point: Tree, *vectors: Tree) -> Tree:
        with torch.enable_grad():
            result = getattr(self._functions, name)(*_copy((point, *vectors)), *self._args)
        result = self._manifold._conform(result, f"The result of {name}")
        if any(leaf.is_complex() for leaf in leaves(result)):
            raise TypeError(f"The result of {name} must be real, but is complex. Take .real.")
        return map_leaves(lambda like, leaf: leaf.to_dense().to(like), point, result)


def _derivative(gradient: Tree, variable: Tree) -> Operator:
    # A Hessian is symmetric, so reverse mode gives its product. It covers more than forward mode.
    def product(vector: Tree) -> Tree:
        return unflatten(
            vector, pull_back(leaves(gradient), leaves(vector), leaves(variable), False)
        )

    return product


def _variable(point: Tree) -> Tree:
    return map_leaves(lambda leaf: leaf.detach().clone().requires_grad_(), point)


def _copy(tree: Tree) -> Tree:
    """A function may change its argument, or keep it."""
    return map_leaves(torch.clone, tree)


def _detach(tree: Tree) -> Tree:
    return map_leaves(torch.Tensor.detach, tree)
